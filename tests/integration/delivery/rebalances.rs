//! Partitions that move between processes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use crate::support::{
    Launch, Network, Sandbox, Scene, Side, Step, Trap, wait_until, wait_until_equal,
};

/// `join` is the request with which the scene's group protocol joins.
fn split_a_crashed_batch(scene: Scene, side: Side, join: Step) {
    let (mut first, _insert, _network) = scene.start_and_hold(Step::Insert, side);
    // Both successors join while the group still waits for the dead member.
    let networks = [(); 2].map(|()| Network::new(&scene.sandbox));
    let joins = networks.each_ref().map(|it| it.hold(join, Side::Request));
    let mut pair = networks
        .each_ref()
        .map(|it| scene.launch.through(it).start());
    joins.iter().for_each(Trap::wait);
    first.kill();
    joins.iter().for_each(Trap::release);

    scene.topic.wait_until_drained();
    wait_until_equal("an even share", [2, 2], || {
        pair.each_mut().map(|it| it.partitions().len())
    });
    let inserts: u64 = networks.iter().map(|it| it.seen(Step::Insert)).sum();
    assert_eq!(inserts, 1);
    wait_until_equal("the intent to go", [""; 4], || scene.topic.metadata());

    scene.topic.send_events(30..60);
    scene.topic.wait_until_drained();
    scene.sandbox.assert_events(0..60);
}

#[test]
fn a_written_batch_that_is_split_between_two_processes_is_finished_once() {
    split_a_crashed_batch(Scene::new("events", 4), Side::Answer, Step::Join);
}

#[test]
fn an_unwritten_batch_that_is_split_under_the_consumer_protocol_is_finished_once() {
    let scene = Scene::new("events", 4).with_consumer_protocol();
    split_a_crashed_batch(scene, Side::Request, Step::Heartbeat);
}

fn grow_to_three_and_shrink(configure: impl Fn(Launch) -> Launch) {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 6);
    let launch = configure(sandbox.weir(&topic, "events"));
    let produced = AtomicU64::new(0);
    let wait_for_progress = || {
        let goal = produced.load(Ordering::SeqCst) + 1000;
        wait_until("more rows", || sandbox.count("events") >= goal);
    };
    let mut first = launch.start();

    thread::scope(|scope| {
        // Dropped at the end of the scope, also by a panic.
        let (_producing, ended) = channel::<()>();
        let (producer, produced) = (topic.producer(), &produced);
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                let next = produced.fetch_add(60, Ordering::SeqCst);
                producer.send_events(next..next + 60);
            }
            producer.flush();
        });

        wait_for_progress();
        let mut others = [launch.start(), launch.start()];
        wait_until_equal("an even share", [2, 2], || {
            others.each_mut().map(|it| it.partitions().len())
        });
        wait_for_progress();
        for other in &mut others {
            other.stop();
        }
        wait_for_progress();
    });

    topic.wait_until_drained();
    first.stop();
    sandbox.assert_events(0..produced.into_inner());
}

#[test]
fn one_process_becomes_three_under_load_with_cooperative_rebalances() {
    grow_to_three_and_shrink(|launch| launch);
}

#[test]
fn one_process_becomes_three_under_load_with_eager_rebalances() {
    grow_to_three_and_shrink(|it| it.set("WEIR_KAFKA_OPT_PARTITION_ASSIGNMENT_STRATEGY", "range"));
}

#[test]
fn one_process_becomes_three_under_load_with_the_consumer_protocol() {
    grow_to_three_and_shrink(|launch| launch.with_consumer_protocol());
}
