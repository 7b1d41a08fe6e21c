//! A redrive that the released weir has begun, of dead letters that it has written.

use crate::handover::{SIDES, released};
use crate::support::{Network, Sandbox, Side, Step, Trap};

const JOURNAL: &str = "weir_dead_letters_redrives";
const INSERTS_PER_BATCH: usize = 3;

/// Kills the released redrive at this insert of the second of its three batches.
fn hand_over_at(insert: usize) {
    for side in SIDES {
        let sandbox = Sandbox::with(&["events"]);
        sandbox.sql("ALTER TABLE events ADD CONSTRAINT closed CHECK id > 1000000");
        let topic = sandbox.topic("events", 2);
        topic.send_events(0..30);
        let launch = (sandbox.weir(&topic, "events"))
            .set("WEIR_ON_ERROR", "dead-letter")
            .set("WEIR_DEAD_LETTER_MAX_SHARE", "100%");
        released(&launch).drain();
        sandbox.sql("ALTER TABLE events DROP CONSTRAINT closed");

        let redrive = launch.set("WEIR_BATCH_MAX_ROWS", 10).args(&["redrive"]);
        let network = Network::new(&sandbox);
        let hold = |_| network.hold(Step::Insert, side);
        let earlier = Vec::from_iter((0..INSERTS_PER_BATCH + insert).map(hold));
        earlier.iter().for_each(Trap::release);
        let held = network.hold(Step::Insert, side);
        let mut weir = released(&redrive).through(&network).start();
        held.wait();
        weir.kill();
        assert!((10..=20).contains(&sandbox.count("events")));

        redrive.run().expect_code(0);
        if side == Side::Request {
            // ClickHouse drops this late insert only if the new weir has used the same token.
            held.release();
            held.wait_for_answer();
        }
        sandbox.assert_events(0..30);
        assert_eq!(sandbox.count("weir_dead_letters"), 0);
        assert_journal_is_plain(&sandbox);
    }
}

/// Each entry is there once, and each batch was applied with the fingerprint that it first had.
#[track_caller]
fn assert_journal_is_plain(sandbox: &Sandbox) {
    let summary = format!(
        "SELECT count() = uniqExact(entry), countIf(state = 'applied'), \
         countIf(state NOT IN ('announced', 'applied')), \
         uniqExact(JSONExtractRaw(intent, 'insert', 'fingerprint')), \
         uniqExact(JSONExtractString(intent, 'insert', 'fingerprint', 'plan')) FROM {JOURNAL}"
    );
    let entries = sandbox.sql(&format!("SELECT * FROM {JOURNAL} ORDER BY entry"));
    assert_eq!(sandbox.sql(&summary), "1\t3\t0\t3\t1", "{entries}");
}

#[test]
fn at_the_entry_that_announces_a_batch() {
    hand_over_at(0);
}

#[test]
fn at_the_rows() {
    hand_over_at(1);
}

#[test]
fn at_the_entry_that_says_applied() {
    hand_over_at(2);
}
