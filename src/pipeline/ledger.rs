//! Each batch from its offer to its end, through any number of attempts.
//!
//! What a batch holds is counted once, when its offsets have moved, and it has one span.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opentelemetry::{Array, KeyValue, StringValue, Value};

use super::Context;
use super::batches::Load;
use crate::batch::{Head, Oldest, Sealed, Sealing};
use crate::delivery::{BatchId, Delivery, Intent, Moment, Range};
use crate::encode::Tally;
use crate::observe::{Metrics, RetryLabel, Span, Spans};
use crate::record::is_position;
use crate::sql::TableName;

/// Of the ranges and the tables that a span lists.
const MAX_LISTED: usize = 32;

/// How a batch came about.
#[derive(Clone, Default)]
pub struct Origin {
    /// `None` if it was rebuilt from an intent.
    pub sealing: Option<Sealing>,
    pub heads: Vec<Head>,
}

impl Origin {
    pub fn of(sealed: &Sealed) -> Self {
        Self {
            sealing: sealed.sealing,
            heads: sealed.heads.clone(),
        }
    }
}

pub struct Ledger {
    context: Arc<Context>,
    /// Before `spans`, so that those still open are among the last ones sent.
    entries: BTreeMap<BatchId, Entry>,
    spans: Spans,
    /// The topics that have series.
    topics: BTreeMap<Arc<str>, Tenure>,
}

#[derive(Default)]
struct Tenure {
    tables: BTreeSet<TableName>,
    ended: Option<Moment>,
}

struct Entry {
    topic: Arc<str>,
    batch: BatchId,
    ranges: Vec<Range>,
    origin: Origin,
    records: usize,
    duplicates: usize,
    tables: BTreeMap<TableName, Share>,
    is_resent: bool,
    is_repaired: bool,
    outcome: &'static str,
    /// A batch that only moves offsets has none.
    span: Option<Span>,
}

#[derive(Default)]
struct Share {
    rows: u64,
    bytes: usize,
    tallies: Vec<Tally>,
}

impl Ledger {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            entries: BTreeMap::new(),
            spans: Spans::from_environment(),
            topics: BTreeMap::new(),
        }
    }

    pub fn offered(&mut self, topic: &Arc<str>, intent: &Intent, load: &Load) {
        self.entry(topic, intent, load.origin.sealing).fill(load);
    }

    pub fn rebuilding(&mut self, topic: &Arc<str>, intent: &Intent) {
        let entry = self.entry(topic, intent, None);
        entry.is_resent = true;
        entry.event("rebuild", Vec::new);
    }

    pub fn rebuilt(&mut self, batch: BatchId, load: &Load) {
        if let Some(entry) = self.entries.get_mut(&batch) {
            entry.fill(load);
        }
    }

    pub fn inserted(&mut self, batch: BatchId, table: &TableName, took: Duration, again: bool) {
        let (table, seconds) = (table.to_string(), took.as_secs_f64());
        let durations = &self.context.shared.metrics.insert_duration;
        durations.with_label_values(&[&table]).observe(seconds);
        if let Some(entry) = self.entries.get_mut(&batch) {
            entry.is_repaired |= again;
            let seconds = KeyValue::new("weir.seconds", seconds);
            let about = || vec![KeyValue::new("db.collection.name", table), seconds];
            entry.event("insert", about);
        }
    }

    /// The server's words stay out of the span, because they may quote rows.
    pub fn failed(&mut self, batch: BatchId, label: RetryLabel) {
        self.context.count_retry(label);
        let cause = label.system.name();
        if let Some(entry) = self.entries.get_mut(&batch) {
            let error = KeyValue::new("error.type", label.kind.name());
            entry.event("retry", || vec![KeyValue::new("weir.cause", cause), error]);
        }
    }

    pub fn withdrawn(&mut self, batch: BatchId) {
        if let Some(mut entry) = self.entries.remove(&batch) {
            entry.outcome = "withdrawn";
        }
    }

    pub fn stored(&mut self, topic: &Arc<str>, intent: &Intent, recovered: bool) {
        let entry = self.entry(topic, intent, None);
        entry.is_resent |= recovered;
        for insert in &intent.inserts {
            let share = entry.tables.entry(insert.table.clone()).or_default();
            share.rows = insert.fingerprint.rows;
            entry.is_repaired |= insert.serial > 0;
        }
        self.count(intent.batch);
    }

    /// Closes the entries of batches that have ended without a notice.
    pub fn close_lost(&mut self, delivery: &Delivery, is_held: impl Fn(&BatchId) -> bool) {
        let standings = || delivery.partitions();
        let is_lost = |id: &&BatchId| !is_held(id) && standings().all(|it| it.batch != Some(**id));
        for id in Vec::from_iter(self.entries.keys().filter(is_lost).copied()) {
            let entry = self.entries.get_mut(&id).expect("it was just listed");
            let anchor = entry.ranges.first().and_then(|range| {
                let mut of_topic = standings().filter(|it| it.partition.topic == entry.topic);
                let anchor = of_topic.find(|it| it.partition.index == range.partition)?;
                Some(anchor.committed == Some(range.end))
            });
            match anchor {
                // The last commit has landed, though its answer was lost.
                Some(true) => self.count(id),
                Some(false) => self.withdrawn(id),
                None => drop(self.entries.remove(&id)),
            }
        }
    }

    /// Notes tables that have series on a topic's account.
    pub fn looked_at(&mut self, topic: &str, tables: &[TableName]) {
        if let Some(tenure) = self.topics.get_mut(topic) {
            tenure.tables.extend(tables.iter().cloned());
        }
    }

    /// A topic's counters outlast it by a session, so that their last values are scraped, and so
    /// that a rebalance that brings it back does not reset them.
    pub fn follow_topics<T>(&mut self, owned: &BTreeMap<Arc<str>, T>) {
        let (metrics, now) = (&self.context.shared.metrics, self.context.now());
        for name in owned.keys() {
            self.topics.entry(name.clone()).or_insert_with(|| {
                metrics.start_topic(name);
                Tenure::default()
            });
        }
        let session = self.context.config.kafka.session_timeout();
        let mut tables = BTreeSet::new();
        self.topics.retain(|name, tenure| {
            tenure.ended = (!owned.contains_key(name)).then(|| tenure.ended.unwrap_or(now));
            let is_over = tenure.ended.is_some_and(|it| now > it + session);
            if is_over {
                metrics.forget("topic", name);
                tables.append(&mut tenure.tables);
            }
            !is_over
        });
        tables.retain(|table| !self.topics.values().any(|it| it.tables.contains(table)));
        for table in tables {
            metrics.forget("table", &table.to_string());
        }
    }

    fn entry(&mut self, topic: &Arc<str>, intent: &Intent, sealing: Option<Sealing>) -> &mut Entry {
        self.entries.entry(intent.batch).or_insert_with(|| {
            let open_for = sealing.map(|it| self.context.now().saturating_sub(it.opened));
            let start = SystemTime::now() - open_for.unwrap_or_default();
            let span = (!intent.inserts.is_empty()).then(|| {
                let mut span = self.spans.start(format!("process {topic}"), start);
                let group = || self.context.config.kafka.group.clone();
                span.describe(|| vec![KeyValue::new("messaging.consumer.group.name", group())]);
                span.event(sealing.map_or("found", |_| "offer"), Vec::new);
                span
            });
            Entry {
                topic: topic.clone(),
                batch: intent.batch,
                ranges: intent.ranges.clone(),
                origin: Origin::default(),
                records: 0,
                duplicates: 0,
                tables: BTreeMap::new(),
                is_resent: false,
                is_repaired: false,
                outcome: "unfinished",
                span,
            }
        })
    }

    fn count(&mut self, batch: BatchId) {
        if let Some(mut entry) = self.entries.remove(&batch) {
            entry.outcome = "stored";
            entry.count(&self.context.shared.metrics);
            self.looked_at(&entry.topic, &Vec::from_iter(entry.tables.keys().cloned()));
        }
    }
}

impl Entry {
    /// A rebuild has only the inserts that are not stored yet, so the others stay as they were.
    fn fill(&mut self, load: &Load) {
        (self.records, self.duplicates) = (load.records, load.duplicates);
        self.origin = Origin {
            sealing: self.origin.sealing.or(load.origin.sealing),
            heads: load.origin.heads.clone(),
        };
        for insert in load.inserts.iter().filter(|it| it.fingerprint().rows > 0) {
            let share = Share {
                rows: insert.fingerprint().rows,
                bytes: insert.bytes(),
                tallies: insert.tallies().to_vec(),
            };
            self.tables.insert(insert.table().clone(), share);
        }
    }

    fn event(&mut self, name: &'static str, attributes: impl FnOnce() -> Vec<KeyValue>) {
        if let Some(span) = &mut self.span {
            span.event(name, attributes);
        }
    }

    fn rows(&self) -> u64 {
        self.tables.values().map(|share| share.rows).sum()
    }

    fn bytes(&self) -> usize {
        self.tables.values().map(|share| share.bytes).sum()
    }

    fn letters(&self) -> usize {
        self.ranges.iter().map(|it| it.dead_letters.len()).sum()
    }

    fn seal_reason(&self) -> &'static str {
        self.origin.sealing.map_or("rebuilt", |it| it.reason.name())
    }

    fn count(&self, metrics: &Metrics) {
        let topic = [&*self.topic];
        for (counter, count) in [
            (&metrics.records, self.records),
            (&metrics.duplicates, self.duplicates),
            (&metrics.dead_letters, self.letters()),
            (&metrics.batches, usize::from(!self.tables.is_empty())),
            (&metrics.resent, usize::from(self.is_resent)),
            (&metrics.repaired, usize::from(self.is_repaired)),
        ] {
            counter.with_label_values(&topic).inc_by(count as u64);
        }
        if self.tables.is_empty() {
            return;
        }
        let reason = [&*self.topic, self.seal_reason()];
        metrics.sealed.with_label_values(&reason).inc();
        (metrics.batch_rows.with_label_values(&topic)).observe(self.rows() as f64);
        (metrics.batch_bytes.with_label_values(&topic)).observe(self.bytes() as f64);

        let now = jiff::Timestamp::now().as_microsecond() as f64 / 1e6;
        // The times in history files say nothing of how fast the pipeline is.
        let is_live = !self.ranges.iter().any(|range| is_position(range.start));
        for head in self.origin.heads.iter().filter(|_| is_live) {
            if let Oldest::Record(Some(time_ms)) = head.oldest {
                let delay = (now - time_ms as f64 / 1e3).max(0.);
                metrics.kafka_delay.with_label_values(&topic).observe(delay);
            }
        }
        for (table, share) in &self.tables {
            let table = &*table.to_string();
            metrics.rows.with_label_values(&[table]).inc_by(share.rows);
            (metrics.insert_bytes.with_label_values(&[table])).inc_by(share.bytes as u64);
            let times = share.tallies.iter().filter_map(Tally::source_time);
            for time in times.filter(|_| is_live) {
                (metrics.source_delay.with_label_values(&topic)).observe((now - time).max(0.));
            }
            for (operation, count) in share.tallies.iter().flat_map(Tally::counts) {
                let labels = [table, operation.name()];
                (metrics.stored_records.with_label_values(&labels)).inc_by(count.records);
                (metrics.stored_rows.with_label_values(&labels)).inc_by(count.rows);
                (metrics.stored_bytes.with_label_values(&labels)).inc_by(count.bytes);
            }
        }
    }

    fn attributes(&self) -> Vec<KeyValue> {
        let range = |it: &Range| format!("{}:{}-{}", it.partition, it.start, it.end - 1);
        vec![
            KeyValue::new("messaging.system", "kafka"),
            KeyValue::new("messaging.operation.name", "process"),
            KeyValue::new("messaging.operation.type", "process"),
            KeyValue::new("messaging.destination.name", self.topic.clone()),
            KeyValue::new("messaging.batch.message_count", self.records as i64),
            KeyValue::new("weir.batch", self.batch.to_string()),
            KeyValue::new("weir.outcome", self.outcome),
            KeyValue::new("weir.seal_reason", self.seal_reason()),
            KeyValue::new("weir.ranges", list(self.ranges.iter().map(range))),
            KeyValue::new("weir.tables", list(self.tables.keys())),
            KeyValue::new("weir.rows", self.rows() as i64),
            KeyValue::new("weir.bytes", self.bytes() as i64),
            KeyValue::new("weir.dead_letters", self.letters() as i64),
            KeyValue::new("weir.duplicates", self.duplicates as i64),
            KeyValue::new("weir.resent", self.is_resent),
            KeyValue::new("weir.repaired", self.is_repaired),
        ]
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(mut span) = self.span.take() {
            span.describe(|| self.attributes());
            if self.outcome != "stored" {
                span.fail(self.outcome);
            }
        }
    }
}

fn list(items: impl Iterator<Item = impl ToString>) -> Value {
    let texts = items.take(MAX_LISTED).map(|it| it.to_string());
    Value::Array(Array::String(texts.map(StringValue::from).collect()))
}
