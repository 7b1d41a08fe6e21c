//! Offsets and commits, and their conversion from and to librdkafka's partition lists.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{Offset, TopicPartitionList};

use super::{REQUEST_TIMEOUT, ffi};
use crate::record::Partition;

pub type Offsets = BTreeMap<Partition, i64>;

/// What a group has committed for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    pub metadata: Vec<u8>,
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
    let found = consumer.committed_offsets(list_of(partitions, Offset::Invalid), REQUEST_TIMEOUT);
    let found = found.context("cannot read the committed offsets")?;
    for (element, metadata) in found.elements().iter().zip(ffi::metadata_of(&found)) {
        let partition = Partition::new(element.topic(), element.partition());
        (element.error()).with_context(|| format!("cannot read the commit of {partition}"))?;
        if let Offset::Offset(offset) = element.offset() {
            commits.insert(partition, Commit { offset, metadata });
        }
    }
    Ok(commits)
}
