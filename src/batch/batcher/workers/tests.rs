use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::batch::{Limits, Policy};
use crate::encode::Plan;
use crate::encode::testing::changelogs::options;
use crate::encode::testing::table;
use crate::format::Format;
use crate::process::route::Routing;
use crate::process::route::tests::rules;
use crate::sql::{Check, TableName};

fn batcher(rng: &mut Rng, format: Format) -> Batcher {
    let mut columns = vec![
        ("id", "UInt8"),
        ("a", "Array(Array(String))"),
        ("_op", "String"),
    ];
    columns.extend(rng.bool().then_some(("_headers", "Map(String, String)")));
    let mut table = table(&columns);
    table.name = TableName::new("d", "t");
    table.checks.extend(rng.bool().then(|| Check {
        name: "c".into(),
        expression: "id < 9".into(),
    }));
    let limits = Limits {
        rows: rng.usize(1..2000),
        bytes: rng.usize(1..60_000),
        wait: Duration::ZERO,
    };
    let policy = Policy {
        dead_letters: (rng.u8(..4) > 0).then(|| (rng.usize(..20), 0.0)),
        skipped: [(0, rng.i64(0..3000))].into(),
    };
    let route = Routing::new(rules(format, "t")).unwrap().route_of("shop.a");
    let mut batcher = Batcher::new(route, limits, policy);
    let name = table.name.clone();
    batcher.set_plan(
        &name,
        Some(Plan::new(table.into(), &options(format)).unwrap().into()),
    );
    batcher.read(0, rng.i64(0..5), rng.bool().then(|| rng.i64(0..3000)));
    batcher.take_seeks(true, Moment::ZERO);
    batcher
}

/// A few are bad, have a new field, or give no row or two.
fn value(rng: &mut Rng, format: Format) -> Option<String> {
    let id = if rng.u16(..300) == 0 {
        256
    } else {
        rng.u16(..256)
    };
    let array = ["[]", r#"[["x"],[]]"#, r#"[["y","z"]]"#][rng.usize(..3)];
    let fields = format!(
        r#""id":{id},"a":{array},"new{}":1"#,
        rng.u16(..400).max(397)
    );
    let op = ["c", "u", "d"][rng.usize(..3)];
    let value = match format {
        Format::Json => format!("{{{fields}}}").repeat(rng.usize(1..3)),
        _ => format!(r#"{{"op":"{op}","before":{{{fields}}},"after":{{{fields}}}}}"#),
    };
    (rng.u8(..30) > 0).then_some(value)
}

/// All that the batcher shows while it takes 1,500 records.
fn story(seed: u64, workers: &mut Workers) -> String {
    let rng = &mut Rng::with_seed(seed);
    let format = [Format::Json, Format::Debezium][rng.usize(..2)];
    let (mut batcher, mut story, mut offset) = (batcher(rng, format), String::new(), 0);
    let messages = Vec::from_iter((0..1500).map(|_| {
        offset += 1 + i64::from(rng.u8(..20) == 0);
        let headers: Vec<Header> = vec![(b"h".into(), Some(offset.to_string().into()))];
        (offset, rng.u16(..500) == 0, value(rng, format), headers)
    }));
    let (mut rest, table) = (&messages[..], TableName::new("d", "t"));
    while !rest.is_empty() {
        let run = &rest[..rng.usize(1..300).min(rest.len())];
        let items = run
            .iter()
            .map(|(offset, is_end, value, headers)| match is_end {
                true => Item::End(*offset),
                false => Item::Record(Record {
                    topic: "shop.a",
                    partition: 0,
                    offset: *offset,
                    timestamp_ms: Some(offset * 7),
                    key: None,
                    value: value.as_deref().map(str::as_bytes),
                    headers,
                    file_origin: None,
                }),
            });
        let now = Duration::from_secs((messages.len() - rest.len()) as u64);
        let taken = batcher.accept_with(workers, 0, items, now);
        rest = &rest[taken..];
        let stops = Vec::from_iter(batcher.stopped().map(|(_, it)| (&it.stop, it.offset)));
        writeln!(
            story,
            "{taken} {} {:?} {stops:?}",
            batcher.bytes(),
            batcher.opened()
        )
        .unwrap();
        writeln!(
            story,
            "{:?} {:?}",
            batcher.take_unknown_fields(&table),
            batcher.take_passed()
        )
        .unwrap();
        if (batcher.is_full() || rest.is_empty())
            && let Some(sealed) = batcher.seal(usize::MAX)
        {
            writeln!(
                story,
                "{:?} {} {}",
                sealed.ranges, sealed.records, sealed.bytes
            )
            .unwrap();
            writeln!(story, "{:?} {:?}", sealed.heads, sealed.sealing).unwrap();
            for rows in sealed.tables.into_values() {
                let offsets = Vec::from_iter(rows.shares.iter().map(|it| it.row_offsets.clone()));
                let sealed = rows.seal();
                writeln!(story, "{:?}", sealed.tallies).unwrap();
                writeln!(
                    story,
                    "{offsets:?} {:?} {:?}",
                    sealed.fingerprint(0),
                    sealed.block.chunks.concat()
                )
                .unwrap();
            }
        }
    }
    story
}

#[test]
fn several_threads_give_the_rows_digests_and_stops_of_one() {
    let (mut helped, mut copied) = (0, 0);
    for seed in 0..100 {
        let mut several = Workers {
            least_chunk_bytes: 500,
            ..Workers::new(2 + seed as usize % 4)
        };
        assert!(
            story(seed, &mut several) == story(seed, &mut Workers::new(1)),
            "seed {seed}"
        );
        helped += usize::from(!several.encoders.is_empty());
        copied += usize::from(several.copies_headers);
    }
    assert!(helped > 80 && copied > 30, "{helped} {copied}");
}
