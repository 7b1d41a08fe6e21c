//! The operator's commands. None joins the group, and none waits for a server that is away.

mod backfill;
mod check;
mod completions;
mod ddl;
mod dead_letters;
mod import;
mod output;
mod redrive;
mod status;
mod verify;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

pub use check::check;
pub use completions::completions;
pub use ddl::ddl;
pub use import::import;
pub use redrive::redrive;
pub use status::{health, idle, status};
pub use verify::verify;

use crate::config::Config;
use crate::kafka::{Commit, MetadataClient, Offsets};
use crate::record::Partition;

/// How a command has ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Fine,
    /// Something is left for an operator to decide.
    Blocked,
    Faulty,
}

/// Where the group and its topics stand.
struct Positions {
    partitions: Vec<Partition>,
    commits: BTreeMap<Partition, Commit>,
    beginnings: Offsets,
    ends: Offsets,
}

impl Positions {
    /// The ends are read last, so that a running weir's commits are never past them.
    fn read(metadata: &MetadataClient, config: &Config) -> Result<Self> {
        let read = || -> Result<Self> {
            let partitions = metadata.partitions(&config.topics)?;
            Ok(Self {
                commits: metadata.committed(&partitions)?,
                beginnings: metadata.beginnings(&partitions)?,
                ends: metadata.ends(&partitions)?,
                partitions,
            })
        };
        read().with_context(|| kafka_failure(config))
    }

    fn by_topic(&self) -> impl Iterator<Item = (&str, &[Partition])> {
        let topics = self
            .partitions
            .chunk_by(|one, next| one.topic == next.topic);
        topics.map(|partitions| (&*partitions[0].topic, partitions))
    }

    /// One sentence for each name in `WEIR_TOPICS` that Kafka does not list.
    fn absent_topics(&self, config: &Config) -> Vec<String> {
        let names = config.topics.names.iter();
        names
            .filter(|name| !self.by_topic().any(|(topic, _)| topic == *name))
            .map(|name| format!("topic {name} does not exist, or this user cannot see it"))
            .collect()
    }
}

fn kafka_failure(config: &Config) -> String {
    format!("Kafka at {} (WEIR_KAFKA_BROKERS)", config.kafka.brokers)
}
