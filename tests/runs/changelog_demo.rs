//! Keeps a table and a summing view equal to a source that has updates and deletes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::demo::show;
use crate::support::{Sandbox, Topic};

/// An id, a status and an amount in cents.
type Order = (i32, &'static str, i32);

/// Each statement in the source, with the row before and after it.
#[rustfmt::skip]
const CHANGES: [(&str, Option<Order>, Option<Order>); 7] = [
    ("INSERT INTO orders VALUES (1, 'new', 19.99, ...)", None, Some((1, "new", 1999))),
    ("INSERT INTO orders VALUES (2, 'new', 5.00, ...)", None, Some((2, "new", 500))),
    ("INSERT INTO orders VALUES (3, 'new', 120.00, ...)", None, Some((3, "new", 12000))),
    ("INSERT INTO orders VALUES (4, 'new', 7.50, ...)", None, Some((4, "new", 750))),
    ("UPDATE orders SET status = 'paid' WHERE id = 1", Some((1, "new", 1999)), Some((1, "paid", 1999))),
    ("UPDATE orders SET status = 'paid', amount = 99.00 WHERE id = 3", Some((3, "new", 12000)), Some((3, "paid", 9900))),
    ("DELETE FROM orders WHERE id = 2", Some((2, "new", 500)), None),
];

fn row((id, status, cents): Order) -> Value {
    let amount = STANDARD.encode(cents.to_be_bytes());
    json!({"id": id, "status": status, "amount": amount, "placed_at": "2026-01-03T09:30:00Z"})
}

/// Writes what Debezium would, and returns the last update's value.
fn produce(topic: &Topic) -> String {
    let producer = topic.producer();
    let mut last_update = String::new();
    for (_, before, after) in CHANGES {
        let (id, op) = match (before, after) {
            (None, Some((id, ..))) => (id, "c"),
            (Some((id, ..)), Some(_)) => (id, "u"),
            (Some((id, ..)), None) => (id, "d"),
            (None, None) => unreachable!("a change has a row"),
        };
        let key = json!({"id": id}).to_string();
        let value = json!({"op": op, "before": before.map(row), "after": after.map(row)});
        let value = value.to_string();
        let record = || producer.record(id % topic.partitions).key(key.as_bytes());
        producer.send_record(record().payload(value.as_bytes()));
        match op {
            "d" => producer.send_record(record()),
            "u" => last_update = value,
            _ => {}
        }
    }
    producer.flush();
    last_update
}

pub fn run() {
    let sandbox = Sandbox::with(&["orders", "signed_orders"]);
    let topic = sandbox.topic("orders", 2);
    println!("\nNow a changelog, as Debezium writes it for these statements:");
    for (statement, ..) in CHANGES {
        println!("  {statement}");
    }
    println!("The last update is\n  {}", produce(&topic));

    println!(
        "\nRunning weir with WEIR_FORMAT=debezium and WEIR_COLUMN_ENCODINGS=amount=decimal:2,\n\
         into the tables of sql/orders.sql and sql/signed_orders.sql."
    );
    for table in ["orders", "signed_orders"] {
        (sandbox.weir(&topic, table))
            .set("WEIR_GROUP", format!("{}.{table}", sandbox.name))
            .set("WEIR_FORMAT", "debezium")
            .set("WEIR_COLUMN_ENCODINGS", "amount=decimal:2")
            .drain();
    }

    let orders = "SELECT id, status, amount FROM orders FINAL ORDER BY id";
    show(&sandbox, orders);
    assert_eq!(
        sandbox.sql(orders),
        "1\tpaid\t19.99\n3\tpaid\t99\n4\tnew\t7.5"
    );
    let totals = "SELECT status, sum(orders), sum(revenue) FROM revenue_by_status \
                  GROUP BY status ORDER BY status";
    show(&sandbox, totals);
    assert_eq!(sandbox.sql(totals), "new\t1\t7.5\npaid\t2\t118.99");
    println!("\nThe table and the summing view equal the source.");
}
