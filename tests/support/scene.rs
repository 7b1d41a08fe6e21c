//! The usual opening of a delivery test: one batch of events that is about to be delivered.

use super::{Launch, Network, Sandbox, Side, Step, Topic, Trap, Weir};

/// The group has offset 0 everywhere, so weir's first commit is the batch's announce.
pub struct Scene {
    pub launch: Launch,
    pub topic: Topic,
    pub sandbox: Sandbox,
    events: u64,
}

impl Scene {
    /// Events 0 to 29, bound for the table of `sql/<table>.sql`.
    pub fn new(table: &str, partitions: i32) -> Self {
        Self::in_sandbox(Sandbox::with(&[table]), table, partitions, 30)
    }

    pub fn in_sandbox(sandbox: Sandbox, table: &str, partitions: i32, events: u64) -> Self {
        let topic = sandbox.topic("events", partitions);
        topic.send_events(0..events);
        topic.commit_everywhere(0);
        Self {
            launch: sandbox.weir(&topic, table),
            topic,
            sandbox,
            events,
        }
    }

    pub fn with_consumer_protocol(mut self) -> Self {
        self.launch = self.launch.with_consumer_protocol();
        self
    }

    /// Starts a weir that puts all the events in one batch, and waits until `step` is held.
    #[track_caller]
    pub fn start_and_hold(&self, step: Step, side: Side) -> (Weir, Trap, Network) {
        let network = Network::new(&self.sandbox);
        let trap = network.hold(step, side);
        let weir = (self.launch.through(&network))
            .set("WEIR_BATCH_MAX_ROWS", self.events)
            .set("WEIR_BATCH_MAX_WAIT", "20s")
            .start();
        trap.wait();
        (weir, trap, network)
    }

    /// Kills such a weir at `step`. The held message never arrives.
    #[track_caller]
    pub fn crash_at(&self, step: Step, side: Side) {
        let (mut weir, _trap, _network) = self.start_and_hold(step, side);
        weir.kill();
    }
}
