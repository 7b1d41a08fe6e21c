//! A whole MongoDB database from one stream whose updates carry no document, with no DDL written.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::connect::{self, Connector, Wrapper};
use crate::database::{Database, port};
use crate::mirror::{assert_converges, kill_at_an_insert};
use crate::support::{Sandbox, Side};

/// The last appears only after the copy.
const COLLECTIONS: [&str; 3] = ["people", "carts", "reviews"];
const DOCUMENTS: u32 = 12;

/// Each collection has its own kind of `_id`.
fn id(collection: &str, number: u32) -> Value {
    match collection {
        "people" => json!({"$oid": format!("{number:024x}")}),
        "carts" => number.into(),
        _ => format!("r{number}").into(),
    }
}

fn document(id: Value, rng: &mut Rng) -> Value {
    // MongoDB logs a small document whole, in place of a delta that would be no smaller.
    let filler = "x".repeat(300);
    json!({
        "_id": id,
        "name": format!("é \"{}\"", rng.u8(..)),
        "count": rng.u8(..),
        "mixed": rng.u8(..),
        "address": {"city": "Oslo", "geo": {"height": {"$numberLong": "9007199254740993"}}},
        "tags": [filler, "b", "c", "d"],
        "items": [{"sku": "a", "quantity": 1}, {"sku": "b", "quantity": 2}],
    })
}

fn write(collection: &str, step: u32, rng: &mut Rng) -> Value {
    let (id, n) = (id(collection, rng.u32(..DOCUMENTS)), rng.u8(..));
    let mixed = [json!(true), json!("007"), json!(0.5), json!({"a": [n]})];
    let update = match step % 13 {
        0 => json!({"$set": {"name": format!("n{n}"), "count": n}}),
        1 => json!({"$set": {"address.city": format!("c{n}"), "address.geo.depth": n}}),
        2 => json!({"$set": {"items.1.quantity": n, "tags.1": format!("t{n}")}}),
        3 => json!({"$unset": {"name": 1, "address.geo": 1}}),
        4 => json!({"$push": {"items": {"sku": "c", "quantity": n}, "tags": "e"}}),
        5 => json!([{"$set": {"tags": {"$slice": ["$tags", 2]}}}]),
        6 => json!({"$inc": {"count": 1}}),
        7 => json!({"$set": {format!("new{}", n % 3): n, "made.up": [n]}}),
        8 => json!({"$set": {"mixed": mixed[usize::from(n) % mixed.len()]}}),
        9 => json!({"$pop": {"tags": 1}, "$set": {"address.city": null}}),
        10 => return json!({"delete": collection, "deletes": [{"q": {"_id": id}, "limit": 1}]}),
        // A replacement, or an insert if the document is gone.
        _ => document(id.clone(), rng),
    };
    let mut filter = json!({"_id": id});
    let is_whole = update.get("_id").is_some();
    if step % 13 == 9 {
        filter["tags.2"] = json!({"$exists": true});
    }
    json!({"update": collection, "updates": [{"q": filter, "u": update, "upsert": is_whole}]})
}

/// Canonical Extended JSON as weir renders it.
fn plain(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(plain).collect(),
        Value::Object(fields) => match fields.iter().next() {
            Some((mark, id)) if mark == "$oid" => id.clone(),
            Some((mark, Value::String(digits))) if mark.starts_with("$number") => {
                serde_json::from_str(digits).expect("a number")
            }
            _ => fields
                .iter()
                .map(|(name, it)| (name.clone(), plain(it)))
                .collect(),
        },
        other => other.clone(),
    }
}

/// A column cannot tell a null from a missing field, nor `5` from `"5"` once it is a String.
fn line(collection: &str, fields: &Map<String, Value>) -> String {
    let fields = fields.iter().filter(|(_, value)| !value.is_null());
    let shown = fields.map(|(name, value)| {
        let inside = value.as_str().filter(|it| it.starts_with(['{', '[']));
        let mut value = inside.map_or(value.clone(), |it| serde_json::from_str(it).expect("JSON"));
        value.sort_all_objects();
        format!(
            "{name}={}",
            value.as_str().map_or(value.to_string(), str::to_owned)
        )
    });
    let mut shown: Vec<_> = shown.collect();
    shown.sort();
    format!("{collection}: {}", shown.join(" "))
}

fn lines(documents_of: impl Fn(&str) -> Vec<Value>) -> Vec<String> {
    let of = |name| {
        let documents = documents_of(name).into_iter();
        documents.map(move |it| line(name, it.as_object().expect("a document")))
    };
    let mut lines: Vec<_> = COLLECTIONS.into_iter().flat_map(of).collect();
    lines.sort();
    lines
}

#[test]
fn a_stream_of_deltas_gives_equal_collections() {
    let sandbox = Sandbox::with(&[]);
    let name = &sandbox.name;
    let database = Database::new("mongodb", name);
    let mut rng = Rng::with_seed(crate::history::seed());
    let mut fill = |collection| {
        let documents = (0..DOCUMENTS).map(|it| document(id(collection, it), &mut rng));
        format!(
            "{}\n",
            json!({"insert": collection, "documents": Value::from_iter(documents)})
        )
    };
    let [people, carts, reviews] = COLLECTIONS.map(&mut fill);
    database.run(&(people + &carts));

    let topic = connect::topic(&sandbox, format!("{name}.all"));
    let settings = json!({
        "connector.class": "com.mongodb.kafka.connect.MongoSourceConnector",
        "connection.uri": format!("mongodb://127.0.0.1:{}/?replicaSet=weir", port("mongodb")),
        "database": name,
        "startup.mode": "copy_existing",
        "topic.namespace.map": r#"{"*": "all"}"#,
    });
    let connector = Connector::start(name, Wrapper::Without, settings);
    connector.wait_for_snapshot(&topic, 2 * DOCUMENTS as usize);
    database.run(&reviews);

    let launch = (sandbox.weir(&topic, "{table}"))
        .set("WEIR_FORMAT", "mongodb")
        .set("WEIR_CREATE_TABLES", true);
    let mut change = || {
        let steps = (0..39).flat_map(|step| COLLECTIONS.map(|it| (it, step)));
        let script = steps.map(|(it, step)| write(it, step, &mut rng).to_string() + "\n");
        database.run(&script.collect::<String>());
    };
    for side in [Side::Answer, Side::Request] {
        kill_at_an_insert(&sandbox, &launch, side, &mut change);
    }

    let expected = lines(|collection| {
        let answer = database.run(&json!({"find": collection}).to_string());
        let answer: Value = serde_json::from_str(&answer).expect("JSON");
        let documents = answer["cursor"]["firstBatch"].as_array().expect("a batch");
        assert!(!documents.is_empty());
        documents.iter().map(plain).collect()
    });
    assert_converges(&launch, &expected, || {
        lines(|collection| {
            let rows = sandbox.try_bytes(&format!(
                "SELECT * FROM {collection}_live FORMAT JSONEachRow"
            ));
            let rows = rows.unwrap_or_default();
            let rows = serde_json::Deserializer::from_slice(&rows).into_iter();
            rows.map(|row| row.expect("JSON")).collect()
        })
    });

    let events = topic.read_values();
    let updates: Vec<_> = events
        .iter()
        .filter(|it| it.contains("updateDescription"))
        .collect();
    assert!(updates.iter().all(|it| !it.contains("fullDocument")));
    for mark in ["newSize", "items.1.quantity", "address.geo.depth"] {
        assert!(
            updates.iter().any(|it| it.contains(mark)),
            "no update has {mark}"
        );
    }
}
