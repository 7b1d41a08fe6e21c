//! Encoding a long run of one partition's records on several threads.
//!
//! The run is cut into chunks, and each is encoded on the bet that nothing special happens in it.
//! They are then taken in order. One that loses the bet, or that would fill the batcher, is thrown away
//! and goes through [`Batcher::accept`]. So the rows, digests and stops are those of one thread.

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::sync::Arc;
use std::thread;

use super::Batcher;
use crate::batch::cursor::Fetch;
use crate::delivery::Moment;
use crate::encode::{EncodedChunk, Encoder};
use crate::kafka::Item;
use crate::record::{FileOrigin, Header, HeaderVisitor, Headers, Record};

/// Of records. With less, starting a thread takes a large share of the time that it saves.
const MIN_CHUNK_BYTES: usize = 128 << 10;

/// What the threads keep from one run to the next. All batchers share it.
pub struct Workers {
    count: usize,
    least_chunk_bytes: usize,
    encoders: Vec<Encoder>,
    /// Only the main thread may read a message's headers, and most plans never ask for them.
    copies_headers: bool,
}

/// A record in a form that threads can share.
struct Parcel<'a> {
    topic: &'a str,
    offset: i64,
    timestamp_ms: Option<i64>,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: Option<Vec<Header>>,
    file_origin: Option<&'a FileOrigin>,
}

/// Stands in for headers that were not copied, and notes whether they were missed.
#[derive(Default)]
struct Withheld(Cell<bool>);

impl Headers for Withheld {
    fn visit(&self, _: &mut HeaderVisitor) {
        self.0.set(true);
    }
}

impl<'a> Parcel<'a> {
    fn new(record: &Record<'a>, copies_headers: bool) -> Self {
        Self {
            topic: record.topic,
            offset: record.offset,
            timestamp_ms: record.timestamp_ms,
            key: record.key,
            value: record.value,
            headers: copies_headers.then(|| record.copy_headers()),
            file_origin: record.file_origin,
        }
    }

    fn record(&'a self, partition: i32, withheld: &'a Withheld) -> Record<'a> {
        Record {
            topic: self.topic,
            partition,
            offset: self.offset,
            timestamp_ms: self.timestamp_ms,
            key: self.key,
            value: self.value,
            headers: match &self.headers {
                Some(headers) => headers,
                None => withheld,
            },
            file_origin: self.file_origin,
        }
    }
}

impl Workers {
    /// The calling thread counts as one.
    pub fn new(count: usize) -> Self {
        Self {
            count,
            least_chunk_bytes: MIN_CHUNK_BYTES,
            encoders: Vec::new(),
            copies_headers: false,
        }
    }

    /// How much the reader should have at hand to keep them all busy.
    pub fn prefetch_bytes(&self) -> usize {
        match self.count {
            1 => 0,
            count => count * 4 * self.least_chunk_bytes,
        }
    }

    /// A result for each piece. Together they take about `most_bytes` at most.
    fn encode(
        &mut self,
        model: &Encoder,
        partition: i32,
        pieces: &[&[Parcel]],
        most_bytes: usize,
    ) -> Vec<Option<EncodedChunk>> {
        self.encoders
            .retain(|it| Arc::ptr_eq(it.plan(), model.plan()));
        (self.encoders).resize_with(self.count, || model.fellow());
        let work = |encoder: &mut Encoder, piece: &[Parcel]| {
            let withheld = Withheld::default();
            let records = piece.iter().map(|it| it.record(partition, &withheld));
            let chunk = encoder.encode_chunk(records, most_bytes / pieces.len());
            (chunk, withheld.0.get())
        };
        let results: Vec<_> = thread::scope(|scope| {
            let mut jobs = (self.encoders.iter_mut().zip(pieces))
                .map(|(encoder, piece)| move || work(encoder, piece));
            let own = jobs.next();
            let start = |job| thread::Builder::new().spawn_scoped(scope, job);
            let others = Vec::from_iter(jobs.map(start));
            let own = own.map(|mut job| job());
            // The piece of a thread that could not start is left to the caller.
            let others = (others.into_iter()).map(|it| it.ok().and_then(|it| it.join().ok()));
            [own].into_iter().chain(others).collect()
        });
        let take = |result: Option<(Option<EncodedChunk>, bool)>| {
            let (chunk, missed_headers) = result?;
            self.copies_headers |= missed_headers;
            chunk.filter(|_| !missed_headers)
        };
        results.into_iter().map(take).collect()
    }
}

impl Batcher {
    /// Does what [`accept`](Self::accept) does, with help where that pays.
    pub fn accept_with<'a>(
        &mut self,
        workers: &mut Workers,
        partition: i32,
        items: impl ExactSizeIterator<Item = Item<'a>> + Clone,
        now: Moment,
    ) -> usize {
        let Some(model) = self.sole_encoder(partition).filter(|_| workers.count > 1) else {
            return self.accept(partition, items, now);
        };
        let parcels = self.ordinary_start(partition, items.clone(), workers.copies_headers);
        let bytes: usize = parcels
            .iter()
            .map(|it| it.value.map_or(0, <[u8]>::len))
            .sum();
        let threads = workers.count.min(bytes / workers.least_chunk_bytes);
        let mut taken = 0;
        if threads > 1 {
            let pieces = Vec::from_iter(parcels.chunks(parcels.len().div_ceil(threads)));
            let chunks = workers.encode(model, partition, &pieces, self.limits.bytes);
            for (piece, chunk) in pieces.into_iter().zip(chunks) {
                let count = match chunk.and_then(|it| self.append(partition, piece, it, now)) {
                    Some(()) => piece.len(),
                    None => {
                        self.accept(partition, items.clone().skip(taken).take(piece.len()), now)
                    }
                };
                taken += count;
                if count < piece.len() {
                    return taken;
                }
            }
        }
        taken + self.accept(partition, items.skip(taken), now)
    }

    /// The encoder that the partition's records go straight to, if it is being read.
    fn sole_encoder(&self, partition: i32) -> Option<&Encoder> {
        let cursor = self.cursors.get(&partition)?;
        let is_straight = cursor.fetch == Fetch::On
            && self.resends.is_none()
            && self.evolver.as_ref().is_none_or(|it| !it.watches_fields())
            && !self.awaits_tables()
            && !self.totals.reach(&self.limits);
        let encoder = self.tables.sole_encoder();
        encoder.filter(|it| is_straight && cursor.slice.can_append(it.plan()))
    }

    /// The first messages, as far as they are records that nothing but encoding can stop.
    fn ordinary_start<'a>(
        &self,
        partition: i32,
        items: impl Iterator<Item = Item<'a>>,
        copies_headers: bool,
    ) -> Vec<Parcel<'a>> {
        let cursor = &self.cursors[&partition];
        let mut wanted = cursor.next()..cursor.limit();
        let mut overlap = self.overlap.clone();
        let parcel = |item| {
            let Item::Record(record) = item else {
                return None;
            };
            let is_ordinary = wanted.contains(&record.offset)
                && !self.guard.skips(partition, record.offset)
                && !overlap.as_mut().is_some_and(|it| it.is_in_files(&record))
                && !self.violations.contains_key(&(partition, record.offset));
            wanted.start = record.offset + 1;
            is_ordinary.then(|| Parcel::new(&record, copies_headers))
        };
        let room = self.limits.rows - self.totals.rows;
        items.take(room).map_while(parcel).collect()
    }

    /// Takes the chunk only if one thread would have taken all of its records in the same way.
    fn append(
        &mut self,
        partition: i32,
        piece: &[Parcel],
        chunk: EncodedChunk,
        now: Moment,
    ) -> Option<()> {
        let plan = self.sole_encoder(partition)?.plan().clone();
        let cursor = self.cursors.get_mut(&partition)?;
        let (rows, before) = (chunk.rows.len(), cursor.slice.bytes());
        let most_bytes = chunk.rows.bytes() + rows * size_of::<i64>();
        let is_taken = self.totals.rows + rows < self.limits.rows
            && self.totals.bytes + most_bytes < self.limits.bytes
            && self.tables.count_in(&chunk);
        is_taken.then(|| {
            let withheld = Withheld::default();
            let records = piece.iter().map(|it| it.record(partition, &withheld));
            cursor.slice.append(&plan, records, chunk);
            cursor.opened.get_or_insert(now);
            self.totals.rows += rows;
            self.totals.bytes += cursor.slice.bytes() - before;
            self.last_record = now;
        })
    }
}
