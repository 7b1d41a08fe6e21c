//! From Kafka's reader, or from the backfill's, into the topics' batchers.

use anyhow::Result;

use super::Context;
use super::topics::OwnedTopics;
use crate::backfill::{Backfill, FileReader};
use crate::batch::Workers;
use crate::config::Config;
use crate::delivery::Moment;
use crate::kafka::{Item, Reader};
use crate::record::Partition;

pub struct Intake {
    reader: Reader,
    workers: Workers,
    /// Partitions that the readers have yet to be told to stop reading.
    halted: Vec<Partition>,
}

/// Gives runs of one partition's records, which stay until they are consumed.
trait RecordSource {
    /// The run's topic, its partition and its items.
    fn peek(&mut self) -> Option<(&str, i32, impl ExactSizeIterator<Item = Item<'_>> + Clone)>;
    fn consume(&mut self, count: usize);
}

impl RecordSource for Reader {
    fn peek(&mut self) -> Option<(&str, i32, impl ExactSizeIterator<Item = Item<'_>> + Clone)> {
        let run = self.run();
        let (topic, partition) = run
            .first()
            .map(|first| (first.topic(), first.partition()))?;
        let items = run.iter().map(move |message| message.item(topic));
        Some((topic, partition, items))
    }

    fn consume(&mut self, count: usize) {
        self.consume(count);
    }
}

impl RecordSource for FileReader {
    fn peek(&mut self) -> Option<(&str, i32, impl ExactSizeIterator<Item = Item<'_>> + Clone)> {
        let (topic, ready) = self.next_ready()?;
        Some((topic, ready.partition, ready.items(topic)))
    }

    fn consume(&mut self, count: usize) {
        self.consume(count);
    }
}

/// What became of one turn at a source.
#[derive(Default)]
struct Turn {
    has_seen_records: bool,
    /// Records were taken, or one has begun to wait for its table, which is to be inspected at once.
    has_news: bool,
    is_drained: bool,
}

impl Intake {
    pub fn new(config: &Config) -> Result<Self> {
        let workers = Workers::new(config.workers);
        Ok(Self {
            reader: new_reader(config, &workers)?,
            workers,
            halted: Vec::new(),
        })
    }

    /// Replaces the reader. Call it once every partition is revoked.
    pub fn renew(&mut self, config: &Config) -> Result<()> {
        let reader = new_reader(config, &self.workers)?;
        std::mem::replace(&mut self.reader, reader).close_in_background();
        Ok(())
    }

    /// Closing the reader would wait for a broker that may be away, and the process is about to end.
    pub fn abandon(self) {
        std::mem::forget(self.reader);
    }

    pub fn halt(&mut self, partition: Partition) {
        self.halted.push(partition);
    }

    /// Makes the readers follow the batchers: each partition is read from its offset, or not at all.
    pub fn seek(
        &mut self,
        wanted: Vec<(Partition, Option<i64>)>,
        backfill: Option<&mut Backfill>,
    ) -> Result<()> {
        let halted = self.halted.drain(..).map(|partition| (partition, None));
        let mut seeks = Vec::from_iter(halted.chain(wanted));
        if let Some(backfill) = backfill {
            backfill.take_seeks(&mut seeks);
        }
        self.reader.seek(&seeks)
    }

    pub fn serve_logs(&self) {
        self.reader.serve_logs();
    }

    /// Reads until the deadline, or until `room` bytes of batches are full. Says whether the main
    /// loop should go on at once.
    pub(super) fn read(
        &mut self,
        context: &Context,
        topics: &mut OwnedTopics,
        mut backfill: Option<&mut Backfill>,
        mut room: usize,
        deadline: Moment,
    ) -> bool {
        let loading = backfill.as_deref_mut().filter(|it| it.is_under_way());
        let files = loading
            .and_then(Backfill::reader)
            .map_or_else(Turn::default, |reader| {
                fill(
                    context,
                    reader,
                    topics,
                    &mut self.workers,
                    &mut room,
                    deadline,
                )
            });
        let kafka = fill(
            context,
            &mut self.reader,
            topics,
            &mut self.workers,
            &mut room,
            deadline,
        );
        if let Some(backfill) = backfill.filter(|_| kafka.has_seen_records) {
            backfill.topic_answered(context.now());
        }
        // The end of the files makes a batch due at once. Kafka's reader unparks the main thread.
        files.has_news || (kafka.has_news && !kafka.is_drained)
    }
}

fn new_reader(config: &Config, workers: &Workers) -> Result<Reader> {
    let prefetch_bytes = workers.prefetch_bytes().min(config.memory.reader / 16);
    let reader = Reader::new(&config.kafka, config.memory.reader)?;
    Ok(reader.with_prefetch_bytes(prefetch_bytes))
}

fn fill(
    context: &Context,
    source: &mut impl RecordSource,
    topics: &mut OwnedTopics,
    workers: &mut Workers,
    room: &mut usize,
    deadline: Moment,
) -> Turn {
    let mut turn = Turn::default();
    while *room > 0 && !context.is_stopping() {
        let Some((name, partition, items)) = source.peek() else {
            turn.is_drained = true;
            break;
        };
        let now = context.now();
        let taken = match topics.get_mut(name).map(|topic| topic.batcher_mut()) {
            Some(batcher) => {
                let (bytes, was_waiting) = (batcher.bytes(), batcher.awaits_tables());
                let taken = batcher.accept(workers, partition, items, now);
                turn.has_news |= !was_waiting && batcher.awaits_tables();
                *room = room.saturating_sub(batcher.bytes().saturating_sub(bytes));
                taken
            }
            None => items.count(),
        };
        source.consume(taken);
        turn.has_seen_records = true;
        turn.has_news |= taken > 0;
        if taken == 0 || now >= deadline {
            break;
        }
    }
    turn
}
