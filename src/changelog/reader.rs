use jiter::{Jiter, JiterError, Peek};

/// A pull parser together with its text, so that a value can be looked at again.
pub struct Reader<'j> {
    pub json: Jiter<'j>,
    pub text: &'j str,
}

impl<'j> Reader<'j> {
    /// `tape` is scratch space for strings with escapes.
    #[inline]
    pub fn new(text: &'j str, tape: Vec<u8>) -> Self {
        let json = Jiter::with_tape(text.as_bytes(), tape).with_allow_inf_nan();
        Self { json, text }
    }

    #[inline]
    pub fn into_tape(self) -> Vec<u8> {
        self.json.into_tape()
    }

    /// After a peek, this is where the value starts.
    #[inline]
    pub fn position(&self) -> usize {
        self.json.current_index()
    }

    /// Passes over the peeked value and gives its text.
    #[inline]
    pub fn skip(&mut self, peek: Peek) -> Result<&'j [u8], JiterError> {
        let start = self.position();
        self.json.known_skip(peek)?;
        Ok(self.json.slice_to_current(start))
    }

    /// The text of the value at `start`, or all that follows if that value is broken.
    pub fn value_at(&self, start: usize) -> &'j [u8] {
        let rest = self.text.as_bytes().get(start..).unwrap_or_default();
        let mut json = Jiter::new(rest).with_allow_inf_nan();
        match json.next_skip() {
            Ok(()) => json.slice_to_current(0),
            Err(_) => rest,
        }
    }

    /// The first key after `position`, which lies before an object or between its members.
    pub fn key_after(&self, position: usize) -> String {
        let rest = self.text.as_bytes().get(position..).unwrap_or_default();
        let quote = memchr::memchr(b'"', rest).unwrap_or(0);
        Jiter::new(&rest[quote..])
            .next_str()
            .unwrap_or_default()
            .to_owned()
    }
}
