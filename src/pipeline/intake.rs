//! From the reader to an offer: filling the batchers, sealing them, and looking at their tables.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::batches::Load;
use super::driver::Pipeline;
use super::jobs::{Job, JobId, Looked, Report};
use super::ledger::Origin;
use super::survey::Survey;
use super::topic::Waiting;
use crate::batch::{SealReason, Sealed};
use crate::clickhouse::TargetError;
use crate::delivery::{METADATA_LIMIT, Metadata, Moment};
use crate::error::StepError;
use crate::kafka::Offsets;
use crate::observe::Reason;
use crate::record::Partition;
use crate::write::{Prepared, blank_intent};

/// Of batches being prepared or written at once.
const CONCURRENT_BATCHES: usize = 16;
/// Fewer quiet partitions cost the fetches of a backlog too little to be worth a rest.
const MIN_RESTING: usize = 16;
const SMALL_BATCH: usize = 256 << 10;
/// How long a full batcher may hold up the queue that all topics share.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);

impl Pipeline {
    /// Says whether there may be more to read at once.
    pub(super) fn read_until(&mut self, deadline: Moment) -> bool {
        let mut room = self.room_for_batches();
        let mut has_read = false;
        while room > 0 && !self.context.is_stopping() {
            let run = self.reader.run();
            let Some(first) = run.first() else {
                return false;
            };
            let (name, now) = (first.topic(), self.context.now());
            self.history.iter_mut().for_each(|it| it.heard_topic(now));
            let taken = self.topics.get_mut(name).map_or(run.len(), |topic| {
                let (before, was_awaiting) = (topic.batcher.bytes(), topic.batcher.awaits_tables());
                let items = run.iter().map(|message| message.item(name));
                let taken =
                    (topic.batcher).accept_with(&mut self.workers, first.partition(), items, now);
                // The look that it waits for is to start at once.
                has_read |= !was_awaiting && topic.batcher.awaits_tables();
                room = room.saturating_sub(topic.batcher.bytes().saturating_sub(before));
                taken
            });
            self.reader.consume(taken);
            has_read |= taken > 0;
            if taken == 0 || now >= deadline {
                break;
            }
        }
        has_read
    }

    /// Returns when the next batch is due.
    pub(super) fn tend_topics(&mut self) -> Result<Option<Moment>> {
        let now = self.context.now();
        self.tend_history(now);
        self.pass_gaps();
        self.start_truncates(now);
        let next_seal = self.seal_due_batches(now);
        self.obey()?;

        let is_shared = self.topics.len() > 1;
        let mut seeks: Vec<_> = self
            .halted
            .drain(..)
            .map(|partition| (partition, None))
            .collect();
        let mut unwatched = Vec::new();
        for (name, topic) in &mut self.topics {
            topic.full_since = (topic.batcher.is_full() || topic.batcher.awaits_tables())
                .then(|| topic.full_since.unwrap_or(now));
            let in_the_way =
                is_shared && topic.full_since.is_some_and(|it| now > it + QUEUE_TIMEOUT);
            let wanted = topic
                .batcher
                .take_seeks(!topic.paused && !in_the_way, now)
                .into_iter();
            seeks.extend(
                wanted.map(|(index, offset)| (Partition::new(name.clone(), index), offset)),
            );
            if topic.looking.is_none() && topic.needs_look(now) {
                unwatched.push(name.clone());
            }
        }
        for name in unwatched {
            self.look(name, None);
        }
        self.seek_history(&mut seeks);
        self.reader.seek(&seeks)?;
        Ok(next_seal)
    }

    /// While a backlog is read, partitions whose ends have not moved since the last survey are not
    /// fetched. The survey that finds a new end wakes its partition.
    pub(super) fn rest_quiet_partitions(&mut self, survey: &Survey) {
        let (ends, now) = (&survey.ends, self.context.now());
        let end_in = |ends: &Offsets, name: &Arc<str>, index| {
            ends.get(&Partition::new(name.clone(), index)).copied()
        };
        let mut quiet = ends.clone();
        quiet.retain(|partition, end| {
            let is_fresh = survey.answered.get(partition) > self.survey.answered.get(partition);
            is_fresh && self.survey.ends.get(partition) == Some(end)
        });
        let has_backlog = (self.topics.iter()).any(|(name, it)| {
            it.batcher
                .has_backlog(|index| end_in(ends, name, index), now)
        });
        if !has_backlog || quiet.len() < MIN_RESTING {
            quiet.clear();
        }
        for (name, topic) in &mut self.topics {
            topic.batcher.rest(|index| end_in(&quiet, name, index), now);
        }
    }

    fn seal_due_batches(&mut self, now: Moment) -> Option<Moment> {
        let hurry = match self.context.is_stopping() {
            true => Some(SealReason::Stopping),
            false => (self.room_for_batches() == 0).then_some(SealReason::Memory),
        };
        let mut due: Vec<_> = (self.topics.iter())
            .filter(|(name, topic)| {
                let is_occupied = topic.looking.is_some() || self.delivery.is_busy(name);
                let is_leaving = self.group.is_revoking(name) || self.renewal.is_waiting();
                !topic.paused && !is_occupied && !is_leaving
            })
            .filter_map(|(name, topic)| {
                let end_of = |index| {
                    self.survey
                        .ends
                        .get(&Partition::new(name.clone(), index))
                        .copied()
                };
                let due = if hurry.is_some() {
                    topic.batcher.opened()
                } else {
                    topic.batcher.due(end_of)
                };
                Some((due?, name.clone()))
            })
            .collect();
        due.sort();
        let waiting = self
            .topics
            .values()
            .filter(|topic| topic.waiting().is_some())
            .count();
        let free = CONCURRENT_BATCHES.saturating_sub(waiting + self.batches.len());
        let is_small = |name| self.topics[name].batcher.bytes() < SMALL_BATCH;
        let small_is_due = due.iter().any(|(at, name)| *at <= now && is_small(name));
        let (early, mut next) = (self.context.config.batch_limits.wait / 2, None);
        for (due, name) in due.into_iter().take(free) {
            let topic = self.topics.get_mut(&name)?;
            // Small batches that leave together share the queries of their looks.
            let comes_along =
                small_is_due && due <= now + early && topic.batcher.bytes() < SMALL_BATCH;
            if due > now && !comes_along {
                next = next.or(Some(due));
                continue;
            }
            let mut sealed = topic.batcher.seal(topic.intent_room());
            if let Some(sealed) = &mut sealed {
                self.reporter.learn(&name, sealed.heads.iter().copied());
                if let Some(it) =
                    (sealed.sealing.as_mut()).filter(|it| it.reason == SealReason::Wait)
                {
                    it.reason = hurry.unwrap_or(it.reason);
                }
            }
            match sealed {
                Some(sealed) if sealed.row_count() == 0 && !sealed.has_letters() => {
                    let load = Load {
                        duplicates: sealed.duplicates,
                        ..Load::of_records(sealed.records)
                    };
                    self.offer(name, blank_intent(sealed.ranges), load);
                }
                sealed => self.look(name, sealed),
            }
        }
        next
    }

    /// Plans may take a quarter of the memory for batches, and beyond that idle ones are dropped.
    /// What that frees stays with the threads that made them, so batches do not get it back.
    pub(super) fn room_for_batches(&self) -> usize {
        let (memory, plans) = (self.context.config.memory.batches, self.plan_bytes());
        (memory - self.most_plan_bytes.min(memory / 2)).saturating_sub(self.memory_used() - plans)
    }

    fn has_room_for_plans(&self) -> bool {
        self.plan_bytes() <= self.context.config.memory.batches / 4
    }

    fn look(&mut self, name: Arc<str>, sealed: Option<Sealed>) {
        let wants_plans = (self.topics.get(&name)).is_some_and(|it| it.batcher.awaits_tables());
        if wants_plans && !self.has_room_for_plans() {
            (self.topics.values_mut()).for_each(|topic| topic.batcher.forget_idle_tables());
        }
        let is_cramped = wants_plans && !self.has_room_for_plans();
        let Some(topic) = self.topics.get_mut(&name) else {
            return;
        };
        // Sealing the open slices will free their plans.
        if is_cramped && sealed.is_none() && !topic.paused && topic.batcher.opened().is_some() {
            return;
        }
        let waiting = sealed.as_ref().map(|sealed| Waiting {
            ranges: sealed.ranges.clone(),
            records: sealed.records,
            duplicates: sealed.duplicates,
            bytes: sealed.bytes,
            origin: Origin::of(sealed),
        });
        let has = |index| {
            self.survey
                .partitions
                .contains_key(&Partition::new(name.clone(), index))
        };
        topic.batcher.set_has_one_partition(has(0) && !has(1));
        let (request, seen) = (topic.next_look(name, sealed), self.context.now());
        let writer = self.context.writer.clone();
        let work = async move { (seen, writer.inspect(request).await) };
        let job = Job::spawn(&self.context, &self.mailbox, work, Report::Looked);
        topic.looking = Some((job, waiting));
    }

    pub(super) fn looked(&mut self, job: JobId, (seen, inspected): Looked) {
        let (targets, refusals, prepared) = match inspected {
            Ok(found) => (Ok(found.targets), found.refusals, found.prepared),
            Err(error) => (Err(error), BTreeMap::new(), None),
        };
        let now = self.context.now();
        let Some((name, topic, waiting)) = self.topics.iter_mut().find_map(|(name, topic)| {
            let (_, waiting) = topic.looking.take_if(|(running, _)| running.id() == job)?;
            Some((name.clone(), topic, waiting))
        }) else {
            return;
        };
        let mut ready = None;
        let mut batch_error = None;
        if let Some(waiting) = waiting {
            let (mut violations, mut suspects) = (BTreeMap::new(), None);
            let fit = |prepared| fit_for_kafka(prepared, topic.bookmark_bytes);
            match prepared.map(|prepared| prepared.and_then(fit)) {
                Some(Ok(Prepared::Ready(intent, inserts))) => {
                    let Waiting {
                        records,
                        duplicates,
                        bytes,
                        ..
                    } = waiting;
                    ready = Some((
                        intent,
                        Load {
                            inserts,
                            records,
                            duplicates,
                            bytes,
                            origin: waiting.origin,
                        },
                    ));
                }
                Some(Ok(Prepared::Rejected(found))) => violations = found,
                Some(Ok(Prepared::TooManyRows(rows))) => suspects = Some(rows),
                Some(Err(error)) => batch_error = Some(error),
                None => {}
            }
            match ready {
                Some(_) => topic.batch_error = None,
                None => topic.batcher.take_back(&waiting.ranges, violations),
            }
            if let Some(rows) = suspects {
                topic.batcher.narrow(rows / 2);
            }
        }
        let was_retrying = topic.retrying();
        let mut tables = Vec::new();
        match targets {
            Ok(targets) => {
                if let Some(error) = targets.values().find_map(|it| it.as_ref().err()) {
                    self.context
                        .count_retry(StepError::from(error.clone()).triage().label);
                }
                tables.extend(targets.keys().cloned());
                self.ledger.looked_at(&name, &tables);
                if topic.looked(targets, refusals, seen, now) {
                    self.holds.retain(|partition, hold| {
                        partition.topic != name
                            || hold.reason != Reason::InsertRefused
                            || !hold.settings.is_empty()
                    });
                }
            }
            Err(error) => topic.look_error = Some(error.into()),
        }
        if let Some(error) = topic.look_error.as_ref().or(batch_error.as_ref()) {
            self.context
                .count_retry(StepError::from(error.clone()).triage().label);
            topic.batch_error = batch_error.or(topic.batch_error.take());
            topic.pause(now);
            let message = topic.retrying();
            // One server's trouble reaches every topic, and the first stands for all.
            let is_news = |message: &String| {
                let alike =
                    (self.topics.values()).filter(|it| it.retrying().as_ref() == Some(message));
                Some(message) != was_retrying.as_ref() && alike.count() == 1
            };
            if let Some(message) = message.filter(is_news) {
                tracing::warn!("{name} waits, and weir keeps trying: {message}");
            }
        }
        self.most_plan_bytes = self.most_plan_bytes.max(self.plan_bytes());
        if let Some((intent, load)) = ready {
            for table in &tables {
                self.report_unknown_fields(&name, table);
            }
            self.offer(name, intent, load);
        }
    }
}

/// The broker would drop the anchor's note and keep the members'.
fn fit_for_kafka(prepared: Prepared, spare: usize) -> Result<Prepared, TargetError> {
    if let Prepared::Ready(intent, _) = &prepared
        && !Metadata::can_hold(intent, spare)
    {
        return Err(TargetError::unusable(
            format!(
                "its views and shards have more tables than the {METADATA_LIMIT} bytes of \
                 Kafka's commit metadata can describe"
            ),
            "Drop some views",
        ));
    }
    Ok(prepared)
}
