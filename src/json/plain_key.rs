//! Matches an expected key against a text, from its opening quote to its colon, without parsing.

#[derive(Clone, Debug)]
pub struct PlainKey {
    spelling: Vec<u8>,
    /// A spelling of up to 16 bytes as one number, and the mask for its bytes. For a longer one,
    /// the two are set so that nothing matches.
    word: u128,
    mask: u128,
}

impl PlainKey {
    pub fn new(key: &str) -> Self {
        let spelling = format!("{}:", serde_json::Value::from(key)).into_bytes();
        let (mut word, mut mask) = (1, 0);
        if spelling.len() <= 16 {
            let mut padded = [0; 16];
            padded[..spelling.len()].copy_from_slice(&spelling);
            word = u128::from_le_bytes(padded);
            mask = u128::MAX >> (128 - 8 * spelling.len());
        }
        Self {
            spelling,
            word,
            mask,
        }
    }

    /// Returns the index of the member's value, if `mark` is at `at` and this key follows it. The
    /// mark is a comma or an opening brace.
    #[inline(always)]
    pub fn value_after(&self, text: &[u8], at: usize, mark: u8) -> Option<usize> {
        if let Some(window @ [first, start @ .., _]) = text.get(at..)?.first_chunk::<18>()
            && *first == mark
            && u128::from_le_bytes(*start) & self.mask == self.word
            && window
                .get(1 + self.spelling.len())
                .is_some_and(|byte| *byte != b' ')
        {
            return Some(at + 1 + self.spelling.len());
        }
        self.any_value_after(text, at, mark)
    }

    /// Handles a long key, one with spaces around it, or one near the end of the text.
    #[inline(never)]
    fn any_value_after(&self, text: &[u8], at: usize, mark: u8) -> Option<usize> {
        let rest = text.get(at..)?.strip_prefix(&[mark])?;
        let rest = rest.strip_prefix(b" ").unwrap_or(rest);
        let rest = match rest.first_chunk() {
            Some(start) if self.mask != 0 => {
                let is_there = u128::from_le_bytes(*start) & self.mask == self.word;
                rest.get(self.spelling.len()..).filter(|_| is_there)?
            }
            _ => rest.strip_prefix(&self.spelling[..])?,
        };
        Some(text.len() - rest.len() + usize::from(*rest.first()? == b' '))
    }
}
