//! The rows of the batches in flight, and the jobs that rebuild and send them.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::driver::Pipeline;
use super::jobs::{Job, JobId, Report};
use super::ledger::Origin;
use crate::delivery::{BatchId, BatchOutcome, Event, InsertResult, Intent, Moment, Notice, Offer};
use crate::error::StepError;
use crate::observe::Blocked;
use crate::observe::messages;
use crate::record::Partition;
use crate::sql::TableName;
use crate::write::{InsertError, InsertOutcome, PreparedInsert, RebuiltBatch};

#[derive(Default)]
pub struct Load {
    pub inserts: Vec<PreparedInsert>,
    pub records: usize,
    pub duplicates: usize,
    pub bytes: usize,
    pub origin: Origin,
}

impl Load {
    /// Records that gave nothing to insert.
    pub fn of_records(records: usize) -> Self {
        Self {
            records,
            ..Self::default()
        }
    }
}

/// Dropping it ends its lease and cancels its job.
pub struct Batch {
    topic: Arc<str>,
    pub load: Load,
    /// Of a recovered batch, the insert that is to be sent next, as `WEIR_RESOLVE` names it.
    pending: Option<String>,
    lease: watch::Sender<Instant>,
    job: Option<Job>,
    /// The index in `inserts` of what is being sent.
    sending: usize,
    sent_at: Instant,
}

impl Pipeline {
    pub(super) fn offer(&mut self, topic: Arc<str>, intent: Intent, load: Load) {
        self.ledger.offered(&topic, &intent, &load);
        let batch = Batch {
            load,
            ..self.empty_batch(topic.clone())
        };
        self.batches.insert(intent.batch, batch);
        self.tell(Event::Offered(Offer { topic, intent }));
    }

    fn empty_batch(&self, topic: Arc<str>) -> Batch {
        Batch {
            topic,
            load: Load::default(),
            pending: None,
            lease: watch::Sender::new(self.context.epoch),
            job: None,
            sending: 0,
            sent_at: self.context.epoch,
        }
    }

    pub(super) fn rebuild(&mut self, topic: Arc<str>, intent: Intent) {
        let id = intent.batch;
        self.ledger.rebuilding(&topic, &intent);
        // Counting rows by their lineage scans the table, so it is done once.
        let known = self
            .topics
            .get(&topic)
            .is_some_and(|it| it.evidence.keys().any(|it| it.0 == id));
        if !known {
            tracing::info!("rebuilding batch {id} of {topic}, whose outcome is unknown");
        }
        let pending = intent
            .inserts
            .iter()
            .find(|it| !it.stored)
            .map(|it| it.name(id));
        let (writer, name) = (self.context.writer.clone(), topic.clone());
        let work = async move { writer.rebuild(name, &intent, !known).await };
        let batch = Batch {
            pending,
            job: Some(Job::spawn(
                &self.context,
                &self.mailbox,
                work,
                Report::Rebuilt,
            )),
            ..self.empty_batch(topic)
        };
        self.batches.insert(id, batch);
    }

    fn finish_job(&mut self, job: JobId) -> Option<(BatchId, &mut Batch)> {
        self.batches.iter_mut().find_map(|(id, batch)| {
            batch.job.take_if(|running| running.id() == job)?;
            Some((*id, batch))
        })
    }

    pub(super) fn rebuilt(&mut self, job: JobId, result: Result<RebuiltBatch, StepError>) {
        let Some((id, batch)) = self.finish_job(job) else {
            return;
        };
        let (name, pending) = (batch.topic.clone(), batch.pending.clone());
        let error = match result {
            Ok(found) => {
                batch.load = Load {
                    inserts: found.inserts,
                    records: found.records,
                    duplicates: found.duplicates,
                    bytes: found.bytes,
                    origin: Origin {
                        sealing: None,
                        heads: found.heads,
                    },
                };
                self.ledger.rebuilt(id, &self.batches[&id].load);
                if let Some(topic) = self.topics.get_mut(&name) {
                    let evidence = found.evidence.into_iter();
                    topic
                        .evidence
                        .extend(evidence.map(|(table, text)| ((id, table), text)));
                }
                return self.tell(Event::Rebuilt(id, Some(found.rebuilt)));
            }
            Err(error) => error,
        };
        let (triage, pending) = (error.triage(), pending.filter(|_| error.is_resolvable()));
        self.ledger.failed(id, triage.label);
        match triage.disposition.into_block() {
            Some(blocked) => self.hold_batch(id, &name, pending, blocked),
            None => self.set_back(&name, error.to_string()),
        }
        self.tell(Event::Rebuilt(id, None));
    }

    pub(super) fn lease(&mut self, id: BatchId, until: Moment) {
        if let Some(batch) = self.batches.get(&id) {
            batch.lease.send_replace(self.context.epoch + until);
        }
    }

    pub(super) fn send(&mut self, id: BatchId, table: &TableName, name: String, token: String) {
        let found = self.batches.get_mut(&id).and_then(|batch| {
            batch.sending = batch
                .load
                .inserts
                .iter()
                .position(|it| it.table() == table)?;
            Some(batch)
        });
        let Some(batch) = found else {
            return self.tell(Event::Inserted(id, InsertResult::Unknown));
        };
        if let Some(pending) = &mut batch.pending {
            *pending = name;
        }
        batch.sent_at = Instant::now();
        let insert = batch.load.inserts[batch.sending].clone();
        let (writer, lease) = (self.context.writer.clone(), batch.lease.subscribe());
        let work = async move { writer.send(&insert, &token, lease).await };
        batch.job = Some(Job::spawn(
            &self.context,
            &self.mailbox,
            work,
            Report::Inserted,
        ));
    }

    pub(super) fn inserted(&mut self, job: JobId, result: Result<InsertOutcome, InsertError>) {
        let Some((id, batch)) = self.finish_job(job) else {
            return;
        };
        let insert = &batch.load.inserts[batch.sending];
        let (name, table, pending) = (
            batch.topic.clone(),
            insert.table().clone(),
            batch.pending.clone(),
        );
        let failure = match result {
            Ok(resent @ (InsertOutcome::Stored | InsertOutcome::Repaired)) => {
                let (took, again) = (
                    batch.sent_at.elapsed(),
                    matches!(resent, InsertOutcome::Repaired),
                );
                self.ledger.inserted(id, &table, took, again);
                return self.tell(Event::Inserted(id, InsertResult::Stored));
            }
            Ok(InsertOutcome::Short(found)) => {
                let blocked = messages::swallowed(&table, found, insert.fingerprint().rows);
                self.hold_batch(id, &name, pending, blocked);
                return self.tell(Event::Inserted(id, InsertResult::Unknown));
            }
            Err(failure) => failure,
        };
        let outcome = match failure.wrote_nothing {
            true => InsertResult::NotWritten,
            false => InsertResult::Unknown,
        };
        let error = StepError::from(failure);
        let triage = error.triage();
        self.ledger.failed(id, triage.label);
        let blocked = triage.disposition.into_block();
        let refusals = self.topics.get_mut(&name).map_or(0, |topic| {
            topic.refusals = if blocked.is_none() {
                0
            } else {
                topic.refusals.saturating_add(1)
            };
            topic.refusals
        });
        // One refusal may only mean that the table changed a moment ago.
        match blocked.filter(|_| refusals > 1) {
            Some(blocked) => self.hold_batch(id, &name, pending, blocked),
            None => self.set_back(&name, error.to_string()),
        }
        self.tell(Event::Inserted(id, outcome));
    }

    fn set_back(&mut self, name: &str, message: String) {
        if let Some(topic) = self.topics.get_mut(name) {
            tracing::warn!("{name} waits, and weir keeps trying: {message}");
            topic.setback = Some(message);
        }
    }

    fn hold_batch(&mut self, id: BatchId, name: &str, pending: Option<String>, blocked: Blocked) {
        let blocked = match pending {
            Some(insert) => messages::holding(&insert, blocked),
            None => blocked,
        };
        let members = self
            .delivery
            .partitions()
            .filter(|owned| owned.batch == Some(id));
        self.holds
            .extend(members.map(|owned| (owned.partition.clone(), blocked.clone())));
        if let Some(topic) = self.topics.get_mut(name) {
            topic.setback = None;
        }
    }

    pub(super) fn release(&mut self, id: BatchId) {
        let load = self.batches.remove(&id).map(|batch| batch.load);
        self.released_records = load.map_or(0, |it| it.records);
    }

    pub(super) fn notice(&mut self, notice: Notice) {
        if let Notice::Settled { intent, .. } = &notice {
            self.context.writer.settled(intent);
        }
        match notice {
            Notice::Settled {
                topic,
                intent,
                outcome: BatchOutcome::Done,
                recovered,
            } => {
                self.stored(&topic, &intent, recovered);
            }
            Notice::Settled { topic, intent, .. } => {
                self.ledger.withdrawn(intent.batch);
                tracing::info!(
                    "batch {} of {topic} is withdrawn, and its records are read again",
                    intent.batch
                );
            }
            Notice::Blocked(partitions, hold) => {
                for partition in partitions {
                    let Some(topic) = self.topics.get_mut(&partition.topic) else {
                        continue;
                    };
                    topic.setback = None;
                    let evidence =
                        |id, table: &TableName| topic.evidence.get(&(id, table.clone())).cloned();
                    let blocked =
                        messages::held(&hold, self.survey.ends.get(&partition).copied(), evidence);
                    self.holds.insert(partition, blocked);
                }
            }
            Notice::ForeignMetadata(partition) => tracing::warn!(
                "{partition} was committed by another tool: its offset is used, and its metadata replaced"
            ),
        }
    }

    fn stored(&mut self, name: &Arc<str>, intent: &Intent, recovered: bool) {
        self.ledger.stored(name, intent, recovered);
        let letters: usize = intent
            .ranges
            .iter()
            .map(|range| range.dead_letters.len())
            .sum();
        for insert in &intent.inserts {
            let (table, rows) = (&insert.table, insert.fingerprint.rows);
            let partitions = intent.ranges.len();
            tracing::debug!(
                "batch {} stored {rows} rows in {table}, from {partitions} partitions",
                intent.batch
            );
        }
        if let (Some(insert), true) = (intent.inserts.last(), letters > 0) {
            tracing::warn!("set {letters} records of {name} aside in {}", insert.table);
        }
        if recovered {
            tracing::info!("batch {} of {name} is finished", intent.batch);
        }
        for range in &intent.ranges {
            self.holds
                .remove(&Partition::new(name.clone(), range.partition));
        }
        if let Some(topic) = self.topics.get_mut(name) {
            topic.batcher.delivered(
                &intent.ranges,
                self.released_records.saturating_sub(letters),
            );
            topic
                .evidence
                .retain(|(batch, _), _| *batch != intent.batch);
            if !intent.inserts.is_empty() {
                (topic.setback, topic.refusals) = (None, 0);
            }
        }
    }
}
