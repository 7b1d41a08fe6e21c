//! Between the consumer group and [`Delivery`](crate::delivery::Delivery).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::driver::Pipeline;
use super::topic::Topic;
use crate::delivery::{Checkpoint, CommitResult, CommittedOffset, Event, Metadata, Moment, Note};
use crate::kafka::{Commit, CommitError, Kafka, Member, Rebalance};
use crate::observe::RetryKind;
use crate::record::Partition;

/// How long the group is kept waiting, so that a batch need not be finished by the next owner.
pub(super) const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Group {
    member: Member,
    topics: BTreeSet<Arc<str>>,
    has_assignment: bool,
    handover: Option<Handover>,
}

/// Partitions that the group has asked for. Kafka takes them back all at once.
struct Handover {
    partitions: Vec<Partition>,
    /// Those that a batch in flight still needs. The others are no longer read.
    awaited: Vec<Partition>,
    deadline: Moment,
}

impl Group {
    pub fn join(kafka: &Kafka, topics: BTreeSet<Arc<str>>) -> Result<Self> {
        let mut group = Self {
            member: Member::new(kafka)?,
            topics: BTreeSet::new(),
            has_assignment: false,
            handover: None,
        };
        group.subscribe(topics)?;
        Ok(group)
    }

    pub fn subscribe(&mut self, topics: BTreeSet<Arc<str>>) -> Result<()> {
        if topics != self.topics {
            self.member
                .subscribe(&Vec::from_iter(topics.iter().map(|topic| &**topic)))?;
            self.topics = topics;
        }
        Ok(())
    }

    pub fn committed(&self, partitions: &[Partition]) -> Result<BTreeMap<Partition, Commit>> {
        self.member.committed(partitions)
    }

    pub fn is_joined(&self) -> bool {
        self.has_assignment || self.topics.is_empty()
    }

    /// Whether a new batch of the topic could take in a partition that is leaving.
    pub fn is_revoking(&self, topic: &str) -> bool {
        let mut partitions = self.handover.iter().flat_map(|it| &it.awaited);
        partitions.any(|partition| *partition.topic == *topic)
    }

    pub fn leave(self) {
        let (leaving, asked) = (self.member.leave(), Instant::now());
        while !leaving.is_finished() && asked.elapsed() < LEAVE_TIMEOUT {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Pipeline {
    pub(super) fn follow_group(&mut self) -> Result<()> {
        for rebalance in self.group.member.poll()? {
            self.context.shared.metrics.rebalances.inc();
            match rebalance {
                Rebalance::Assigned(partitions) => self.take_on(partitions),
                Rebalance::Revoking(partitions) => {
                    self.group.handover = Some(Handover {
                        awaited: partitions.clone(),
                        partitions,
                        deadline: self.context.now() + HANDOVER_TIMEOUT,
                    });
                }
                Rebalance::Lost => {
                    tracing::warn!("the group has replaced this process, which joins it again");
                    return self.give_up_all();
                }
            }
        }
        self.hand_over()
    }

    /// Stops reading each partition as soon as it can, so that the rest of its topic goes on.
    fn hand_over(&mut self) -> Result<()> {
        let Some(handover) = &mut self.group.handover else {
            return Ok(());
        };
        let is_late = self.context.now() >= handover.deadline;
        let may_go = |it: &mut Partition| is_late || !self.delivery.is_in_flight(it);
        let idle: Vec<_> = handover.awaited.extract_if(.., may_go).collect();
        if !idle.is_empty() {
            tracing::info!("giving up {}", list(&idle));
            self.tell(Event::Revoked(idle));
            self.obey()?;
            self.forget_what_is_not_owned();
        }
        let is_over = |it: &mut Handover| it.awaited.is_empty();
        if let Some(Handover { partitions, .. }) = self.group.handover.take_if(is_over)
            && let Err(error) = self.group.member.release(&partitions)
        {
            tracing::warn!("{error:#}; joining the group again");
            return self.give_up_all();
        }
        Ok(())
    }

    fn take_on(&mut self, partitions: Vec<Partition>) {
        self.group.has_assignment = true;
        if !partitions.is_empty() {
            tracing::info!("taking on {}", list(&partitions));
        }
        for Partition { topic, .. } in &partitions {
            let new = || Topic::new(&self.context.config, topic, &self.context.dedup_memory);
            self.topics.entry(topic.clone()).or_insert_with(new);
        }
        self.ledger.follow_topics(&self.topics);
        self.tell(Event::Assigned(partitions));
    }

    pub(super) fn give_up_all(&mut self) -> Result<()> {
        let owned = self
            .delivery
            .partitions()
            .map(|it| it.partition.clone())
            .collect();
        self.tell(Event::Revoked(owned));
        self.obey()?;
        self.rejoin()
    }

    /// Call once every partition is revoked.
    pub(super) fn rejoin(&mut self) -> Result<()> {
        self.forget_what_is_not_owned();
        let new = Group::join(&self.context.config.kafka, self.group.topics.clone())?;
        std::mem::replace(&mut self.group, new).member.leave();
        Ok(())
    }

    fn forget_what_is_not_owned(&mut self) {
        let owned: BTreeSet<_> = self.delivery.partitions().map(|it| it.partition).collect();
        let topics: BTreeSet<_> = owned.iter().map(|partition| &partition.topic).collect();
        self.holds.retain(|partition, _| owned.contains(partition));
        self.topics.retain(|topic, _| topics.contains(topic));
        (self.reporter.lags).retain(|partition| owned.contains(partition));
    }

    pub(super) fn fetch(&mut self, partitions: &[Partition]) {
        let commits = self.timed("confirm", || self.group.committed(partitions));
        let positions = commits.and_then(|commits| {
            let mut positions = self.positions(partitions, &commits)?;
            self.add_history_positions(&commits, &mut positions)?;
            Ok(positions)
        });
        if let Err(error) = &positions {
            self.kafka_failed(RetryKind::Offsets, format!("{error:#}"));
        }
        self.tell(Event::Fetched(positions.ok()));
    }

    fn timed<T>(&self, step: &str, request: impl FnOnce() -> T) -> T {
        let asked = self.context.now();
        let answer = request();
        let seconds = self.context.now().saturating_sub(asked).as_secs_f64();
        let metrics = &self.context.shared.metrics;
        (metrics.commit_seconds.with_label_values(&[step])).inc_by(seconds);
        (metrics.commit_duration.with_label_values(&[step])).observe(seconds);
        answer
    }

    fn positions(
        &self,
        partitions: &[Partition],
        commits: &BTreeMap<Partition, Commit>,
    ) -> Result<BTreeMap<Partition, CommittedOffset>> {
        let unset: Vec<_> = partitions
            .iter()
            // One with no leader would fail the question for all. Left out, it backs off alone.
            .filter(|it| !commits.contains_key(it) && !self.survey.lacks_leader(it))
            .cloned()
            .collect();
        let starts =
            self.context
                .metadata
                .beginnings(&unset)?
                .into_iter()
                .map(|(partition, first)| {
                    let start = self.starts.get(&partition).copied().unwrap_or(first);
                    (partition, CommittedOffset::Unset { start })
                });
        let set = commits.iter().map(|(partition, commit)| {
            let (offset, metadata) = (commit.offset, Metadata::decode(&commit.metadata));
            (partition.clone(), CommittedOffset::Set { offset, metadata })
        });
        Ok(set.chain(starts).collect())
    }

    pub(super) fn commit(&mut self, checkpoints: Vec<Checkpoint>) {
        let announces = |it: &Checkpoint| matches!(it.note, Some(Note::Anchor(_)));
        let step = match checkpoints.iter().any(announces) {
            true => "announce",
            false => "settle",
        };
        let offsets = Vec::from_iter(checkpoints.into_iter().map(|it| self.commit_for(it)));
        let result = match self.timed(step, || self.group.member.commit(&offsets)) {
            Ok(()) => CommitResult::Confirmed,
            Err(error @ CommitError::Failed(_)) => {
                self.kafka_failed(RetryKind::Commit, format!("a commit failed: {error}"));
                CommitResult::Failed
            }
            Err(error @ CommitError::Unsettled(_)) => {
                self.kafka_failed(
                    RetryKind::Commit,
                    format!("joining the group again after a commit failed: {error}"),
                );
                CommitResult::Unsettled
            }
        };
        self.tell(Event::Committed(result));
    }
}

fn list(partitions: &[Partition]) -> String {
    const SHOWN: usize = 12;
    let names: Vec<_> = partitions
        .iter()
        .take(SHOWN)
        .map(ToString::to_string)
        .collect();
    match partitions.len() {
        0 => "no partitions".into(),
        count if count > SHOWN => format!("{} and {} more", names.join(", "), count - SHOWN),
        _ => names.join(", "),
    }
}
