//! Replays random changes in each format, and compares the table with a map in memory.

use std::collections::BTreeMap;

use base64::Engine;
use fastrand::Rng;

use serde_json::{Value, json};

use crate::encode::OldRows;
use crate::encode::testing::changelogs::*;
use crate::format::Format;

const COLUMNS: &str = "_id Int32, owner Int32, cents Decimal(9, 2), note Nullable(String)";

#[derive(Clone, PartialEq)]
struct Row {
    id: u32,
    owner: u32,
    cents: i32,
    note: Option<&'static str>,
}

/// A row before and after.
type RowChange = (Option<Row>, Option<Row>);

impl Row {
    fn random(id: u32, rng: &mut Rng) -> Self {
        let note = [None, Some(""), Some("é \"q\""), Some("0")][rng.usize(..4)];
        Self {
            id,
            owner: rng.u32(..4),
            cents: rng.i32(-99_999..99_999),
            note,
        }
    }

    fn json(&self, format: Format) -> Value {
        let Self {
            id,
            owner,
            cents,
            note,
        } = self;
        let digits = format!("{:.2}", f64::from(*cents) / 100.0);
        let (id, owner, cents) = match format {
            Format::Debezium | Format::DebeziumFlat => (
                json!(id),
                json!(owner),
                json!(base64::prelude::BASE64_STANDARD.encode(cents.to_be_bytes())),
            ),
            Format::Mongodb | Format::DebeziumMongodb => (
                json!({"$numberLong": id.to_string()}),
                json!(owner),
                json!({"$numberDecimal": digits}),
            ),
            Format::Canal => (
                json!(id.to_string()),
                json!(owner.to_string()),
                json!(digits),
            ),
            _ => (json!(id), json!(owner), digits.parse().unwrap()),
        };
        json!({"_id": id, "owner": owner, "cents": cents, "note": note})
    }

    fn line(&self) -> String {
        format!(
            "{}|{}|{}|{}",
            self.id,
            self.owner,
            self.cents,
            self.note.unwrap_or("\\N")
        )
    }
}

fn random_step(source: &mut BTreeMap<u32, Row>, rng: &mut Rng) -> RowChange {
    let (id, other_id) = (rng.u32(..12), rng.u32(..12));
    let old = source.remove(&id);
    let new = match (&old, rng.u8(..5)) {
        (Some(_), 0) => None,
        (Some(_), 1) if !source.contains_key(&other_id) => Some(Row::random(other_id, rng)),
        (Some(old), 2) => Some(Row {
            owner: old.owner,
            ..Row::random(id, rng)
        }),
        _ => Some(Row::random(id, rng)),
    };
    source.extend(new.clone().map(|row| (row.id, row)));
    (old, new)
}

/// Returns the columns of the old row that differ from the new one's.
fn changed(format: Format, old: &Row, new: &Row) -> Value {
    let (mut old, new) = (old.json(format), new.json(format));
    old.as_object_mut()
        .unwrap()
        .retain(|name, value| new[name] != *value);
    old
}

fn kind<T>(step: &RowChange, [insert, update, delete]: [T; 3]) -> T {
    match step {
        (None, _) => insert,
        (_, Some(_)) => update,
        _ => delete,
    }
}

/// Returns the records for some steps, each with its partition.
fn write(
    format: Format,
    steps: &[RowChange],
    has_old_rows: bool,
    rng: &mut Rng,
) -> Vec<(i32, Message)> {
    let latest = |(old, new): &RowChange| new.as_ref().or(old.as_ref()).unwrap().json(format);
    let old_values = |(old, new): &RowChange| Some(changed(format, old.as_ref()?, new.as_ref()?));
    let canal = |run: &[RowChange]| {
        let (rows, old): (Vec<_>, Vec<_>) =
            run.iter().map(|it| (latest(it), old_values(it))).unzip();
        json!({"data": rows, "old": old, "pkNames": ["_id"], "type": kind(&run[0], ["INSERT", "UPDATE", "DELETE"])})
    };
    let maxwell = |step: &RowChange| json!({"type": kind(step, ["insert", "update", "delete"]), "data": latest(step), "old": old_values(step)});
    let values: Vec<Value> = match format {
        Format::Canal => steps
            .chunk_by(|a, b| kind(a, [0, 1, 2]) == kind(b, [0, 1, 2]))
            .map(canal)
            .collect(),
        Format::Maxwell => steps.iter().map(maxwell).collect(),
        _ => {
            let split = steps.iter().cloned().flat_map(|step| match step {
                (Some(old), Some(new)) if old.id != new.id => {
                    vec![(Some(old), None), (None, Some(new))]
                }
                step => vec![step],
            });
            return split
                .flat_map(|step| write_keyed(format, &step, has_old_rows, rng))
                .collect();
        }
    };
    values
        .into_iter()
        .map(|value| (0, message(Value::Null, value)))
        .collect()
}

fn write_keyed(
    format: Format,
    step: &RowChange,
    has_old_rows: bool,
    rng: &mut Rng,
) -> Vec<(i32, Message)> {
    let id = step.0.as_ref().or(step.1.as_ref()).unwrap().id;
    let json = |row: &Option<Row>| row.as_ref().map(|row| row.json(format));
    let (before, after) = (json(&step.0).filter(|_| has_old_rows), json(&step.1));
    let text = |row: &Option<Value>| row.as_ref().map(Value::to_string);
    let op = kind(step, ["c", "u", "d"]);
    let mut key = json!({"_id": id});
    let value = match format {
        Format::Debezium => {
            let filled =
                (op == "d").then(|| json!({"_id": id, "owner": 0, "cents": "AA==", "note": null}));
            json!({"before": before.or(filled), "after": after, "op": op, "source": {"connector": "postgresql"}})
        }
        Format::DebeziumMongodb => {
            key = json!({"id": id.to_string()});
            json!({"before": text(&before), "after": text(&after), "op": op, "source": {"connector": "mongodb"}})
        }
        Format::Mongodb => {
            let event = json!({"_id": {"_data": "82"}, "operationType": kind(step, ["insert", "replace", "delete"]),
                "documentKey": key, "fullDocument": after, "fullDocumentBeforeChange": before});
            if rng.bool() {
                json!(event.to_string())
            } else {
                event
            }
        }
        Format::DebeziumFlat if op == "d" && rng.bool() => json!({"_id": id, "__deleted": "true"}),
        _ => json!(after),
    };
    let mut records = vec![message(key.clone(), value)];
    if op == "d" && matches!(format, Format::Debezium | Format::DebeziumMongodb) {
        records.push(message(key, Value::Null));
    }
    let mut wrap = |text: Option<String>| {
        text.map(|it| {
            if rng.bool() {
                format!(r#"{{"schema":null,"payload":{it}}}"#)
            } else {
                it
            }
        })
    };
    records
        .into_iter()
        .map(|(key, value)| (id as i32 % 3, (wrap(key), wrap(value))))
        .collect()
}

fn agrees(format: Format, definition: &str, has_old_rows: bool, live_rows: &str) {
    let mut options = match format {
        Format::Debezium | Format::DebeziumFlat => encodings(format, "cents=decimal:2"),
        _ => options(format),
    };
    if has_old_rows {
        options.changelog.old_rows = OldRows::Complete;
    }
    let mut pipe = Pipe::with_lookups(definition, options);
    let mut rng = Rng::with_seed(format as u64);
    // Offsets far apart show any reliance on an order between partitions.
    let (mut source, mut offsets) = (BTreeMap::new(), [1000, 0, 1_000_000]);
    for round in 0..12 {
        let steps: Vec<_> = (0..rng.u8(1..50))
            .map(|_| random_step(&mut source, &mut rng))
            .collect();
        let mut records = write(format, &steps, has_old_rows, &mut rng);
        records.sort_by_key(|(partition, _)| (partition + round) % 3);
        for (partition, message) in records {
            (pipe.partition, pipe.offset) = (partition, offsets[partition as usize]);
            offsets[partition as usize] += 1;
            pipe.send(&[message]);
        }
        if round == 8 {
            pipe.flush();
            pipe.database.sql("OPTIMIZE TABLE t FINAL");
        }
        let found = pipe.lines(&format!(
            "SELECT _id, owner, toInt32(cents * 100), note FROM ({live_rows}) ORDER BY _id"
        ));
        let expected: Vec<_> = source.values().map(Row::line).collect();
        assert_eq!(found, expected, "round {round} of {definition}");
    }
}

fn without_old_rows(format: Format) {
    agrees(
        format,
        &state(COLUMNS, "_id"),
        false,
        "SELECT * FROM t FINAL",
    );
    let latest = "SELECT * FROM (SELECT * FROM t ORDER BY _version DESC LIMIT 1 BY _id) WHERE _op IN ('+I', '+U')";
    agrees(format, &history(COLUMNS), false, latest);
}

/// The old rows come from the records, or else from lookups.
fn with_moves_and_sums(format: Format, has_old_rows: bool) {
    let (moving, alive) = (
        "(owner, _id) PARTITION BY cents > 0",
        "SELECT * FROM t FINAL",
    );
    agrees(format, &state(COLUMNS, moving), has_old_rows, alive);
    agrees(format, &sums(COLUMNS, "(owner, _id)"), has_old_rows, alive);
    // Each old row must cancel an equal one, or a summing view would drift.
    let uncancelled = "SELECT _id, owner, cents, note FROM t GROUP BY ALL HAVING sum(_sign) != 0";
    let definition = sums(COLUMNS, "_id PARTITION BY cents > 0");
    agrees(format, &definition, has_old_rows, uncancelled);
}

fn follows_its_source(format: Format, has_old_rows: &[bool]) {
    without_old_rows(format);
    for has_old_rows in has_old_rows {
        with_moves_and_sums(format, *has_old_rows);
    }
}

#[test]
fn debezium_follows_its_source() {
    follows_its_source(Format::Debezium, &[true, false]);
}

#[test]
fn debezium_flat_follows_its_source() {
    follows_its_source(Format::DebeziumFlat, &[false]);
}

#[test]
fn upsert_follows_its_source() {
    follows_its_source(Format::Upsert, &[false]);
}

#[test]
fn mongodb_follows_its_source() {
    follows_its_source(Format::Mongodb, &[true, false]);
}

#[test]
fn debezium_mongodb_follows_its_source() {
    follows_its_source(Format::DebeziumMongodb, &[true, false]);
}

#[test]
fn canal_follows_its_source() {
    follows_its_source(Format::Canal, &[true]);
}

#[test]
fn maxwell_follows_its_source() {
    follows_its_source(Format::Maxwell, &[true]);
}
