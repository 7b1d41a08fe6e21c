//! The one place from which a stop reaches the log, the status and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::Context;
use super::driver::Pipeline;
use super::lag::{Lags, Probe};
use crate::batch::{Head, Stop, Stopped};
use crate::delivery::{Moment, OwnedPartition};
use crate::format::Passed;
use crate::kafka::is_compacted;
use crate::observe::{
    Blocked, BlockedStatus, PartitionStatus, Progress, Reason, RetryKind, RetryLabel, System,
    messages,
};
use crate::process::route::LOST_TOMBSTONES;
use crate::record::{Partition, is_position};
use crate::sql::TableName;

const INTERVAL: Duration = Duration::from_millis(50);
/// A lasting stop is logged again this often, so that it is in the log that someone opens.
const REMINDER: Duration = Duration::from_secs(300);

pub struct Reporter {
    /// Until Kafka next answers a survey.
    pub kafka_error: Option<String>,
    /// What was last logged of each blocked partition, and when.
    blocked: BTreeMap<Partition, (BlockedStatus, Moment)>,
    /// Fetch errors, which recur while the partition stays at this offset.
    unreadable: BTreeMap<Partition, Unreadable>,
    pub lags: Lags,
    pub probe: Probe,
    progress: Option<Progress>,
    next: Moment,
}

struct Unreadable {
    offset: i64,
    error: String,
    first: Moment,
    last: Moment,
}

impl Reporter {
    pub fn new(shows_progress: bool) -> Self {
        Self {
            kafka_error: None,
            blocked: BTreeMap::new(),
            unreadable: BTreeMap::new(),
            lags: Lags::default(),
            probe: Probe::default(),
            progress: shows_progress.then(|| Progress::new(0)),
            next: Moment::ZERO,
        }
    }

    pub fn blocked(&self, partition: &Partition) -> Option<&BlockedStatus> {
        self.blocked.get(partition).map(|(blocked, _)| blocked)
    }

    pub fn learn(&mut self, topic: &Arc<str>, heads: impl Iterator<Item = Head>) {
        for head in heads {
            let partition = Partition::new(topic.clone(), head.partition);
            (self.lags).learn(partition, head, jiff::Timestamp::now().as_millisecond());
        }
    }

    pub fn show_remaining(&self, offsets: u64) {
        self.progress
            .iter()
            .for_each(|progress| progress.set_remaining(offsets));
    }

    /// A fetch error counts as a stop once it has come back for a while at one offset.
    fn fetch_failed(&mut self, partition: &Partition, stopped: &Stopped, error: &str) {
        let known = self
            .unreadable
            .get(partition)
            .filter(|it| it.offset == stopped.offset);
        if known.is_none() {
            tracing::warn!(
                "cannot read {partition}, and will keep trying: {}",
                error.escape_debug()
            );
        }
        let unreadable = Unreadable {
            offset: stopped.offset,
            error: error.to_owned(),
            first: known.map_or(stopped.since, |it| it.first),
            last: stopped.since,
        };
        self.unreadable.insert(partition.clone(), unreadable);
    }

    fn lasting_fetch_errors(&mut self, now: Moment) -> impl Iterator<Item = (Partition, Blocked)> {
        const SPAN: Duration = Duration::from_secs(10);
        self.unreadable.retain(|_, it| now < it.last + SPAN);
        let lasting = self
            .unreadable
            .iter()
            .filter(|(_, it)| it.last > it.first + SPAN);
        lasting
            .map(|(partition, it)| (partition.clone(), messages::unreadable_partition(&it.error)))
    }

    fn log_changes(&mut self, partitions: &[(Partition, Option<BlockedStatus>)], now: Moment) {
        let mut before = std::mem::take(&mut self.blocked);
        // Of partitions that one cause has just blocked, the first stands for all.
        let mut last_cause = None;
        // A refused login blocks every topic, each as its first record comes.
        let recent = before
            .values()
            .filter(|(_, logged)| now < *logged + REMINDER);
        let mut refusals: BTreeSet<_> = recent.filter_map(|it| refusal_in(&it.0)).collect();
        for (partition, blocked) in partitions {
            match (blocked, before.remove(partition)) {
                (Some(blocked), Some(old)) if old.0 == *blocked && now < old.1 + REMINDER => {
                    self.blocked.insert(partition.clone(), old);
                }
                (Some(blocked), _) => {
                    let cause = blocked
                        .message
                        .split_once(": ")
                        .map(|it| (&partition.topic, it.1));
                    let is_new = refusal_in(blocked).is_none_or(|it| refusals.insert(it));
                    if std::mem::replace(&mut last_cause, cause) != cause && is_new {
                        tracing::error!(
                            topic = &*partition.topic,
                            partition = partition.index,
                            offset = blocked.offset,
                            reason = blocked.reason.name(),
                            "{}",
                            blocked.message
                        );
                    }
                    self.blocked
                        .insert(partition.clone(), (blocked.clone(), now));
                }
                (None, Some(_)) => tracing::info!("{partition} is no longer blocked"),
                (None, None) => {}
            }
        }
    }
}

/// The cause without the place, if ClickHouse has refused a query.
fn refusal_in(blocked: &BlockedStatus) -> Option<String> {
    let (_, cause) = blocked.message.split_once(": ")?;
    (blocked.reason == Reason::QueryRefused).then(|| cause.to_owned())
}

impl Pipeline {
    pub(super) fn kafka_failed(&mut self, trouble: RetryKind, message: String) {
        self.context
            .count_retry(RetryLabel::new(System::Kafka, trouble));
        if self.reporter.kafka_error.as_ref() != Some(&message) {
            tracing::warn!("Kafka is in trouble, and weir keeps trying: {message}");
        }
        self.reporter.kafka_error = Some(message);
    }

    pub(super) fn report(&mut self) {
        let now = self.context.now();
        if now < self.reporter.next {
            return;
        }
        self.reporter.next = now + INTERVAL;
        self.context.shared.beat();
        self.reader.serve_logs();
        self.ledger.follow_topics(&self.topics);
        (self.ledger).close_lost(&self.delivery, |id| self.batches.contains_key(id));
        self.count_passed_records();

        let mut stops = self.reading_stops(now);
        let mut status = self.context.blank_status();
        let mut changes = Vec::new();
        for OwnedPartition {
            partition,
            committed,
            batch,
        } in self.delivery.partitions()
        {
            let whole_topic = || self.topics.get(&partition.topic)?.blocked();
            let (refusal, hold) = match self.holds.get(partition).cloned() {
                Some(hold) if hold.reason == Reason::InsertRefused => (Some(hold), None),
                hold => (None, hold),
            };
            let blocked = hold
                .or_else(whole_topic)
                .or_else(|| self.history_stop(partition, committed))
                .or(stops.remove(partition))
                .or(refusal);
            let blocked = blocked.map(|it| self.locate(&it, partition, committed));
            let committed = committed.map(|it| self.kafka_offset(partition, it));
            let end = self.survey.ends.get(partition).copied();
            // The end is up to a second older than the commit.
            let end = if blocked.is_none() {
                end.and(end.max(committed))
            } else {
                end
            };
            changes.push((partition.clone(), blocked.clone()));
            status.partitions.push(PartitionStatus {
                topic: partition.topic.to_string(),
                partition: partition.index,
                committed,
                end,
                lag: end
                    .zip(committed)
                    .map(|(end, committed)| (end - committed).max(0)),
                batch: batch.map(|batch| batch.to_string()),
                blocked,
                freshness: Default::default(),
            });
        }
        self.add_freshness(&mut status.partitions, now);
        self.reporter.log_changes(&changes, now);
        let clickhouse_error = self.topics.values().find_map(|topic| topic.retrying());
        status.retrying = clickhouse_error.or_else(|| self.reporter.kafka_error.clone());
        if let Some(history) = &self.history {
            status.retrying = status.retrying.or(history.retrying());
            status.history = history.status();
        }
        status.ready = self.group.is_joined();
        status.memory.used_bytes = self.memory_used() + self.context.dedup_memory.used();
        self.context.shared.publish(status);
    }

    fn count_passed_records(&mut self) {
        let counter = &self.context.shared.metrics.passed;
        for (name, topic) in &mut self.topics {
            for (kind, count) in topic.batcher.take_passed() {
                counter.with_label_values(&[name, kind]).inc_by(count);
                if kind == Passed::Tombstone.name()
                    && topic.batcher.route().drops_tombstones()
                    && !std::mem::replace(&mut topic.has_dropped_tombstones, true)
                {
                    let warning = warn_if_compacted(self.context.clone(), name.clone());
                    self.context.runtime.spawn(warning);
                }
            }
        }
    }

    /// Call after a look, which tells a field that has no column from one whose column is new.
    pub(super) fn report_unknown_fields(&mut self, name: &str, table: &TableName) {
        let seen = self
            .topics
            .get_mut(name)
            .and_then(|topic| topic.batcher.take_unknown_fields(table));
        let Some(seen) = seen.filter(|seen| seen.count > 0) else {
            return;
        };
        let counter = &self.context.shared.metrics.unknown_fields;
        counter.with_label_values(&[name]).inc_by(seen.count);
        for field in seen.new_names {
            tracing::warn!(
                "field {field:?} of {name} matches no column of {table}, and is ignored"
            );
        }
    }

    fn reading_stops(&mut self, now: Moment) -> BTreeMap<Partition, Blocked> {
        let mut stops = BTreeMap::new();
        for (name, topic) in &self.topics {
            for (index, offset, rejection) in topic.batcher.lasting_waits(now) {
                let partition = Partition::new(name.clone(), index);
                let blocked = messages::bad_record(&partition, offset, rejection);
                stops.insert(partition, blocked);
            }
            for (index, stopped) in topic.batcher.stopped() {
                let (partition, offset) = (Partition::new(name.clone(), index), stopped.offset);
                let blocked = match &stopped.stop {
                    Stop::FetchError(_) if is_position(offset) => None,
                    Stop::FetchError(error) => {
                        self.reporter.fetch_failed(&partition, stopped, error);
                        None
                    }
                    Stop::WindowsFull => Some(messages::windows_full(
                        offset,
                        self.context.config.memory.dedup,
                    )),
                    Stop::Truncate(_) => topic
                        .truncate
                        .as_ref()
                        .and_then(|it| it.blocked_at(&partition, offset)),
                    Stop::BadRecord(rejection) if rejection.awaits_row() => None,
                    Stop::BadRecord(rejection) if stopped.since <= topic.verified => {
                        Some(messages::bad_record(&partition, offset, rejection))
                    }
                    Stop::TooManyBadRecords { last, bad, records }
                        if stopped.since <= topic.verified =>
                    {
                        Some(messages::too_many_bad_records(offset, last, *bad, *records))
                    }
                    Stop::NoTable if stopped.since <= topic.verified => {
                        let waiter = stopped.waiter.as_ref();
                        let blocked = waiter.and_then(|it| topic.blocked_by(&it.table));
                        let offset = Some(offset);
                        blocked.map(|blocked| Blocked { offset, ..blocked })
                    }
                    _ => None,
                };
                stops.extend(blocked.map(|blocked| (partition, blocked)));
            }
        }
        stops.extend(self.blocking_gaps());
        stops.extend(self.reporter.lasting_fetch_errors(now));
        stops
    }
}

async fn warn_if_compacted(context: Arc<Context>, topic: Arc<str>) {
    // Each question takes a Kafka client, and there may be hundreds of topics.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    if let Ok(true) = is_compacted(&context.config.kafka, &topic).await {
        tracing::warn!("{topic}: {LOST_TOMBSTONES}");
    }
}
