//! Remembers one of Debezium's `source` blocks, so that the next need not be scanned.
//!
//! A block usually differs from the one before only in the digits of its values. Such a block is
//! valid too and has its members at the same positions, and one vectorized comparison shows that.
//! On the `debezium` benchmark the encoder takes 27% more CPU without this cache, which is about
//! 14% of weir's whole CPU.

use std::ops::Range;

use super::debezium::SourceField;
use crate::json::skim;

const MAX_BYTES: usize = 4 << 10;
/// Remembering a block costs more than scanning it, so only one miss in this many is remembered.
const MISSES_PER_UPDATE: u32 = 16;
/// The comparison takes as many bytes at once as the widest vector that the compiler may use.
const STEP: usize = 32;

/// A field that weir reads, and the position of its value.
type FieldPosition = (SourceField, Range<usize>);

#[derive(Default)]
pub struct SourceBlockCache {
    /// Byte `n` of a matching block lies between `least[n]` and `least[n] + spans[n]`.
    least: Vec<u8>,
    spans: Vec<u8>,
    members: Vec<FieldPosition>,
    misses: u32,
}

impl SourceBlockCache {
    /// Returns the length and the members of the block that the text starts with, if it matches.
    #[inline]
    pub fn find(&self, text: &[u8]) -> Option<(usize, &[FieldPosition])> {
        let text = text.get(..self.least.len()).filter(|it| it.len() >= STEP)?;
        let (least, spans) = (&self.least[..], &self.spans[..text.len()]);
        let mut excess = [0; STEP];
        let mut compare = |[text, least, spans]: [&[u8; STEP]; 3]| {
            for at in 0..STEP {
                excess[at] |= text[at].wrapping_sub(least[at]).saturating_sub(spans[at]);
            }
        };
        let [text_steps, least_steps, span_steps] = [text, least, spans].map(|it| it.as_chunks().0);
        for ((text, least), spans) in text_steps.iter().zip(least_steps).zip(span_steps) {
            compare([text, least, spans]);
        }
        compare([text.last_chunk()?, least.last_chunk()?, spans.last_chunk()?]);
        (excess == [0; STEP]).then_some((text.len(), &self.members))
    }

    /// Notes a block that did not match. The caller must have skimmed it, so that it is valid.
    pub fn note_miss(&mut self, object: &[u8]) {
        if self.misses == 0 && object.len() <= MAX_BYTES {
            self.remember(object);
        }
        self.misses = (self.misses + 1) % MISSES_PER_UPDATE;
    }

    #[cold]
    fn remember(&mut self, object: &[u8]) {
        (self.least, self.spans) = (object.to_vec(), vec![0; object.len()]);
        self.members.clear();
        skim::object(object, 0, |key, start| {
            let end = skim::value(object, start)?;
            let field = SourceField::named(key);
            // A time in microseconds would overwrite the one in milliseconds anyway.
            if field == Some(SourceField::Micros) && object[start] != b'n' {
                self.members.retain(|it| it.0 != SourceField::Millis);
            }
            self.members.extend(field.map(|field| (field, start..end)));
            // A skimmed string has no `\u`, in which a digit would matter.
            if matches!(object[start], b'"' | b'0'..=b'9') {
                for at in (start..end).filter(|at| object[*at].is_ascii_digit()) {
                    let is_leading = at == start && object[at + 1].is_ascii_digit();
                    self.least[at] = if is_leading { b'1' } else { b'0' };
                    self.spans[at] = b'9' - self.least[at];
                }
            }
            Some(end)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_digits_in_values_fit_and_only_if_the_object_stays_valid() {
        let object = br#"{"k1":"3.6\"4","zero":0,"pos":1050,"fraction":0.5,"nested":{"k2":-10}}"#;
        let mut cache = SourceBlockCache::default();
        cache.note_miss(object);
        let expected = (object.len(), &[(SourceField::Offset, 30..34)][..]);
        let mut fitting = 0;
        for at in 0..object.len() {
            for byte in (0..=u8::MAX).filter(|byte| *byte != object[at]) {
                let mut other = [object, &b",1"[..]].concat();
                other[at] = byte;
                if let Some(found) = cache.find(&other) {
                    assert_eq!(found, expected);
                    assert_eq!(skim::value(&other, 0), Some(object.len()));
                    fitting += 1;
                }
            }
        }
        // Ten digits may each be nine others, but 1050 may not start with a zero.
        assert_eq!(fitting, 10 * 9 - 1);
        assert_eq!(cache.find(&object[..object.len() - 1]), None);
    }
}
