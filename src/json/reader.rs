//! A pull parser over one JSON text.
//!
//! jiter decides what is valid JSON, and provides every error. Calling it for each token takes more
//! than half of a record's time, though, so the plain spellings are recognized here and everything
//! else is handed to it.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};

use super::plain::{self, PlainNumber};
use super::{JsonError, skim};

type Parsed<T> = Result<T, JiterError>;

/// Scratch space for strings with escapes.
#[derive(Default)]
pub struct ReaderScratch {
    parser: Vec<u8>,
    unescaped: String,
}

/// A peek or an array step *announces* the next value, and the `known_` methods then read it.
pub struct JsonReader<'j> {
    pub text: &'j str,
    position: usize,
    scratch: ReaderScratch,
}

impl<'j> JsonReader<'j> {
    #[inline]
    pub fn new(text: &'j str, scratch: ReaderScratch) -> Self {
        Self {
            text,
            position: 0,
            scratch,
        }
    }

    #[inline]
    pub fn into_scratch(self) -> ReaderScratch {
        self.scratch
    }

    /// After a peek, this is where the value starts.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub fn peek(&mut self) -> Parsed<Peek> {
        match self.rest() {
            [first @ b'!'..=u8::MAX, ..] => Ok(Peek::new(*first)),
            [b' ', first @ b'!'..=u8::MAX, ..] => Ok(self.pass(1, Peek::new(*first))),
            _ => self.parse(Jiter::peek),
        }
    }

    #[inline]
    pub fn known_null(&mut self) -> Parsed<()> {
        match self.rest() {
            [b'n', b'u', b'l', b'l', ..] => self.pass(4, Ok(())),
            _ => self.parse(Jiter::known_null),
        }
    }

    #[inline]
    pub fn known_bool(&mut self, peek: Peek) -> Parsed<bool> {
        match self.rest() {
            [b't', b'r', b'u', b'e', ..] => Ok(self.pass(4, true)),
            [b'f', b'a', b'l', b's', b'e', ..] => Ok(self.pass(5, false)),
            _ => self.parse(|json| json.known_bool(peek)),
        }
    }

    /// Returns the number's text.
    #[inline]
    pub fn known_number(&mut self, peek: Peek) -> Parsed<&'j [u8]> {
        let rest = self.rest();
        let length = match plain::number(rest) {
            Some(number) => self.pass(number.length, number.length),
            None => self.parse(|json| json.known_number_bytes(peek).map(<[u8]>::len))?,
        };
        Ok(&rest[..length])
    }

    /// Reads the value only if it is a plain number and `convert` can use it.
    #[inline(always)]
    pub fn try_plain_number<T>(
        &mut self,
        convert: impl FnOnce(PlainNumber) -> Option<T>,
    ) -> Option<T> {
        let number = plain::number(self.rest())?;
        convert(number).map(|value| self.pass(number.length, value))
    }

    #[inline(always)]
    pub fn known_str(&mut self) -> Parsed<&str> {
        match self.plain_string(self.position) {
            Some(text) => Ok(self.pass(text.len() + 2, text)),
            None => self
                .parse_text(|json| json.known_str().map(Some))
                .map(Option::unwrap_or_default),
        }
    }

    /// Enters an array and announces its first element.
    #[inline]
    pub fn known_array(&mut self) -> Parsed<Option<Peek>> {
        match self.rest() {
            [_, b']', ..] => Ok(self.pass(2, None)),
            [_, first @ b'!'..=u8::MAX, ..] => Ok(self.pass(1, Some(Peek::new(*first)))),
            _ => self.parse(Jiter::known_array),
        }
    }

    #[inline]
    pub fn array_step(&mut self) -> Parsed<Option<Peek>> {
        match self.rest() {
            [b']', ..] => Ok(self.pass(1, None)),
            [b',', first @ b'!'..=u8::MAX, ..] if *first != b']' => {
                Ok(self.pass(1, Some(Peek::new(*first))))
            }
            [b',', b' ', first @ b'!'..=u8::MAX, ..] if *first != b']' => {
                Ok(self.pass(2, Some(Peek::new(*first))))
            }
            _ => self.parse(Jiter::array_step),
        }
    }

    /// Enters an object and returns its first key.
    #[inline]
    pub fn known_object(&mut self) -> Parsed<Option<&str>> {
        self.key(true)
    }

    #[inline]
    pub fn next_key(&mut self) -> Parsed<Option<&str>> {
        self.key(false)
    }

    /// Works as `known_object` does if `is_first`, and otherwise as `next_key` does.
    #[inline]
    pub fn key(&mut self, is_first: bool) -> Parsed<Option<&str>> {
        if let Some(key) = self.plain_key(is_first) {
            return Ok(Some(key));
        }
        match (is_first, self.rest()) {
            (true, _) => self.parse_text(Jiter::known_object),
            (false, [b'}', ..]) => Ok(self.pass(1, None)),
            (false, _) => self.parse_text(Jiter::next_key),
        }
    }

    /// Works as `key` does, but lets the caller read on while it holds the key.
    #[inline]
    pub fn lasting_key(&mut self, is_first: bool) -> Parsed<Option<Cow<'j, str>>> {
        if let Some(key) = self.plain_key(is_first) {
            return Ok(Some(key.into()));
        }
        Ok(self.key(is_first)?.map(|key| key.to_owned().into()))
    }

    /// Skips the announced value only if its text is `value`, an object that is known to be valid.
    #[inline]
    pub fn try_object(&mut self, value: &str) -> bool {
        self.rest().starts_with(value.as_bytes()) && self.pass(value.len(), true)
    }

    /// Skips text that the caller has found valid.
    #[inline]
    pub fn pass_valid(&mut self, length: usize) {
        self.position += length;
    }

    /// Skips the announced value and returns its text.
    #[inline]
    pub fn skip(&mut self, peek: Peek) -> Parsed<&'j [u8]> {
        let start = self.position;
        match skim::value(self.text.as_bytes(), start) {
            Some(end) => self.position = end,
            None => self.parse(|json| json.known_skip(peek))?,
        }
        Ok(&self.text.as_bytes()[start..self.position])
    }

    /// Returns the error for an announced value that should have been an object. If the value is
    /// broken, the error says so instead.
    #[cold]
    pub fn not_an_object(&mut self, peek: Peek) -> JsonError {
        if let Err(error) = self.skip(peek) {
            return error.into();
        }
        JsonError::NotAnObject(match peek {
            Peek::Null => "null",
            Peek::True | Peek::False => "a boolean",
            Peek::String => "a string",
            Peek::Array => "an array",
            _ => "a number",
        })
    }

    /// Requires that only white space is left.
    #[inline]
    pub fn finish(&mut self) -> Parsed<()> {
        match self.rest() {
            [] => Ok(()),
            _ => self.parse(Jiter::finish),
        }
    }

    /// Returns the text of the value at `start`, or all that follows if that value is broken.
    pub fn value_at(&self, start: usize) -> &'j [u8] {
        let rest = self.text.as_bytes().get(start..).unwrap_or_default();
        let mut json = Jiter::new(rest).with_allow_inf_nan();
        match json.next_skip() {
            Ok(()) => json.slice_to_current(0),
            Err(_) => rest,
        }
    }

    /// Returns the first key after `position`, which lies before an object or between its members.
    pub fn key_after(&self, position: usize) -> String {
        let rest = self.text.as_bytes().get(position..).unwrap_or_default();
        let quote = memchr::memchr(b'"', rest).unwrap_or(0);
        Jiter::new(&rest[quote..])
            .next_str()
            .unwrap_or_default()
            .to_owned()
    }

    #[inline(always)]
    pub fn rest(&self) -> &'j [u8] {
        self.text
            .as_bytes()
            .get(self.position..)
            .unwrap_or_default()
    }

    #[inline(always)]
    fn pass<T>(&mut self, length: usize, value: T) -> T {
        self.position += length;
        value
    }

    /// Reads the next key and its colon only if they are plainly written.
    #[inline(always)]
    fn plain_key(&mut self, is_first: bool) -> Option<&'j str> {
        let start = match self.rest() {
            [mark, ..] if !is_first && *mark != b',' => return None,
            [_, b'"', ..] => self.position + 1,
            [_, b' ', b'"', ..] => self.position + 2,
            _ => return None,
        };
        let key = self.plain_string(start)?;
        let colon = start + key.len() + 2;
        (self.text.as_bytes().get(colon) == Some(&b':')).then(|| {
            self.position = colon + 1;
            key
        })
    }

    /// Returns the content of the string whose opening quote is at `quote`, if it has no escapes.
    #[inline(always)]
    fn plain_string(&self, quote: usize) -> Option<&'j str> {
        let rest = self.text.get(quote + 1..)?;
        rest.get(..plain::string_length(rest.as_bytes())?)
    }

    #[inline(never)]
    fn parse<T>(&mut self, read: impl FnOnce(&mut Jiter<'j>) -> Parsed<T>) -> Parsed<T> {
        let scratch = std::mem::take(&mut self.scratch.parser);
        let mut json = Jiter::with_tape(self.rest(), scratch).with_allow_inf_nan();
        let parsed = read(&mut json).map_err(|error| JiterError {
            index: self.position + error.index,
            ..error
        });
        self.position += json.current_index();
        self.scratch.parser = json.into_tape();
        parsed
    }

    #[inline(never)]
    fn parse_text(
        &mut self,
        read: impl for<'a> FnOnce(&'a mut Jiter<'j>) -> Parsed<Option<&'a str>>,
    ) -> Parsed<Option<&str>> {
        let mut unescaped = std::mem::take(&mut self.scratch.unescaped);
        unescaped.clear();
        let found = self.parse(|json| Ok(read(json)?.map(|text| unescaped.push_str(text))))?;
        self.scratch.unescaped = unescaped;
        Ok(found.map(|()| self.scratch.unescaped.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use jiter::JsonValue;

    use super::*;

    /// Reads a value by every fast path, and requires it to be what jiter alone has read.
    fn walk(reader: &mut JsonReader, peek: Peek, expected: Option<&JsonValue>) -> Parsed<()> {
        let found = match peek {
            Peek::Null => reader.known_null().map(|()| JsonValue::Null)?,
            Peek::True | Peek::False => JsonValue::Bool(reader.known_bool(peek)?),
            Peek::String => JsonValue::Str(reader.known_str()?.to_owned().into()),
            Peek::Array => {
                let (mut next, mut index) = (reader.known_array()?, 0);
                while let Some(peek) = next {
                    let element = expected.map(|array| match array {
                        JsonValue::Array(elements) => &elements[index],
                        other => panic!("{other:?} is no array"),
                    });
                    walk(reader, peek, element)?;
                    (next, index) = (reader.array_step()?, index + 1);
                }
                return Ok(());
            }
            Peek::Object => return walk_object(reader, expected),
            _ => JsonValue::parse(reader.known_number(peek)?, true).unwrap(),
        };
        assert!(
            expected.is_none_or(|expected| *expected == found),
            "{}",
            reader.text
        );
        Ok(())
    }

    fn walk_object(reader: &mut JsonReader, expected: Option<&JsonValue>) -> Parsed<()> {
        for index in 0.. {
            let mark = if index == 0 { b'{' } else { b',' };
            let at = reader.position();
            let key =
                match crate::json::PlainKey::new("a").value_after(reader.text.as_bytes(), at, mark)
                {
                    Some(value) => reader.pass(value - at, Some("a")),
                    None => reader.key(index == 0)?,
                };
            let member = expected.and_then(|object| match object {
                JsonValue::Object(members) => members.get(index),
                other => panic!("{other:?} is no object"),
            });
            assert!(expected.is_none() || key == member.map(|(key, _)| &**key));
            let Some(is_skipped) = key.map(|key| key == "skip") else {
                break;
            };
            let peek = reader.peek()?;
            if is_skipped {
                reader.skip(peek).map(drop)?
            } else {
                walk(reader, peek, member.map(|(_, value)| value))?
            }
        }
        Ok(())
    }

    #[test]
    fn the_shortcuts_agree_with_jiter() {
        let sample = r#"{"a":[0,-1.50, 20e1,[],{}], "skip":-0.5,"skip":"s","b\n":"éeight or more","a":{"a":null,"c":[true,false]}}"#;
        let marks: Vec<char> = "\"\\{}[],: \n\u{1}\u{7f}é0189.-+ea".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut valid = 0;
        for _ in 0..100_000 {
            let mut characters: Vec<char> = sample.chars().collect();
            for _ in 0..rng.u8(1..3) {
                let at = rng.usize(..characters.len());
                let added = rng.bool().then(|| marks[rng.usize(..marks.len())]);
                characters.splice(at..at + rng.usize(..2), added);
            }
            let text: String = characters.into_iter().collect();
            let expected = JsonValue::parse(text.as_bytes(), true);
            let mut reader = JsonReader::new(&text, ReaderScratch::default());
            let outcome = reader
                .peek()
                .and_then(|peek| walk(&mut reader, peek, expected.as_ref().ok()));
            let outcome = outcome.and_then(|()| reader.finish());
            valid += usize::from(expected.is_ok());
            assert_eq!(
                outcome.err().map(|error| error.index),
                expected.err().map(|error| error.index),
                "{text}"
            );
        }
        assert!((10_000..90_000).contains(&valid), "{valid}");
    }
}
