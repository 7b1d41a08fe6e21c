//! A `LowCardinality(String)` column in its own form. The server would otherwise build the
//! dictionary itself, at several times the cost.

use rustc_hash::FxHashMap;

use super::scalar::push_string;

pub const TYPE: &str = "LowCardinality(String)";
/// For fewer, the work of the server is not worth saving.
pub const LEAST_ROWS: usize = 4096;
const VERSION: u64 = 1;
/// Indexes of two bytes, into keys that come with this block and replace any before.
const FORM: u64 = 1 | 1 << 9 | 1 << 10;
/// ClickHouse advises against the type for more than 10,000.
const MAX_KEYS: usize = 1 << 14;

/// From the column's strings in Native's form. `None` if they vary too much or one is long.
pub fn encode<'a>(parts: impl Iterator<Item = &'a [u8]>, rows: usize) -> Option<Vec<u8>> {
    let (mut numbers, mut keys) = (FxHashMap::default(), Vec::new());
    let mut indexes = Vec::with_capacity(2 * rows);
    for mut rest in parts {
        while let [length, after @ ..] = rest {
            let text;
            (text, rest) = after
                .split_at_checked(usize::from(*length))
                .filter(|_| *length < 0x80)?;
            let number = match numbers.get(text) {
                Some(number) => *number,
                None if numbers.len() == MAX_KEYS => return None,
                None => {
                    let number = numbers.len() as u16;
                    push_string(&mut keys, text);
                    numbers.insert(text, number);
                    number
                }
            };
            indexes.extend_from_slice(&u16::to_le_bytes(number));
        }
    }
    let head = [VERSION, FORM, numbers.len() as u64].map(u64::to_le_bytes);
    let count = (rows as u64).to_le_bytes();
    Some([head.as_flattened(), &keys, &count, &indexes].concat())
}
