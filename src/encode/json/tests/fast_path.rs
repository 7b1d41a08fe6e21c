//! Compares the fast path with the general one. A key with an escape is never guessed, so its value
//! takes the general path.

use std::sync::Arc;

use crate::encode::testing::TestEncoder;
use crate::encode::testing::changelogs::{encodings, options};
use crate::encode::testing::*;
use crate::encode::{Plan, Rows};
use crate::format::Format;

const TYPES: &str = "String; Nullable(String); Bool; UInt8; Nullable(Int64); UInt64; Int128; Float64; \
    Decimal(9, 2); Decimal(18, 4); Date; Nullable(Date32); DateTime; DateTime64(3); DateTime64(9); \
    DateTime64(6, 'Europe/Berlin'); UUID; Nullable(Enum8('a' = 3, '5' = 4))";
const VALUES: &str = r#"null true false 0 -0 5 -5 255 256 01 1. 1.5 -1.25 0.001 1e2 20000 12345678
    123456789 1768435200123 1768435200123456 8999999999999999 9223372036825200 9223372036825200000
    18446744073709551615 -2147472692 "" "a" "5" "12.50" "a\n" "AA==" "/w==" "AeJA" "gAAAAAAAAAA="
    "AAAAAAAAAAAB" "A-JA" "AeJ" "2026-01-15" "0000-00-00" "2026-02-30" "2026-01-15T10:20:30.123456Z"
    "123e-5" "infinity" "__debezium_unavailable_value" "b68a35a7-17ad-35b3-af2a-ae46edb4545a" [1] {}"#;

#[test]
fn the_short_way_stores_and_refuses_what_the_long_way_does() {
    let stated = "plain days seconds millis micros nanos decimal:2 decimal:0 decimal:-1".split(' ');
    let stated = stated.map(|it| encodings(Format::Debezium, &format!("v={it}")));
    let mut stored = 0;
    for options in stated.chain([Format::Json, Format::Debezium].map(options)) {
        for type_name in TYPES.split("; ") {
            let table = table(&[("v", type_name), ("_op", "String")]);
            let plan = Arc::new(Plan::new(table.into(), &options).unwrap());
            let outcome = |key: &str, value: &str, op: &str| {
                let row = format!(r#"{{"{key}":{value},"padding":0}}"#);
                let text = match options.format {
                    Format::Json => row,
                    _ => format!(r#"{{"op":"{op}","before":{row},"after":{row}}}"#),
                };
                let mut rows = Rows::new(&plan);
                let count = TestEncoder::new(plan.clone()).encode(&record(&text), &mut rows);
                count.ok().map(|_| plan.seal(vec![rows]).chunks.concat())
            };
            for value in VALUES.split_whitespace() {
                for op in ["c", "d"] {
                    let short = outcome("v", value, op);
                    assert_eq!(
                        short,
                        outcome(r"\u0076", value, op),
                        "{type_name} {value} {options:?}"
                    );
                    stored += usize::from(short.is_some());
                }
            }
        }
    }
    assert!(stored > 3000, "{stored}");
}
