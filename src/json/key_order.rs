//! Skims an object whose keys are most likely those of the last one, by comparing them. What it
//! has seen before changes only its speed.

use super::{PlainKey, skim};

const MAX_KEYS: usize = 1024;
const MAX_KEY_BYTES: usize = 256;
/// Noting a key costs more than skimming it, so keys that keep changing are noted only this seldom.
const MISSES_PER_NOTE: u32 = 61;

/// What a caller needs to know of a key.
pub trait KeyRole: Copy {
    fn of(key: &[u8]) -> Self;
}

impl KeyRole for () {
    fn of(_: &[u8]) {}
}

pub struct KeyOrderCache<R> {
    keys: Vec<(PlainKey, R)>,
    misses: u32,
}

impl<R> Default for KeyOrderCache<R> {
    fn default() -> Self {
        Self {
            keys: Vec::new(),
            misses: 0,
        }
    }
}

impl<R: KeyRole> KeyOrderCache<R> {
    /// As [`skim::object`], for an object that has members.
    #[inline(always)]
    pub fn object(
        &mut self,
        text: &[u8],
        mut at: usize,
        mut member: impl FnMut(R, usize) -> Option<usize>,
    ) -> Option<usize> {
        let (mut index, mut mark) = (0, b'{');
        loop {
            let (role, start) = match self.keys.get(index) {
                Some((key, role)) if let Some(start) = key.value_after(text, at, mark) => {
                    (*role, start)
                }
                _ => self.miss(index, text, at, mark)?,
            };
            at = member(role, start)?;
            if text.get(at) == Some(&b'}') {
                return Some(at + 1);
            }
            (index, mark) = (index + 1, b',');
        }
    }

    #[inline(never)]
    fn miss(&mut self, index: usize, text: &[u8], at: usize, mark: u8) -> Option<(R, usize)> {
        let (key, start) = skim::key(text, at).filter(|_| text[at] == mark)?;
        let is_next = index == self.keys.len() && index < MAX_KEYS;
        let is_due = index < self.keys.len() && self.misses == 0;
        self.misses = (self.misses + 1) % MISSES_PER_NOTE;
        if (is_next || is_due) && key.len() <= MAX_KEY_BYTES {
            let noted = (PlainKey::new(str::from_utf8(key).ok()?), R::of(key));
            match self.keys.get_mut(index) {
                Some(known) => *known = noted,
                None => self.keys.push(noted),
            }
        }
        Some((R::of(key), start))
    }
}

impl KeyOrderCache<()> {
    /// As [`skim::value`].
    #[inline(never)]
    pub fn value(&mut self, text: &[u8], at: usize) -> Option<usize> {
        match text.get(at..)? {
            [b'{', b'"', ..] => self.object(
                text,
                at,
                #[inline(always)]
                |(), start| skim::value(text, start),
            ),
            _ => skim::value(text, at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_skims_as_if_it_had_seen_nothing() {
        let sample = r#"{"id":12,"a key of many letters":"x", "é": null,"nested":{"id":[1]},"z":1.5},"more":0"#;
        let marks: Vec<char> = "\"\\{}[],: \n1éi".chars().collect();
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut roster, mut skimmed) = (KeyOrderCache::default(), 0);
        for _ in 0..50_000 {
            let mut characters: Vec<char> = sample.chars().collect();
            for _ in 0..rng.u8(..3) {
                let at = rng.usize(..characters.len());
                let added = rng.bool().then(|| marks[rng.usize(..marks.len())]);
                characters.splice(at..at + rng.usize(..2), added);
            }
            let text = String::from_iter(characters).into_bytes();
            let end = roster.value(&text, 0);
            assert_eq!(end, skim::value(&text, 0), "{}", text.escape_ascii());
            skimmed += usize::from(end.is_some());
        }
        assert!((25_000..45_000).contains(&skimmed), "{skimmed}");
        assert!(roster.keys.len() >= 5);
    }
}
