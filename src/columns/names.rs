//! Finds a column or a tuple element by the name of a field.

use rustc_hash::FxHashMap;

/// The field names that one kind of object may have: a row, a named tuple or a Nested element.
#[derive(Debug, Default)]
pub struct FieldNames {
    /// This prefix, such as `address.`, goes before an unknown field when it is reported.
    pub prefix: String,
    /// The lists of one table are numbered from 0, so that a decoder can keep state for each.
    pub id: usize,
    texts: Vec<String>,
    exact: FxHashMap<String, usize>,
    /// The names in lower case. The index is `None` where two names differ only in letter case.
    folded: FxHashMap<String, Option<usize>>,
}

impl FieldNames {
    pub fn new(id: usize, prefix: String, list: Vec<String>) -> Self {
        let mut exact = FxHashMap::default();
        let mut folded = FxHashMap::default();
        for (index, name) in list.iter().enumerate() {
            exact.insert(name.clone(), index);
            let mut lower = String::new();
            fold(name, &mut lower);
            folded
                .entry(lower)
                .and_modify(|only| *only = None)
                .or_insert(Some(index));
        }
        Self {
            prefix,
            id,
            texts: list,
            exact,
            folded,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.texts.len()
    }

    #[inline]
    pub fn text(&self, index: usize) -> &str {
        &self.texts[index]
    }

    #[inline]
    pub fn find(&self, key: &str) -> Option<usize> {
        self.exact.get(key).copied()
    }

    pub fn find_ignoring_case(&self, key: &str, scratch: &mut String) -> Option<usize> {
        fold(key, scratch);
        *self.folded.get(scratch.as_str())?
    }

    /// Finds the name that matches exactly, or else the one that matches when case is ignored.
    pub fn find_either(&self, key: &str) -> Option<usize> {
        self.find(key)
            .or_else(|| self.find_ignoring_case(key, &mut String::new()))
    }
}

fn fold(name: &str, lower: &mut String) {
    lower.clear();
    if name.is_ascii() {
        lower.push_str(name);
        lower.make_ascii_lowercase();
    } else {
        lower.extend(name.chars().flat_map(char::to_lowercase));
    }
}
