//! The time from handing a record to the producer until a query sees its row, at a steady rate.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::Bench;
use super::backlog::Backlog;
use super::report::Table;
use super::targets::{Bound, Targets};
use super::trial::Trial;
use super::workloads::{Name, Stream};
use crate::support::ClickHouse;
use crate::support::wait::PATIENCE;

const RATE: u64 = 20_000;
const RECORDS: u64 = 20 * RATE;
/// Their delay has the clients' connections and weir's first look at the table in it.
const WARM_UP_RECORDS: u64 = 2 * RATE;
/// weir's default, and how much longer a row may take.
const MAX_WAIT_MS: f64 = 1000.0;
const ALLOWANCE_MS: f64 = 250.0;
/// A delay is overstated by up to this, and by the time of one query.
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub fn measure(bench: &Bench, targets: &mut Targets) {
    let mut workload = Name::Flat.workload();
    let table = workload.target.table;
    let records = WARM_UP_RECORDS + bench.scaled(RECORDS).max(RATE);
    let mut backlog = Backlog::empty(&bench.kafka.address(), "steady", bench.options.partitions);
    let trial = Trial::new(bench, &workload.target, &mut backlog, 0);
    let mut weir = trial
        .launch()
        .set("WEIR_BATCH_MAX_WAIT", format!("{MAX_WAIT_MS}ms"))
        .start();
    weir.wait_until_ready();
    let clickhouse = ClickHouse::clone(&trial.sandbox);
    let (sent, counts) = thread::scope(|scope| {
        let counts = scope.spawn(|| watch(&clickhouse, table, records));
        let sent = produce(trial.backlog, &mut workload.stream, records);
        (sent, counts.join().expect("the rows arrive"))
    });
    weir.stop();
    trial.check();

    // Nothing is merged, so the numbers of the parts give the order in which rows appeared.
    let ids = clickhouse.sql(&format!(
        "SELECT id FROM {table} ORDER BY toUInt64(splitByChar('_', _part)[2])"
    ));
    let ids = ids.lines().map(|it| it.parse::<u64>().expect("an id"));
    let timed = ids.zip(1..).filter(|(id, _)| *id >= WARM_UP_RECORDS);
    let mut delays = Vec::from_iter(timed.map(|(id, rank)| {
        let (_, seen) = counts[counts.partition_point(|(count, _)| *count < rank)];
        seen - sent[id as usize]
    }));
    delays.sort();
    let percentile = |it: usize| delays[(delays.len() - 1) * it / 100].as_secs_f64() * 1e3;
    let mut table = Table::new(["Median", "p90", "p99", "Longest"]);
    table.add([50, 90, 99, 100].map(|it| format!("{:.0} ms", percentile(it))));
    table.print(&format!(
        "Delay of {} flat records at {RATE} rows/s",
        delays.len()
    ));
    let bound = Bound::Under(MAX_WAIT_MS + ALLOWANCE_MS);
    targets.add(
        format!("p99 delay at {RATE} rows/s"),
        bound,
        Some(percentile(99)),
        " ms",
    );
}

/// Gives the time at which each record was due, so that a late producer hides no delay.
fn produce(backlog: &mut Backlog, stream: &mut Stream, records: u64) -> Vec<Instant> {
    let producer = backlog.topic.producer();
    let start = Instant::now();
    let times = (0..records).map(|id| start + Duration::from_nanos(id * 1_000_000_000 / RATE));
    let times = Vec::from_iter(times);
    for due in &times {
        while Instant::now() < *due {
            sleep(Duration::from_millis(1));
        }
        backlog.send(stream, &producer, records);
    }
    producer.flush();
    times
}

/// Each count that the table had, and when it was first seen.
fn watch(clickhouse: &ClickHouse, table: &str, records: u64) -> Vec<(u64, Instant)> {
    let mut counts = vec![(0, Instant::now())];
    while let Some(&(known, since)) = counts.last().filter(|(count, _)| *count < records) {
        assert!(since.elapsed() < PATIENCE, "stalled at {known} rows");
        sleep(LOOK_EVERY);
        let count = clickhouse.count(table);
        counts.extend((count > known).then(|| (count, Instant::now())));
    }
    counts
}
