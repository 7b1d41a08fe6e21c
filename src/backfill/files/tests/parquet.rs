//! That ClickHouse gets its own types back through Parquet is tested in tests/integration.

use std::sync::Arc;

use ::parquet::data_type::{
    ByteArray, ByteArrayType, DataType, FixedLenByteArrayType, FloatType, Int32Type, Int64Type,
    Int96, Int96Type,
};
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;

use super::*;
use crate::encode::testing::server::Database;

pub fn from_clickhouse(select: &str, settings: &str) -> Vec<u8> {
    Database::new().row_binary(&format!("{select} SETTINGS {settings} FORMAT Parquet"))
}

/// A column's values, its definition levels and its repetition levels.
type Leaf<'a, T> = (&'a [T], &'a [i16], &'a [i16]);

/// The rows of a file whose columns are all of one physical type.
fn rows<T: DataType>(fields: &str, leaves: &[Leaf<T::T>]) -> Result<String, FileError> {
    let schema = parse_message_type(&format!("message m {{ {fields} }}")).unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema.into(), Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for (values, definitions, repetitions) in leaves {
        let mut column = group.next_column().unwrap().unwrap();
        let typed = column.typed::<T>();
        let [definitions, repetitions] =
            [*definitions, *repetitions].map(|it| (!it.is_empty()).then_some(it));
        typed.write_batch(values, definitions, repetitions).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    let home = TempDir::new().unwrap();
    let file = written(&home, "a", &writer.into_inner().unwrap());
    let lines = read(&stores(&[]), &file, 1, ROOMY)?.into_iter();
    let lines: Vec<_> = lines.map(|it| String::from_utf8(it.1).unwrap()).collect();
    Ok(lines.join(" "))
}

/// The values of a required column.
fn values<T: DataType>(type_name: &str, annotation: &str, values: &[T::T]) -> String {
    let field = format!("required {type_name} a {annotation};");
    let rows = rows::<T>(&field, &[(values, &[], &[])]).unwrap();
    rows.replace("{\"a\":", "").replace('}', "")
}

fn bytes<T: From<ByteArray>>(values: &[&[u8]]) -> Vec<T> {
    values
        .iter()
        .map(|it| ByteArray::from(it.to_vec()).into())
        .collect()
}

#[test]
fn values_are_written_exactly() {
    let int32 = |annotation, numbers: &[i32]| values::<Int32Type>("int32", annotation, numbers);
    let int64 = |annotation, numbers: &[i64]| values::<Int64Type>("int64", annotation, numbers);
    let binary =
        |annotation, texts: &[&[u8]]| values::<ByteArrayType>("binary", annotation, &bytes(texts));
    let fixed = |annotation, texts: &[&[u8]]| {
        let type_name = format!("fixed_len_byte_array({})", texts[0].len());
        values::<FixedLenByteArrayType>(&type_name, annotation, &bytes(texts))
    };
    let int96 = |nanoseconds: u64, day: u32| {
        let value = Int96::from(vec![nanoseconds as u32, (nanoseconds >> 32) as u32, day]);
        values::<Int96Type>("int96", "", &[value])
    };
    let floats = [0.1, -0.0, f32::NAN, f32::NEG_INFINITY];
    let cases = [
        (int32("(UINT_32)", &[-1]), "4294967295"),
        (int64("(INTEGER(64,false))", &[-1]), "18446744073709551615"),
        (
            int32("(DECIMAL(9,3))", &[0, -5, 12_340]),
            "0.000 -0.005 12.340",
        ),
        (int64("(DECIMAL(18,0))", &[0, -5]), "0 -5"),
        (
            binary("(DECIMAL(76,1))", &[&[0xff; 40], &[0, 0x80]]),
            "-0.1 12.8",
        ),
        (
            int32("(DATE)", &[-1, 2_932_896, i32::MAX]),
            r#""1969-12-31" "9999-12-31" "day 2147483647 from 1970""#,
        ),
        (
            int32("(TIME_MILLIS)", &[0, 86_399_001]),
            r#""00:00:00" "23:59:59.001""#,
        ),
        (
            int64("(TIME(NANOS,false))", &[1]),
            r#""00:00:00.000000001""#,
        ),
        (
            int64("(TIMESTAMP_MILLIS)", &[-1]),
            r#""1969-12-31T23:59:59.999Z""#,
        ),
        (
            int64("(TIMESTAMP(MICROS,false))", &[5]),
            r#""1970-01-01T00:00:00.000005""#,
        ),
        (
            int64("(TIMESTAMP(NANOS,true))", &[i64::MIN]),
            r#""1677-09-21T00:12:43.145224192Z""#,
        ),
        (
            int96(86_399_999_999_999, 5_373_484),
            r#""9999-12-31T23:59:59.999999999Z""#,
        ),
        (int96(0, 1_721_426), r#""0001-01-01T00:00:00Z""#),
        (
            values::<FloatType>("float", "", &floats),
            r#"0.10000000149011612 -0.0 "nan" "-inf""#,
        ),
        (
            fixed(
                "(FLOAT16)",
                &[&[0, 0xc1], &[0xff, 0x7b], &[0, 2], &[0, 0x7c]],
            ),
            r#"-2.5 65504.0 0.000030517578125 "inf""#,
        ),
        (
            fixed("(UUID)", &[&[0xab; 16]]),
            r#""abababab-abab-abab-abab-abababababab""#,
        ),
        (binary("(JSON)", &[b"[\"a\",\n1]"]), r#""[\"a\",\n1]""#),
        (binary("", &["é\0".as_bytes()]), r#""é\u0000""#),
        (
            binary("(STRING)", &[b"\xffa\"\xc3"]),
            r#""\udcffa\"\udcc3""#,
        ),
    ];
    for (written, expected) in cases {
        assert_eq!(written, expected);
    }
    let bson = "required group a { required binary b (BSON); }";
    let error = rows::<ByteArrayType>(bson, &[(&bytes(&[b""]), &[], &[])]).unwrap_err();
    assert_says(&error, "column \"a.b\" is of the type BSON");
}

#[test]
fn lists_and_maps_are_read_in_the_forms_of_old_writers_too() {
    let two_levels: Leaf<i32> = (&[1, 2], &[2, 2, 1, 0], &[0, 1, 0, 0]);
    let list = |inner| {
        let field = format!("optional group a (LIST) {{ {inner} }}");
        rows::<Int32Type>(&field, &[two_levels]).unwrap()
    };
    let numbers = r#"{"a":[1,2]} {"a":[]} {"a":null}"#;
    let objects = r#"{"a":[{"x":1},{"x":2}]} {"a":[]} {"a":null}"#;
    assert_eq!(list("repeated int32 x;"), numbers);
    assert_eq!(list("repeated group bag { required int32 x; }"), numbers);
    assert_eq!(list("repeated group array { required int32 x; }"), objects);
    assert_eq!(
        list("repeated group a_tuple { required int32 x; }"),
        objects
    );

    let nested =
        "required group a (LIST) { repeated group array (LIST) { repeated int32 array; } }";
    let leaf: Leaf<i32> = (&[1, 2, 3], &[2, 2, 1, 2], &[0, 2, 1, 1]);
    assert_eq!(
        rows::<Int32Type>(nested, &[leaf]).unwrap(),
        r#"{"a":[[1,2],[],[3]]}"#
    );
    let bare = rows::<Int32Type>("repeated int32 a;", &[(&[1, 2], &[1, 1, 0], &[0, 1, 0])]);
    assert_eq!(bare.unwrap(), r#"{"a":[1,2]} {"a":[]}"#);

    let map = "optional group a (MAP_KEY_VALUE) { repeated group map { required int32 k; optional int32 v; } }";
    let pairs = rows::<Int32Type>(map, &[two_levels, (&[7], &[3, 2, 1, 0], &[0, 1, 0, 0])]);
    assert_eq!(
        pairs.unwrap(),
        r#"{"a":[[1,7],[2,null]]} {"a":[]} {"a":null}"#
    );
    let out_of_step = rows::<Int32Type>(map, &[two_levels, (&[7], &[3, 2, 2, 0], &[0, 0, 1, 0])]);
    assert_says(
        &out_of_step.unwrap_err(),
        "column \"a.map.v\": its values do not match",
    );
}

const NESTED: &str = "SELECT number AS id, if(id % 3 = 0, NULL, repeat('é', id % 40)) AS text, \
    arrayMap(n -> range(n), range(id % 4)) AS lists, \
    mapFromArrays(arrayMap(n -> toString(n), range(id % 3)), range(id % 3)) AS counts, \
    CAST((id, (1, [text])), 'Tuple(x UInt64, y Tuple(UInt8, Array(Nullable(String))))') AS pair";

#[test]
fn every_row_is_read_once_however_a_file_is_split_and_resumed() {
    let (home, stores) = (TempDir::new().unwrap(), stores(&[]));
    let select = format!("{NESTED} FROM numbers(5000)");
    let json =
        format!("{select} SETTINGS output_format_json_quote_64bit_integers = 0 FORMAT JSONEachRow");
    let json = Database::new().row_binary(&json);
    let settings = "output_format_parquet_row_group_size = 1500, output_format_parquet_batch_size = 100, \
        output_format_parquet_data_page_size = 500, max_block_size = 1500";
    let file = written(&home, "a", &from_clickhouse(&select, settings));
    let mut random = fastrand::Rng::with_seed(8);
    for (split_bytes, line_bytes, count) in [(1, 150, 4), (file.size / 2, 999, 2), (u64::MAX, 9, 1)]
    {
        let limits = ReadLimits {
            chunk_bytes: random.usize(1..50_000),
            memory: random.usize(1..20_000),
            line_bytes,
        };
        let expected = lines_of(&json, line_bytes);
        assert_eq!(read(&stores, &file, split_bytes, limits).unwrap(), expected);
        let (kind, spans) = stores.split(&file, split_bytes).unwrap();
        assert_eq!(spans.len(), count);
        for span in spans {
            let rows = &expected[span.start as usize..span.end as usize];
            for skip in [random.usize(..rows.len()), rows.len().min(1500), rows.len()] {
                let rest = read_span(&stores, (&file, kind, span), skip as u64, limits);
                assert_eq!(rest.unwrap(), rows[skip..]);
            }
        }
    }
    let empty = from_clickhouse(&format!("{NESTED} FROM numbers(0)"), settings);
    assert_eq!(
        read(&stores, &written(&home, "b", &empty), 1, ROOMY).unwrap(),
        []
    );
}

#[test]
fn damage_is_an_error_and_never_a_panic_or_a_short_load() {
    let (home, stores) = (TempDir::new().unwrap(), stores(&[]));
    let unguarded = "output_format_parquet_compression_method = 'none', output_format_parquet_write_checksums = 0, \
        output_format_parquet_write_page_index = 0, output_format_parquet_write_bloom_filter = 0";
    let whole = from_clickhouse(&format!("{NESTED} FROM numbers(20)"), unguarded);
    let load = |content: &[u8]| read(&stores, &written(&home, "a", content), 1, ROOMY);
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..300 {
        let mut altered = whole.clone();
        altered[random.usize(4..whole.len())] = random.u8(..);
        match load(&altered) {
            Ok(lines) => assert_eq!(lines.len(), 20),
            Err(error) => assert!(error.fault == FileFault::Damaged, "{error}"),
        }
    }
    for length in [4, 8, 100, whole.len() - 1] {
        assert!(matches!(
            load(&whole[..length]),
            Err(FileError {
                fault: FileFault::Damaged,
                ..
            })
        ));
    }

    let select = "SELECT sipHash64(number) AS noise FROM numbers(20000)";
    let paged = "output_format_parquet_data_page_size = 9000, output_format_parquet_max_dictionary_size = 0";
    let mut altered = from_clickhouse(select, paged);
    altered[100_000] ^= 1;
    let (count, error) = stop_of(&stores, &written(&home, "a", &altered));
    assert!(count > 10_000, "{count}");
    assert_says(&error, &format!("near line {}:", count + 1));
    assert_says(&error, "checksum mismatch");
}
