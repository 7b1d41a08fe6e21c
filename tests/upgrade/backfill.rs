//! A load of history files that the released weir has begun.

use crate::handover::{Attempt, Handover, SIDES, assert_format};
use crate::source::{change, send};
use crate::support::Sandbox;
use crate::support::workloads::history::{PRODUCED, files, folder_of, gzip, overlapping};

/// Hands over a load of each kind of file, which the topic overlaps.
fn hand_over_at(is_chosen: impl Fn(&Sandbox, &Attempt) -> bool) {
    for side in SIDES {
        let sandbox = Sandbox::with(&["events"]);
        let (_folder, path) = folder_of(&files(&sandbox));
        let history = format!("{path}/*.gz,rows:{path}/*.{{jsonl,zst,parquet}}");
        let (topic, launch) = overlapping(&sandbox, &history);
        let handover = Handover::new(&sandbox, &topic, &launch).in_batches_of(400);
        let intent = handover.at(side, |attempt| is_chosen(&sandbox, attempt));
        assert_format(&intent, "weir:3:");
        sandbox.assert_events(0..PRODUCED.end);
        // The new weir has gone on with the stored list of files, and has not made its own.
        let loads = "SELECT uniqExact(load), max(kind = 'switch') FROM weir_history";
        assert_eq!(sandbox.sql(loads), "1\t1");
    }
}

#[test]
fn in_the_middle_of_a_compressed_file() {
    hand_over_at(|sandbox, _| sandbox.count("events") > 400);
}

#[test]
fn among_the_splits_of_the_second_entry() {
    hand_over_at(|sandbox, _| sandbox.count("events") > 2000);
}

#[test]
fn after_the_switch_while_the_topic_overlaps_the_files() {
    hand_over_at(|_, attempt| !attempt.intent.contains(r#""at":"#));
}

/// The versions of the files' rows must stay below those of the topic's, whoever wrote them.
#[test]
fn a_snapshot_and_an_archive_of_a_changelog() {
    let archived = [1, 2, 3].map(|id| change(id, id, Some(id), Some(10 * id)));
    let archived = archived.map(|change| format!("{}\n", change.record("debezium").1));
    let snapshot = (1..=6).map(|id| format!("{{\"_id\":{id},\"amount\":{id}}}\n"));
    let (_folder, path) = folder_of(&[
        ("snapshot.jsonl", String::from_iter(snapshot).into()),
        ("changes.gz", gzip(archived.concat())),
    ]);
    let [by_new, by_released] = SIDES.map(|side| {
        let sandbox = Sandbox::with(&[]);
        sandbox.sql(
            "CREATE TABLE things (_id Int64, amount Int64, _version UInt64, _deleted UInt8) \
             ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY _id",
        );
        let topic = sandbox.topic_with("things", 1, &[("retention.ms", "-1")]);
        let live = [
            change(4, 1, Some(10), Some(99)),
            change(5, 6, Some(6), None),
        ];
        send(&topic, "debezium", &live);
        let history = format!("{path}/snapshot.jsonl,{path}/changes.gz");
        let launch = (sandbox.weir(&topic, "things"))
            .set("WEIR_FORMAT", "debezium")
            .set("WEIR_PRIMARY_KEY", "_id")
            .set("WEIR_HISTORY", history)
            .set("WEIR_SWITCH_AT", "0:0");
        let intent = Handover::new(&sandbox, &topic, &launch).at_table("things", side);
        assert_format(&intent, "weir:3:");
        assert_eq!(
            sandbox.sql("SELECT arraySort(groupArray((_id, amount))) FROM things FINAL"),
            "[(1,99),(2,20),(3,30),(4,4),(5,5)]"
        );
        sandbox.sql("SELECT * FROM things FINAL ORDER BY _id")
    });
    assert_eq!(by_new, by_released);
}
