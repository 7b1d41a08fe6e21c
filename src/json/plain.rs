//! Scans the *plain* spellings of JSON's tokens: strings without escapes, and short numbers without
//! an exponent. `None` never means an error, only that the full parser must decide.

/// A number of at most 19 digits with no exponent.
#[derive(Clone, Copy)]
pub struct PlainNumber {
    pub negative: bool,
    /// All digits, as if there were no point.
    pub digits: u64,
    /// How many of them follow the point.
    pub decimals: usize,
    /// The length of the number's text.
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

#[inline(never)]
fn any_number(text: &[u8]) -> Option<PlainNumber> {
    number(text)
}

/// Returns the length of the integer that the text starts with, if it has no sign and at most 16
/// digits, and the text has at least 17 bytes.
#[inline(always)]
pub fn count_length(text: &[u8]) -> Option<usize> {
    let window = text.first_chunk::<17>()?;
    let length = match leading_digits(word_at(window, 0)?) {
        8 => 8 + leading_digits(word_at(window, 8)?),
        length => length,
    };
    let goes_on = matches!(window.get(length)?, b'0'..=b'9' | b'.' | b'e' | b'E');
    (length > 0 && !goes_on && (window[0] != b'0' || length == 1)).then_some(length)
}

impl PlainNumber {
    /// Works as [`Self::starting`] does, but is faster for an unsigned integer.
    #[inline(always)]
    pub fn likely_count(text: &[u8]) -> Option<Self> {
        let Some(length) = count_length(text) else {
            return any_number(text);
        };
        let word = |at| word_at(text, at);
        let digits = match length.checked_sub(8) {
            None | Some(0) => join_digits(word(0)?, length),
            Some(more) => join_digits(word(0)?, 8) * POWERS[more] + join_digits(word(8)?, more),
        };
        Some(Self {
            negative: false,
            digits,
            decimals: 0,
            length,
        })
    }

    /// Parses the number that the text starts with.
    #[inline(always)]
    pub fn starting(text: &[u8]) -> Option<Self> {
        number(text)
    }

    /// Parses a text that is one number and nothing else.
    #[inline]
    pub fn parse(text: &[u8]) -> Option<Self> {
        number(text).filter(|number| number.length == text.len())
    }

    /// Parses a decimal as Kafka Connect writes it, if its unscaled integer has at most seven
    /// bytes.
    #[inline]
    pub fn of_base64(text: &[u8], scale: i32) -> Option<Self> {
        let content = plain_string(text)?;
        let unscaled = base64_integer(content)?;
        Some(Self {
            negative: unscaled < 0,
            digits: unscaled.unsigned_abs(),
            decimals: scale.try_into().ok()?,
            length: content.len() + 2,
        })
    }
}

/// Decodes a signed big-endian integer of one to seven bytes from correctly padded base64. The
/// `base64` crate takes several times as long for so few bytes.
#[inline]
fn base64_integer(text: &[u8]) -> Option<i64> {
    const SEXTETS: [u8; 256] = {
        let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
        let (mut sextets, mut value) = ([u8::MAX; 256], 0);
        while value < 64 {
            sextets[alphabet[value] as usize] = value as u8;
            value += 1;
        }
        sextets
    };
    let ([letters @ .., b'=', b'='] | [letters @ .., b'='] | letters) = text;
    if !matches!(text.len(), 4 | 8 | 12) || letters.len() > 10 {
        return None;
    }
    let (mut bits, mut all) = (0, 0);
    for letter in letters {
        let sextet = SEXTETS[usize::from(*letter)];
        (bits, all) = (bits << 6 | u64::from(sextet), all | sextet);
    }
    let (count, spare) = (6 * letters.len(), 6 * letters.len() % 8);
    let is_valid = all < 64 && bits & ((1 << spare) - 1) == 0;
    is_valid.then(|| (bits << (64 - count)) as i64 >> (64 - count + spare))
}

/// Returns the content of the string that the text starts with, if it has no escapes.
#[inline(always)]
pub fn plain_string(text: &[u8]) -> Option<&[u8]> {
    let content = text.strip_prefix(b"\"")?;
    content.get(..string_length(content)?)
}

/// The scanners test eight bytes at once as one word, which needs no feature of the CPU.
const EACH: u64 = u64::from_le_bytes([1; 8]);
const HIGH_BITS: u64 = EACH * 0x80;

#[inline(always)]
fn word_at(text: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*text.get(at..at + 8)?.first_chunk()?))
}

/// Counts the digits that the word starts with.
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

/// Returns the value of the 1 to 8 digits that the word starts with.
#[inline(always)]
fn join_digits(word: u64, count: usize) -> u64 {
    // Neighbours are joined three times over: into pairs, fours and all eight.
    let ones = (word & (EACH * 0x0F)) << (64 - 8 * count);
    let pairs = (ones.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
    fours.wrapping_mul(10_000 << 32 | 1) >> 32
}

#[inline(always)]
fn append_digits(mut value: u64, text: &[u8], mut at: usize) -> (u64, usize) {
    while let Some(word) = word_at(text, at) {
        let count = leading_digits(word);
        if count == 0 {
            return (value, at);
        }
        value = (value.wrapping_mul(POWERS[count])).wrapping_add(join_digits(word, count));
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

/// Returns the distance to the closing quote, if no escape or control character comes first.
#[inline(always)]
pub fn string_length(content: &[u8]) -> Option<usize> {
    string_stop(content, 0).filter(|at| content[*at] == b'"')
}

/// Returns the index of the first quote, backslash or control character from `at` on.
#[inline(always)]
pub fn string_stop(text: &[u8], mut at: usize) -> Option<usize> {
    while let Some(word) = word_at(text, at) {
        if let Some(stop) = stop_in(word) {
            return Some(at + stop);
        }
        at += 8;
    }
    while !is_stop(*text.get(at)?) {
        at += 1;
    }
    Some(at)
}

/// Works as [`string_stop`] does, but within the first 16 bytes, which takes no loop.
#[inline(always)]
pub fn early_string_stop(text: &[u8]) -> Option<usize> {
    match stop_in(word_at(text, 0)?) {
        None => Some(8 + stop_in(word_at(text, 8)?)?),
        stop => stop,
    }
}

#[inline(always)]
fn stop_in(word: u64) -> Option<usize> {
    // Flipping one bit puts the quote next to the control characters. A subtraction then sets the
    // high bit of the first byte that is below its limit; later bytes may be marked wrongly.
    let low = (word ^ (EACH * 2)).wrapping_sub(EACH * 0x21);
    let backslash = (word ^ (EACH * b'\\' as u64)).wrapping_sub(EACH);
    let stops = (low | backslash) & !word & HIGH_BITS;
    (stops != 0).then(|| stops.trailing_zeros() as usize / 8)
}

fn is_stop(byte: u8) -> bool {
    matches!(byte, b'"' | b'\\' | ..0x20)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;

    use super::*;

    #[test]
    fn a_likely_count_is_read_as_any_number_is() {
        let parts = |number: PlainNumber| {
            (
                number.negative,
                number.digits,
                number.decimals,
                number.length,
            )
        };
        for digits in ["123456789098765432109", "099999999999999999999"] {
            for length in 0..digits.len() {
                for byte in 0..=u8::MAX {
                    let text = [
                        &digits.as_bytes()[..length],
                        &[byte],
                        &[b'5'; 2],
                        &[b' '; 17],
                    ];
                    let text = text.concat();
                    let found = PlainNumber::likely_count(&text).map(parts);
                    assert_eq!(found, number(&text).map(parts), "{}", text.escape_ascii());
                }
            }
        }
    }

    #[test]
    fn short_base64_is_read_as_the_crate_reads_it() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..50_000 {
            let bytes = Vec::from_iter((0..rng.u8(..10)).map(|_| rng.u8(..)));
            let mut text = STANDARD.encode(bytes).into_bytes();
            for _ in 0..rng.u8(..3) {
                let at = rng.usize(..=text.len());
                let added = rng.choice(*b"==AQg/-");
                text.splice(
                    at..text.len().min(at + rng.usize(..2)),
                    added.filter(|_| rng.bool()),
                );
            }
            let decoded = STANDARD.decode(&text).ok();
            let expected = decoded
                .filter(|bytes| (1..8).contains(&bytes.len()))
                .map(|bytes| {
                    let first = i64::from(bytes[0] as i8);
                    (bytes[1..].iter()).fold(first, |value, byte| value << 8 | i64::from(*byte))
                });
            assert_eq!(base64_integer(&text), expected, "{}", text.escape_ascii());
        }
    }
}
