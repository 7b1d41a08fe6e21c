//! Encodes a `LowCardinality(String)` column with its dictionary. The server would otherwise build
//! the dictionary itself, at several times the cost.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::push_string;

pub const TYPE: &str = "LowCardinality(String)";
/// A block with fewer rows costs the server too little for a dictionary to pay.
pub const MIN_ROWS: usize = 4096;
const VERSION: u64 = 1;
/// These flags say that indexes have two bytes, and that the block brings a new dictionary.
const FORM: u64 = 1 | 1 << 9 | 1 << 10;
/// ClickHouse advises against the type for more than 10,000 distinct values.
const MAX_KEYS: usize = 1 << 14;

/// Turns the pages of a String column into the dictionary and the indexes. Returns `None` if there
/// are too many distinct strings, or if one has 128 bytes or more.
pub fn encode<'a>(parts: impl Iterator<Item = &'a [u8]>, rows: usize) -> Option<[Vec<u8>; 2]> {
    let (mut numbers, mut keys) = (FxHashMap::default(), Vec::new());
    let mut indexes = Vec::with_capacity(2 * rows);
    // This caches short strings, packed with their length into integers, which is faster than the
    // map.
    let mut recent = [(u128::MAX, 0); 256];
    for mut rest in parts {
        while let [length @ ..0x80, after @ ..] = rest {
            let word = (rest.first_chunk().filter(|_| *length < 16))
                .map(|bytes| u128::from_le_bytes(*bytes) & (u128::MAX >> (120 - 8 * length)));
            let place =
                word.map(|word| (FxBuildHasher.hash_one(word) as usize % recent.len(), word));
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
