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
            let is_similar = match key.is_ascii() && column.is_ascii() {
                true => key.eq_ignore_ascii_case(column),
                false => lower(&key) == lower(column),
            };
            similar = similar.or(is_similar.then_some(value));
        }
        Ok(similar)
    }

    /// The same with its encoding.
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

    /// Of an object whose values are what they seem.
    pub fn plain(json: Json<'a>) -> Self {
        let encoding = &Encoding::Plain;
        Self::of(Part { json, encoding })
    }

    /// In the order in which they win.
    pub fn parts(self) -> impl Iterator<Item = Part<'a>> {
        self.overlay.into_iter().chain(self.base)
    }

    pub fn member(self, name: &str) -> Result<Option<Part<'a>>, Malformed> {
        let mut found = self.parts().map(|part| part.member(name));
        found.find_map(Result::transpose).transpose()
    }
}
