//! History files in real S3 and HDFS, which `make test-stores` runs and `make test-cdc` does not.

use crate::store::{SECRET, Service, Store};
use crate::support::Side::Answer;
use crate::support::Step::Advance;
use crate::support::workloads::history::{
    BOUNDARY, PARTITIONS, PRODUCED, assert_each_arrives_once, files, lines, overlapping,
};
use crate::support::{Network, Sandbox, assert_mentions, wait_for};

const FOLDER: &str = "day=1/a b+c%20é";

#[test]
fn s3() {
    let store = Store::start(Service::S3);
    // The marker of a folder, as Hadoop and the consoles write it, is no empty Parquet file.
    store.put(&format!("{FOLDER}/folder.parquet/"), b"");
    let wrong = ("AWS_SECRET_ACCESS_KEY", "hunter2");
    try_store(store, wrong, "403 Forbidden");
}

#[test]
fn hdfs() {
    let wrong = ("HADOOP_USER_NAME", "stranger");
    try_store(Store::start(Service::Hdfs), wrong, "Permission denied");
}

fn try_store(mut store: Store, wrong: (&str, &str), refusal: &str) {
    let mut files = files(&Sandbox::with(&[]));
    files.push(("_SUCCESS", b"done".into()));
    files.push(("_temporary/0/part-1.jsonl", lines(0..10).into()));
    for (name, content) in files {
        store.put(&format!("{FOLDER}/{name}"), &content);
    }
    let settings = store.settings();
    let settings = Vec::from_iter(settings.iter().map(|(name, value)| (*name, value.as_str())));
    assert_each_arrives_once(&store.url(FOLDER), BOUNDARY, &settings);
    assert_each_arrives_once(&store.url("day=*/**/part-*"), "auto", &settings);

    store.put("plain/1.jsonl", lines(0..1900).as_bytes());
    store.put("plain/2.jsonl", lines(1900..PRODUCED.start).as_bytes());
    let sandbox = Sandbox::with(&["events"]);
    let (topic, launch) = overlapping(&sandbox, &store.url("plain/"));
    let launch = (settings.iter())
        .fold(launch, |launch, (name, value)| launch.set(name, value))
        .set("WEIR_SWITCH_AT", "0:0,1:0,2:0")
        .unset("WEIR_HISTORY_TIME_FIELD");

    let refused = launch.set(wrong.0, wrong.1).run_to_end().expect_code(3);
    assert_mentions(&refused.log, &[&store.url("plain"), refusal, wrong.0]);
    assert!(!refused.log.contains("hunter2"));

    // With the list fixed, a file is replaced by one as long, and then the store goes down.
    let network = Network::new(&sandbox);
    let first_commit = network.hold(Advance, Answer);
    let mut weir = launch.through(&network).start();
    first_commit.wait();
    weir.kill();
    drop(first_commit);
    let reordered = lines(1950..PRODUCED.start) + &lines(1900..1950);
    store.put("plain/2.jsonl", reordered.as_bytes());
    store.kill();
    let mut weir = launch.start();
    weir.wait_for_log("is out of reach");
    store.restart();

    let changed = format!("{} is not the file", store.url("plain/2.jsonl"));
    let accept = wait_for("the changed file to block", || {
        let mut stops = (0..PARTITIONS).filter_map(|it| weir.blocked(&topic, it));
        let settings = stops.find(|it| it.message.contains(&changed))?.settings;
        (settings.into_iter()).find(|it| it.starts_with("WEIR_HISTORY_ACCEPT"))
    });
    sandbox.wait_for_rows("SELECT count() FROM events", "1900");
    assert!(!weir.stop().log.contains(SECRET));
    launch.assign(&accept).drain();
    sandbox.assert_events(0..PRODUCED.end);
}
