//! Kills weir at the moment when a sink that only commits after writing would double rows.

use crate::support::workloads::events::{self, Audit};
use crate::support::{Network, Sandbox, Side, Step};

const RECORDS: u64 = 300_000;

pub fn show(sandbox: &Sandbox, query: &str) {
    let format = "FORMAT PrettyCompactNoEscapes SETTINGS output_format_pretty_row_numbers = 0";
    println!("\n{query}\n{}", sandbox.sql(&format!("{query} {format}")));
}

pub fn run() {
    let sandbox = Sandbox::with(&["events"]);
    println!(
        "Kafka is at {} and ClickHouse at {}, with the tables of sql/events.sql.",
        sandbox.brokers, sandbox.url
    );
    let topic = sandbox.topic("events", 4);
    topic.send_events(0..RECORDS);
    println!("Produced {RECORDS} records like {}", events::record(17));

    let launch = sandbox
        .weir(&topic, "events")
        .set("WEIR_BATCH_MAX_ROWS", RECORDS / 6);
    let network = Network::new(&sandbox);
    let inserts = [(); 3].map(|()| network.hold(Step::Insert, Side::Answer));
    inserts[0].release();
    inserts[1].release();
    println!("\nStarting weir.");
    let mut weir = launch.through(&network).start();
    inserts[2].wait();
    weir.kill();
    println!(
        "Killed it with -9 after ClickHouse wrote the third batch, before weir heard so.\n\
         ClickHouse has {} rows, but Kafka has only {} records committed.",
        sandbox.count("events"),
        topic.committed().iter().sum::<i64>()
    );

    println!("\nStarting weir again.");
    launch.drain();
    let query = "SELECT count() AS rows, uniqExact(id) AS distinct_ids,\n       \
                 (SELECT sum(events) FROM account_totals) AS counted_by_the_view\nFROM events";
    show(&sandbox, query);

    let audit = events::audit(&sandbox, &Vec::from_iter(0..RECORDS));
    println!("\nTable: {}. View: {}.", audit.table, audit.view);
    assert_eq!(audit, Audit::default());
    println!("Each record is there once.");
}
