//! The bytes of one listed file, wherever it lies.
//!
//! A remote file is fetched in blocks, each a request that is read to its end at once. So no
//! connection waits for the consumer, and a block is known to be unchanged before it is used.

use std::collections::VecDeque;
use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

use super::remote::Remote;
use super::{File, FileError, local};
use crate::task::Task;

pub const BLOCK_BYTES: Range<u64> = 64 << 10..8 << 20;

/// Often only a file's first lines are wanted, so nothing is fetched ahead of this block.
const FIRST_BLOCK_BYTES: u64 = 256 << 10;

pub struct ByteSource {
    pub file: File,
    pub location: Location,
}

pub enum Location {
    Local(fs::File),
    Remote(Object),
}

#[derive(Clone)]
pub struct Object {
    pub runtime: Handle,
    pub remote: Arc<Remote>,
    pub key: String,
}

impl ByteSource {
    /// The range must lie within the file.
    pub fn bytes(&self, range: Range<u64>) -> Result<Bytes, FileError> {
        match &self.location {
            Location::Local(opened) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                local::read(&self.file, opened, range.start, &mut bytes)?;
                Ok(bytes.into())
            }
            Location::Remote(object) => {
                let fetch = object.remote.fetch(&object.key, &self.file, range);
                Ok(object.runtime.block_on(fetch)?.concat().into())
            }
        }
    }

    /// Reads on from the range's start to the end of the file, but ahead only within the range.
    pub fn stream(self, likely: Range<u64>, memory: usize) -> Stream {
        Stream {
            source: self,
            position: likely.start,
            blocks: ReadAhead {
                next: likely.start,
                likely,
                // One block is in use while the next arrives.
                block_bytes: (memory as u64 / 4).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end),
                arrived: VecDeque::new(),
                coming: None,
            },
        }
    }
}

pub struct Stream {
    source: ByteSource,
    position: u64,
    blocks: ReadAhead,
}

impl Stream {
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Returns 0 only at the end of the file.
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, FileError> {
        let ByteSource { file, location } = &self.source;
        let left = file.size.saturating_sub(self.position);
        let wanted = left.min(into.len() as u64) as usize;
        let into = &mut into[..wanted];
        let count = match location {
            _ if wanted == 0 => 0,
            Location::Local(opened) => {
                local::read(file, opened, self.position, into)?;
                wanted
            }
            Location::Remote(object) => self.blocks.read(object, file, into)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}

struct ReadAhead {
    /// The first byte that is not asked for yet.
    next: u64,
    likely: Range<u64>,
    block_bytes: u64,
    arrived: VecDeque<Bytes>,
    coming: Option<Task<Result<Vec<Bytes>, FileError>>>,
}

impl ReadAhead {
    fn read(&mut self, object: &Object, file: &File, into: &mut [u8]) -> Result<usize, FileError> {
        loop {
            match self.arrived.front_mut() {
                Some(piece) if piece.is_empty() => drop(self.arrived.pop_front()),
                Some(piece) => {
                    let count = piece.len().min(into.len());
                    piece.copy_to_slice(&mut into[..count]);
                    return Ok(count);
                }
                None => self.receive(object, file)?,
            }
        }
    }

    fn receive(&mut self, object: &Object, file: &File) -> Result<(), FileError> {
        let is_first = self.next == self.likely.start;
        let mut coming = self.coming.take().unwrap_or_else(|| self.ask(object, file));
        let ended = || FileError::unreachable(&file.url, "the read was called off");
        self.arrived = coming.wait(Duration::MAX).ok_or_else(ended)??.into();
        if !is_first && self.next < self.likely.end.min(file.size) {
            self.coming = Some(self.ask(object, file));
        }
        Ok(())
    }

    fn ask(&mut self, object: &Object, file: &File) -> Task<Result<Vec<Bytes>, FileError>> {
        // Past the likely end only the rest of a line is wanted, so blocks start small and double.
        let mut wanted = self.likely.end.abs_diff(self.next) + BLOCK_BYTES.start;
        if self.next == self.likely.start {
            wanted = wanted.min(FIRST_BLOCK_BYTES);
        }
        let range = self.next..file.size.min(self.next + wanted.min(self.block_bytes));
        self.next = range.end;
        let (remote, key, file) = (object.remote.clone(), object.key.clone(), file.clone());
        let fetch = async move { remote.fetch(&key, &file, range).await };
        Task::spawn(&object.runtime, fetch)
    }
}
