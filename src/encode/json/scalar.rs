//! Reads one JSON string, number or boolean into a scalar column.

use jiter::Peek;

use crate::columns::{BadValue, Literal, Scalar, ShortDecimal, push_integer, push_string};
use crate::encode::error::{EncodeError, EncodeResult};
use crate::json::{JsonReader, PlainNumber};

/// Appends the value that the reader has peeked at. The common pairs of column type and spelling
/// are handled inline.
#[inline(always)]
pub fn write_scalar(
    scalar: &Scalar,
    reader: &mut JsonReader,
    peek: Peek,
    out: &mut Vec<u8>,
) -> EncodeResult {
    match (scalar, peek) {
        (Scalar::String, Peek::String) => push_string(out, reader.known_str()?.as_bytes()),
        (Scalar::FixedPoint(numbers), _) => {
            match reader.try_plain_number(
                #[inline(always)]
                |number| numbers.units(number.into()),
            ) {
                Some(units) => push_integer(out, units, numbers.bytes),
                None => return write_any_spelling(scalar, reader, peek, out),
            }
        }
        (Scalar::Float64, _) => {
            match reader.try_plain_number(
                #[inline(always)]
                |number| ShortDecimal::from(number).to_float(),
            ) {
                Some(value) => out.extend_from_slice(&value.to_le_bytes()),
                None => return write_any_spelling(scalar, reader, peek, out),
            }
        }
        (Scalar::Instant(instants), Peek::String) => {
            let ticks = instants.read(Literal::Text(reader.known_str()?))?;
            push_integer(out, ticks, instants.bytes);
        }
        (Scalar::Bool, Peek::True | Peek::False) => out.push(reader.known_bool(peek)?.into()),
        _ => return write_any_spelling(scalar, reader, peek, out),
    }
    Ok(())
}

#[inline(never)]
fn write_any_spelling(
    scalar: &Scalar,
    reader: &mut JsonReader,
    peek: Peek,
    out: &mut Vec<u8>,
) -> EncodeResult {
    if matches!((scalar, peek), (Scalar::String, Peek::Object | Peek::Array)) {
        push_string(out, reader.skip(peek)?);
        return Ok(());
    }
    Ok(scalar.write(read_literal(reader, peek)?, out)?)
}

#[inline]
pub fn read_literal<'a>(reader: &'a mut JsonReader, peek: Peek) -> EncodeResult<Literal<'a>> {
    Ok(match peek {
        Peek::String => Literal::Text(reader.known_str()?),
        Peek::True | Peek::False => Literal::Bool(reader.known_bool(peek)?),
        Peek::Array | Peek::Object | Peek::Null => return Err(wrong_kind(reader, peek)),
        _ => Literal::Number(reader.known_number(peek)?),
    })
}

/// Returns the error for a value of the wrong kind. If the value is broken JSON, the error says so
/// instead, because no change to the column would help.
#[cold]
pub fn wrong_kind(reader: &mut JsonReader, peek: Peek) -> Box<EncodeError> {
    match reader.skip(peek) {
        Ok(_) => BadValue::WRONG_KIND.into(),
        Err(error) => error.into(),
    }
}

impl From<PlainNumber> for ShortDecimal {
    #[inline(always)]
    fn from(number: PlainNumber) -> Self {
        Self {
            negative: number.negative,
            digits: number.digits,
            decimals: number.decimals,
        }
    }
}
