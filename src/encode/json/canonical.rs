//! Prints a Native value as JSON, in a spelling that ClickHouse reads as exactly that value.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr};

use ethnum::U256;

use crate::columns::{Scalar, Unit, Value, clock_at};

/// For a String, `value` is the text without its length.
pub fn write(scalar: &Scalar, value: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let unsigned = || widen(value, false);
    let signed = || widen(value, true).as_i64();
    match scalar {
        Scalar::FixedPoint(numbers) => {
            let is_negative = numbers.is_signed() && is_top_bit_set(value);
            let magnitude = if is_negative {
                widen(value, true).wrapping_neg()
            } else {
                unsigned()
            };
            let (whole, fraction) = magnitude.div_rem(U256::new(10).pow(numbers.scale));
            write!(out, "\"{}{whole}", if is_negative { "-" } else { "" })?;
            end_with_fraction(out, fraction, numbers.scale, "")
        }
        Scalar::BFloat16 => float(out, f32::from_bits(unsigned().as_u32() << 16).into()),
        Scalar::Float32 => float(out, f32::from_bits(unsigned().as_u32()).into()),
        Scalar::Float64 => float(out, f64::from_bits(unsigned().as_u64())),
        Scalar::Bool => write!(out, "{}", unsigned() == 1),
        Scalar::String | Scalar::FixedString(_) => {
            text(out, String::from_utf8_lossy(value).trim_end_matches('\0'))
        }
        Scalar::Uuid => write!(
            out,
            "\"{}\"",
            uuid::Uuid::from_u128(unsigned().as_u128().rotate_left(64))
        ),
        Scalar::Ipv4 => write!(out, "\"{}\"", Ipv4Addr::from_bits(unsigned().as_u32())),
        Scalar::Ipv6 => write!(
            out,
            "\"{}\"",
            Ipv6Addr::from_bits(unsigned().as_u128().swap_bytes())
        ),
        Scalar::Enum(members) => text(out, members.name(signed()).unwrap_or_default()),
        Scalar::Date(dates) => {
            let days = widen(value, dates.bytes == 4).as_i64();
            write!(out, "\"{}\"", Value::Days(days))
        }
        Scalar::Instant(instants) => {
            let ticks = widen(value, instants.bytes == 8).as_i64();
            let per_second = 10_i64.pow(instants.scale);
            // The server takes the year 0000 in a text for the present year.
            let clock = clock_at(ticks.div_euclid(per_second)).filter(|clock| clock.year() != 0);
            write!(out, "\"{}", clock.ok_or(io::ErrorKind::InvalidData)?)?;
            end_with_fraction(out, ticks.rem_euclid(per_second), instants.scale, "Z")
        }
        Scalar::Duration(durations) => {
            let per_second = 10_i64.pow(durations.scale);
            let sign = if signed() < 0 { "-" } else { "" };
            let whole = Value::Duration(signed().abs() / per_second, Unit::Seconds);
            write!(out, "\"{sign}{whole}")?;
            end_with_fraction(out, signed().abs() % per_second, durations.scale, "")
        }
    }
}

fn widen(value: &[u8], is_signed: bool) -> U256 {
    let mut wide = [if is_signed && is_top_bit_set(value) {
        0xFF
    } else {
        0
    }; 32];
    wide[..value.len()].copy_from_slice(value);
    U256::from_le_bytes(wide)
}

fn is_top_bit_set(value: &[u8]) -> bool {
    value.last().is_some_and(|byte| *byte >= 0x80)
}

fn end_with_fraction(
    out: &mut Vec<u8>,
    fraction: impl std::fmt::Display,
    digits: u32,
    suffix: &str,
) -> io::Result<()> {
    if digits > 0 {
        write!(out, ".{fraction:0width$}", width = digits as usize)?;
    }
    write!(out, "{suffix}\"")
}

fn float(out: &mut Vec<u8>, value: f64) -> io::Result<()> {
    if value.is_finite() {
        write!(out, "{value:e}")
    } else {
        write!(out, "\"{value}\"")
    }
}

fn text(out: &mut Vec<u8>, text: &str) -> io::Result<()> {
    Ok(serde_json::to_writer(out, text)?)
}
