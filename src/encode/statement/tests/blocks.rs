//! Tests of sealing, and of the two hashes that are stored in Kafka.

use std::sync::Arc;

use crate::encode::testing::server::Database;
use crate::encode::testing::{STRICT, block, plan, rows, table};
use crate::encode::{Block, Encoder, Plan, Rows};
use crate::sql::{DefaultKind, Table};

fn partitioned_by_tags() -> Table {
    let mut table = table(&[
        ("tags", "Array(String)"),
        ("day", "UInt8"),
        ("note", "String"),
    ]);
    table.columns[1].default_kind = DefaultKind::Materialized;
    table.columns[1].default_expression = "length(tags)".to_owned();
    table.columns[1].in_partition_key = true;
    table
}

#[test]
fn the_types_may_cross_threads() {
    fn spawn<T: Send + 'static>(value: T) -> T {
        std::thread::spawn(|| value).join().unwrap()
    }
    let plan: Arc<Plan> = spawn(plan(partitioned_by_tags()));
    let encoder: Encoder = spawn(Encoder::new(plan));
    let rows: Rows = spawn(rows(encoder.plan(), &[r#"{"note":1}"#]));
    let block: Block = spawn(encoder.plan().seal(vec![rows]));
    assert_eq!(block.rows, 1);
}

#[test]
fn a_block_does_not_depend_on_its_slices() {
    let plan = plan(partitioned_by_tags());
    let values: Vec<String> = (0..9000)
        .map(|i| format!(r#"{{"tags":{:?},"note":{i}}}"#, vec!["tag"; i % 4]))
        .collect();
    let whole = block(&plan, &values);
    for size in [1, 7, 4000] {
        let slices = values
            .chunks(size)
            .flat_map(|slice| [rows(&plan, slice), Rows::new(&plan)]);
        let sliced = plan.seal(slices.collect());
        assert_eq!((sliced.rows, sliced.placement), (9000, whole.placement));
        assert!(sliced.chunks.concat() == whole.chunks.concat());
        assert!(sliced.chunks.len() < 20 && sliced.chunks.iter().all(|chunk| !chunk.is_empty()));
    }
}

#[test]
fn a_column_sent_with_its_dictionary_keeps_its_values() {
    let server = Database::new();
    let columns = ["few", "many", "long"].map(|it| format!("{it} LowCardinality(String)"));
    let plan = server.plan(&format!("id UInt32, {}", columns.join(", ")));
    let values = Vec::from_iter((0..17_000).map(|id| {
        let (few, long) = (
            "é".repeat((id + 1) % 3) + &"7".repeat(id % 100),
            "x".repeat(id % 200),
        );
        format!(r#"{{"id":{id},"few":"{few}","many":{id},"long":"{long}"}}"#)
    }));
    let block = plan.seal(values.chunks(5000).map(|it| rows(&plan, it)).collect());
    let body = block.chunks.concat();
    assert_eq!(
        memchr::memmem::find_iter(&body, "LowCardinality").count(),
        1
    );
    server.insert(&plan, &block, "token").unwrap();
    let right = "few = repeat('é', (id + 1) % 3) || repeat('7', id % 100) \
                 AND many = toString(id) AND long = repeat('x', id % 200)";
    let name = plan.table().name.quoted();
    let count = server.sql(&format!("SELECT countIf({right}) FROM {name}"));
    assert_eq!(count.trim(), "17000");
}

#[test]
fn placement_follows_only_what_the_partition_key_reads() {
    let placement = |table: &Table, value: &str| block(&plan(table.clone()), &[value]).placement;
    let mut table = partitioned_by_tags();
    let first = placement(&table, r#"{"tags":["a"],"note":"x"}"#);
    assert_eq!(
        first, 11_438_412_725_015_414_775,
        "stored in Kafka, so it must never change"
    );
    assert_ne!(placement(&table, r#"{"tags":["b"],"note":"x"}"#), first);
    table.columns.insert(
        0,
        crate::encode::testing::table(&[("added", "Array(Int8)")])
            .columns
            .remove(0),
    );
    assert_eq!(
        placement(&table, r#"{"tags":["a"],"note":"y","added":[1]}"#),
        first
    );
    table.feeds_partitioned_view = true;
    assert_ne!(
        placement(&table, r#"{"note":"x"}"#),
        placement(&table, r#"{"note":"y"}"#)
    );
}

#[test]
fn the_fingerprint_follows_table_and_options() {
    let first = plan(partitioned_by_tags());
    assert_eq!(
        first.fingerprint(),
        11_445_736_600_213_047_030,
        "changes only with the encoder's revision"
    );
    assert_ne!(
        Plan::new(first.table().clone(), &STRICT)
            .unwrap()
            .fingerprint(),
        first.fingerprint()
    );
    let changes: [fn(&mut Table); 5] = [
        |table| table.columns[2].type_name = "Nullable(String)".to_owned(),
        |table| table.columns[2].name = "Note".to_owned(),
        |table| table.columns[1].default_expression = "1".to_owned(),
        |table| table.columns[1].default_kind = DefaultKind::Default,
        |table| table.server_timezone = "Asia/Tokyo".to_owned(),
    ];
    for change in changes {
        let mut table = partitioned_by_tags();
        change(&mut table);
        assert_ne!(plan(table).fingerprint(), first.fingerprint());
    }
}
