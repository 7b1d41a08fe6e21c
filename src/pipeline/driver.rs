//! The main loop, and the carrying out of [`Delivery`]'s commands.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::batches::Batch;
use super::goal::Goal;
use super::group::Group;
use super::history::History;
use super::jobs::{Mailbox, Report};
use super::ledger::Ledger;
use super::renewal::Renewal;
use super::report::Reporter;
use super::start::Beginning;
use super::survey::{Survey, keep_surveying};
use super::topic::Topic;
use super::{Context, Ending};
use crate::batch::Workers;
use crate::config::Config;
use crate::delivery::{BatchId, Command, Delivery, Event, Moment, Settings, VERDICT_LIFE};
use crate::kafka::{Offsets, Reader};
use crate::observe::{Blocked, Reason, RetryKind};
use crate::record::Partition;

/// How often timers are checked while records flow, and while none do.
const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(100);
/// Below the 30 s that Kubernetes allows by default.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Pipeline {
    pub(super) context: Arc<Context>,
    pub(super) delivery: Delivery,
    pub(super) group: Group,
    pub(super) reader: Reader,
    pub(super) renewal: Renewal,
    pub(super) workers: Workers,
    /// Those of which this process owns a partition.
    pub(super) topics: BTreeMap<Arc<str>, Topic>,
    pub(super) batches: BTreeMap<BatchId, Batch>,
    /// The records of the batch last released, for its batcher if it turns out to be stored.
    pub(super) released_records: usize,
    /// The most that plans have ever taken.
    pub(super) most_plan_bytes: usize,
    /// Stops that come from a batch or from the commit metadata, without their place.
    pub(super) holds: BTreeMap<Partition, Blocked>,
    /// Partitions that the reader has yet to be told to stop reading.
    pub(super) halted: Vec<Partition>,
    pub(super) survey: Survey,
    pub(super) starts: Offsets,
    pub(super) goal: Option<Goal>,
    pub(super) history: Option<History>,
    pub(super) reporter: Reporter,
    pub(super) ledger: Ledger,
    pub(super) mailbox: Mailbox,
    reports: mpsc::Receiver<Report>,
}

impl Pipeline {
    pub(super) fn new(
        context: Arc<Context>,
        Beginning {
            survey,
            starts,
            history,
        }: Beginning,
    ) -> Result<Self> {
        let config = &context.config;
        let (mailbox, reports) = Mailbox::new();
        let delivery = Delivery::new(Settings {
            lease: config.lease(),
            verdict_life: VERDICT_LIFE,
            resolutions: config.resolutions.clone(),
        });
        keep_surveying(context.clone(), survey.clone(), mailbox.clone())?;
        let workers = Workers::new(config.workers);
        Ok(Self {
            delivery,
            renewal: Renewal::new(&config.kafka),
            group: Group::join(&config.kafka, survey.topics())?,
            reader: Self::new_reader(config, &workers)?,
            workers,
            topics: BTreeMap::new(),
            batches: BTreeMap::new(),
            released_records: 0,
            most_plan_bytes: 0,
            holds: BTreeMap::new(),
            halted: Vec::new(),
            goal: config.stop_at_end.then(|| Goal::new(survey.ends.clone())),
            reporter: Reporter::new(config.stop_at_end),
            ledger: Ledger::new(context.clone()),
            survey,
            starts,
            history,
            mailbox,
            reports,
            context,
        })
    }

    pub(super) fn new_reader(config: &Config, workers: &Workers) -> Result<Reader> {
        let prefetch_bytes = workers.prefetch_bytes().min(config.memory.reader / 16);
        Ok(Reader::new(&config.kafka, config.memory.reader)?.with_prefetch_bytes(prefetch_bytes))
    }

    pub fn run(mut self) -> Result<Ending> {
        let ending = self.turn_until_done();
        // No lease may outlive the place in the group.
        self.batches.clear();
        self.close_history();
        self.group.leave();
        // Closing it would wait for a broker that may be away, and the process is about to end.
        std::mem::forget(self.reader);
        ending
    }

    fn turn_until_done(&mut self) -> Result<Ending> {
        let mut give_up_at = None;
        loop {
            while let Ok(report) = self.reports.try_recv() {
                self.take_report(report)?;
                self.obey()?;
            }
            self.follow_group()?;
            self.renew_clients()?;
            self.obey()?;
            let next_seal = self.tend_topics()?;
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
            } else if let Some(ending) = self.ending_at_goal() {
                return Ok(ending);
            }
            let wake_at = next_seal.unwrap_or(Moment::MAX).min(now + IDLE_TICK);
            if !(self.read_history(now + BUSY_TICK) | self.read_until(now + BUSY_TICK)) {
                thread::park_timeout(wake_at.saturating_sub(self.context.now()));
            }
        }
    }

    fn take_report(&mut self, report: Report) -> Result<()> {
        match report {
            Report::Topics(topics) => match &mut self.goal {
                Some(goal) => goal.keep_topics(&topics),
                None => self.group.subscribe(topics)?,
            },
            Report::Survey(survey, wholeness) => {
                // Should the offset vanish later, this start would skip a new topic's records.
                self.starts
                    .retain(|partition, _| !survey.committed.contains_key(partition));
                self.rest_quiet_partitions(&survey);
                self.survey = survey;
                // The member or the reader may be refused while the survey's connection lasts.
                let failure = wholeness.err().map(|error| format!("{error:#}"));
                match failure.or_else(|| self.context.config.kafka.auth.failure()) {
                    Some(message) => self.kafka_failed(RetryKind::Survey, message),
                    None => self.reporter.kafka_error = None,
                }
            }
            Report::Looked(job, looked) => self.looked(job, looked),
            Report::Rebuilt(job, result) => self.rebuilt(job, result),
            Report::Inserted(job, result) => self.inserted(job, result),
            Report::Truncated(job, result) => self.truncated(job, result),
            Report::History(news) => self.take_history_news(news)?,
        }
        Ok(())
    }

    pub(super) fn tell(&mut self, event: Event) {
        self.delivery.handle(event, self.context.now());
    }

    pub(super) fn obey(&mut self) -> Result<()> {
        while let Some(command) = self.delivery.poll(self.context.now()) {
            self.context.shared.beat();
            match command {
                Command::Fetch(partitions) => self.fetch(&partitions),
                Command::Commit(checkpoints) => self.commit(checkpoints),
                Command::Rejoin => self.rejoin()?,
                Command::Read(partition, offset) => self.read(partition, offset),
                Command::Halt(partition) => self.halt(partition),
                Command::Rebuild(topic, intent) => self.rebuild(topic, intent),
                Command::Lease(batch, until) => self.lease(batch, until),
                Command::Send {
                    batch,
                    table,
                    name,
                    token,
                } => self.send(batch, &table, name, token),
                Command::Release(batch) => self.release(batch),
                Command::Notify(notice) => self.notice(notice),
            }
        }
        Ok(())
    }

    pub(super) fn read(&mut self, partition: Partition, offset: i64) {
        // A refusal stands until an insert succeeds, though its records are read again.
        if self
            .holds
            .get(&partition)
            .is_some_and(|it| it.reason != Reason::InsertRefused)
        {
            self.holds.remove(&partition);
        }
        // A commit past the end is read from, so that the gap shows.
        let is_past_end = self
            .survey
            .ends
            .get(&partition)
            .is_some_and(|end| offset > *end);
        let last = self.goal.as_ref().map(|goal| goal.end_of(&partition));
        let last = last.map(|last| if is_past_end { offset + 1 } else { last });
        let last = self.enter_history(&partition, offset).or(last);
        if let Some(topic) = self.topics.get_mut(&partition.topic) {
            topic.cancel_batch_with(partition.index);
            topic.batcher.read(partition.index, offset, last);
        }
    }

    fn halt(&mut self, partition: Partition) {
        if let Some(topic) = self.topics.get_mut(&partition.topic) {
            topic.cancel_batch_with(partition.index);
            topic.batcher.halt(partition.index);
        }
        self.halted.push(partition);
    }

    pub(super) fn memory_used(&self) -> usize {
        let open = |topic: &Topic| topic.batcher.bytes() + topic.waiting().map_or(0, |it| it.bytes);
        let in_flight = self.batches.values().map(|batch| batch.load.bytes);
        self.topics
            .values()
            .map(open)
            .chain(in_flight)
            .sum::<usize>()
            + self.plan_bytes()
    }

    pub(super) fn plan_bytes(&self) -> usize {
        self.topics.values().map(|it| it.batcher.plan_bytes()).sum()
    }

    /// Whether all that was read and can be stored is stored.
    pub(super) fn is_at_rest(&self) -> bool {
        let rests = |topic: &Topic| {
            topic.waiting().is_none() && (topic.paused || topic.batcher.opened().is_none())
        };
        self.batches.is_empty() && self.topics.values().all(rests)
    }
}
