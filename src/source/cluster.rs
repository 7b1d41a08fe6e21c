//! Questions to Kafka that need no place in the group.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{Offset, TopicPartitionList};

use super::client::Logging;
use super::{Kafka, Partition, Topics, raw};

const TIMEOUT: Duration = Duration::from_secs(5);

pub type Offsets = BTreeMap<Partition, i64>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    pub metadata: Vec<u8>,
}

pub struct Cluster {
    consumer: BaseConsumer<Logging>,
}

impl Cluster {
    /// Fails only on a bad option: connecting happens later.
    pub fn new(kafka: &Kafka) -> Result<Self> {
        let consumer = kafka.create(&[], Logging { speaks: true })?;
        Ok(Self { consumer })
    }

    /// The partitions of the matching topics that exist.
    pub fn partitions(&self, topics: &Topics) -> Result<Vec<Partition>> {
        let metadata = self.consumer.fetch_metadata(None, TIMEOUT);
        self.serve_logs();
        let mut partitions = Vec::new();
        for topic in metadata.context("cannot list the topics")?.topics() {
            if topics.matches(topic.name()) {
                let first = Partition::new(topic.name(), 0);
                partitions.extend(topic.partitions().iter().map(|it| first.sibling(it.id())));
            }
        }
        partitions.sort();
        Ok(partitions)
    }

    /// The first offset that each partition still has.
    pub fn beginnings(&self, partitions: &[Partition]) -> Result<Offsets> {
        self.all_offsets(partitions, Offset::Beginning)
    }

    /// Where `read_committed` ends: at the first open transaction, if there is one.
    pub fn ends(&self, partitions: &[Partition]) -> Result<Offsets> {
        self.all_offsets(partitions, Offset::End)
    }

    /// The first offset at or after a time, or else the end.
    pub fn offsets_at(&self, partitions: &[Partition], time_ms: i64) -> Result<Offsets> {
        let mut offsets = self.ends(partitions)?;
        offsets.extend(self.offsets(partitions, Offset::Offset(time_ms.max(0)))?);
        Ok(offsets)
    }

    /// Partitions with no committed offset are left out.
    pub fn committed(&self, partitions: &[Partition]) -> Result<BTreeMap<Partition, Commit>> {
        committed(&self.consumer, partitions)
    }

    fn all_offsets(&self, partitions: &[Partition], which: Offset) -> Result<Offsets> {
        let offsets = self.offsets(partitions, which)?;
        if let Some(partition) = partitions.iter().find(|it| !offsets.contains_key(it)) {
            bail!("Kafka gave no offsets for {partition}");
        }
        Ok(offsets)
    }

    fn offsets(&self, partitions: &[Partition], which: Offset) -> Result<Offsets> {
        let mut offsets = Offsets::new();
        if partitions.is_empty() {
            return Ok(offsets);
        }
        let found = self
            .consumer
            .offsets_for_times(list_of(partitions, which), TIMEOUT);
        self.serve_logs();
        for element in found
            .context("cannot read the partitions' offsets")?
            .elements()
        {
            let partition = Partition::new(element.topic(), element.partition());
            (element.error()).with_context(|| format!("cannot read the offsets of {partition}"))?;
            if let Offset::Offset(offset) = element.offset() {
                offsets.insert(partition, offset);
            }
        }
        Ok(offsets)
    }

    fn serve_logs(&self) {
        raw::serve_events(&self.consumer);
    }
}

pub(super) fn list_of<'a>(
    partitions: impl IntoIterator<Item = &'a Partition>,
    offset: Offset,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for partition in partitions {
        let set = list
            .add_partition(&partition.topic, partition.index)
            .set_offset(offset);
        debug_assert!(set.is_ok(), "only a negative number is refused");
    }
    list
}

pub(super) fn committed<Context: ConsumerContext>(
    consumer: &BaseConsumer<Context>,
    partitions: &[Partition],
) -> Result<BTreeMap<Partition, Commit>> {
    let mut commits = BTreeMap::new();
    if partitions.is_empty() {
        return Ok(commits);
    }
    let found = consumer.committed_offsets(list_of(partitions, Offset::Invalid), TIMEOUT);
    let found = found.context("cannot read the committed offsets")?;
    for (element, metadata) in found.elements().iter().zip(raw::metadata_of(&found)) {
        let partition = Partition::new(element.topic(), element.partition());
        (element.error()).with_context(|| format!("cannot read the commit of {partition}"))?;
        if let Offset::Offset(offset) = element.offset() {
            commits.insert(partition, Commit { offset, metadata });
        }
    }
    Ok(commits)
}
