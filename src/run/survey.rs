//! A thread that keeps asking Kafka where the topics stand, whatever the main thread is doing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::Context;
use super::jobs::{Mailbox, Report};
use crate::delivery::Moment;
use crate::source::{Offsets, Partition};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Survey {
    /// From before the first request.
    pub taken: Moment,
    pub committed: Offsets,
    pub beginnings: Offsets,
    pub ends: Offsets,
}

impl Survey {
    pub fn take(context: &Context, partitions: &[Partition]) -> Result<Self> {
        let taken = context.now();
        let committed = context.cluster.committed(partitions)?;
        Ok(Self {
            taken,
            committed: committed
                .into_iter()
                .map(|(key, it)| (key, it.offset))
                .collect(),
            beginnings: context.cluster.beginnings(partitions)?,
            ends: context.cluster.ends(partitions)?,
        })
    }
}

pub fn topics_of<'a>(partitions: impl IntoIterator<Item = &'a Partition>) -> BTreeSet<Arc<str>> {
    partitions
        .into_iter()
        .map(|partition| partition.topic.clone())
        .collect()
}

pub fn keep_surveying(context: Arc<Context>, mut partitions: Vec<Partition>, mailbox: Mailbox) {
    let discovery = context.config.kafka.discovery();
    let mut listed = context.now();
    let mut failed = false;
    thread::spawn(move || {
        loop {
            thread::sleep(discovery.clamp(INTERVAL / 10, INTERVAL));
            // A deleted topic fails the survey until the list is read again.
            if failed || context.now() >= listed + discovery {
                listed = context.now();
                if let Ok(found) = context.cluster.partitions(&context.config.topics) {
                    mailbox.send(Report::Topics(topics_of(&found)));
                    partitions = found;
                }
            }
            let survey = Survey::take(&context, &partitions);
            failed = survey.is_err();
            mailbox.send(Report::Survey(survey));
        }
    });
}
