//! Writes typed values to columns, as a decoder of any format would.

use super::*;
use crate::sql::ColumnType;

fn compile(type_name: &str) -> (ColumnNode, Vec<Buffer>) {
    let mut compiler = NodeCompiler {
        server_zone: "UTC".to_owned(),
        ..NodeCompiler::default()
    };
    let Ok(node) = compiler.node(&ColumnType::parse(type_name).unwrap(), "v") else {
        panic!("{type_name} has an unknown zone");
    };
    (node, vec![Buffer::default(); compiler.holds_offsets.len()])
}

/// Returns what a column of this type stores for the value, as RowBinary.
fn stored(type_name: &str, value: Value) -> Result<Vec<u8>, BadValue> {
    let (node, mut buffers) = compile(type_name);
    node.write(value, &mut buffers)?;
    let mut bytes = Vec::new();
    ColumnReader::new(&buffers).next_value(&node, &mut bytes);
    Ok(bytes)
}

fn decimal(unscaled: i64, decimals: usize) -> Value<'static> {
    Value::Decimal(ShortDecimal {
        decimals,
        ..unscaled.into()
    })
}

#[test]
fn typed_values_are_converted_to_the_type_of_their_column() {
    let cases: &[(&str, Value, &[u8])] = &[
        ("Int16", decimal(-2, 0), &(-2_i16).to_le_bytes()),
        ("Int64", decimal(i64::MIN, 0), &i64::MIN.to_le_bytes()),
        ("Int128", decimal(-2, 0), &(-2_i128).to_le_bytes()),
        ("Decimal(9, 3)", decimal(1234, 2), &12_340_i32.to_le_bytes()),
        ("Decimal(9, 1)", decimal(1200, 3), &12_i32.to_le_bytes()),
        (
            "Decimal(38, 1)",
            Value::Number("1e30"),
            &10_i128.pow(31).to_le_bytes(),
        ),
        ("Float64", decimal(-15, 1), &(-1.5_f64).to_le_bytes()),
        ("String", decimal(-5, 3), b"\x06-0.005"),
        ("Bool", Value::Bool(true), &[1]),
        ("UInt16", Value::Bool(true), &[1, 0]),
        ("String", Value::Text("ab"), b"\x02ab"),
        ("FixedString(3)", Value::Bytes(&[0xFF]), &[0xFF, 0, 0]),
        ("Date", Value::Days(258), &[2, 1]),
        (
            "DateTime64(6)",
            Value::Instant(5, Unit::Millis),
            &5000_i64.to_le_bytes(),
        ),
        (
            "String",
            Value::Instant(5, Unit::Millis),
            b"\x181970-01-01T00:00:00.005Z",
        ),
        (
            "Time",
            Value::Duration(2_000_000, Unit::Micros),
            &2_i32.to_le_bytes(),
        ),
        ("Nullable(UInt8)", decimal(7, 0), &[0, 7]),
        ("Nullable(UInt8)", Value::Null, &[1]),
        ("Array(String)", Value::Null, &[0]),
    ];
    for (type_name, value, expected) in cases {
        assert_eq!(
            stored(type_name, *value).as_deref(),
            Ok(*expected),
            "{value} as {type_name}"
        );
    }
}

#[test]
fn a_typed_value_that_would_change_is_refused() {
    let cases = [
        ("UInt8", decimal(256, 0), BadValue::OUT_OF_RANGE),
        ("UInt64", decimal(-1, 0), BadValue::OUT_OF_RANGE),
        (
            "Int32",
            decimal(15, 1),
            BadValue("its fraction would be lost"),
        ),
        ("Date", Value::Days(-1), BadValue::OUT_OF_RANGE),
        ("Int32", Value::Bytes(b"1"), BadValue("it is binary")),
        ("Array(Int32)", decimal(1, 0), BadValue::WRONG_KIND),
    ];
    for (type_name, value, expected) in cases {
        assert_eq!(
            stored(type_name, value),
            Err(expected),
            "{value} as {type_name}"
        );
    }
}

/// A 16-byte decimal has no fast path, so it shows what the general parser makes of each text.
#[test]
fn the_fast_path_for_short_numbers_agrees_with_the_general_parser() {
    let mut rng = fastrand::Rng::with_seed(6);
    let mut accepted = 0;
    for _ in 0..5000 {
        let text = String::from_iter(
            (0..rng.u8(..6)).filter_map(|_| rng.choice(*b"00159.-+e").map(char::from)),
        );
        let short = stored("Decimal(18, 2)", Value::Number(&text)).ok();
        let wide = stored("Decimal(38, 2)", Value::Number(&text)).ok();
        let wide = wide.map(|bytes| i128::from_le_bytes(bytes.try_into().unwrap()));
        let expected = wide.filter(|units| units.abs() < 10_i128.pow(18));
        accepted += usize::from(short.is_some());
        assert_eq!(
            short,
            expected.map(|units| units.to_le_bytes()[..8].to_vec()),
            "{text}"
        );
    }
    assert!(accepted > 1000, "{accepted}");
}

#[test]
fn arrays_survive_row_binary_across_pages() {
    let (node, mut buffers) = compile("Array(Nullable(String))");
    let ColumnNode::Array(array) = &node else {
        panic!("{node:?} is no array");
    };
    let (rows, mut expected) = (40_000, Vec::new());
    for row in 0..rows {
        let (length, text) = (row % 9, row.to_string());
        push_varint(&mut expected, length);
        for index in 0..length {
            let is_null = index == 2;
            let value = if is_null {
                Value::Null
            } else {
                Value::Text(&text)
            };
            array.element.write(value, &mut buffers).unwrap();
            expected.push(is_null.into());
            if !is_null {
                push_string(&mut expected, text.as_bytes());
            }
        }
        buffers[array.offsets].end_array(length as u64);
        for buffer in &mut buffers {
            buffer.keep();
        }
    }
    assert!(buffers.iter().all(|buffer| buffer.pages().count() > 2));

    let (mut reader, mut read) = (ColumnReader::new(&buffers), Vec::new());
    (0..rows).for_each(|_| reader.next_value(&node, &mut read));
    assert!(read == expected);

    let mut copy = vec![Buffer::default(); buffers.len()];
    let rest = (0..rows).fold(&read[..], |rest, _| append_value(&mut copy, &node, rest));
    assert!(rest.is_empty());
    let bytes = |buffer: &Buffer| Vec::from_iter(buffer.pages()).concat();
    assert!(copy.iter().map(bytes).eq(buffers.iter().map(bytes)));
}

#[test]
fn a_block_writer_knows_its_position_across_chunks() {
    let mut writer = BlockWriter::new(1, 1);
    let mut places = Vec::new();
    for (byte, length) in (1..).zip([3, 20_000, 15_000, 15_000, 15_000, 15_000, 0, 70_000, 5]) {
        places.push((writer.position(), vec![byte; length]));
        writer.push_bytes(vec![byte; length]);
    }
    let (end, block) = (writer.position(), writer.finish().concat());
    assert_eq!(end, block.len());
    for (start, data) in places {
        assert!(block[start..].starts_with(&data), "at {start}");
    }
}
