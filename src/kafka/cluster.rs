//! Questions to Kafka that need no place in the group.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{Offset, TopicPartitionList};

use super::asker::Asker;
use super::{Kafka, Topics, raw};
use crate::record::Partition;

const TIMEOUT: Duration = Duration::from_secs(5);

pub type Offsets = BTreeMap<Partition, i64>;
/// The broker that leads each partition, if one does.
pub type Leaders = BTreeMap<Partition, Option<i32>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    pub metadata: Vec<u8>,
}

pub struct Cluster {
    asker: Asker,
}

impl Cluster {
    /// Fails only on a bad option: connecting happens later.
    pub fn new(kafka: &Kafka) -> Result<Self> {
        let asker = Asker::new(kafka, &[], true)?;
        Ok(Self { asker })
    }

    /// Whether a broker answers this client.
    pub(super) fn ping(&self) -> Result<()> {
        let answer = |consumer: &BaseConsumer<_>| Ok(consumer.fetch_metadata(None, TIMEOUT)?);
        self.asker.ask(answer).map(drop)
    }

    /// One whose [`ends`](Self::ends) are the high watermarks, past any open transaction.
    pub fn uncommitted(kafka: &Kafka) -> Result<Self> {
        let level = [("isolation.level", "read_uncommitted".into())];
        let asker = Asker::new(kafka, &level, false)?;
        Ok(Self { asker })
    }

    /// The partitions of the matching topics that exist.
    pub fn partitions(&self, topics: &Topics) -> Result<Vec<Partition>> {
        Ok(self.leaders(topics)?.into_keys().collect())
    }

    pub fn leaders(&self, topics: &Topics) -> Result<Leaders> {
        let metadata = self.asker.ask(|consumer| {
            (consumer.fetch_metadata(None, TIMEOUT)).context("cannot list the topics")
        })?;
        let mut leaders = Leaders::new();
        for topic in metadata.topics() {
            if topics.matches(topic.name()) {
                let first = Partition::new(topic.name(), 0);
                leaders.extend(topic.partitions().iter().map(|it| {
                    let leader = Some(it.leader()).filter(|id| *id >= 0);
                    (first.sibling(it.id()), leader)
                }));
            }
        }
        Ok(leaders)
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
        match partitions {
            [] => Ok(BTreeMap::new()),
            _ => self
                .asker
                .ask_about_group(|consumer| committed(consumer, partitions)),
        }
    }

    /// The group's state, such as `Empty`, and how many members it has. `None` if no broker
    /// lists it.
    pub fn group_state(&self, group: &str) -> Result<Option<(String, usize)>> {
        let listed = self.asker.ask(|consumer| {
            (consumer.fetch_group_list(Some(group), TIMEOUT)).context("cannot list the group")
        })?;
        Ok((listed.groups().first()).map(|it| (it.state().to_owned(), it.members().len())))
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
        let found = self.asker.ask(|consumer| {
            (consumer.offsets_for_times(list_of(partitions, which), TIMEOUT))
                .context("cannot read the partitions' offsets")
        })?;
        for element in found.elements() {
            let partition = Partition::new(element.topic(), element.partition());
            (element.error()).with_context(|| format!("cannot read the offsets of {partition}"))?;
            if let Offset::Offset(offset) = element.offset() {
                offsets.insert(partition, offset);
            }
        }
        Ok(offsets)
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
