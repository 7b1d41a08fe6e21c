//! The plainest spellings of JSON's tokens. `None` never means an error, only "ask the parser".

/// A number of at most 19 digits with no exponent.
#[derive(Clone, Copy)]
pub struct PlainNumber {
    pub negative: bool,
    /// All digits, as if there were no point.
    pub digits: u64,
    /// How many of them follow the point.
    pub decimals: usize,
    pub(super) length: usize,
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

#[inline(always)]
fn append_digits(mut value: u64, text: &[u8], mut at: usize) -> (u64, usize) {
    while let Some(digit @ 0..10) = text.get(at).map(|byte| byte.wrapping_sub(b'0')) {
        value = value.wrapping_mul(10).wrapping_add(digit.into());
        at += 1;
    }
    (value, at)
}

/// The distance to the closing quote, if no escape or control character comes first.
#[inline(always)]
pub fn string_length(content: &[u8]) -> Option<usize> {
    const EACH: u64 = u64::from_le_bytes([1; 8]);
    // Marks the first byte that is below `limit`. Marks after that one may be wrong.
    let below = |word: u64, limit: u64| word.wrapping_sub(EACH * limit) & !word & (EACH * 0x80);
    let equal = |word: u64, byte: u8| below(word ^ (EACH * u64::from(byte)), 1);
    let mut at = 0;
    while let Some(bytes) = content[at..].first_chunk() {
        let word = u64::from_le_bytes(*bytes);
        let stops = equal(word, b'"') | equal(word, b'\\') | below(word, 0x20);
        if stops != 0 {
            at += stops.trailing_zeros() as usize / 8;
            break;
        }
        at += 8;
    }
    while !is_stop(*content.get(at)?) {
        at += 1;
    }
    (content[at] == b'"').then_some(at)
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
