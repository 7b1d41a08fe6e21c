//! The main loop. It carries events and commands between its parts, and decides little itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::group::{Group, GroupEvent, Renewal};
use super::in_flight::InFlight;
use super::intake::Intake;
use super::offsets::{OffsetsEvent, OffsetsSnapshot};
use super::report::{Reporter, warn_if_compacted};
use super::start::Startup;
use super::stop_at_end::{StopAtEnd, ending_in_backfill};
use super::topic::Jump;
use super::topics::OwnedTopics;
use super::{Context, Ending};
use crate::backfill::{Backfill, BackfillCommand, TopicState};
use crate::batch::{SealReason, Sealed};
use crate::delivery::{
    self, Checkpoint, Command, CommitResult, CommittedOffset, Delivery, Event, InsertResult,
    Intent, Metadata, Moment, Note, Notice, Offer, Range, VERDICT_LIFE,
};
use crate::kafka::{CommitError, Offsets};
use crate::observe::{BatchTelemetry, BlockSource, Blocks, Reason, RetryKind};
use crate::position::{FilePosition, Position};
use crate::record::{Partition, RecordId};
use crate::task::Task;
use crate::write::{BatchContents, blank_intent};

/// How often timers are checked while records flow, and while none do.
const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(100);
/// This is below the 30 s that Kubernetes allows by default.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Pipeline {
    context: Arc<Context>,
    delivery: Delivery,
    group: Group,
    renewal: Renewal,
    intake: Intake,
    topics: OwnedTopics,
    in_flight: InFlight,
    backfill: Option<Backfill>,
    offsets: OffsetsSnapshot,
    offsets_watch: Task<OffsetsEvent>,
    /// Where `WEIR_START` points, for the partitions that have no commit yet.
    starts: Offsets,
    blocks: Blocks,
    reporter: Reporter,
    stop_at_end: Option<StopAtEnd>,
}

impl Pipeline {
    pub(super) fn new(context: Arc<Context>, startup: Startup) -> Result<Self> {
        let (config, metrics) = (&context.config, &context.shared.metrics);
        let telemetry = BatchTelemetry::new(&config.kafka, metrics.clone(), context.epoch);
        Ok(Self {
            delivery: Delivery::new(delivery::Settings {
                lease: config.lease(),
                verdict_life: VERDICT_LIFE,
                resolutions: config.resolutions.clone(),
            }),
            offsets_watch: startup.offsets.watch(context.clone())?,
            renewal: Renewal::new(config.kafka.auth.tls_generation()),
            group: Group::join(&config.kafka, startup.offsets.topics(), metrics.clone())?,
            intake: Intake::new(config)?,
            topics: OwnedTopics::new(config.clone(), metrics.clone()),
            in_flight: InFlight::new(context.epoch, telemetry),
            backfill: startup.backfill,
            stop_at_end: (config.stop_at_end).then(|| StopAtEnd::new(startup.offsets.ends.clone())),
            offsets: startup.offsets,
            starts: startup.starts,
            blocks: Blocks::default(),
            reporter: Reporter::default(),
            context,
        })
    }

    pub fn run(mut self) -> Result<Ending> {
        let ending = self.run_until_done();
        // No lease may outlive the place in the group.
        self.in_flight.clear();
        if let Some(backfill) = self.backfill {
            backfill.close(self.context.now());
        }
        self.group.leave();
        self.intake.abandon();
        ending
    }

    fn run_until_done(&mut self) -> Result<Ending> {
        let mut give_up_at = None;
        loop {
            self.poll_tasks()?;
            self.poll_group()?;
            self.run_commands()?;
            self.poll_backfill()?;
            self.pass_gaps_and_truncates();
            let next_seal = self.seal_due_batches();
            self.run_commands()?;
            self.seek_and_inspect()?;
            self.report();

            let now = self.context.now();
            if self.context.is_stopping() {
                if self.is_at_rest() {
                    return Ok(Ending::Done);
                }
                if now > *give_up_at.get_or_insert(now + STOP_TIMEOUT) {
                    tracing::warn!("stopping with a batch in flight; the next start finishes it");
                    return Ok(Ending::Done);
                }
            } else if let Some(ending) = self.poll_stop_at_end() {
                return Ok(ending);
            }

            let room = self.topics.room_for_batches(self.in_flight.bytes());
            let (topics, backfill) = (&mut self.topics, self.backfill.as_mut());
            if !(self.intake).read(&self.context, topics, backfill, room, now + BUSY_TICK) {
                let wake_at = next_seal.unwrap_or(Moment::MAX).min(now + IDLE_TICK);
                thread::park_timeout(wake_at.saturating_sub(self.context.now()));
            }
        }
    }

    /// Takes in the results of the background tasks.
    fn poll_tasks(&mut self) -> Result<()> {
        while let Some(event) = self.offsets_watch.poll() {
            self.handle_offsets(event)?;
        }
        while let Some(step) = self.in_flight.poll() {
            if let Some(blocked) = step.blocked {
                for owned in self
                    .delivery
                    .partitions()
                    .filter(|it| it.batch == Some(step.batch))
                {
                    (self.blocks).set(owned.partition, BlockSource::Batch, Some(blocked.clone()));
                }
            }
            self.tell_delivery(step.event);
            self.run_commands()?;
        }
        while let Some((topic, outcome)) =
            (self.topics).poll_inspection(&mut self.blocks, self.context.now())
        {
            self.in_flight
                .telemetry()
                .tables_used(&topic, outcome.tables);
            if let Some((intent, contents)) = outcome.ready {
                self.offer(topic, intent, contents);
                self.run_commands()?;
            }
        }
        Ok(())
    }

    fn handle_offsets(&mut self, event: OffsetsEvent) -> Result<()> {
        match event {
            OffsetsEvent::Topics(topics) => match &mut self.stop_at_end {
                Some(stop_at_end) => stop_at_end.retain_topics(&topics),
                None => self.group.subscribe(topics)?,
            },
            OffsetsEvent::Snapshot(offsets, completeness) => {
                // Should the commit vanish later, this start would skip a new topic's records.
                (self.starts).retain(|partition, _| !offsets.committed.contains_key(partition));
                let quiet = offsets.unmoved_ends(&self.offsets);
                (self.topics).rest_quiet_partitions(&offsets, quiet, self.context.now());
                for (_, topic) in self.topics.iter_mut() {
                    topic.check_gaps(&offsets, &mut self.blocks);
                }
                self.offsets = offsets;
                // The member or the reader may be refused while an older connection still works.
                let failure = completeness.err().map(|error| format!("{error:#}"));
                match failure.or_else(|| self.context.config.kafka.auth.failure()) {
                    Some(message) => self.kafka_failed(RetryKind::Survey, message),
                    None => self.reporter.kafka_answered(),
                }
            }
        }
        Ok(())
    }

    fn poll_group(&mut self) -> Result<()> {
        while let Some(event) =
            (self.group).poll(|it| self.delivery.is_in_flight(it), self.context.now())?
        {
            match event {
                GroupEvent::Assigned(partitions) => {
                    partitions.iter().for_each(|it| self.topics.add(&it.topic));
                    self.follow_topics();
                    self.tell_delivery(Event::Assigned(partitions));
                }
                GroupEvent::Revoked(partitions) => self.revoke(partitions)?,
                GroupEvent::Lost => self.revoke_all_and_rejoin()?,
            }
        }

        let config = self.context.config.clone();
        let generation = (!self.context.is_stopping()).then(|| config.kafka.auth.tls_generation());
        let is_in_flight = || {
            self.delivery
                .partitions()
                .any(|it| self.delivery.is_in_flight(it.partition))
        };
        if self
            .renewal
            .poll(generation, is_in_flight, self.context.now())
        {
            tracing::info!("joining the group again, with the new certificates");
            self.revoke_all_and_rejoin()?;
            self.intake.renew(&config)?;
        }
        Ok(())
    }

    fn revoke(&mut self, partitions: Vec<Partition>) -> Result<()> {
        self.tell_delivery(Event::Revoked(partitions));
        self.run_commands()?;
        self.forget_what_is_not_owned();
        Ok(())
    }

    fn revoke_all_and_rejoin(&mut self) -> Result<()> {
        let owned = self.delivery.partitions().map(|it| it.partition.clone());
        self.revoke(owned.collect())?;
        self.group.rejoin()
    }

    fn forget_what_is_not_owned(&mut self) {
        let owned = BTreeSet::from_iter(self.delivery.partitions().map(|it| it.partition));
        self.blocks.retain_owned(&owned);
        self.topics.retain_owned(&owned);
        (self.in_flight).retain_topics(|name| self.topics.get(name).is_some());
        (self.reporter).retain_owned(|partition| owned.contains(partition));
    }

    fn tell_delivery(&mut self, event: Event) {
        self.delivery.handle(event, self.context.now());
    }

    /// Carries out [`Delivery`]'s commands until it has no more.
    fn run_commands(&mut self) -> Result<()> {
        while let Some(command) = self.delivery.poll(self.context.now()) {
            self.context.shared.beat();
            match command {
                Command::Fetch(partitions) => {
                    let offsets = self.fetch_committed(&partitions);
                    if let Err(error) = &offsets {
                        self.kafka_failed(RetryKind::Offsets, format!("{error:#}"));
                    }
                    self.tell_delivery(Event::Fetched(offsets.ok()));
                }
                Command::Commit(checkpoints) => {
                    let result = self.commit(checkpoints);
                    self.tell_delivery(Event::Committed(result));
                }
                Command::Rejoin => {
                    self.forget_what_is_not_owned();
                    self.group.rejoin()?;
                }
                Command::Read(partition, offset) => self.read(&partition, offset),
                Command::Halt(partition) => {
                    if let Some(topic) = self.topics.get_mut(&partition.topic) {
                        topic.halt(partition.index);
                    }
                    self.intake.halt(partition);
                }
                Command::Rebuild(topic, intent) => {
                    self.in_flight.rebuild(&topic, &intent, |wants_evidence| {
                        let (topic, intent) = (topic.clone(), intent.clone());
                        (self.context).write(async move |writer| {
                            writer.rebuild(topic, &intent, wants_evidence).await
                        })
                    });
                }
                Command::Lease(batch, until) => self.in_flight.lease(batch, until),
                Command::Send {
                    batch,
                    table,
                    name,
                    token,
                } => {
                    let started = self.in_flight.send(batch, table, name, |insert, lease| {
                        (self.context)
                            .write(async move |writer| writer.send(&insert, &token, lease).await)
                    });
                    if started.is_none() {
                        self.tell_delivery(Event::Inserted(batch, InsertResult::Unknown));
                    }
                }
                Command::Release(batch) => self.in_flight.release(batch),
                Command::Notify(notice) => self.handle_notice(notice),
            }
        }
        Ok(())
    }

    fn fetch_committed(
        &mut self,
        partitions: &[Partition],
    ) -> Result<BTreeMap<Partition, CommittedOffset>> {
        let commits = self.group.committed(partitions)?;
        let mut offsets = (self.offsets).committed_offsets(
            &self.context.kafka,
            partitions,
            &commits,
            &self.starts,
        )?;
        if let Some(backfill) = &mut self.backfill {
            let first = Partition::new(backfill.topic().clone(), 0);
            let fetch_all = || {
                let known = self.offsets.leaders.keys();
                let others = known.filter(|it| it.topic == first.topic && it.index > 0);
                self.group
                    .committed(&Vec::from_iter([&first].into_iter().chain(others).cloned()))
            };
            backfill.translate_commits(&mut offsets, &commits, fetch_all, self.context.now())?;
        }
        Ok(offsets)
    }

    fn commit(&mut self, checkpoints: Vec<Checkpoint>) -> CommitResult {
        let announces = checkpoints
            .iter()
            .any(|it| matches!(it.note, Some(Note::Anchor(_))));
        let offsets = Vec::from_iter(checkpoints.into_iter().map(|checkpoint| {
            let (offset, metadata) = match &self.backfill {
                Some(backfill) if *backfill.topic() == checkpoint.partition.topic => {
                    backfill.commit_for(&checkpoint)
                }
                _ => (
                    checkpoint.offset,
                    Metadata::encode(checkpoint.note.as_ref()),
                ),
            };
            (checkpoint.partition, offset, metadata)
        }));
        let (result, message) = match self.group.commit(&offsets, announces) {
            Ok(()) => return CommitResult::Confirmed,
            Err(error @ CommitError::Failed(_)) => {
                (CommitResult::Failed, format!("a commit failed: {error}"))
            }
            Err(error @ CommitError::Unsettled(_)) => (
                CommitResult::Unsettled,
                format!("joining the group again after a commit failed: {error}"),
            ),
        };
        self.kafka_failed(RetryKind::Commit, message);
        result
    }

    fn kafka_failed(&mut self, kind: RetryKind, message: String) {
        (self.reporter).kafka_failed(&self.context.shared.metrics, kind, message);
    }

    /// Drops what was read of the partition, and reads it from `start`.
    fn read(&mut self, partition: &Partition, start: i64) {
        // A refusal stands until an insert succeeds, though its records are read again.
        self.blocks
            .end(&partition.topic, BlockSource::Batch, |index, blocked| {
                index == partition.index && blocked.reason != Reason::InsertRefused
            });
        let Some(topic) = self.topics.get_mut(&partition.topic) else {
            return;
        };
        let mut limit =
            (self.stop_at_end.as_ref()).map(|it| it.limit(partition, start, &self.offsets));
        if let Some(backfill) = self
            .backfill
            .as_mut()
            .filter(|it| *it.topic() == partition.topic)
        {
            let (position, now) = (Position::from_offset(start), self.context.now());
            let in_files =
                backfill.start_reading(partition.index, position, &self.offsets.beginnings, now);
            limit = in_files.map(FilePosition::offset).or(limit);
            if let Some(splits) = backfill.splits() {
                topic.follow_files(splits);
            }
        }
        topic.read(partition.index, start, limit);
    }

    fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Settled {
                topic,
                intent,
                outcome,
                recovered,
            } => {
                self.context.writer.settled(&intent);
                let Some(good_records) =
                    self.in_flight.settled(&topic, &intent, outcome, recovered)
                else {
                    return;
                };
                self.blocks.end(&topic, BlockSource::Batch, |index, _| {
                    intent.ranges.iter().any(|range| range.partition == index)
                });
                if let Some(topic) = self.topics.get_mut(&topic) {
                    topic.batcher_mut().delivered(&intent.ranges, good_records);
                }
            }
            Notice::Blocked(partitions, cause) => {
                for partition in partitions {
                    let end = self.offsets.ends.get(&partition).copied();
                    let blocked = self.in_flight.explain_block(&partition.topic, &cause, end);
                    self.blocks
                        .set(&partition, BlockSource::Batch, Some(blocked));
                }
            }
            Notice::ForeignMetadata(partition) => tracing::warn!(
                "{partition} was committed by another tool: its offset is used, and its metadata \
                 replaced"
            ),
        }
    }

    fn offer(&mut self, topic: Arc<str>, intent: Intent, contents: BatchContents) {
        self.in_flight.add(&topic, &intent, contents);
        self.tell_delivery(Event::Offered(Offer { topic, intent }));
    }

    /// Commits the end of each range as a batch with no rows, and reads on from there.
    fn jump(&mut self, topic: &Arc<str>, ranges: Vec<Range>, records: usize) {
        let contents = BatchContents {
            records,
            ..BatchContents::default()
        };
        self.offer(topic.clone(), blank_intent(ranges.clone()), contents);
        for range in ranges {
            self.read(&Partition::new(topic.clone(), range.partition), range.end);
        }
    }

    fn poll_backfill(&mut self) -> Result<()> {
        let Some(backfill) = &mut self.backfill else {
            return Ok(());
        };
        let name = backfill.topic().clone();
        let topic = self.topics.get(&name);
        let state = TopicState {
            owned: self
                .delivery
                .partitions()
                .filter(|it| it.partition.topic == name)
                .collect(),
            reading_files: topic.map_or_else(Vec::new, |it| it.batcher().reading_files()),
            is_free: topic.is_some_and(|it| it.waiting_batch().is_none())
                && !self.delivery.is_busy(&name),
            beginnings: &self.offsets.beginnings,
        };
        let commands = backfill.poll(&state, self.context.now())?;
        for owned in &state.owned {
            let blocked = backfill.blocked(owned, state.beginnings);
            self.blocks
                .set(owned.partition, BlockSource::Backfill, blocked);
        }
        for command in commands {
            match command {
                BackfillCommand::ReadUpTo(index, limit) => {
                    if let Some(topic) = self.topics.get_mut(&name) {
                        topic.batcher_mut().set_last(index, limit.offset());
                    }
                }
                BackfillCommand::Jump(ranges) => self.jump(&name, ranges, 0),
            }
        }
        Ok(())
    }

    fn pass_gaps_and_truncates(&mut self) {
        let (delivery, context, now) = (&self.delivery, &self.context, self.context.now());
        let mut jumps = Vec::new();
        for (name, topic) in self.topics.iter_mut() {
            let has_waiting_batch = topic.waiting_batch().is_some();
            let stands_at = |place: &RecordId| {
                let is_there = |owned: delivery::OwnedPartition| {
                    *owned.partition == place.partition
                        && owned.committed == Some(place.offset)
                        && owned.batch.is_none()
                };
                !has_waiting_batch && !delivery.is_busy(name) && delivery.partitions().any(is_there)
            };
            let jump = topic.pass_gap(&self.offsets, stands_at).or_else(|| {
                topic.poll_truncate(
                    stands_at,
                    &mut self.blocks,
                    now,
                    |place, plan, condition| {
                        context.write(async move |writer| {
                            writer.truncate(place, plan, &condition).await
                        })
                    },
                )
            });
            jumps.extend(jump.map(|jump| (name.clone(), jump)));
        }
        for (name, Jump { range, records }) in jumps {
            self.jump(&name, vec![range], records);
        }
    }

    /// Gives the moment at which the next batch is due.
    fn seal_due_batches(&mut self) -> Option<Moment> {
        let hurry = if self.context.is_stopping() {
            Some(SealReason::Stopping)
        } else {
            (self.topics.room_for_batches(self.in_flight.bytes()) == 0)
                .then_some(SealReason::Memory)
        };
        let is_free = |name: &str| {
            !self.delivery.is_busy(name)
                && !self.group.is_revoking(name)
                && !self.renewal.is_waiting()
        };
        let (in_flight, now) = (self.in_flight.count(), self.context.now());
        let (due, next) =
            (self.topics).due(hurry.is_some(), in_flight, is_free, &self.offsets, now);
        for name in due {
            let Some(mut sealed) = self.topics.get_mut(&name).and_then(|topic| topic.seal()) else {
                continue;
            };
            self.reporter.learn(&name, sealed.heads.iter().copied());
            if let Some(sealing) = sealed
                .sealing
                .as_mut()
                .filter(|it| it.reason == SealReason::Wait)
            {
                sealing.reason = hurry.unwrap_or(SealReason::Wait);
            }
            if sealed.row_count() > 0 || sealed.has_dead_letters() {
                self.inspect(&name, Some(sealed));
            } else {
                let contents = BatchContents::of(&sealed);
                self.offer(name, blank_intent(sealed.ranges), contents);
            }
        }
        next
    }

    fn seek_and_inspect(&mut self) -> Result<()> {
        let (is_shared, now) = (self.topics.iter().len() > 1, self.context.now());
        let (mut seeks, mut uninspected) = (Vec::new(), Vec::new());
        for (name, topic) in self.topics.iter_mut() {
            seeks.extend(topic.take_seeks(is_shared, &mut self.blocks, now));
            uninspected.extend(topic.needs_inspection(now).then(|| name.clone()));
        }
        for name in uninspected {
            self.inspect(&name, None);
        }
        self.intake.seek(seeks, self.backfill.as_mut())
    }

    fn inspect(&mut self, name: &str, sealed: Option<Sealed>) {
        if self.topics.make_room_for_plans(name) && sealed.is_none() {
            return;
        }
        if let Some(topic) = self.topics.get_mut(name) {
            topic.inspect(sealed, &self.offsets, self.context.now(), |request| {
                (self.context).write(async move |writer| writer.inspect(request).await)
            });
        }
    }

    /// Whether all that was read and can be stored is stored.
    fn is_at_rest(&self) -> bool {
        self.in_flight.count() == 0 && self.topics.are_at_rest()
    }

    fn poll_stop_at_end(&mut self) -> Option<Ending> {
        self.stop_at_end.as_ref()?;
        let is_retrying = self.topics.iter().any(|(_, it)| it.batcher().is_retrying());
        let is_at_rest = self.is_at_rest() && !is_retrying;
        let owned = Vec::from_iter(self.delivery.partitions());
        match self.backfill.as_ref().filter(|it| it.is_under_way()) {
            Some(backfill) if is_at_rest => ending_in_backfill(backfill, &owned, &self.blocks),
            Some(_) => None,
            None => {
                (self.stop_at_end.as_mut()?).poll(&owned, &self.offsets, &self.blocks, is_at_rest)
            }
        }
    }

    fn follow_topics(&mut self) {
        let names = self.topics.iter().map(|(name, _)| name);
        self.in_flight.telemetry().follow_topics(names);
    }

    fn report(&mut self) {
        let now = self.context.now();
        if !self.reporter.take_turn(now) {
            return;
        }
        self.context.shared.beat();
        self.intake.serve_logs();
        self.follow_topics();
        self.in_flight.close_lost_telemetry(&self.delivery);
        for (name, topic) in self.topics.iter_mut() {
            if topic.count_passed_records() {
                let warning = warn_if_compacted(self.context.clone(), name.clone());
                self.context.runtime.spawn(warning);
            }
        }

        let (context, backfill) = (&self.context, self.backfill.as_ref());
        let owned = Vec::from_iter(self.delivery.partitions());
        let places = owned.iter().map(|owned| (owned.partition, owned.committed));
        self.blocks.report(places, context.splits.get(), now);

        let mut status = context.blank_status();
        status.ready = self.group.is_joined();
        status.memory.used_bytes = self.topics.memory_used() + self.in_flight.bytes();
        status.history = backfill.and_then(Backfill::status);
        status.partitions = (self.reporter).partitions(
            context,
            &owned,
            &self.topics,
            &self.offsets,
            &self.blocks,
            backfill,
        );
        status.retrying = (self.topics.iter().find_map(|(_, topic)| topic.retrying()))
            .or(self.in_flight.retrying())
            .or(self.reporter.kafka_error())
            .cloned()
            .or_else(|| backfill?.retrying());
        context.shared.publish(status);
    }
}
