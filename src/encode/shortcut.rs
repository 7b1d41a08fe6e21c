//! The short way for a field whose key was guessed, whose column is a scalar, and whose value is
//! spelled as usual. It writes what the long way would, or else nothing, and refuses nothing.

use super::MAX_BYTES_OF_RECORD;
use super::decoded::Reading;
use super::layout::{Slot, Target};
use super::node::Node;
use super::number::{plain_float, push_integer};
use super::scalar::{Scalar, Token, push_string};
use super::writer::Writer;
use crate::changelog::{Encoding, PlainNumber, Unit, is_placeholder, plain_string};

/// All that is needed of a field's slot, in one place.
#[derive(Debug)]
pub struct Shortcut {
    pub slot: usize,
    scalar: Scalar,
    values: usize,
    nulls: Option<usize>,
    missing: Option<usize>,
}

impl Shortcut {
    pub fn new(target: Target, slots: &[Slot]) -> Option<Self> {
        let Target::Slot(slot) = target else {
            return None;
        };
        let Slot { node, missing, .. } = &slots[slot];
        let Node::Scalar { scalar, values } = node.without_null() else {
            return None;
        };
        Some(Self {
            slot,
            scalar: scalar.clone(),
            values: *values,
            nulls: match node {
                Node::Nullable { nulls, .. } => Some(*nulls),
                _ => None,
            },
            missing: *missing,
        })
    }
}

/// Each takes the value at the index `at`, and gives its length.
impl Writer<'_> {
    /// For the `json` format.
    #[inline(always)]
    pub fn short_field(&mut self, way: &Shortcut, text: &str, at: usize) -> Option<usize> {
        self.short_way(
            way,
            text.as_bytes().get(at..)?,
            #[inline(always)]
            |writer| as_written(&way.scalar, text, at, &mut writer.buffers[way.values].data),
        )
    }

    /// For a row of a changelog.
    #[inline(always)]
    pub fn short_changed_field(
        &mut self,
        way: &Shortcut,
        reading: Reading,
        text: &str,
        at: usize,
    ) -> Option<usize> {
        let rest = text.as_bytes().get(at..)?;
        let is_plain = matches!(reading.declared, Encoding::Plain | Encoding::Undeclared)
            && reading.stated.is_none();
        self.short_way(
            way,
            rest,
            #[inline(always)]
            |writer| {
                let room = MAX_BYTES_OF_RECORD.checked_sub(writer.spent_bytes)?;
                let out = &mut writer.buffers[way.values].data;
                let is_spent = match (&way.scalar, rest) {
                    _ if !is_plain => None,
                    (Scalar::String, _) => (!is_placeholder(rest)).then_some(false),
                    (Scalar::Bool, _) => Some(false),
                    (Scalar::FixedPoint(_) | Scalar::Float64, [b'0'..=b'9', ..]) => Some(false),
                    (Scalar::Instant(_) | Scalar::Date(_), _) if is_written_date(rest) => {
                        (rest.len() <= room).then_some(true)
                    }
                    _ => None,
                };
                if let Some(is_spent) = is_spent {
                    let length = as_written(&way.scalar, text, at, out)?;
                    writer.spent_bytes += if is_spent { length } else { 0 };
                    return Some(length);
                }
                let encoding = reading.stated.unwrap_or(reading.declared);
                let (integer, length) = encoded_integer(&way.scalar, encoding, rest)?;
                let bytes = Some(way.scalar.bytes()).filter(|it| *it <= room)?;
                push_integer(out, integer, bytes);
                writer.spent_bytes += bytes;
                Some(length)
            },
        )
    }

    #[inline(always)]
    fn short_way(
        &mut self,
        way: &Shortcut,
        rest: &[u8],
        write: impl FnOnce(&mut Self) -> Option<usize>,
    ) -> Option<usize> {
        if self.scratch.filled[way.slot] {
            return None;
        }
        let length = match way.nulls {
            Some(nulls) if rest.starts_with(b"null") => {
                way.scalar.write_zero(&mut self.buffers[way.values].data);
                self.buffers[nulls].data.push(1);
                4
            }
            _ => {
                let length = write(self)?;
                if let Some(nulls) = way.nulls {
                    self.buffers[nulls].data.push(0);
                }
                length
            }
        };
        self.scratch.filled[way.slot] = true;
        if let Some(missing) = way.missing {
            self.buffers[missing].data.push(0);
        }
        Some(length)
    }
}

#[inline(always)]
fn as_written(scalar: &Scalar, text: &str, at: usize, out: &mut Vec<u8>) -> Option<usize> {
    let rest = text.as_bytes().get(at..)?;
    let (integer, bytes, length) = match scalar {
        Scalar::String => {
            let content = plain_string(rest)?;
            push_string(out, content);
            return Some(content.len() + 2);
        }
        Scalar::FixedPoint(numbers) => {
            let number = PlainNumber::starting(rest)?;
            (numbers.plain_units(number)?, numbers.bytes, number.length)
        }
        Scalar::Float64 => {
            let number = PlainNumber::starting(rest)?;
            (plain_float(number)?.to_bits() as i64, 8, number.length)
        }
        Scalar::Bool if rest.starts_with(b"true") => (1, 1, 4),
        Scalar::Bool if rest.starts_with(b"false") => (0, 1, 5),
        Scalar::Instant(_) | Scalar::Date(_) | Scalar::Uuid | Scalar::Enum(_) => {
            let length = plain_string(rest)?.len();
            let token = Token::Text(text.get(at + 1..at + 1 + length)?);
            match scalar {
                Scalar::Instant(instants) => {
                    (instants.read(token).ok()?, instants.bytes, length + 2)
                }
                _ => return scalar.write(token, out).ok().map(|()| length + 2),
            }
        }
        _ => return None,
    };
    push_integer(out, integer, bytes);
    Some(length)
}

/// A string that starts as a date does is no count and no stand-in.
#[inline]
fn is_written_date(text: &[u8]) -> bool {
    matches!(
        text,
        [
            b'"',
            b'1'..=b'9',
            b'0'..=b'9',
            b'0'..=b'9',
            b'0'..=b'9',
            b'-',
            ..
        ]
    )
}

/// The column's ticks or units, and the length of their text.
fn encoded_integer(scalar: &Scalar, encoding: &Encoding, text: &[u8]) -> Option<(i64, usize)> {
    // Debezium's infinities are negative, or nearly as large as a count can be.
    let count = |most: u64| {
        let number = PlainNumber::starting(text)?;
        let is_usual = !number.negative && number.decimals == 0 && number.digits < most;
        is_usual.then_some((number.digits as i64, number.length))
    };
    match (scalar, encoding) {
        (Scalar::Instant(instants), Encoding::Instant(unit) | Encoding::Count(unit)) => {
            let (count, length) = count(match unit {
                Unit::Seconds | Unit::Millis => 9 * 10_u64.pow(15),
                Unit::Micros | Unit::Nanos => 9 * 10_u64.pow(18),
            })?;
            Some((instants.of_count(count, *unit).ok()?, length))
        }
        (Scalar::Date(dates), Encoding::Days | Encoding::Undeclared) => {
            let (days, length) = count(1 << 32)?;
            Some((dates.of_days(days).ok()?, length))
        }
        (Scalar::FixedPoint(numbers), Encoding::Decimal(scale)) => {
            let number = PlainNumber::of_base64(text, *scale)?;
            Some((numbers.plain_units(number)?, number.length))
        }
        _ => None,
    }
}
