//! Knows an object again that differs from an earlier one only in the digits of its values, as one
//! `source` block does from the next. Such an object is valid, and has its members in the same places.

use std::ops::Range;

use super::debezium::SourceField;
use crate::json::skim;

const MAX_BYTES: usize = 4 << 10;
/// Cutting costs more than skimming, so objects that never repeat are cut only this seldom.
const MISSES_PER_CUT: u32 = 16;
/// As many bytes as the widest vector that the compiler may use.
const STEP: usize = 32;

/// A field that weir reads, and the place of its value.
type Member = (SourceField, Range<usize>);

#[derive(Default)]
pub struct SourceBlockCache {
    /// For each byte, the least that it may be, and by how much it may be more.
    least: Vec<u8>,
    spans: Vec<u8>,
    members: Vec<Member>,
    misses: u32,
}

impl SourceBlockCache {
    /// The length and the members of the object that the text starts with, if it fits.
    #[inline]
    pub fn fit(&self, text: &[u8]) -> Option<(usize, &[Member])> {
        let text = text.get(..self.least.len()).filter(|it| it.len() >= STEP)?;
        let (least, spans) = (&self.least[..], &self.spans[..text.len()]);
        let mut excess = [0; STEP];
        let mut compare = |[text, least, spans]: [&[u8; STEP]; 3]| {
            for at in 0..STEP {
                excess[at] |= text[at].wrapping_sub(least[at]).saturating_sub(spans[at]);
            }
        };
        let [texts, leasts, spanses] = [text, least, spans].map(|it| it.as_chunks().0);
        for ((text, least), spans) in texts.iter().zip(leasts).zip(spanses) {
            compare([text, least, spans]);
        }
        compare([text.last_chunk()?, least.last_chunk()?, spans.last_chunk()?]);
        (excess == [0; STEP]).then_some((text.len(), &self.members))
    }

    /// Takes note of an object that did not fit. It must have been skimmed.
    pub fn miss(&mut self, object: &[u8]) {
        if self.misses == 0 && object.len() <= MAX_BYTES {
            self.cut(object);
        }
        self.misses = (self.misses + 1) % MISSES_PER_CUT;
    }

    #[cold]
    fn cut(&mut self, object: &[u8]) {
        (self.least, self.spans) = (object.to_vec(), vec![0; object.len()]);
        self.members.clear();
        skim::object(object, 0, |key, start| {
            let end = skim::value(object, start)?;
            let field = SourceField::named(key);
            // It would only be overwritten.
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
        let mut stencil = SourceBlockCache::default();
        stencil.miss(object);
        let expected = (object.len(), &[(SourceField::Offset, 30..34)][..]);
        let mut fitting = 0;
        for at in 0..object.len() {
            for byte in (0..=u8::MAX).filter(|byte| *byte != object[at]) {
                let mut other = [object, &b",1"[..]].concat();
                other[at] = byte;
                if let Some(found) = stencil.fit(&other) {
                    assert_eq!(found, expected);
                    assert_eq!(skim::value(&other, 0), Some(object.len()));
                    fitting += 1;
                }
            }
        }
        // Ten digits may each be nine others, but 1050 may not start with a zero.
        assert_eq!(fitting, 10 * 9 - 1);
        assert_eq!(stencil.fit(&object[..object.len() - 1]), None);
    }
}
