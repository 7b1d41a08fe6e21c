//! A `LowCardinality(String)` column in its own form. The server would otherwise build the
//! dictionary itself, at several times the cost.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::push_string;

pub const TYPE: &str = "LowCardinality(String)";
/// For fewer, the work of the server is not worth saving.
pub const MIN_ROWS: usize = 4096;
const VERSION: u64 = 1;
/// Indexes of two bytes, into keys that come with this block and replace any before.
const FORM: u64 = 1 | 1 << 9 | 1 << 10;
/// ClickHouse advises against the type for more than 10,000.
const MAX_KEYS: usize = 1 << 14;

/// In two parts, from the column's strings in Native's form. `None` if they vary too much or one is long.
pub fn encode<'a>(parts: impl Iterator<Item = &'a [u8]>, rows: usize) -> Option<[Vec<u8>; 2]> {
    let (mut numbers, mut keys) = (FxHashMap::default(), Vec::new());
    let mut indexes = Vec::with_capacity(2 * rows);
    // Short strings as numbers, length first, which are quicker to find than the map's keys.
    let mut recent = [(u128::MAX, 0); 256];
    for mut rest in parts {
        while let [length @ ..0x80, after @ ..] = rest {
            let word = (rest.first_chunk().filter(|_| *length < 16))
                .map(|it| u128::from_le_bytes(*it) & (u128::MAX >> (120 - 8 * length)));
            let place = word.map(|it| (FxBuildHasher.hash_one(it) as usize % recent.len(), it));
            let text;
            (text, rest) = after.split_at_checked(usize::from(*length))?;
            let number = match place {
                Some((at, word)) if recent[at].0 == word => recent[at].1,
                _ => {
                    let next = numbers.len() as u16;
                    let number = *numbers.entry(text).or_insert_with(|| {
                        push_string(&mut keys, text);
                        next
                    });
                    if numbers.len() > MAX_KEYS {
                        return None;
                    }
                    if let Some((at, word)) = place {
                        recent[at] = (word, number);
                    }
                    number
                }
            };
            indexes.extend_from_slice(&u16::to_le_bytes(number));
        }
        if !rest.is_empty() {
            return None;
        }
    }
    let head = [VERSION, FORM, numbers.len() as u64].map(u64::to_le_bytes);
    let count = (rows as u64).to_le_bytes();
    Some([[head.as_flattened(), &keys, &count].concat(), indexes])
}
