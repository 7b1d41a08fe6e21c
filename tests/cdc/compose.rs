//! The compose stack's own SQL, connector, traffic and settings, outside containers.

use serde_json::{Value, json};

use crate::connect::{Connector, Wrapper};
use crate::database::{Database, port};
use crate::support::{Sandbox, deployed};

const TABLES: [(&str, &str, &str); 2] = [
    ("customers", "id, name, country", "id, name, country"),
    (
        "orders",
        "id, customer_id, status, (amount * 100)::bigint, \
         (extract(epoch FROM placed_at) * 1000000)::bigint",
        "id, customer_id, status, toInt64(amount * 100), toUnixTimestamp64Micro(placed_at)",
    ),
];

#[test]
fn the_stack_mirrors_its_database() {
    let sandbox = Sandbox::with(&[]);
    let postgres = Database::create("postgres", &sandbox.name);
    postgres.run(&deployed::file("stack/tables.sql", &sandbox));
    let connector = deployed::file("stack/connector.json", &sandbox);
    let mut connector: Value = serde_json::from_str(&connector).unwrap();
    connector["database.hostname"] = json!("127.0.0.1");
    connector["database.port"] = json!(port("postgres"));
    let _connector = Connector::start(&sandbox.name, Wrapper::With, connector);
    let password = tempfile::NamedTempFile::new().unwrap();
    let mut weir = deployed::launch("compose.yaml", &sandbox, password.path()).start();
    sandbox.wait_for_rows("SELECT count() FROM customers_live", "100");
    postgres.run(&deployed::file("stack/traffic.sql", &sandbox).repeat(12));
    for (table, source, copy) in TABLES {
        let rows = postgres.run(&format!("SELECT {source} FROM {table} ORDER BY id"));
        let copied = format!("SELECT {copy} FROM {table}_live ORDER BY id");
        sandbox.wait_for_rows(&copied, &rows.trim_end().replace('|', "\t"));
    }
    let statuses = sandbox.sql("SELECT DISTINCT status FROM orders_live ORDER BY status");
    assert_eq!(statuses, "new\npaid\nshipped");
    assert!(sandbox.count("orders_live") < sandbox.number("SELECT max(id) FROM orders_live"));
    weir.stop();
}
