//! The faults of a run. One that was armed but met no request is not counted.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::super::wait::wait_until;
use super::super::{Fault, Launch, Network, Sandbox, Server, Side, Step, Weir};
use super::{GroupProtocol, Progress};
use crate::support::servers::token_log::forget_tokens_without_parts;

/// The five below and the kills of the two servers. A run has each at least once.
pub const KINDS: usize = 7;

#[derive(Clone, Copy)]
enum Kind {
    Kill,
    Pause,
    Cut,
    Delay,
    Swallow,
}

/// Drawn without replacement, so that a short run has the same mix as a long one.
const DECK: [Kind; 10] = {
    use Kind::{Cut, Delay, Kill, Pause, Swallow};
    [
        Kill, Kill, Pause, Cut, Cut, Cut, Delay, Delay, Swallow, Swallow,
    ]
};

const STEPS: [Step; 11] = {
    use Step::{Advance, Announce, Confirm, Fetch, Heartbeat, Insert, Query};
    [
        Query, Fetch, Heartbeat, Announce, Announce, Confirm, Insert, Insert, Insert, Advance,
        Advance,
    ]
};

/// How long a trap waits for its step. The process may own no partitions for a while.
const AMBUSH: Duration = Duration::from_secs(4);
const FAULTS_PER_SERVER_KILL: Range<u64> = 6..18;

fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

/// A weir process behind its own proxies.
pub struct Victim {
    pub weir: Weir,
    launch: Launch,
    network: Network,
}

impl Victim {
    pub fn start(sandbox: &Sandbox, launch: &Launch) -> Self {
        let network = Network::new(sandbox);
        let launch = launch.through(&network);
        Self {
            weir: launch.start(),
            launch,
            network,
        }
    }

    pub fn suffer(&mut self, number: usize, progress: &Progress, mut rng: Rng) {
        let mut deck = Vec::new();
        while !progress.is_over() {
            if deck.is_empty() {
                deck.extend(DECK);
                rng.shuffle(&mut deck);
            }
            let kind = deck.pop().expect("the deck was refilled");
            self.suffer_once(kind, number, progress, rng.fork());
            sleep(millis(&mut rng, 0..300));
            self.weir.process.assert_running();
        }
    }

    fn suffer_once(&mut self, kind: Kind, number: usize, progress: &Progress, mut rng: Rng) {
        let step = STEPS[rng.usize(..STEPS.len())];
        let side = [Side::Request, Side::Answer][rng.usize(..2)];
        let (name, fault) = match kind {
            Kind::Kill => ("kill -9 of weir", Fault::Hold),
            Kind::Pause => ("SIGSTOP of weir past its session", Fault::Hold),
            Kind::Cut => ("cut", [Fault::Cut, Fault::CutHalfway][rng.usize(..2)]),
            Kind::Delay => ("delayed", Fault::Delay(millis(&mut rng, 100..4000))),
            Kind::Swallow => ("swallowed", Fault::Swallow(millis(&mut rng, 100..4000))),
        };
        let trap = self.network.trap(step, side, fault);
        if !trap.springs_within(AMBUSH) {
            return;
        }
        progress.count(name, format_args!(", weir {number}, {step:?} {side:?}"));
        match kind {
            Kind::Kill => {
                self.weir.kill();
                self.weir = self.launch.start();
                // What a dead process had sent may still arrive.
                if rng.bool() {
                    sleep(millis(&mut rng, 0..2000));
                    trap.release();
                }
            }
            Kind::Pause => {
                let session = match progress.plan.protocol {
                    GroupProtocol::Classic => 3000,
                    GroupProtocol::Consumer => 6000,
                };
                self.weir.pause();
                trap.release();
                sleep(millis(&mut rng, session + 500..session + 4000));
                self.weir.resume();
            }
            Kind::Cut | Kind::Delay | Kind::Swallow => {}
        }
    }
}

/// Kills ClickHouse three times for each kill of the broker, which is slow to come back.
pub fn kill_servers(kafka: &mut Server, clickhouse: &mut Server, run: &Progress, mut rng: Rng) {
    for turn in 0.. {
        let due = run.fault_count() + rng.u64(FAULTS_PER_SERVER_KILL);
        wait_until("more faults to strike weir", || {
            run.is_over() || run.fault_count() >= due
        });
        // Otherwise the kill would always follow another fault closely.
        sleep(millis(&mut rng, 0..1000));
        if run.is_over() {
            return;
        }
        let (name, server) = match turn % 4 {
            1 => ("kill -9 of the broker", &mut *kafka),
            _ => ("kill -9 of ClickHouse", &mut *clickhouse),
        };
        server.kill();
        let forgotten = forget_tokens_without_parts(&server.home().join("data"));
        run.tokens_without_parts
            .fetch_add(forgotten, Ordering::Relaxed);
        server.restart();
        run.count(name, format_args!(", now back"));
    }
}
