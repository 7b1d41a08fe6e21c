//! A fault run: three weir processes and the Kafka table engine read one transactional topic
//! while everything around them fails. Then every id is compared with what Kafka committed.
//!
//! Each weir process has a thread that injects its faults, and the servers have one, so faults overlap.
//! The seed fixes each thread's choices, but not how the threads interleave.

mod faults;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::servers::kafka_engine::{self, Parsing};
use super::wait::{PATIENCE, within};
use super::workloads::events::{self, Audit};
use super::workloads::upserts::Upserts;
use super::{Sandbox, Server, Topic};

const PROCESSES: usize = 3;
const PARTITIONS: i32 = 6;
const CHANGES_PER_KEY: u64 = 4;
const MOST_KEYS: u64 = 200_000;
const RESENT_UPSERTS: usize = 200;
/// Roughly what the threads achieve together. Records are spread over the time that this implies.
const TIME_PER_FAULT: Duration = Duration::from_millis(1000);
const TIME_PER_TRANSACTION: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum GroupProtocol {
    Classic,
    /// KIP-848.
    Consumer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// Plain events, which the Kafka table engine reads too.
    Events,
    /// Upserts for two tables that need old rows, some of them sent twice.
    Upserts,
}

/// The run goes on until it has had this many faults and committed this many records.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub workload: Workload,
    pub protocol: GroupProtocol,
    pub faults: u64,
    pub records: u64,
    pub seed: u64,
    /// The Kafka table engine reads the events too, for comparison.
    pub with_engine: bool,
}

impl Plan {
    fn upserts(self) -> Upserts {
        Upserts((self.records / CHANGES_PER_KEY).clamp(1, MOST_KEYS))
    }
}

pub struct Report {
    pub plan: Plan,
    pub time: Duration,
    pub faults: BTreeMap<&'static str, u64>,
    pub committed: u64,
    pub aborted: u64,
    pub weir: Audit,
    pub kafka_engine: Option<Audit>,
    pub tokens_without_parts: u64,
}

/// What the threads of a run share.
struct Progress {
    plan: Plan,
    start: Instant,
    faults: Mutex<BTreeMap<&'static str, u64>>,
    committed: AtomicU64,
    tokens_without_parts: AtomicU64,
    failed: AtomicBool,
}

impl Progress {
    fn count(&self, kind: &'static str, detail: fmt::Arguments) {
        *self.faults().entry(kind).or_default() += 1;
        eprintln!(
            "{:.3} fault {}, {} records: {kind}{detail}",
            jiff::Timestamp::now(),
            self.fault_count(),
            self.committed.load(Ordering::Relaxed),
        );
    }

    fn faults(&self) -> std::sync::MutexGuard<'_, BTreeMap<&'static str, u64>> {
        self.faults.lock().expect("counting does not panic")
    }

    fn fault_count(&self) -> u64 {
        self.faults().values().sum()
    }

    fn is_over(&self) -> bool {
        let had_every_kind = self.faults().len() == faults::KINDS;
        self.failed.load(Ordering::Relaxed)
            || had_every_kind
                && self.fault_count() >= self.plan.faults
                && self.committed.load(Ordering::Relaxed) >= self.plan.records
    }

    /// Runs one thread's work, and ends the run for the others if it panics.
    fn guard<T>(&self, work: impl FnOnce() -> T) -> T {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            self.failed.store(true, Ordering::Relaxed);
            std::panic::resume_unwind(panic)
        })
    }
}

/// Writes events in transactions, of which a tenth abort. Returns how many ids it used.
fn produce(topic: &Topic, progress: &Progress, mut rng: Rng) -> u64 {
    let plan = progress.plan;
    let per_second = plan.records as f64 / (TIME_PER_FAULT.as_secs_f64() * plan.faults as f64);
    let size = (per_second * TIME_PER_TRANSACTION.as_secs_f64()).ceil() as u64;
    let limit = PATIENCE * 3 + TIME_PER_FAULT * 10 * plan.faults as u32;
    let mut producer = topic.transactional_producer();
    let mut next_id = 0;
    while !progress.is_over() {
        // Larger transactions make up for the time that the broker was away.
        let wanted = (progress.start.elapsed().as_secs_f64() * per_second) as u64;
        let committed = progress.committed.load(Ordering::Relaxed);
        // On a slow machine the faults outlast the records, and a trickle is enough for the rest.
        let most = match committed < plan.records {
            true => 2 * wanted.saturating_sub(committed).clamp(size, 4 * size),
            false => {
                thread::sleep(TIME_PER_TRANSACTION);
                size.div_ceil(5)
            }
        };
        let ids = next_id..next_id + rng.u64(1..=most);
        next_id = ids.end;
        let commit = rng.u8(..10) != 0;
        let ended = producer.begin().and_then(|()| {
            match plan.workload {
                Workload::Events => producer.send_events(ids.clone()),
                // The second copies would undo later changes, as a restarted connector's do.
                Workload::Upserts => {
                    let again = ids.clone().rev().take(RESENT_UPSERTS);
                    plan.upserts()
                        .send(topic, &producer, ids.clone().chain(again));
                }
            }
            if commit {
                producer.commit()
            } else {
                producer.abort()
            }
        });
        match ended {
            Ok(()) if commit => {
                let count = ids.end - ids.start;
                progress.committed.fetch_add(count, Ordering::Relaxed);
            }
            Ok(()) => {}
            // Its successor settles the transaction, and reading back shows which way.
            Err(_) => producer = topic.transactional_producer(),
        }
        let due = progress.committed.load(Ordering::Relaxed) as f64 / per_second;
        let elapsed = progress.start.elapsed();
        thread::sleep(Duration::from_secs_f64(due).saturating_sub(elapsed));
        assert!(elapsed < limit, "too few faults strike: is weir stuck?");
    }
    next_id
}

/// Waits for `goal`, for as long as the lag keeps falling.
fn catches_up(topic: &Topic, goal: impl Fn() -> bool) -> bool {
    while !goal() {
        let lag = topic.lag();
        if within(PATIENCE, || (goal() || topic.lag() < lag).then_some(())).is_none() {
            return false;
        }
    }
    true
}

pub fn run(plan: Plan) -> Report {
    let (mut kafka, mut clickhouse) = (Server::kafka(), Server::clickhouse());
    let prepare = |example| {
        let sandbox = Sandbox::on(&kafka.address(), &clickhouse.url(), &[example]);
        // Merged parts go soon, or each restart would have more of them to load.
        let stores = "SELECT name FROM system.tables WHERE database = currentDatabase() \
                      AND engine LIKE '%MergeTree'";
        for table in sandbox.sql(stores).lines() {
            sandbox.sql(&format!(
                "ALTER TABLE {table} MODIFY SETTING old_parts_lifetime = 5"
            ));
        }
        sandbox
    };
    let (sandbox, rival) = match plan.workload {
        Workload::Events => (
            prepare("events"),
            plan.with_engine.then(|| prepare("events")),
        ),
        Workload::Upserts => (prepare("domains"), None),
    };
    let mut topic = sandbox.topic("events", PARTITIONS);
    if let Some(rival) = &rival {
        let flush = "kafka_flush_interval_ms = 1000";
        kafka_engine::start(rival, &topic, "events", Parsing::InView, flush);
    }

    let classic = sandbox
        .weir(&topic, "events")
        .set("WEIR_START", "earliest")
        .set("WEIR_BATCH_MAX_WAIT", "400ms")
        .set("WEIR_KAFKA_OPT_RECONNECT_BACKOFF_MAX_MS", 500);
    let classic = match plan.workload {
        Workload::Events => classic,
        Workload::Upserts => {
            Upserts::settings(&classic).set("WEIR_DEDUP_WINDOW", 2 * RESENT_UPSERTS)
        }
    };
    let launch = match plan.protocol {
        GroupProtocol::Classic => classic,
        GroupProtocol::Consumer => classic.with_consumer_protocol(),
    };
    let mut victims = [(); PROCESSES].map(|()| faults::Victim::start(&sandbox, &launch));

    let progress = &Progress {
        plan,
        start: Instant::now(),
        faults: Mutex::default(),
        committed: AtomicU64::new(0),
        tokens_without_parts: AtomicU64::new(0),
        failed: AtomicBool::new(false),
    };
    let mut rng = Rng::with_seed(plan.seed);
    let produced = thread::scope(|scope| {
        for (number, victim) in victims.iter_mut().enumerate() {
            let rng = rng.fork();
            scope.spawn(move || progress.guard(|| victim.suffer(number, progress, rng)));
        }
        let (kafka, clickhouse, server_rng) = (&mut kafka, &mut clickhouse, rng.fork());
        scope.spawn(move || {
            progress.guard(|| faults::kill_servers(kafka, clickhouse, progress, server_rng));
        });
        progress.guard(|| produce(&topic, progress, rng.fork()))
    });

    if !catches_up(&topic, || topic.lag() == 0) {
        let statuses = victims.each_mut().map(|it| it.weir.status().to_string());
        panic!("weir stalled after {plan:?}:\n{}", statuses.join("\n"));
    }
    for victim in &mut victims {
        // One that has only just started does not handle the signal yet.
        victim.weir.address();
        victim.weir.stop();
    }
    let committed = match plan.workload {
        Workload::Events => topic.read_event_ids(),
        Workload::Upserts => Upserts::committed(&topic),
    };
    let acknowledged = progress.committed.load(Ordering::Relaxed);
    assert!(committed.len() as u64 >= acknowledged, "Kafka lost records");

    Report {
        plan,
        time: progress.start.elapsed(),
        faults: progress.faults().clone(),
        committed: committed.len() as u64,
        aborted: produced - committed.len() as u64,
        weir: match plan.workload {
            Workload::Events => events::audit(&sandbox, &committed),
            Workload::Upserts => plan.upserts().audit(&sandbox, &committed),
        },
        kafka_engine: rival.map(|rival| audit_engine(&rival, &mut topic, &committed)),
        tokens_without_parts: progress.tokens_without_parts.load(Ordering::Relaxed),
    }
}

fn audit_engine(rival: &Sandbox, topic: &mut Topic, committed: &[u64]) -> Audit {
    // The engine does not commit past markers and aborted records, so its lag need not reach 0.
    topic.observe_group(&rival.name);
    let has_all = || rival.number("SELECT uniqExact(id) FROM events") >= committed.len() as u64;
    if !catches_up(topic, has_all) {
        eprintln!("The Kafka table engine stopped at a lag of {}", topic.lag());
    }
    rival.sql("DROP TABLE queue SYNC");
    events::audit(rival, committed)
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "{:?}, {:?} group protocol, seed {}: {} faults, {} records committed and {} aborted, {} s",
            self.plan.workload,
            self.plan.protocol,
            self.plan.seed,
            self.faults.values().sum::<u64>(),
            self.committed,
            self.aborted,
            self.time.as_secs()
        )?;
        for (kind, count) in &self.faults {
            writeln!(out, "{count:>7}  {kind}")?;
        }
        let count = self.tokens_without_parts;
        writeln!(
            out,
            "{count:>7}  tokens that ClickHouse left without a part, removed before its restart"
        )?;
        let engine = self.kafka_engine.map(|audit| ("Kafka engine", audit));
        for (name, audit) in [("weir", self.weir)].into_iter().chain(engine) {
            writeln!(out, "{name:<13} table: {}", audit.table)?;
            writeln!(out, "{name:<13} view:  {}", audit.view)?;
        }
        engine.map_or(Ok(()), |_| {
            writeln!(out, "The engine met only the kills of the two servers.")
        })
    }
}
