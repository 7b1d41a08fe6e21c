//! Tests of columns that are filled from paths.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::encode::testing::changelogs::{
    Pipe, debezium, delete, history, insert, message, options, state, tombstone, wrapped,
};
use crate::encode::testing::table;
use crate::encode::{Options, Plan, UnknownFields};
use crate::format::{Format, Path};

fn mapped(format: Format, list: &str) -> Options {
    Options {
        column_map: list.split(',').map(|it| it.parse().unwrap()).collect(),
        unknown_fields: UnknownFields::Error,
        ..options(format)
    }
}

#[test]
fn a_path_is_spelled_one_way() {
    for text in ["a", "a.b[10][0].c", "\"a.b\".\"\".c d"] {
        assert_eq!(text.parse::<Path>().unwrap().to_string(), text);
    }
    let too_long = ".a".repeat(33);
    for text in ["", "a.", "[0]", "a[-1]", "a[0]b", "\"a", &too_long[1..]] {
        assert!(text.parse::<Path>().is_err(), "{text}");
    }
}

#[test]
fn paths_lead_through_objects_arrays_and_strings() {
    let mut pipe = Pipe::new(
        "(id Int8, city String DEFAULT 'none', price Nullable(Int8), address String) ENGINE MergeTree ORDER BY id",
        mapped(
            Format::Json,
            "id=no,city=wrong,t.city=address.city,price=items[1].price,other.id=x",
        ),
    );
    let row = |value| message(Value::Null, value);
    pipe.send(&[
        row(json!({"no": 1, "address": {"City": "Oslo"}, "items": [{}, {"price": 5}]})),
        row(json!({"no": 2, "id": 9, "items": "[0, \"{\\\"price\\\": 6}\"]", "city": "Rome"})),
        row(json!([{"NO": 3, "address": "far", "items": [{"price": 7}]}, {"no": 4, "items": 1}])),
    ]);
    let misfit = row(json!({"items": [0, {"price": 300}]}));
    pipe.refuse(&misfit, "field \"items[1].price\" is 300", "Change");
    let cut_short = row(json!({"address": "{\"city\": \"Oslo\", "}));
    pipe.refuse(&cut_short, "its text is not valid JSON", "");
    pipe.refuse(&row(json!({"items": []})), "no field of the record", "");
    pipe.refuse(&row(json!({"no": 5, "wrong": 1})), "has no column", "");
    assert_eq!(
        pipe.lines("SELECT * FROM t ORDER BY id"),
        [
            "1|Oslo|5|{\"City\":\"Oslo\"}",
            "2|none|6|",
            "3|none|\\N|far",
            "4|none|\\N|"
        ]
    );
}

#[test]
fn the_schema_holds_along_the_path() {
    let mut pipe = Pipe::new(
        &history("id Int8, price Decimal(9, 2)"),
        mapped(Format::Debezium, "price=items[0].price"),
    );
    let price = json!({"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}});
    let items = json!([{"field": "items", "type": "array", "items": {"type": "struct", "fields": [price]}}]);
    let row = json!({"id": 1, "items": [{"price": "Dzw="}]});
    pipe.send(&[wrapped(insert(row), items)]);
    assert_eq!(pipe.changes("price"), ["39"]);
}

#[test]
fn a_mapped_column_places_the_row() {
    let mut pipe = Pipe::new(
        &state("number Int8, city String", "(city, number)"),
        mapped(Format::Debezium, "number=id,city=address.city"),
    );
    let row = |id, city, street| json!({"id": id, "address": json!({"street": street, "city": city}).to_string()});
    let update = |old, new| debezium("u", old, new);
    pipe.send(&[insert(row(1, "Oslo", 1)), insert(row(2, "Oslo", 1))]);
    let stays = update(row(1, "Oslo", 1), row(1, "Oslo", 2));
    assert_eq!(pipe.try_send(&stays), Ok(1));
    let moves = update(row(1, "Oslo", 2), row(1, "Rome", 2));
    assert_eq!(pipe.try_send(&moves), Ok(2));
    pipe.send(&[delete(row(2, "Oslo", 1))]);
    assert_eq!(pipe.try_send(&tombstone(2)), Ok(0));
    assert_eq!(pipe.live("number, city"), ["1|Rome"]);
}

#[test]
fn a_placeholder_in_the_root_is_no_missing_path() {
    let mut pipe = Pipe::new(
        &history("id Int8, city String"),
        mapped(Format::Debezium, "city=address.city"),
    );
    let row = json!({"id": 1, "address": "__debezium_unavailable_value"});
    let update = debezium("u", Value::Null, row);
    pipe.refuse(&update, "\"address.city\" holds Debezium's placeholder", "");
}

#[test]
fn an_old_value_that_lacks_the_path_does_not_borrow_the_new_one() {
    let mut pipe = Pipe::new(
        &history("city String"),
        mapped(Format::Maxwell, "city=address.city"),
    );
    let update = json!({"database": "shop", "type": "update", "data": {"address": {"city": "Oslo"}}, "old": {"address": {"city": null}}});
    pipe.send(&[message(Value::Null, update)]);
    assert_eq!(pipe.changes("_op, city"), ["-U|", "+U|Oslo"]);
}

#[test]
fn only_entries_for_the_table_count() {
    let table = Arc::new(table(&[("a", "Int8"), ("_offset", "Int64")]));
    let plan = |list| Plan::new(table.clone(), &mapped(Format::Json, list));
    let fingerprint = |list| plan(list).unwrap().fingerprint();
    assert_eq!(fingerprint("b=x"), fingerprint("other.a=x"));
    assert_ne!(fingerprint("b=x"), fingerprint("a=x"));
    assert_ne!(fingerprint("a=x"), fingerprint("a=x.y"));
    let refusal = plan("_offset=x").unwrap_err().to_string();
    assert!(refusal.contains("WEIR_COLUMN_MAP names shop.orders._offset"));
}
