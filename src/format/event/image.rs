//! A row as it lies in a record, with its fields' encodings.

use crate::format::{Encoding, Malformed};
use crate::json::Json;

/// An object in a record, with the way in which its members are written.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub json: Json<'a>,
    pub encoding: &'a Encoding,
}

/// A row as it was before a change or is after it.
#[derive(Clone, Copy, Default)]
pub struct Image<'a> {
    /// Fields that win over those of `base`: a key, or the old values of changed columns.
    pub overlay: Option<Part<'a>>,
    pub base: Option<Part<'a>>,
}

impl<'a> Part<'a> {
    /// The field that would fill a column of this name.
    pub fn get(self, column: &str) -> Result<Option<Json<'a>>, Malformed> {
        if let Some(value) = self.json.plain_member(column) {
            return Ok(Some(value));
        }
        let lower = |name: &'_ str| name.to_lowercase();
        let mut similar = None;
        for member in self.json.members() {
            let (key, value) = member?;
            if key == column {
                return Ok(Some(value));
            }
            let is_similar = if key.is_ascii() && column.is_ascii() {
                key.eq_ignore_ascii_case(column)
            } else {
                lower(&key) == lower(column)
            };
            similar = similar.or(is_similar.then_some(value));
        }
        Ok(similar)
    }

    /// Like `get`, with the field's encoding.
    pub fn member(self, name: &str) -> Result<Option<Self>, Malformed> {
        Ok(self.get(name)?.map(|json| Self {
            json,
            encoding: self.encoding.member(name),
        }))
    }
}

impl<'a> Image<'a> {
    pub fn of(base: Part<'a>) -> Self {
        Self {
            overlay: None,
            base: Some(base),
        }
    }

    /// Makes the image of an object whose values need no decoding.
    pub fn plain(json: Json<'a>) -> Self {
        let encoding = &Encoding::Plain;
        Self::of(Part { json, encoding })
    }

    /// Gives the overlay first, because its fields win.
    pub fn parts(self) -> impl Iterator<Item = Part<'a>> {
        self.overlay.into_iter().chain(self.base)
    }

    pub fn member(self, name: &str) -> Result<Option<Part<'a>>, Malformed> {
        let mut found = self.parts().map(|part| part.member(name));
        found.find_map(Result::transpose).transpose()
    }
}
