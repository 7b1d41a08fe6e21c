//! Matches the keys of a JSON object to field names.

use std::ops::Range;

use jiter::Peek;

use super::writer::{RecordWriter, blame};
use crate::columns::FieldNames;
use crate::encode::UnknownFields;
use crate::encode::error::{EncodeError, EncodeResult, Problem};
use crate::format::{Malformed, carries_row};
use crate::json::{JsonError, JsonReader, PlainKey};

/// What the encoder needs to guess the next key of one kind of object.
#[derive(Debug)]
pub struct ObjectKeys {
    /// Each name as JSON usually spells it.
    spellings: Vec<PlainKey>,
    /// Where this object's entries start in `Scratch::guesses`. It has one for each name, and one
    /// more for its first key.
    first_guess: usize,
}

impl ObjectKeys {
    /// Returns the keys for each list of names, and the number of guesses that they need in all.
    pub fn of_lists(lists: &[Vec<String>]) -> (Vec<Self>, usize) {
        let (mut objects, mut guess_count) = (Vec::new(), 0);
        for names in lists {
            objects.push(Self {
                spellings: names.iter().map(|name| PlainKey::new(name)).collect(),
                first_guess: guess_count,
            });
            guess_count += names.len() + 1;
        }
        (objects, guess_count)
    }
}

/// A key that matches only when letter case is ignored. It waits for the end of its object,
/// because a key with the exact spelling wins wherever it stands.
#[derive(Clone)]
pub struct Postponed {
    index: usize,
    before_key: usize,
    value: Range<usize>,
}

/// How far an object has been read.
pub struct ObjectCursor {
    /// The index of the brace or comma before the next member, if it is plainly written.
    pub at: usize,
    /// The index of the last name that a key matched. Before the first, it is the number of names.
    pub last: usize,
    /// Where the object's frame starts on the stack `seen`.
    pub frame: usize,
    /// Where the object's entries start in `Scratch::guesses`.
    pub first_guess: usize,
    start: usize,
}

impl ObjectCursor {
    #[inline(always)]
    pub fn mark(&self) -> u8 {
        if self.at == self.start { b'{' } else { b',' }
    }
}

impl RecordWriter<'_> {
    /// Calls `write` at most once for each name. It leaves a frame on the stack `seen` that says
    /// for which names, and returns the start of that frame. The caller removes the frame.
    #[inline]
    pub fn object(
        &mut self,
        names: &FieldNames,
        reader: &mut JsonReader,
        write: impl FnMut(&mut Self, usize, &mut JsonReader, Peek) -> EncodeResult,
    ) -> EncodeResult<usize> {
        self.object_with_fast_path(names, reader, |_, _| {}, write)
    }

    /// Works as [`Self::object`] does, but first lets `fast_path` take as many members as it can
    /// and move the cursor past them.
    #[inline(always)]
    pub fn object_with_fast_path(
        &mut self,
        names: &FieldNames,
        reader: &mut JsonReader,
        mut fast_path: impl FnMut(&mut Self, &mut ObjectCursor),
        mut write: impl FnMut(&mut Self, usize, &mut JsonReader, Peek) -> EncodeResult,
    ) -> EncodeResult<usize> {
        let frame = self.scratch.seen.len();
        self.scratch.seen.resize(frame + names.len(), false);
        let first_postponed = self.scratch.postponed.len();
        let (start, text) = (reader.position(), reader.text.as_bytes());
        let keys = &self.object_keys[names.id];
        let mut cursor = ObjectCursor {
            first_guess: keys.first_guess,
            at: start,
            last: names.len(),
            frame,
            start,
        };
        loop {
            cursor.at = reader.position();
            fast_path(self, &mut cursor);
            if cursor.at > start && text.get(cursor.at) == Some(&b'}') {
                reader.pass_valid(cursor.at + 1 - reader.position());
                break;
            }
            let (before_key, guess_at) = (cursor.at, keys.first_guess + cursor.last);
            let mut index = self.scratch.guesses[guess_at];
            let guessed_value = (keys.spellings.get(index))
                .and_then(|guess| guess.value_after(text, before_key, cursor.mark()));
            reader.pass_valid(guessed_value.unwrap_or(before_key) - reader.position());
            if guessed_value.is_none() {
                let Some(key) = reader.key(before_key == start)? else {
                    break;
                };
                let Some(found) = names.find(key) else {
                    let similar = self.similar_name(names, key, first_postponed);
                    self.skip_value(similar, reader, before_key)?;
                    continue;
                };
                index = found;
                self.scratch.guesses[guess_at] = index;
            }
            cursor.last = index;
            let peek = reader.peek()?;
            if std::mem::replace(&mut self.scratch.seen[frame + index], true) {
                reader.skip(peek)?;
            } else {
                write(self, index, reader, peek)
                    .map_err(|error| error.in_field(&reader.key_after(before_key)))?;
            }
        }
        if self.scratch.postponed.len() > first_postponed {
            self.write_postponed(names, reader, frame, first_postponed, &mut write)?;
        }
        Ok(frame)
    }

    /// Finds the name that matches when case is ignored. If there is none, it notes the key as
    /// unknown.
    fn similar_name(
        &mut self,
        names: &FieldNames,
        key: &str,
        first_postponed: usize,
    ) -> Option<usize> {
        // Without this check, a key that is repeated would grow the stack without limit.
        let waiting = &self.scratch.postponed[first_postponed..];
        let is_new = |index: &usize| {
            waiting.len() < names.len() || waiting.iter().all(|other| other.index != *index)
        };
        let similar = names
            .find_ignoring_case(key, &mut self.scratch.folded_key)
            .filter(is_new);
        if similar.is_none() && self.unknown_fields == UnknownFields::Ignore {
            self.scratch.unknown.note(&names.prefix, key);
            self.may_be_envelope |= names.prefix.is_empty() && carries_row(key);
        }
        similar
    }

    fn skip_value(
        &mut self,
        similar: Option<usize>,
        reader: &mut JsonReader,
        before_key: usize,
    ) -> EncodeResult {
        let peek = reader.peek()?;
        let start = reader.position();
        reader.skip(peek)?;
        match similar {
            Some(index) => {
                self.scratch.postponed.push(Postponed {
                    index,
                    before_key,
                    value: start..reader.position(),
                });
                Ok(())
            }
            None => self.refuse_if_strict(reader, before_key, start),
        }
    }

    fn write_postponed(
        &mut self,
        names: &FieldNames,
        reader: &JsonReader,
        frame: usize,
        first_postponed: usize,
        write: &mut dyn FnMut(&mut Self, usize, &mut JsonReader, Peek) -> EncodeResult,
    ) -> EncodeResult {
        for position in first_postponed..self.scratch.postponed.len() {
            let Postponed {
                index,
                before_key,
                value,
            } = self.scratch.postponed[position].clone();
            if std::mem::replace(&mut self.scratch.seen[frame + index], true) {
                self.refuse_if_strict(reader, before_key, value.start)?;
                self.scratch
                    .unknown
                    .note(&names.prefix, &reader.key_after(before_key));
                continue;
            }
            let reader_scratch = std::mem::take(&mut self.scratch.spare_reader_scratch);
            let mut again = JsonReader::new(&reader.text[value.clone()], reader_scratch);
            let peek = again.peek()?;
            write(self, index, &mut again, peek).map_err(|mut error| {
                if let Problem::Malformed(Malformed::Json(JsonError::Syntax { at, .. })) =
                    &mut error.kind
                {
                    *at += value.start;
                }
                error.in_field(&reader.key_after(before_key))
            })?;
            self.scratch.spare_reader_scratch = again.into_scratch();
        }
        self.scratch.postponed.truncate(first_postponed);
        Ok(())
    }

    fn refuse_if_strict(
        &self,
        reader: &JsonReader,
        before_key: usize,
        value_start: usize,
    ) -> EncodeResult {
        match self.unknown_fields {
            UnknownFields::Ignore => Ok(()),
            // The field's column can wait for a value that shows its type.
            UnknownFields::Add if reader.value_at(value_start) == b"null" => Ok(()),
            UnknownFields::Error | UnknownFields::Add => {
                let error = blame(EncodeError::new(Problem::UnknownField), reader, value_start);
                Err(error.in_field(&reader.key_after(before_key)))
            }
        }
    }
}
