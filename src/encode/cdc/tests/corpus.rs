//! Replays other projects' test files from the directory in `WEIR_TEST_CORPUS`. The files are not
//! part of this project, so these tests are ignored unless `make test` finds that variable set.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::encode::testing::changelogs::*;
use crate::format::Format;

struct Corpus(PathBuf);

impl Corpus {
    fn open() -> Self {
        let directory = std::env::var_os("WEIR_TEST_CORPUS").filter(|path| !path.is_empty());
        Self(
            directory
                .expect("WEIR_TEST_CORPUS must name the corpus")
                .into(),
        )
    }

    fn text(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.join(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
    }

    fn lines(&self, file: &str) -> Vec<String> {
        self.text(file)
            .lines()
            .filter(|line| line.starts_with('{'))
            .map(str::to_owned)
            .collect()
    }

    fn values(&self, file: &str) -> Vec<Message> {
        self.lines(file)
            .into_iter()
            .map(|value| (None, Some(value)))
            .collect()
    }

    /// Reads keys and values from alternate lines.
    fn pairs(&self, file: &str) -> Vec<Message> {
        self.lines(file)
            .chunks(2)
            .map(|pair| (Some(pair[0].clone()), Some(pair[1].clone())))
            .collect()
    }

    /// Reads lines of `key^value`, or of a value alone.
    fn carets(&self, file: &str) -> Vec<Message> {
        let split = |line: &String| match line.split_once('^') {
            Some((key, value)) => (
                Some(key.to_owned()),
                Some(value.to_owned()).filter(|it| !it.is_empty()),
            ),
            None => (None, Some(line.clone())),
        };
        self.lines(file).iter().map(split).collect()
    }

    fn whole(&self, file: &str) -> Message {
        (None, Some(self.text(file)))
    }
}

const PRODUCT: &str = "id Int32, name String, description String, weight Float32";
const PRODUCTS: [&str; 10] = [
    "101|scooter|Small 2-wheel scooter|3.14",
    "102|car battery|12V car battery|8.1",
    "103|12-pack drill bits|12-pack of drill bits with sizes ranging from #40 to #3|0.8",
    "104|hammer|12oz carpenter's hammer|0.75",
    "105|hammer|14oz carpenter's hammer|0.875",
    "106|hammer|18oz carpenter hammer|1",
    "107|rocks|box of assorted rocks|5.1",
    "108|jacket|water resistent black wind breaker|0.1",
    "109|spare tire|24 inch spare tire|22.2",
    "110|jacket|new water resistent white wind breaker|0.5",
];
const SHOWN: &str = "id, name, description, weight";

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn products() {
    let corpus = Corpus::open();
    let mut fewer = PRODUCTS.map(|line| line.replace("3.14", "5.17")).to_vec();
    fewer.drain(1..3);
    let all = PRODUCTS.map(str::to_owned).to_vec();
    let mut piped = corpus.values("flink-cdc/debezium-json.txt");
    piped.retain(|(_, value)| value.as_ref().unwrap().contains(r#""table":"products""#));
    let read = |name| corpus.values(&format!("flink-connector-kafka/{name}.txt"));
    for (records, options, expected) in [
        (
            read("debezium-data-schema-exclude"),
            keyed_by(Format::Debezium, "id"),
            &all,
        ),
        (piped, options(Format::Debezium), &all),
        (read("canal-data"), options(Format::Canal), &fewer),
        (read("maxwell-data"), options(Format::Maxwell), &fewer),
    ] {
        for definition in [
            state(PRODUCT, "id"),
            state(PRODUCT, "(weight, id)"),
            sums(PRODUCT, "id"),
        ] {
            let mut pipe = Pipe::new(&definition, options.clone());
            assert_eq!(
                pipe.send(&records).live(SHOWN),
                *expected,
                "{:?}",
                options.format
            );
        }
    }
    let mut pipe = Pipe::new(&state(PRODUCT, "id"), keyed_by(Format::Debezium, "id"));
    pipe.send(&read("debezium-data-schema-exclude"));
    assert_eq!(
        pipe.send(&corpus.values("paimon/debezium-null-schema-delete.txt"))
            .live(SHOWN),
        PRODUCTS[1..]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn all_types_with_a_schema_that_is_partly_wrong() {
    let corpus = Corpus::open();
    let file: Value =
        serde_json::from_str(&corpus.text("flink-cdc/debezium-data-schema-include.json")).unwrap();
    let records = ["expected_snapshot", "expected_binlog"]
        .map(|name| message(Value::Null, file[name].clone()));
    let columns = "big_un_c UInt64, decimal_c Decimal(8, 4), numeric_c Int32, big_decimal_c Decimal(65, 1), date_c Date, \
        time_c Time, datetime3_c DateTime64(3, 'UTC'), datetime6_c DateTime64(6, 'UTC'), file_uuid UUID, json_c JSON";
    // The schema calls one decimal an int64, and swaps the scale and precision of another.
    let mut pipe = Pipe::new(&history(columns), options(Format::Debezium));
    pipe.refuse(&records[0], "big_un_c", "");
    pipe.restart(encodings(Format::Debezium, "big_un_c=decimal:0"));
    pipe.refuse(&records[0], "more decimal places", "");
    pipe.restart(encodings(
        Format::Debezium,
        "big_un_c=decimal:0,big_decimal_c=decimal:1",
    ));
    pipe.send(&records[..1]);
    // The second record has the row's schema in place of the envelope's, which tells nothing.
    pipe.refuse(&records[1], "no schema tells", "WEIR_COLUMN_ENCODINGS");
    let stated = "big_un_c=decimal:0,big_decimal_c=decimal:1,decimal_c=decimal:4,numeric_c=decimal:0,\
        time_c=micros,datetime3_c=millis,datetime6_c=micros,file_uuid=base64";
    pipe.restart(encodings(Format::Debezium, stated));
    assert_eq!(
        pipe.send(&records[1..])
            .changes("* EXCEPT (_op, _version, datetime3_c)"),
        ["18446744073709551615|123.4567|346|34567892.1|2020-07-17|18:00:22|2020-07-17 18:00:22.123456|\
          651aed08-390f-4893-b2f1-36923e7b7400|{\"key1\":\"value1\"}"; 3]
    );
    assert_eq!(pipe.changes("datetime3_c")[0], "2020-07-17 18:00:22.123");
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn all_types_from_debezium_and_canal() {
    let corpus = Corpus::open();
    let columns = "_id Int32, pt Decimal(2, 1), _serial UInt64, _numeric Nullable(Decimal(8, 3)), _fixed Decimal(40, 3), _date Date, \
        _datetime DateTime('UTC'), _datetime3 DateTime64(3, 'UTC'), _datetime6 DateTime64(6, 'UTC'), _time Time, _year UInt16, \
        _varbin String, _enum String, _set String, _bin String, _big_decimal Decimal(38, 10), _document String";
    let shown = "_numeric, _fixed, _date, _datetime, _datetime3, _datetime6, _time, _year, _varbin, _enum, _set, hex(_bin)";
    let common = "12345.11|123456789876543212345678987654321.11|2023-03-23|2023-03-23 14:30:05|2023-03-23 14:30:05.123|\
        2023-03-23 14:30:05.123456|10:13:23|2023|more bytes|value1|a,b|6279746573";
    // A column named `_timestamp` would be the Kafka record's.
    let timestamp = "JSONExtractString(_document, '_timestamp')";

    let mut pipe = Pipe::new(&history(columns), options(Format::Debezium));
    pipe.send(&corpus.values("paimon/debezium-alltype.txt"));
    assert_eq!(pipe.changes(shown)[0], format!("{common}0000000000"));
    assert_eq!(
        pipe.changes(&format!("_big_decimal, {timestamp}"))[0],
        "2222222222222222300000001111.123456789|2023-03-23T22:00:10.123456Z"
    );

    let mut pipe = Pipe::new(&history(columns), options(Format::Canal));
    pipe.send(&corpus.values("paimon/canal-alltype.txt"));
    assert_eq!(pipe.changes(shown)[0], common);
    assert_eq!(
        pipe.changes(&format!("_id, pt, _serial, _numeric, {timestamp}")),
        [
            "1|1.1|40000000000|12345.11|2023-03-23 15:00:10.123456",
            "2|2.2|50000000000|\\N|"
        ]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn schema_changes() {
    let corpus = Corpus::open();
    let mut pipe = Pipe::new(
        &state("_id Int32, v1 String, v2 Nullable(Int32)", "_id"),
        options(Format::Canal),
    );
    pipe.send(&corpus.values("paimon/canal-alter.txt"));
    assert_eq!(
        pipe.live("_id, v1, v2"),
        ["2|second|\\N", "3|three|30", "5|five|50", "6|six|60"]
    );
    assert_eq!(pipe.encoder.take_passed(), [("schema_change", 2)]);
    pipe.restart(options(Format::Debezium));
    pipe.send(&[corpus.whole("debezium-server-iceberg/serde-with-array2.json")]);
    assert_eq!(pipe.encoder.take_passed(), [("schema_change", 1)]);
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn mongodb_events() {
    let corpus = Corpus::open();
    let columns =
        "_id String, created_at Int64, created_by String, tags Array(String), updated_at Int64";
    let mut pipe = Pipe::new(&state(columns, "_id"), options(Format::DebeziumMongodb));
    let shown = "_id, created_at, created_by, tags, updated_at";
    let start = "67ab25755c0d5ac87eb8c632|1736207571013|peter";
    let inserts = corpus.pairs("paimon/bson-insert.txt");
    for update in corpus.pairs("paimon/bson-update.txt") {
        assert_eq!(
            pipe.send(&inserts).live(shown),
            [format!("{start}|['pending']|1739455297970")]
        );
        assert_eq!(
            pipe.send(&[update]).live(shown),
            [format!("{start}|['succeed']|1739455397970")]
        );
    }
    for delete in corpus.pairs("paimon/bson-delete.txt") {
        assert_eq!(pipe.send(&inserts).send(&[delete]).live(shown), [""; 0]);
    }

    let mut pipe = Pipe::new(
        &state("_id Int64, first_name String", "_id"),
        options(Format::DebeziumMongodb),
    );
    pipe.send(&corpus.carets("risingwave/debezium_mongo_json_customers.1"));
    assert_eq!(
        pipe.live("_id, first_name"),
        ["1001|Sally", "1002|George", "1003|Edward", "1004|Anne"]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn extended_json_types() {
    let corpus = Corpus::open();
    let columns = "id String, created_time Int64, updated_time Int64, deleted_time Int64, register_time Int64, double_nan Float64, \
        double_inf Float64, double_ninf Float64, double_zero Float64, decimal Decimal(3, 2), decimal_nan Float64, undefined Nullable(String), uuid UUID";
    let (key, document) = corpus.pairs("paimon/bson-alltype.txt").remove(0);
    let key = key.map(|key| key.replace("\"dummy\"", "\"1\""));
    let mut pipe = Pipe::new(&history(columns), options(Format::DebeziumMongodb));
    pipe.send(&[(key, Some(json!({"op": "c", "after": document}).to_string()))]);
    assert_eq!(
        pipe.changes("* EXCEPT (_op, _version)"),
        [
            "596e275826f08b2730779e1f|1735934393769|1735934393769|1735934393769|1736997330|nan|inf|-inf|0|3.14|nan|\\N|b84dbfe2-fe4c-4953-a225-990ea3700f29"
        ]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn customers() {
    let corpus = Corpus::open();
    let mut pipe = Pipe::new(
        &state("id Int32, first_name String, last_name String", "id"),
        keyed_by(Format::Debezium, "id"),
    );
    pipe.send(&corpus.carets("risingwave/debezium_log.1"));
    let expected = [
        "1001|Sally|Thomas",
        "1002|George|Bailey",
        "1003|Edward|Walker",
        "1004|Anne1|Kretchmar",
        "1005|add|add2",
    ];
    assert_eq!(pipe.live("id, first_name, last_name"), expected);
    let part = |name| {
        Some(corpus.text(&format!(
            "debezium-server-iceberg/serde-unnested-delete-{name}-withschema.json"
        )))
    };
    pipe.restart(options(Format::Debezium));
    assert_eq!(
        pipe.send(&[(part("key"), part("val"))]).live("id"),
        ["1001", "1002", "1003", "1005"]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn upserts() {
    let corpus = Corpus::open();
    let columns = "ID Int32, firstName String, age UInt8, height Float32, weight UInt16";
    let mut pipe = Pipe::new(&state(columns, "ID"), options(Format::Upsert));
    assert_eq!(
        pipe.send(&corpus.carets("risingwave/upsert_json.1"))
            .live("ID, firstName, age, height, weight"),
        [
            "1|Ethan|18|6.1|180",
            "2|Emily|19|5.4|110",
            "3|Noah|21|6.3|195",
            "4|Emma|20|5.3|130",
            "5|Michael|22|6.2|190",
            "6|Leah|18|5.7|140",
            "9|Jacob|20|5.8|155"
        ]
    );
}

#[test]
#[ignore = "needs WEIR_TEST_CORPUS, a directory of other projects' test files"]
fn flattened_rows() {
    let corpus = Corpus::open();
    let mut pipe = Pipe::new(
        &history("id Int32, order_date Date, _source_table String, _source_position UInt64"),
        options(Format::DebeziumFlat),
    );
    pipe.send(&[corpus.whole("debezium-server-iceberg/unwrap-with-schema.json")]);
    assert_eq!(
        pipe.changes("* EXCEPT _version"),
        ["10003|2016-02-19|orders|33832960|+I"]
    );

    let columns = "ship_date Date32, ship_timestamp DateTime64(6, 'UTC'), ship_timestamp_zoned DateTime64(6, 'UTC'), ship_time Time64(6), ship_time_zoned Time64(6)";
    let mut pipe = Pipe::new(&history(columns), options(Format::DebeziumFlat));
    pipe.send(&[corpus.whole("kafka-connect-iceberg-sink/debezium-annotated-schema.json")]);
    assert_eq!(
        pipe.changes("* EXCEPT (_op, _version)"),
        [
            "2182-08-20|2182-08-19 21:50:56.016196|2023-04-11 20:32:46.821144|20:32:46.821144|20:32:46.821144"
        ]
    );
}
