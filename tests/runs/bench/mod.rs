//! The contenders take turns to drain the same topic, and their figures are compared.

mod measure;
mod workloads;

use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};
use measure::{Contender, Figures};
use workloads::Workload;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Server, Topic};

const ENGINE_SETTINGS: &str = "kafka_num_consumers = 2, kafka_thread_per_consumer = 1, \
                               kafka_max_block_size = 262144, kafka_poll_max_batch_size = 65536";

#[derive(Args)]
pub struct Options {
    /// Records in the topic
    #[arg(long, default_value_t = 5_000_000)]
    records: u64,
    #[arg(long, default_value_t = 8, value_parser = value_parser!(i32).range(1..))]
    partitions: i32,
    /// Runs of each contender
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Only this workload
    #[arg(long, value_parser = PossibleValuesParser::new(workloads::ALL.map(|it| it.name)))]
    workload: Option<String>,
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "weir,engine,engine-extract"
    )]
    contenders: Vec<Contender>,
    /// NAME=value for weir, which otherwise has its defaults; may be repeated
    #[arg(long)]
    weir_setting: Vec<String>,
    /// The Kafka table's SETTINGS
    #[arg(long, default_value = ENGINE_SETTINGS)]
    engine_settings: String,
}

/// A filled topic, and what a table must hold after draining it.
struct Backlog<'a> {
    workload: &'a Workload,
    brokers: String,
    topic: Topic,
    records: u64,
    bytes: u64,
    checksum: u64,
}

fn fill<'a>(brokers: String, workload: &'a Workload, options: &Options) -> Backlog<'a> {
    let name = workload.name.to_owned();
    let topic = Topic::create(&brokers, "bench", name, options.partitions, &[]);
    let producer = topic.producer_with(&[("compression.type", "lz4"), ("linger.ms", "50")]);
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut bytes, mut checksum) = (0, 0u64);
    for id in 0..options.records {
        let record = (workload.record)(id, &mut rng);
        bytes += record.json.len() as u64;
        checksum = checksum.wrapping_add(xxh3_64(record.row.as_bytes()));
        producer.send((id % options.partitions as u64) as i32, &record.json);
    }
    producer.flush();
    Backlog {
        workload,
        brokers,
        topic,
        records: options.records,
        bytes,
        checksum,
    }
}

type Figure = fn(&Figures) -> f64;

const SPEED: Figure = |it| it.rows_per_second;
const TOTAL_CPU: Figure = |it| it.weir_cpu + it.clickhouse_cpu;
/// Each line's label, its decimal places and its figure.
const LINES: [(&str, usize, Figure); 7] = [
    ("Rows/s", 0, SPEED),
    ("CPU per row, total (µs)", 2, TOTAL_CPU),
    ("  weir", 2, |it| it.weir_cpu),
    ("  ClickHouse", 2, |it| it.clickhouse_cpu),
    ("Peak memory, weir (MiB)", 0, |it| it.weir_memory),
    ("  ClickHouse", 0, |it| it.clickhouse_memory),
    ("Parts written", 0, |it| it.parts),
];

/// The median, the least and the greatest.
fn spread(runs: &[Figures], figure: Figure) -> [f64; 3] {
    let mut values: Vec<_> = runs.iter().map(figure).collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
    [median, values[0], values[last]]
}

fn report(backlog: &Backlog, results: &[(Contender, Vec<Figures>)], options: &Options) {
    println!(
        "\n{}: {} records of {} bytes on {} partitions, {} cores. Median (range) of {} runs.",
        backlog.workload.name,
        backlog.records,
        backlog.bytes / backlog.records,
        options.partitions,
        std::thread::available_parallelism().map_or(1, usize::from),
        options.runs
    );
    print!("{:<26}", "");
    for (contender, _) in results {
        print!("{:<30}", contender.name());
    }
    println!();
    for (label, places, figure) in LINES {
        print!("{label:<26}");
        for (_, runs) in results {
            let [median, least, greatest] = spread(runs, figure).map(|it| format!("{it:.places$}"));
            print!("{:<30}", format!("{median} ({least}-{greatest})"));
        }
        println!();
    }
    let Some((_, weir)) = results.iter().find(|(it, _)| *it == Contender::Weir) else {
        return;
    };
    for (other, runs) in results.iter().filter(|(it, _)| *it != Contender::Weir) {
        let ratio = |figure| spread(weir, figure)[0] / spread(runs, figure)[0];
        println!(
            "Against the {}, weir has {:.2} times the speed and {:.2} times the CPU per row.",
            other.name(),
            ratio(SPEED),
            ratio(TOTAL_CPU)
        );
    }
}

pub fn run(options: &Options) {
    let kafka = Server::kafka();
    let wanted = |it: &&Workload| options.workload.as_ref().is_none_or(|name| name == it.name);
    for workload in workloads::ALL.iter().filter(wanted) {
        eprintln!("Producing {} {} records", options.records, workload.name);
        let backlog = fill(kafka.address(), workload, options);
        let mut results = Vec::from_iter(options.contenders.iter().map(|&it| (it, Vec::new())));
        for run in 1..=options.runs {
            for (contender, runs) in &mut results {
                let figures = measure::drain(*contender, &backlog, options);
                let (name, speed) = (contender.name(), figures.rows_per_second);
                eprintln!("Run {run}, {name}: {speed:.0} rows/s; count and checksum agree");
                runs.push(figures);
            }
        }
        report(&backlog, &results, options);
    }
}
