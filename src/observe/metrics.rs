//! The metrics. Their names are a promise to users; docs/monitoring.md lists them.

use prometheus::{CounterVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::Status;

pub struct Metrics {
    registry: Registry,
    pub records: IntCounterVec,
    pub rows: IntCounterVec,
    pub batches: IntCounterVec,
    pub resent: IntCounterVec,
    pub duplicates: IntCounterVec,
    pub dead_letters: IntCounterVec,
    pub unknown_fields: IntCounterVec,
    pub passed: IntCounterVec,
    pub schema_changes: IntCounterVec,
    pub lookups: IntCounterVec,
    pub lookup_keys: IntCounterVec,
    pub lookup_seconds: CounterVec,
    pub retries: IntCounterVec,
    pub rebalances: IntCounter,
    pub commit_seconds: CounterVec,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name, label, help| {
            let counter = IntCounterVec::new(Opts::new(name, help), &[label])?;
            registry
                .register(Box::new(counter.clone()))
                .map(|()| counter)
        };
        let passed = Opts::new("weir_passed_records_total", "Records that gave no row");
        let passed = IntCounterVec::new(passed, &["topic", "kind"])?;
        registry.register(Box::new(passed.clone()))?;
        let changes = Opts::new(
            "weir_schema_changes_total",
            "Changes that weir made to tables",
        );
        let schema_changes = IntCounterVec::new(changes, &["table", "kind"])?;
        registry.register(Box::new(schema_changes.clone()))?;
        let lookup_seconds = Opts::new("weir_lookup_seconds_total", "Time that lookups took");
        let lookup_seconds = CounterVec::new(lookup_seconds, &["table"])?;
        registry.register(Box::new(lookup_seconds.clone()))?;
        let rebalances = IntCounter::new("weir_rebalances_total", "Changes of assignment")?;
        registry.register(Box::new(rebalances.clone()))?;
        let waits = Opts::new("weir_commit_seconds_total", "Waits for the group's offsets");
        let commit_seconds = CounterVec::new(waits, &["step"])?;
        registry.register(Box::new(commit_seconds.clone()))?;
        #[cfg(target_os = "linux")]
        registry.register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))?;
        Ok(Self {
            records: counter("weir_records_total", "topic", "Records committed")?,
            rows: counter("weir_rows_total", "table", "Rows stored and committed")?,
            batches: counter(
                "weir_batches_total",
                "topic",
                "Batches stored and committed",
            )?,
            resent: counter(
                "weir_batches_resent_total",
                "topic",
                "Batches finished from their intent",
            )?,
            duplicates: counter(
                "weir_duplicates_dropped_total",
                "topic",
                "Records dropped as resent events",
            )?,
            dead_letters: counter("weir_dead_letters_total", "topic", "Records set aside")?,
            unknown_fields: counter(
                "weir_unknown_fields_total",
                "topic",
                "Fields that match no column",
            )?,
            retries: counter(
                "weir_retries_total",
                "cause",
                "Failed steps, each tried again",
            )?,
            lookups: counter("weir_lookups_total", "table", "Queries for old rows")?,
            lookup_keys: counter("weir_lookup_keys_total", "table", "Keys looked up")?,
            lookup_seconds,
            passed,
            schema_changes,
            rebalances,
            commit_seconds,
            registry,
        })
    }

    /// Gauges are made from the status at each scrape, so none outlives its partition.
    pub fn render(&self, status: &Status) -> prometheus::Result<String> {
        let gauges = Registry::new();
        let gauge = |name, labels, help| {
            let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
            gauges.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let memory = [
            (
                "weir_memory_used_bytes",
                "Held by batches, and by the windows of resent events",
                status.memory.used_bytes,
            ),
            (
                "weir_memory_limit_bytes",
                "WEIR_MEMORY_LIMIT",
                status.memory.limit_bytes,
            ),
        ];
        for (name, help, bytes) in memory {
            gauge(name, &[], help)?
                .with_label_values::<&str>(&[])
                .set(bytes as i64);
        }
        const PLACE: &[&str] = &["topic", "partition"];
        const STOP: &[&str] = &[
            "topic",
            "partition",
            "reason",
            "offset",
            "field",
            "value",
            "column_type",
        ];
        let lag = gauge(
            "weir_lag_records",
            PLACE,
            "Offsets between the commit and the end",
        )?;
        let committed = gauge("weir_committed_offset", PLACE, "The committed offset")?;
        let blocked = gauge(
            "weir_blocked",
            STOP,
            "1 for each partition that needs an operator",
        )?;
        for partition in &status.partitions {
            let place = [partition.topic.clone(), partition.partition.to_string()];
            for (gauge, value) in [(&lag, partition.lag), (&committed, partition.committed)] {
                value.inspect(|value| gauge.with_label_values(&place).set(*value));
            }
            if let Some(stop) = partition.blocked.clone() {
                let offset = stop.offset.map(|offset| offset.to_string());
                let why = [
                    Some(stop.reason.name()),
                    offset,
                    stop.field,
                    stop.value,
                    stop.column_type,
                ];
                let labels = [&place[..], &why.map(Option::unwrap_or_default)].concat();
                blocked.with_label_values(&labels).set(1);
            }
        }
        TextEncoder::new().encode_to_string(&[gauges.gather(), self.registry.gather()].concat())
    }
}
