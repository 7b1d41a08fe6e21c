//! A thread that keeps asking Kafka where the topics stand, whatever the main thread is doing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::Context;
use super::jobs::{Mailbox, Report};
use crate::delivery::Moment;
use crate::kafka::{Commit, Leaders, MetadataClient, Offsets};
use crate::record::Partition;

const INTERVAL: Duration = Duration::from_secs(1);

type Commits = BTreeMap<Partition, Commit>;

#[derive(Clone, Default)]
pub struct Survey {
    /// `committed` is no older than this.
    pub taken: Moment,
    /// All that there are.
    pub partitions: Leaders,
    pub committed: Offsets,
    /// As each leader last told them, like `ends`. So a gap stays one while its leader is away.
    pub beginnings: Offsets,
    pub ends: Offsets,
    /// When it did.
    pub answered: BTreeMap<Partition, Moment>,
    pub held_back: BTreeMap<Partition, HeldBack>,
}

/// An open transaction keeps the end below the high watermark.
#[derive(Clone, Copy)]
pub struct HeldBack {
    pub offsets: i64,
    /// Since when the end has been seen at its place.
    pub since: Moment,
}

/// What one broker says of the partitions that it leads.
struct Answer {
    /// Only metrics need these, so their failure spoils nothing else.
    watermarks: Result<Offsets>,
    beginnings: Offsets,
    ends: Offsets,
}

impl Survey {
    /// Also gives the whole commits, and the reason if some partitions have no end.
    pub fn first(context: &Context) -> Result<(Self, Commits, Result<()>)> {
        let mut survey = Self {
            partitions: context.metadata.leaders(&context.config.topics)?,
            ..Self::default()
        };
        let commits = survey.read_commits(context)?;
        let wholeness = survey.read_ends(context, None);
        Ok((survey, commits, wholeness))
    }

    pub fn topics(&self) -> BTreeSet<Arc<str>> {
        self.partitions.keys().map(|it| it.topic.clone()).collect()
    }

    fn read_commits(&mut self, context: &Context) -> Result<Commits> {
        let (taken, partitions) = (context.now(), self.partitions.keys().cloned());
        let commits = context.metadata.committed(&Vec::from_iter(partitions))?;
        let offsets = commits.iter().map(|(key, it)| (key.clone(), it.offset));
        (self.taken, self.committed) = (taken, offsets.collect());
        Ok(commits)
    }

    /// Each leader is asked apart, because one partition that cannot be reached fails a whole
    /// question. Gives the first failure.
    fn read_ends(&mut self, context: &Context, uncommitted: Option<&MetadataClient>) -> Result<()> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (partition, leader) in &self.partitions {
            by_leader
                .entry(*leader)
                .or_default()
                .push(partition.clone());
        }
        let ask = |leader: Option<i32>, partitions: Vec<Partition>| {
            leader.ok_or_else(|| anyhow!("{} has no leader", partitions[0]))?;
            // Read first, so that a record that arrives meanwhile does not seem held back.
            let watermarks = uncommitted.map(|it| it.ends(&partitions)).transpose();
            anyhow::Ok(Answer {
                watermarks: watermarks.map(Option::unwrap_or_default),
                beginnings: context.metadata.beginnings(&partitions)?,
                ends: context.metadata.ends(&partitions)?,
            })
        };
        let answers: Vec<_> = thread::scope(|scope| {
            let start = |(leader, partitions)| scope.spawn(move || ask(leader, partitions));
            let asking = Vec::from_iter(by_leader.into_iter().map(start));
            asking.into_iter().filter_map(|it| it.join().ok()).collect()
        });
        (self.beginnings).retain(|it, _| self.partitions.contains_key(it));
        self.ends.retain(|it, _| self.partitions.contains_key(it));
        self.answered.retain(|it, _| self.ends.contains_key(it));
        self.held_back.retain(|it, _| self.ends.contains_key(it));
        let mut wholeness = Ok(());
        for answer in answers {
            wholeness = wholeness.and(answer.and_then(|it| self.take(it, context.now())));
        }
        wholeness
    }

    fn take(&mut self, answer: Answer, now: Moment) -> Result<()> {
        self.beginnings.extend(answer.beginnings);
        for (partition, end) in answer.ends {
            let has_stayed = self.ends.insert(partition.clone(), end) == Some(end);
            let before = self.held_back.remove(&partition).filter(|_| has_stayed);
            let offsets = (answer.watermarks.iter()).find_map(|it| it.get(&partition));
            let offsets = offsets.map_or(0, |it| it - end);
            if offsets > 0 {
                let since = before.map_or(now, |it| it.since);
                (self.held_back).insert(partition.clone(), HeldBack { offsets, since });
            }
            self.answered.insert(partition, now);
        }
        answer.watermarks.map(drop)
    }

    pub fn lacks_leader(&self, partition: &Partition) -> bool {
        self.partitions.get(partition) == Some(&None)
    }

    /// Whether all that it says of the partition was asked for after this moment.
    pub fn is_newer_than(&self, partition: &Partition, moment: Moment) -> bool {
        (self.answered.get(partition)).is_some_and(|answered| moment < self.taken.min(*answered))
    }
}

pub fn keep_surveying(context: Arc<Context>, mut survey: Survey, mailbox: Mailbox) -> Result<()> {
    let uncommitted = MetadataClient::uncommitted(&context.config.kafka)?;
    let discovery = context.config.kafka.discovery();
    let mut listed = context.now();
    let mut failed = false;
    thread::spawn(move || {
        loop {
            thread::sleep(discovery.clamp(INTERVAL / 10, INTERVAL));
            // A deleted topic, or a new leader, fails the survey until the list is read again.
            if failed || context.now() >= listed + discovery {
                listed = context.now();
                if let Ok(found) = context.metadata.leaders(&context.config.topics) {
                    // A client learns of a new partition only when it lists the topics itself.
                    if failed || found != survey.partitions {
                        uncommitted.leaders(&context.config.topics).ok();
                    }
                    survey.partitions = found;
                    mailbox.send(Report::Topics(survey.topics()));
                }
            }
            let commits = survey.read_commits(&context);
            let wholeness = commits.and(survey.read_ends(&context, Some(&uncommitted)));
            failed = wholeness.is_err();
            mailbox.send(Report::Survey(survey.clone(), wholeness));
        }
    });
    Ok(())
}
