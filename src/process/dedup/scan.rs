//! Which records of some offset ranges are resent events, for a reader that has no batcher.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::deduplicator::Verdicts;
use super::{DedupMemory, DedupVerdict, DedupWindow};
use crate::config::Config;
use crate::kafka::{MetadataClient, Reader};
use crate::record::{Partition, Record};

/// Empty unless the topic is deduplicated.
#[derive(Default)]
pub struct Duplicates(BTreeMap<i32, Sifting>);

struct Sifting {
    verdicts: Verdicts,
    /// Retention has cut into the windows of the offsets before this one.
    whole_from: i64,
}

impl Duplicates {
    /// Reads ranges of one topic, and the windows before them.
    pub fn read(
        config: &Config,
        metadata: &MetadataClient,
        ranges: &BTreeMap<Partition, Range<i64>>,
    ) -> Result<Self> {
        let topic = ranges.keys().next().map(|it| &it.topic);
        let resends =
            topic.and_then(|topic| config.resends_of(topic, DedupMemory::new(usize::MAX)));
        let Some(mut resends) = resends else {
            return Ok(Self::default());
        };
        // The batchers' windows may have taken their whole share, and could be waiting for this.
        let at_once = config.memory.dedup / 2 / DedupWindow::most_bytes(resends.dedup.window);
        let partitions = Vec::from_iter(ranges.keys().cloned());
        let mut reader = Reader::new(&config.kafka, config.memory.reader / 4)?;
        let mut duplicates = Self::default();
        for partitions in partitions.chunks(at_once.max(1)) {
            let beginnings = metadata.beginnings(partitions)?;
            let beginning_of = |it: &Partition| beginnings.get(it).copied().unwrap_or(0);
            let (mut sieves, mut wanted) = (BTreeMap::new(), BTreeMap::new());
            for partition in partitions {
                let (range, beginning) = (&ranges[partition], beginning_of(partition));
                let sieve = resends.sieve(range.start);
                wanted.insert(partition.clone(), sieve.next().max(beginning)..range.end);
                sieves.insert(partition.index, (sieve, beginning));
            }
            reader.read_ranges(&wanted, |record| {
                let (sieve, _) = (sieves.get_mut(&record.partition)).context("a stray record")?;
                let verdict = sieve.judge(&mut resends, record);
                verdict.map(drop).ok().context("a window cannot grow")
            })?;
            for (index, (sieve, beginning)) in sieves {
                let whole_from = if beginning > 0 {
                    beginning + resends.reach()
                } else {
                    0
                };
                let verdicts = sieve.into_verdicts();
                duplicates.0.insert(
                    index,
                    Sifting {
                        verdicts,
                        whole_from,
                    },
                );
            }
        }
        Ok(duplicates)
    }

    pub fn is_duplicate(&self, record: &Record) -> bool {
        let sifting = self.0.get(&record.partition);
        sifting.is_some_and(|it| it.verdicts.of(record.offset) == DedupVerdict::Duplicate)
    }

    /// Whether the record may repeat one that Kafka no longer has.
    pub fn may_be_duplicate(&self, record: &Record) -> bool {
        (self.0.get(&record.partition)).is_some_and(|it| record.offset < it.whole_from)
    }
}
