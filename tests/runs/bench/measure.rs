//! One contender draining one topic into a fresh ClickHouse.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Backlog, Options};
use crate::support::kafka_engine::{self, Parsing};
use crate::support::wait::PATIENCE;
use crate::support::{Sandbox, Server, Weir};

/// Looking costs ClickHouse CPU, and not looking costs precision.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Past this share of the rows, an insert may have waited for a timer instead of for records.
const MEASURED_SHARE: f64 = 0.85;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Contender {
    Weir,
    /// The Kafka table engine with JSONEachRow
    Engine,
    /// The Kafka table engine with raw records, and JSONExtract in the view
    EngineExtract,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::Engine => "engine with JSONEachRow",
            Self::EngineExtract => "engine with JSONExtract",
        }
    }
}

/// CPU is in microseconds a row, and memory in MiB.
pub struct Figures {
    pub rows_per_second: f64,
    pub weir_cpu: f64,
    pub clickhouse_cpu: f64,
    pub weir_memory: f64,
    pub clickhouse_memory: f64,
    pub parts: f64,
}

/// The moment at which an insert became visible.
struct Landing {
    time: Instant,
    rows: u64,
    weir_cpu: Duration,
    clickhouse_cpu: Duration,
}

fn start(
    contender: Contender,
    sandbox: &Sandbox,
    backlog: &Backlog,
    options: &Options,
) -> Option<Weir> {
    let (topic, table) = (&backlog.topic, backlog.workload.table);
    let parsing = match contender {
        Contender::Weir => {
            let defaults = sandbox.weir_with_defaults(topic, table);
            let settings = options.weir_setting.iter();
            return Some(settings.fold(defaults, |it, one| it.assign(one)).start());
        }
        Contender::Engine => Parsing::InTable,
        Contender::EngineExtract => Parsing::InView,
    };
    kafka_engine::start(sandbox, topic, table, parsing, &options.engine_settings);
    None
}

/// The clock runs from the first insert to the last one within [`MEASURED_SHARE`], which leaves
/// out start-up and the final timed flush for every contender alike.
pub fn drain(contender: Contender, backlog: &Backlog, options: &Options) -> Figures {
    let table = backlog.workload.table;
    let server = Server::clickhouse();
    let sandbox = Sandbox::on(&backlog.brokers, &server.url(), &[table]);
    // Merges would run at different moments for each contender. The parts are reported instead.
    sandbox.sql("SYSTEM STOP MERGES");
    let weir = start(contender, &sandbox, backlog, options);

    let mut landings = Vec::<Landing>::new();
    let (mut stored, mut changed) = (0, Instant::now());
    while stored < backlog.records {
        sleep(LOOK_EVERY);
        let rows = sandbox.count(table);
        if rows > stored {
            (stored, changed) = (rows, Instant::now());
            landings.push(Landing {
                time: changed,
                rows,
                weir_cpu: (weir.as_ref()).map_or(Duration::ZERO, |it| it.process.cpu_time()),
                clickhouse_cpu: server.process.cpu_time(),
            });
        }
        assert!(changed.elapsed() < PATIENCE, "stalled at {stored} rows");
    }
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    let weir_memory = mebibytes(weir.as_ref().map_or(0, |it| it.process.peak_memory()));
    let clickhouse_memory = mebibytes(server.process.peak_memory());

    let check = format!(
        "SELECT count(), sum(xxh3({})) FROM {table}",
        backlog.workload.row
    );
    let expected = format!("{}\t{}", backlog.records, backlog.checksum);
    assert_eq!(sandbox.sql(&check), expected, "the count and the checksum");

    landings.retain(|it| it.rows as f64 <= backlog.records as f64 * MEASURED_SHARE);
    let [first, .., last] = &landings[..] else {
        panic!("too few inserts to measure between: raise --records");
    };
    let rows = (last.rows - first.rows) as f64;
    let per_row = |cpu: Duration| cpu.as_secs_f64() * 1e6 / rows;
    Figures {
        rows_per_second: rows / (last.time - first.time).as_secs_f64(),
        weir_cpu: per_row(last.weir_cpu - first.weir_cpu),
        clickhouse_cpu: per_row(last.clickhouse_cpu - first.clickhouse_cpu),
        weir_memory,
        clickhouse_memory,
        parts: sandbox.number(&format!("SELECT uniqExact(_part) FROM {table}")) as f64,
    }
}
