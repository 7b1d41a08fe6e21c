//! Checks the topics, and what the group has committed on them.

use anyhow::Result;

use super::Report;
use crate::backfill::ParsedCommit;
use crate::commands::GroupOffsets;
use crate::commands::output::counted;
use crate::config::Config;
use crate::delivery::{Metadata, Note};
use crate::record::RecordId;

pub fn check(report: &mut Report, config: &Config, group_offsets: &GroupOffsets) -> Result<()> {
    report.ok(format!("connected to {}", config.kafka.brokers))?;
    for (topic, partitions) in group_offsets.by_topic() {
        report.ok(format!(
            "topic {topic} has {}",
            counted(partitions.len(), "partition")
        ))?;
    }
    for absent in group_offsets.absent_topics(config) {
        report.fail(format!("{absent}. Create it, or correct WEIR_TOPICS"))?;
    }
    for pattern in &config.topics.patterns {
        if !group_offsets
            .by_topic()
            .any(|(topic, _)| pattern.is_match(topic))
        {
            report.warn(format!("no topic matches {pattern} yet"))?;
        }
    }
    report.ok(format!(
        "group {:?} has offsets on {} of {}",
        config.kafka.group,
        group_offsets.commits.len(),
        counted(group_offsets.partitions.len(), "partition")
    ))?;
    for (partition, commit) in &group_offsets.commits {
        match ParsedCommit::of(commit).metadata {
            Metadata::Note(Note::Anchor(intent)) => report.warn(format!(
                "batch {} of {} is in flight. weir finishes it, or blocks if it is in doubt",
                intent.batch, partition.topic
            ))?,
            Metadata::Foreign => report.warn(format!(
                "{partition} was committed by another tool. weir goes on from its offset"
            ))?,
            Metadata::Unreadable(why) => report.fail(format!(
                "the commit metadata of {partition} {why}. Run the weir that wrote it, or reset \
                 the group's offset"
            ))?,
            Metadata::Empty | Metadata::Note(_) => {}
        }
        let (beginning, end) = (
            group_offsets.beginnings[partition],
            group_offsets.ends[partition],
        );
        let place = RecordId {
            partition: partition.clone(),
            offset: commit.offset,
        };
        if !(beginning..=end).contains(&place.offset) {
            let gap = format!(
                "{partition} is committed at offset {}, but now begins at {beginning} and ends \
                 at {end}",
                place.offset
            );
            if config.accepted_gaps.contains(&place) {
                report.warn(format!("{gap}, which WEIR_ACCEPT_GAP accepts"))?
            } else {
                report.fail(format!("{gap}. Go on with WEIR_ACCEPT_GAP={place}"))?
            }
        }
    }
    Ok(())
}
