//! A cache of parsed schemas, by their text.

use std::collections::HashMap;

use jiter::Peek;

use crate::format::{Encoding, Malformed};
use crate::json::{Json, JsonReader};

/// When either limit is reached, the cache is emptied.
const MAX_SCHEMAS: usize = 1000;
const MAX_TEXT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct SchemaCache {
    parsed: Vec<Encoding>,
    by_text: HashMap<Box<str>, usize>,
    text_bytes: usize,
    /// The schema that was asked for last, which the next record most likely repeats.
    last: Option<(String, usize)>,
}

impl SchemaCache {
    /// The text of the last schema, and where [`Self::at`] has it.
    #[inline]
    pub fn last(&self) -> Option<(&str, usize)> {
        (self.last.as_ref()).map(|(text, index)| (text.as_str(), *index))
    }

    #[inline]
    pub fn at(&self, index: usize) -> &Encoding {
        &self.parsed[index]
    }

    /// Passes over the announced schema, without parsing it if it is the last one again.
    #[inline]
    pub fn take<'j>(&self, reader: &mut JsonReader<'j>, peek: Peek) -> Result<Json<'j>, Malformed> {
        let start = reader.position();
        match &self.last {
            Some((text, _)) if peek == Peek::Object && reader.try_object(text) => {
                Ok(Json::new(&reader.text[start..reader.position()]))
            }
            _ => Ok(Json::take(reader, peek)?),
        }
    }

    /// `schema` must be an object, and one cache must always get the same `parse`.
    pub fn get(
        &mut self,
        schema: Json,
        parse: fn(Json) -> Result<Encoding, Malformed>,
    ) -> Result<&Encoding, Malformed> {
        let text = schema.raw();
        if let Some((last, index)) = &self.last
            && last == text
        {
            return Ok(&self.parsed[*index]);
        }
        let index = match self.by_text.get(text) {
            Some(index) => *index,
            None => self.add(text, parse(schema)?),
        };
        let last = self.last.get_or_insert_default();
        text.clone_into(&mut last.0);
        last.1 = index;
        Ok(&self.parsed[index])
    }

    fn add(&mut self, text: &str, encoding: Encoding) -> usize {
        if self.parsed.len() == MAX_SCHEMAS || self.text_bytes + text.len() > MAX_TEXT_BYTES {
            *self = Self::default();
        }
        self.text_bytes += text.len();
        self.by_text.insert(text.into(), self.parsed.len());
        self.parsed.push(encoding);
        self.parsed.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refuse(_: Json) -> Result<Encoding, Malformed> {
        Err(Malformed::Envelope("parsed again"))
    }

    #[test]
    fn a_schema_is_parsed_once_until_the_cache_is_full() {
        let mut schemas = SchemaCache::default();
        let texts: Vec<_> = (0..=MAX_SCHEMAS)
            .map(|n| format!("{{\"n\":{n}}}"))
            .collect();
        let parse = |json: Json| Ok(Encoding::Decimal(json.raw().len() as i32));
        for text in &texts[..MAX_SCHEMAS] {
            schemas.get(Json::new(text), parse).unwrap();
        }
        for text in [&texts[0], &texts[0], &texts[500]] {
            let found = schemas.get(Json::new(text), refuse).unwrap();
            assert_eq!(*found, Encoding::Decimal(text.len() as i32));
        }
        schemas.get(Json::new(&texts[MAX_SCHEMAS]), parse).unwrap();
        assert_eq!(schemas.parsed.len(), 1);
        assert!(schemas.get(Json::new(&texts[500]), refuse).is_err());
    }
}
