//! The files' counterpart of Kafka's reader: threads read splits ahead, and each partition gets
//! the pieces of its own in order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, ControlFlow};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender, TryRecvError};
use std::thread;

use super::load::{position, split_and_line};
use super::piece::Piece;
use super::splits::{Failure, Splits};
use crate::kafka::Item;

type Parcel = Result<Piece, Failure>;
/// The position to read from, and where the pieces go.
type Order = (i64, SyncSender<Parcel>);

pub struct Feed {
    splits: Arc<Splits>,
    /// Of splits being read at once, however many partitions there are.
    most_readers: usize,
    /// Of pieces that wait, for each of them.
    most_pieces: usize,
    tracks: BTreeMap<i32, Track>,
    /// Threads that have ended a split. A new one would take another of the allocator's arenas, and
    /// each arena keeps what its reader needed.
    idle: Vec<Sender<Order>>,
    run: Option<Run>,
    last_served: i32,
    /// By partition, with the position at which it stops, until its reading gets further.
    failures: BTreeMap<i32, (i64, Failure)>,
    /// By partition, the end of its last piece and the bytes of its split up to there.
    marks: BTreeMap<i32, (i64, u64)>,
}

/// One partition's way through one stage.
struct Track {
    /// All before it has been handed out.
    reached: i64,
    /// Where its next reader starts, if it has splits left.
    next: Option<i64>,
    stage_end: i64,
    readers: VecDeque<Reader>,
}

/// Dropping it ends its thread, once that has come back from the store.
struct Reader {
    split: usize,
    parcels: Receiver<Parcel>,
    thread: Sender<Order>,
}

/// A piece of one partition, with how much of it is taken.
pub struct Run {
    pub partition: i32,
    parcel: Parcel,
    taken: usize,
}

impl Run {
    pub fn items<'a>(&'a self, topic: &'a str) -> impl ExactSizeIterator<Item = Item<'a>> + Clone {
        (self.taken..self.length()).map(move |index| match &self.parcel {
            Ok(piece) if index == piece.record_count() => Item::End(piece.end),
            Ok(piece) => Item::Record(piece.record(index, topic, self.partition)),
            Err(failure) => Item::Error(failure.to_string()),
        })
    }

    fn length(&self) -> usize {
        self.parcel.as_ref().map_or(0, Piece::record_count) + 1
    }
}

impl Feed {
    /// Reads about `memory` bytes ahead, and unparks the calling thread when a piece is ready.
    pub fn new(splits: Arc<Splits>, most_readers: usize, memory: usize) -> Self {
        // A line's bookkeeping may take twice as much as its text.
        let piece_bytes = 3 * splits.reading.limits.chunk_bytes;
        Self {
            splits,
            most_readers,
            most_pieces: (memory / most_readers / piece_bytes).max(1),
            tracks: BTreeMap::new(),
            idle: Vec::new(),
            run: None,
            last_served: 0,
            failures: BTreeMap::new(),
            marks: BTreeMap::new(),
        }
    }

    /// Reads the partition from a position to the end of that stage, or stops reading it.
    pub fn seek(&mut self, partition: i32, start: Option<i64>) {
        self.run.take_if(|run| run.partition == partition);
        self.tracks.remove(&partition);
        if let Some(start) = start {
            let stage_end = self.splits.load.stage_end(start);
            let track = Track {
                reached: start,
                next: self.splits.load.first_carried(partition, start..stage_end),
                stage_end,
                readers: VecDeque::new(),
            };
            self.tracks.insert(partition, track);
        } else if self.tracks.is_empty() {
            self.idle.clear();
        }
    }

    /// The next messages, if any are ready. They stay until they are consumed.
    pub fn run(&mut self) -> Option<&Run> {
        if self.run.is_none() {
            self.start_readers();
            let later = (self.tracks).range((Bound::Excluded(self.last_served), Bound::Unbounded));
            let turns = later.chain(self.tracks.range(..=self.last_served));
            let turns = Vec::from_iter(turns.map(|(partition, _)| *partition));
            self.run = turns.into_iter().find_map(|it| self.take_run(it));
        }
        self.run.as_ref()
    }

    pub fn consume(&mut self, count: usize) {
        self.run.take_if(|run| {
            run.taken += count;
            run.taken >= run.length()
        });
    }

    /// What keeps the partition from reading on from this position, and needs an operator.
    pub fn failure_at(&self, partition: i32, position: i64) -> Option<&Failure> {
        let (at, failure) = self.failures.get(&partition)?;
        (*at == position && !failure.passes).then_some(failure)
    }

    pub fn passing_failure(&self) -> Option<&Failure> {
        let mut failures = self.failures.values().map(|(_, failure)| failure);
        failures.find(|it| it.passes)
    }

    pub fn keep_failures_of(&mut self, is_owned: impl Fn(i32) -> bool) {
        self.failures.retain(|partition, _| is_owned(*partition));
    }

    /// An estimate of the bytes before a position, within its split.
    pub fn bytes_before(&self, partition: i32, at: i64) -> u64 {
        let estimate = self.marks.get(&partition).and_then(|(end, bytes)| {
            let ((split, lines), (own, line)) = (split_and_line(*end), split_and_line(at));
            let share =
                (u128::from(*bytes) * u128::from(line.min(lines))).checked_div(lines.into());
            share.filter(|_| split == own)
        });
        estimate.unwrap_or(0) as u64
    }

    fn take_run(&mut self, partition: i32) -> Option<Run> {
        let track = self.tracks.get_mut(&partition)?;
        let reached = track.reached;
        let parcel = match track
            .readers
            .front()
            .map(|it| (it.split, it.parcels.try_recv()))
        {
            None if track.next.is_some() => return None,
            None => Ok(Piece::empty(self.tracks.remove(&partition)?.stage_end)),
            Some((_, Err(TryRecvError::Empty))) => return None,
            Some((split, Ok(Ok(piece)))) => {
                if piece.end == position(split + 1, 0) {
                    (self.idle).extend(track.readers.pop_front().map(|it| it.thread));
                }
                track.reached = piece.end;
                Ok(piece)
            }
            Some((_, Ok(Err(failure)))) => Err(failure),
            Some((split, Err(TryRecvError::Disconnected))) => Err(Failure {
                split,
                cause: "no thread could be had to read a file".into(),
                passes: true,
                tag: None,
            }),
        };
        match &parcel {
            Ok(piece) => {
                self.failures.remove(&partition);
                self.marks.insert(partition, (piece.end, piece.bytes_read));
            }
            // Nothing after it may be taken for the rest of the split.
            Err(failure) => {
                self.tracks.remove(&partition);
                let known = self.failures.insert(partition, (reached, failure.clone()));
                if failure.passes && known.is_none() {
                    tracing::warn!("the history waits, and weir keeps trying: {failure}");
                }
            }
        }
        self.last_served = partition;
        Some(Run {
            partition,
            parcel,
            taken: 0,
        })
    }

    /// The earliest splits first. A partition's first reader can always be drained, so none starves.
    fn start_readers(&mut self) {
        let running: usize = self.tracks.values().map(|it| it.readers.len()).sum();
        for _ in running..self.most_readers {
            let waiting = self.tracks.iter_mut();
            let waiting = waiting.filter_map(|(partition, it)| Some((it.next?, *partition, it)));
            let Some((start, partition, track)) = waiting.min_by_key(|it| it.0) else {
                return;
            };
            let (split, _) = split_and_line(start);
            let rest = position(split + 1, 0)..track.stage_end;
            track.next = self.splits.load.first_carried(partition, rest);
            let (sender, parcels) = mpsc::sync_channel(self.most_pieces);
            let thread = (self.idle.pop()).unwrap_or_else(|| start_thread(self.splits.clone()));
            // If it could not start, the closed channel of parcels says so.
            let _ = thread.send((start, sender));
            track.readers.push_back(Reader {
                split,
                parcels,
                thread,
            });
        }
    }
}

fn start_thread(splits: Arc<Splits>) -> Sender<Order> {
    let ((sender, orders), main) = (mpsc::channel::<Order>(), thread::current());
    let read = move || {
        for (start, parcels) in orders {
            let send = |parcel| {
                let sent = parcels.send(parcel);
                main.unpark();
                sent.map_or(ControlFlow::Break(()), ControlFlow::Continue)
            };
            if let Err(failure) = splits.read_from(start, |piece| send(Ok(piece))) {
                let _ = send(Err(failure));
            }
        }
    };
    let _ = thread::Builder::new().name("history".into()).spawn(read);
    sender
}
