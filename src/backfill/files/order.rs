//! The files that a pattern finds: each once, not too many, in natural order.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::{File, FileError, Pattern};

pub struct Found {
    pattern: String,
    most: usize,
    by_place: HashMap<String, File>,
}

impl Found {
    pub fn new(pattern: &Pattern, most: usize) -> Self {
        Self {
            pattern: pattern.to_string(),
            most,
            by_place: HashMap::new(),
        }
    }

    pub fn add(&mut self, file: File) -> Result<(), FileError> {
        self.add_at(file.url.clone(), file)
    }

    /// Links may give one place several names. Its own counts, or else the first.
    pub fn add_at(&mut self, place: String, file: File) -> Result<(), FileError> {
        if file.url.contains(char::is_control) {
            let cause = "its name has a control character";
            return Err(FileError::refused(&file.url, cause, "Rename it"));
        }
        let is_alias = |file: &File| file.url.rsplit('/').next() != place.rsplit('/').next();
        let is_better = self.by_place.get(&place).is_none_or(|known| {
            let order = is_alias(&file).cmp(&is_alias(known));
            order.then_with(|| natural(&file.url, &known.url)).is_lt()
        });
        if is_better {
            self.by_place.insert(place, file);
        }
        if self.by_place.len() > self.most {
            let cause = format!("it matches more than {} files", self.most);
            let cure = "Narrow the pattern, or merge small files";
            return Err(FileError::refused(&self.pattern, cause, cure));
        }
        Ok(())
    }

    pub fn in_order(self) -> Vec<File> {
        let mut files: Vec<_> = self.by_place.into_values().collect();
        files.sort_by(|a, b| natural(&a.url, &b.url));
        files
    }
}

/// Runs of digits compare as numbers. Stored progress may rely on this order.
fn natural(a: &str, b: &str) -> Ordering {
    pieces(a).cmp(pieces(b)).then_with(|| a.cmp(b))
}

/// A key for each number and each other byte. A number ranks among bytes as a digit does.
fn pieces(text: &str) -> impl Iterator<Item = (u8, usize, &[u8])> {
    let is_number = |a: &u8, b: &u8| a.is_ascii_digit() && b.is_ascii_digit();
    text.as_bytes().chunk_by(is_number).map(|piece| {
        let zeros = piece.iter().take_while(|byte| **byte == b'0').count();
        match piece[0] {
            b'0'..=b'9' => (b'0', piece.len() - zeros, &piece[zeros..]),
            byte => (byte, 0, piece),
        }
    })
}
