//! The gauges. They are made from the status at each scrape, so none outlives its partition.

use std::collections::{BTreeMap, BTreeSet};

use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, Opts, Registry, Result};

use super::{HistoryStatus, PartitionStatus, Phase, Reason, Status};

#[derive(Default)]
struct Gauges {
    registry: Registry,
    families: BTreeMap<&'static str, GaugeVec>,
}

impl Gauges {
    fn set(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        value: f64,
    ) -> Result<()> {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        if !self.families.contains_key(name) {
            let family = GaugeVec::new(Opts::new(name, help), &names)?;
            self.registry.register(Box::new(family.clone()))?;
            self.families.insert(name, family);
        }
        let gauge = self.families[name].get_metric_with_label_values(&values)?;
        gauge.set(value);
        Ok(())
    }
}

pub(super) fn of(status: &Status) -> Result<Vec<MetricFamily>> {
    let mut gauges = Gauges::default();
    of_process(&mut gauges, status)?;
    for partitions in status.partitions.chunk_by(|a, b| a.topic == b.topic) {
        of_topic(&mut gauges, partitions)?;
    }
    for partition in &status.partitions {
        of_partition(&mut gauges, partition)?;
    }
    if let Some(history) = &status.history {
        of_history(&mut gauges, history)?;
    }
    Ok(gauges.registry.gather())
}

fn of_process(gauges: &mut Gauges, status: &Status) -> Result<()> {
    let (_, librdkafka) = rdkafka::util::get_rdkafka_version();
    let build = [("version", &*status.version), ("librdkafka", &librdkafka)];
    gauges.set("weir_build_info", "Always 1", &build, 1.)?;
    [
        (
            "weir_in_group",
            "1 once the process has joined its consumer group",
            usize::from(status.ready),
        ),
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
    ]
    .into_iter()
    .try_for_each(|(name, help, value)| gauges.set(name, help, &[], value as f64))
}

fn of_history(gauges: &mut Gauges, history: &HistoryStatus) -> Result<()> {
    let (topic, switch) = (("topic", &*history.topic), history.switch.as_ref());
    for (phase, name) in Phase::ALL {
        let (labels, is_now) = ([topic, ("phase", name)], phase == history.phase);
        let help = "1 for the phase that the history load is in";
        gauges.set("weir_history_phase", help, &labels, u8::from(is_now).into())?;
    }
    let time = switch.and_then(|it| it.time.as_ref()?.parse::<jiff::Timestamp>().ok());
    let figures = [
        (
            "weir_history_splits",
            "Splits of the history files",
            Some(history.splits as f64),
        ),
        (
            "weir_history_splits_done",
            "Splits that are stored",
            Some(history.splits_done as f64),
        ),
        (
            "weir_history_bytes",
            "The size of the history files",
            Some(history.bytes as f64),
        ),
        (
            "weir_history_bytes_done",
            "Of that, what is stored",
            Some(history.bytes_done as f64),
        ),
        (
            "weir_history_switch_time_seconds",
            "The time at which the topic takes over from the files",
            time.map(|it| it.as_duration().as_secs_f64()),
        ),
        (
            "weir_history_switch_duration_seconds",
            "From the files' last commit to the topic's first answer",
            switch.and_then(|it| it.took_seconds),
        ),
    ];
    for (name, help, value) in figures {
        value.map_or(Ok(()), |value| gauges.set(name, help, &[topic], value))?;
    }
    for (index, offset) in switch.iter().flat_map(|it| it.offsets.iter().enumerate()) {
        let index = index.to_string();
        let (help, labels) = (
            "Where the topic takes over from the files",
            [topic, ("partition", &index)],
        );
        gauges.set("weir_history_switch_offset", help, &labels, *offset as f64)?;
    }
    Ok(())
}

/// There is at least one partition.
fn of_topic(gauges: &mut Gauges, partitions: &[PartitionStatus]) -> Result<()> {
    let topic = ("topic", &*partitions[0].topic);
    let (mut reasons, mut in_doubt) = (BTreeMap::<_, usize>::new(), BTreeSet::new());
    for partition in partitions {
        if let Some(blocked) = &partition.blocked {
            *reasons.entry(blocked.reason.name()).or_default() += 1;
            in_doubt.extend((blocked.reason == Reason::InDoubt).then_some(&partition.batch));
        }
    }
    let blocked: usize = reasons.values().sum();
    for (state, count) in [("blocked", blocked), ("free", partitions.len() - blocked)] {
        let help = "Partitions that this process owns";
        gauges.set(
            "weir_partitions",
            help,
            &[topic, ("state", state)],
            count as f64,
        )?;
    }
    for (reason, count) in reasons {
        let (help, labels) = (
            "Partitions that need an operator",
            [topic, ("reason", &reason)],
        );
        gauges.set("weir_blocked_partitions", help, &labels, count as f64)?;
    }
    let help = "Batches that cannot be sent again safely";
    gauges.set(
        "weir_batches_in_doubt",
        help,
        &[topic],
        in_doubt.len() as f64,
    )
}

fn of_partition(gauges: &mut Gauges, partition: &PartitionStatus) -> Result<()> {
    let index = partition.partition.to_string();
    let place = [("topic", &*partition.topic), ("partition", &index)];
    let (number, freshness) = (|it: i64| it as f64, &partition.freshness);
    let figures = [
        (
            "weir_lag_records",
            "Offsets between the commit and the end",
            partition.lag.map(number),
        ),
        (
            "weir_lag_seconds",
            "The age of the oldest record that is not committed",
            freshness.lag_seconds,
        ),
        (
            "weir_lag_staleness_seconds",
            "The time since Kafka last told where the partition ends",
            Some(freshness.staleness_seconds),
        ),
        (
            "weir_committed_offset",
            "The committed offset",
            partition.committed.map(number),
        ),
        (
            "weir_open_transaction_offsets",
            "Offsets that an open Kafka transaction keeps from being read",
            Some(number(freshness.held_back_offsets)),
        ),
        (
            "weir_open_transaction_seconds",
            "How long one open Kafka transaction has held the end in its place",
            Some(freshness.held_back_seconds),
        ),
    ];
    for (name, help, value) in figures {
        value.map_or(Ok(()), |value| gauges.set(name, help, &place, value))?;
    }
    let Some(stop) = &partition.blocked else {
        return Ok(());
    };
    let (reason, offset) = (stop.reason.name(), stop.offset.map(|it| it.to_string()));
    let why = [
        ("reason", Some(&reason)),
        ("offset", offset.as_ref()),
        ("field", stop.field.as_ref()),
        ("value", stop.value.as_ref()),
        ("column_type", stop.column_type.as_ref()),
    ];
    let why = why.map(|(label, value)| (label, value.map_or("", String::as_str)));
    let help = "1 for each partition that needs an operator";
    gauges.set("weir_blocked", help, &[&place[..], &why].concat(), 1.)
}
