//! The counters and histograms. Their names are a promise to users; docs/operate/monitoring.md lists them.

use std::collections::HashMap;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{
    CounterVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, Result,
    TextEncoder,
};

use super::{RetryLabel, Status, gauges};

const TOPIC: &[&str] = &["topic"];
const TABLE: &[&str] = &["table"];
const OPERATION: &[&str] = &["table", "operation"];

const DELAYS: &[f64] = &[
    0.1, 0.25, 0.5, 1., 1.5, 2.5, 5., 10., 30., 60., 300., 900., 3600., 21600., 86400.,
];
const INSERT_TIMES: &[f64] = &[0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10., 30., 120.];
const COMMIT_TIMES: &[f64] = &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1., 5.];

/// Removes the series in which a label has a value.
type Eraser = Box<dyn Fn(&str, &str) + Send + Sync>;

pub struct Metrics {
    families: Families,
    pub records: IntCounterVec,
    pub rows: IntCounterVec,
    pub stored_records: IntCounterVec,
    pub stored_rows: IntCounterVec,
    pub stored_bytes: IntCounterVec,
    pub insert_bytes: IntCounterVec,
    pub kafka_delay: HistogramVec,
    pub source_delay: HistogramVec,
    pub batches: IntCounterVec,
    pub sealed: IntCounterVec,
    pub batch_rows: HistogramVec,
    pub batch_bytes: HistogramVec,
    pub resent: IntCounterVec,
    pub repaired: IntCounterVec,
    pub duplicates: IntCounterVec,
    pub dead_letters: IntCounterVec,
    pub unknown_fields: IntCounterVec,
    pub passed: IntCounterVec,
    pub schema_changes: IntCounterVec,
    pub lookups: IntCounterVec,
    pub lookup_keys: IntCounterVec,
    pub lookup_seconds: CounterVec,
    pub rebalances: IntCounter,
    pub insert_duration: HistogramVec,
    pub commit_duration: HistogramVec,
    pub commit_seconds: CounterVec,
    retries: IntCounterVec,
    retry_errors: IntCounterVec,
}

#[derive(Default)]
struct Families {
    registry: Registry,
    erasers: Vec<Eraser>,
}

impl Families {
    fn add<T: MetricVecBuilder + 'static>(&mut self, family: MetricVec<T>) -> Result<MetricVec<T>> {
        self.registry.register(Box::new(family.clone()))?;
        let own = family.clone();
        self.erasers.push(Box::new(move |label, value| {
            for series in own.collect().iter().flat_map(|it| it.get_metric()) {
                let pairs = series.get_label().iter().map(|it| (it.name(), it.value()));
                let labels: HashMap<_, _> = pairs.collect();
                if labels.get(label) == Some(&value) {
                    own.remove(&labels).ok();
                }
            }
        }));
        Ok(family)
    }

    fn counter(&mut self, name: &str, labels: &[&str], help: &str) -> Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    fn seconds(&mut self, name: &str, labels: &[&str], help: &str) -> Result<CounterVec> {
        self.add(CounterVec::new(Opts::new(name, help), labels)?)
    }

    fn histogram(
        &mut self,
        name: &str,
        labels: &[&str],
        buckets: &[f64],
        help: &str,
    ) -> Result<HistogramVec> {
        let options = HistogramOpts::new(name, help).buckets(buckets.into());
        self.add(HistogramVec::new(options, labels)?)
    }
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let mut all = Families::default();
        let rebalances = IntCounter::new("weir_rebalances_total", "Changes of assignment")?;
        all.registry.register(Box::new(rebalances.clone()))?;
        #[cfg(target_os = "linux")]
        all.registry.register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))?;
        let metrics = Self {
            records: all.counter("weir_records_total", TOPIC, "Records committed")?,
            rows: all.counter("weir_rows_total", TABLE, "Rows stored and committed")?,
            stored_records: all.counter(
                "weir_stored_records_total",
                OPERATION,
                "Committed records that gave rows",
            )?,
            stored_rows: all.counter(
                "weir_stored_rows_total",
                OPERATION,
                "The rows that those records gave",
            )?,
            stored_bytes: all.counter(
                "weir_stored_bytes_total",
                OPERATION,
                "The size of those records' keys and values",
            )?,
            insert_bytes: all.counter(
                "weir_insert_bytes_total",
                TABLE,
                "The size of the stored blocks, before compression",
            )?,
            kafka_delay: all.histogram(
                "weir_kafka_delay_seconds",
                TOPIC,
                DELAYS,
                "From the timestamp of each partition's first record in a batch to the commit",
            )?,
            source_delay: all.histogram(
                "weir_source_delay_seconds",
                TOPIC,
                DELAYS,
                "From the source's time of each partition's first change in an insert to the commit",
            )?,
            batches: all.counter("weir_batches_total", TOPIC, "Batches stored and committed")?,
            sealed: all.counter(
                "weir_batches_sealed_total",
                &["topic", "reason"],
                "Stored batches, by why they were sealed",
            )?,
            batch_rows: all.histogram(
                "weir_batch_rows",
                TOPIC,
                &[1., 10., 100., 1e3, 1e4, 5e4, 1e5, 25e4, 5e5, 1e6],
                "Rows in a stored batch",
            )?,
            batch_bytes: all.histogram(
                "weir_batch_bytes",
                TOPIC,
                &prometheus::exponential_buckets(1024., 4., 10)?,
                "The size of a stored batch's blocks",
            )?,
            resent: all.counter(
                "weir_batches_resent_total",
                TOPIC,
                "Batches finished from their intent",
            )?,
            repaired: all.counter(
                "weir_batches_repaired_total",
                TOPIC,
                "Batches of which an insert was written again under a new token",
            )?,
            duplicates: all.counter(
                "weir_duplicates_dropped_total",
                TOPIC,
                "Records dropped as resent events",
            )?,
            dead_letters: all.counter("weir_dead_letters_total", TOPIC, "Records set aside")?,
            unknown_fields: all.counter(
                "weir_unknown_fields_total",
                TOPIC,
                "Fields that match no column",
            )?,
            passed: all.counter(
                "weir_passed_records_total",
                &["topic", "kind"],
                "Records that gave no row",
            )?,
            schema_changes: all.counter(
                "weir_schema_changes_total",
                &["table", "kind"],
                "Changes that weir made to tables",
            )?,
            lookups: all.counter("weir_lookups_total", TABLE, "Queries for old rows")?,
            lookup_keys: all.counter("weir_lookup_keys_total", TABLE, "Keys looked up")?,
            lookup_seconds: all.seconds(
                "weir_lookup_seconds_total",
                TABLE,
                "Time that lookups took",
            )?,
            insert_duration: all.histogram(
                "weir_insert_duration_seconds",
                TABLE,
                INSERT_TIMES,
                "How long an acknowledged insert took",
            )?,
            commit_duration: all.histogram(
                "weir_commit_duration_seconds",
                &["step"],
                COMMIT_TIMES,
                "How long a request about the group's offsets took",
            )?,
            commit_seconds: all.seconds(
                "weir_commit_seconds_total",
                &["step"],
                "Waits for the group's offsets",
            )?,
            retries: all.counter(
                "weir_retries_total",
                &["cause"],
                "Failed steps, each tried again",
            )?,
            retry_errors: all.counter(
                "weir_retry_errors_total",
                &["cause", "error"],
                "Failed steps, by what went wrong",
            )?,
            rebalances,
            families: all,
        };
        RetryLabel::all().for_each(|label| metrics.count_retries(label, 0));
        Ok(metrics)
    }

    pub fn count_retries(&self, label: RetryLabel, count: u64) {
        let cause = label.system.name();
        self.retries.with_label_values(&[cause]).inc_by(count);
        let labels = [cause, label.kind.name()];
        self.retry_errors.with_label_values(&labels).inc_by(count);
    }

    /// Prometheus sees no increase in a counter that first appears at 1.
    pub fn start_topic(&self, topic: &str) {
        for counter in [
            &self.records,
            &self.batches,
            &self.resent,
            &self.repaired,
            &self.duplicates,
            &self.dead_letters,
            &self.unknown_fields,
        ] {
            counter.with_label_values(&[topic]);
        }
    }

    /// Removes every series in which the label has this value.
    pub fn forget(&self, label: &str, value: &str) {
        (self.families.erasers.iter()).for_each(|erase| erase(label, value));
    }

    pub fn render(&self, status: &Status) -> Result<String> {
        let families = [gauges::of(status)?, self.families.registry.gather()];
        TextEncoder::new().encode_to_string(&families.concat())
    }
}
