//! The plainest spellings of JSON's tokens. `None` never means an error, only "ask the parser".

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// A number of at most 19 digits with no exponent.
#[derive(Clone, Copy)]
pub struct PlainNumber {
    pub negative: bool,
    /// All digits, as if there were no point.
    pub digits: u64,
    /// How many of them follow the point.
    pub decimals: usize,
    /// Of its text.
    pub length: usize,
}

#[inline(always)]
pub fn number(text: &[u8]) -> Option<PlainNumber> {
    let negative = text.first() == Some(&b'-');
    let start = usize::from(negative);
    let (mut digits, mut length) = append_digits(0, text, start);
    let whole = length - start;
    if whole == 0 || (whole > 1 && text[start] == b'0') {
        return None;
    }
    let mut decimals = 0;
    if text.get(length) == Some(&b'.') {
        let fraction_start = length + 1;
        (digits, length) = append_digits(digits, text, fraction_start);
        decimals = Some(length - fraction_start).filter(|count| *count > 0)?;
    }
    let is_plain = whole + decimals <= 19 && !matches!(text.get(length), Some(b'e' | b'E'));
    is_plain.then_some(PlainNumber {
        negative,
        digits,
        decimals,
        length,
    })
}

impl PlainNumber {
    /// The number that the text starts with.
    #[inline(always)]
    pub fn starting(text: &[u8]) -> Option<Self> {
        number(text)
    }

    /// The number that all of the text is.
    #[inline]
    pub fn parse(text: &[u8]) -> Option<Self> {
        number(text).filter(|number| number.length == text.len())
    }

    /// A decimal as Kafka Connect writes it, if its unscaled integer has at most eight bytes.
    #[inline]
    pub fn of_base64(text: &[u8], scale: i32) -> Option<Self> {
        let (content, mut bytes) = (plain_string(text)?, [0; 12]);
        let count = STANDARD.decode_slice(content, &mut bytes).ok();
        let spare_bits = 64 - 8 * count.filter(|it| (1..=8).contains(it))?;
        let unscaled = i64::from_be_bytes(*bytes.first_chunk()?) >> spare_bits;
        Some(Self {
            negative: unscaled < 0,
            digits: unscaled.unsigned_abs(),
            decimals: scale.try_into().ok()?,
            length: content.len() + 2,
        })
    }
}

/// The content of the string that the text starts with, if it has no escapes.
#[inline(always)]
pub fn plain_string(text: &[u8]) -> Option<&[u8]> {
    let content = text.strip_prefix(b"\"")?;
    content.get(..string_length(content)?)
}

/// Eight bytes are looked at as one word, which needs no feature of the CPU.
const EACH: u64 = u64::from_le_bytes([1; 8]);
const HIGH_BITS: u64 = EACH * 0x80;

#[inline(always)]
fn word_at(text: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*text.get(at..at + 8)?.first_chunk()?))
}

/// How many digits the word starts with.
#[inline(always)]
fn leading_digits(word: u64) -> usize {
    let values = word ^ (EACH * b'0' as u64);
    ((values.wrapping_add(EACH * (0x80 - 10)) | values) & HIGH_BITS).trailing_zeros() as usize / 8
}

#[inline(always)]
pub fn digit_count(text: &[u8], start: usize) -> usize {
    let mut at = start;
    while let Some(word) = word_at(text, at) {
        match leading_digits(word) {
            8 => at += 8,
            count => return at + count - start,
        }
    }
    while text.get(at).is_some_and(u8::is_ascii_digit) {
        at += 1;
    }
    at - start
}

#[inline(always)]
fn append_digits(mut value: u64, text: &[u8], mut at: usize) -> (u64, usize) {
    const POWERS: [u64; 9] = [
        1,
        10,
        100,
        1000,
        10_000,
        100_000,
        1_000_000,
        10_000_000,
        100_000_000,
    ];
    while let Some(word) = word_at(text, at) {
        let count = leading_digits(word);
        if count == 0 {
            return (value, at);
        }
        // Neighbours are joined three times over: into pairs, fours and all eight.
        let ones = (word & (EACH * 0x0F)) << (64 - 8 * count);
        let pairs = (ones.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
        let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
        let eight = fours.wrapping_mul(10_000 << 32 | 1) >> 32;
        value = value.wrapping_mul(POWERS[count]).wrapping_add(eight);
        at += count;
        if count < 8 {
            return (value, at);
        }
    }
    while let Some(digit @ 0..10) = text.get(at).map(|byte| byte.wrapping_sub(b'0')) {
        value = value.wrapping_mul(10).wrapping_add(digit.into());
        at += 1;
    }
    (value, at)
}

/// The distance to the closing quote, if no escape or control character comes first.
#[inline(always)]
pub fn string_length(content: &[u8]) -> Option<usize> {
    string_stop(content, 0).filter(|at| content[*at] == b'"')
}

/// The index of the first quote, backslash or control character from `at` on.
#[inline(always)]
pub fn string_stop(text: &[u8], mut at: usize) -> Option<usize> {
    while let Some(word) = word_at(text, at) {
        // Flipping one bit puts the quote next to the control characters. A subtraction then sets
        // the high bit of the first byte that is below its limit; later bytes may be marked wrongly.
        let low = (word ^ (EACH * 2)).wrapping_sub(EACH * 0x21);
        let backslash = (word ^ (EACH * b'\\' as u64)).wrapping_sub(EACH);
        let stops = (low | backslash) & !word & HIGH_BITS;
        if stops != 0 {
            return Some(at + stops.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    while !is_stop(*text.get(at)?) {
        at += 1;
    }
    Some(at)
}

#[cold]
fn after_space(at: usize) -> usize {
    at + 1
}

fn is_stop(byte: u8) -> bool {
    matches!(byte, b'"' | b'\\' | ..0x20)
}

/// A key as it is usually written, from its opening quote to its colon.
#[derive(Debug)]
pub struct PlainKey {
    spelling: Vec<u8>,
    /// A short spelling as one number, and the mask for its bytes.
    word: Option<(u128, u128)>,
}

impl PlainKey {
    pub fn new(key: &str) -> Self {
        let spelling = format!("{}:", serde_json::Value::from(key)).into_bytes();
        let word = (spelling.len() <= 16).then(|| {
            let mut padded = [0; 16];
            padded[..spelling.len()].copy_from_slice(&spelling);
            (
                u128::from_le_bytes(padded),
                u128::MAX >> (128 - 8 * spelling.len()),
            )
        });
        Self { spelling, word }
    }

    /// The index of the member's value, if `at` is that of the comma or brace before this key.
    #[inline(always)]
    pub fn value_after(&self, text: &[u8], at: usize, mark: u8) -> Option<usize> {
        let past_space = |at: usize| at + usize::from(text.get(at) == Some(&b' '));
        if *text.get(at)? != mark {
            return None;
        }
        // Branches cost less here than arithmetic, which every later read would wait for.
        let end = match self.length_in(&text[at + 1..]) {
            Some(length) => at + 1 + length,
            None => past_space(at + 1) + self.length_in(text.get(past_space(at + 1)..)?)?,
        };
        match text.get(end)? {
            b' ' => Some(after_space(end)),
            _ => Some(end),
        }
    }

    /// The length of the spelling, if the text starts with it.
    #[inline(always)]
    pub(super) fn length_in(&self, text: &[u8]) -> Option<usize> {
        let is_there = match (self.word, text.first_chunk()) {
            (Some((word, mask)), Some(start)) => u128::from_le_bytes(*start) & mask == word,
            _ => text.starts_with(&self.spelling),
        };
        is_there.then_some(self.spelling.len())
    }
}
