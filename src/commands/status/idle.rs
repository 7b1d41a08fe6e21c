//! `weir status --idle`: whether another consumer may take the group over.

use anyhow::{Context, Result};

use crate::commands::output::{counted, say};
use crate::commands::{Exit, GroupOffsets, kafka_failure};
use crate::config::Config;
use crate::delivery::Metadata;
use crate::kafka::MetadataClient;

pub fn idle(config: &Config) -> Result<Exit> {
    let (metadata, group) = (MetadataClient::new(&config.kafka)?, &config.kafka.group);
    // The members come first, since one of them could still begin a batch.
    let state = (metadata.group_state(group)).with_context(|| kafka_failure(config))?;
    let group_offsets = GroupOffsets::read(&metadata, config)?;
    group_offsets.require_topics()?;
    // A backfill's bookmark counts as unreadable here, since no other consumer could go on from it.
    let in_batches = group_offsets.commits.values().filter(|commit| {
        let metadata = Metadata::decode(&commit.metadata);
        matches!(metadata, Metadata::Note(_) | Metadata::Unreadable(_))
    });
    let is_empty = match &state {
        Some((name, _)) => name == "Empty",
        None => group_offsets.commits.is_empty(),
    };
    let obstacle = match (state, in_batches.count()) {
        (Some((_, members @ 1..)), _) => format!("still has {}", counted(members, "member")),
        (_, partitions @ 1..) => {
            format!(
                "has a batch in flight on {}",
                counted(partitions, "partition")
            )
        }
        _ if !is_empty => "is not known to be empty. Kafka does not show weir the members of a \
                           KIP-848 group, so ask kafka-consumer-groups.sh --describe --state"
            .into(),
        _ => {
            say(format!(
                "Group {group:?} has no member and no batch in flight, and offsets on {} of {}.",
                group_offsets.commits.len(),
                counted(group_offsets.partitions.len(), "partition")
            ))?;
            return Ok(Exit::Success);
        }
    };
    say(format!("Group {group:?} {obstacle}."))?;
    Ok(Exit::Blocked)
}
