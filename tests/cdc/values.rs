//! Random values, with the ends of each range and the awkward cases drawn often.

use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::history::KEYS;

pub fn one_of(rng: &mut Rng, choices: &[&str]) -> String {
    choices[rng.usize(..choices.len())].to_owned()
}

pub fn quoted(text: impl ToString) -> String {
    format!("'{}'", text.to_string().replace('\'', "''"))
}

pub fn key(rng: &mut Rng) -> String {
    rng.u32(KEYS).to_string()
}

pub fn between(rng: &mut Rng, low: i128, high: i128) -> i128 {
    match rng.u8(..10) {
        0 => low,
        1 => high,
        2 | 3 => rng.i128(-200..=200).clamp(low, high),
        _ => rng.i128(low..=high),
    }
}

pub fn signed(rng: &mut Rng, bits: u32) -> String {
    let limit = 1 << (bits - 1);
    between(rng, -limit, limit - 1).to_string()
}

pub fn unsigned(rng: &mut Rng, bits: u32) -> String {
    between(rng, 0, (1 << bits) - 1).to_string()
}

pub fn decimal(rng: &mut Rng, precision: u32, scale: u32) -> String {
    let limit = 10_i128.pow(precision) - 1;
    let unscaled = between(rng, -limit, limit);
    let sign = if unscaled < 0 { "-" } else { "" };
    let (size, unit, width) = (unscaled.abs(), 10_i128.pow(scale), scale as usize);
    format!("{sign}{}.{:0width$}", size / unit, size % unit)
}

pub fn finite_f32(rng: &mut Rng) -> String {
    let any = f32::from_bits(rng.u32(..));
    let value = if any.is_normal() && rng.bool() {
        any
    } else {
        rng.f32() * 1000.0
    };
    format!("{value:e}")
}

pub fn finite_f64(rng: &mut Rng) -> String {
    let any = f64::from_bits(rng.u64(..));
    let value = if any.is_normal() && rng.bool() {
        any
    } else {
        rng.f64() * 1000.0
    };
    format!("{value:e}")
}

/// One time in five a value that JSON has no number for, or nearly none.
pub fn any_float(rng: &mut Rng, finite: fn(&mut Rng) -> String) -> String {
    match rng.u8(..5) {
        0 => one_of(rng, &["NaN", "Infinity", "-Infinity", "-0.0", "0.0"]),
        _ => finite(rng),
    }
}

/// Up to 40 characters. Some look like numbers, base64 or JSON.
pub fn text(rng: &mut Rng) -> String {
    const PIECES: &[&str] = &[
        "a", "Zoë", " ", "'", "\"", "\\", "\n", "\t", "\u{1}", "日本", "😀", "\u{2028}", "1234",
        "AQ==", "null", "{}", "$x",
    ];
    (0..rng.u8(..=10)).map(|_| one_of(rng, PIECES)).collect()
}

pub fn bytes(rng: &mut Rng, lengths: RangeInclusive<usize>) -> Vec<u8> {
    let byte = |rng: &mut Rng| between(rng, 0, 255) as u8;
    (0..rng.usize(lengths)).map(|_| byte(rng)).collect()
}

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    let pairs = bytes.as_ref().iter().map(|byte| format!("{byte:02X}"));
    pairs.collect()
}

pub fn uuid(rng: &mut Rng) -> String {
    uuid::Uuid::from_u128(rng.u128(..)).to_string()
}

pub fn json(rng: &mut Rng) -> String {
    let list = [rng.i32(..), rng.i32(..)];
    serde_json::json!({"text": text(rng), "list": list, "inner": {"none": null}}).to_string()
}

/// A third are from around 1970, where a count since then is too small to reveal its unit.
pub fn date(rng: &mut Rng, first_year: i128, last_year: i128) -> String {
    let year = match rng.u8(..3) {
        0 => rng.i128(1968..=1972).max(first_year),
        _ => between(rng, first_year, last_year),
    };
    format!("{year:04}-{:02}-{:02}", rng.u8(1..=12), rng.u8(1..=28))
}

/// A time of day with this many decimal places.
pub fn clock(rng: &mut Rng, places: u32) -> String {
    let second = between(rng, 0, 86_399);
    let (hour, minute, second) = (second / 3600, second / 60 % 60, second % 60);
    let fraction = between(rng, 0, 10_i128.pow(places) - 1);
    let width = places as usize;
    format!("{hour:02}:{minute:02}:{second:02}.{fraction:0width$}")
}

pub fn timestamp(rng: &mut Rng, first_year: i128, last_year: i128, places: u32) -> String {
    let day = date(rng, first_year, last_year);
    format!("{day} {}", clock(rng, places))
}

/// Up to three items with commas between them.
pub fn some(rng: &mut Rng, item: fn(&mut Rng) -> String) -> String {
    let items: Vec<_> = (0..rng.u8(..=3)).map(|_| item(rng)).collect();
    items.join(", ")
}
