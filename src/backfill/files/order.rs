//! Collects the files that a pattern matches: each once, up to a limit, in natural order.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::{File, FileError, Pattern};

pub struct Matches {
    pattern: String,
    max_files: usize,
    by_real_path: HashMap<String, File>,
}

impl Matches {
    pub fn new(pattern: &Pattern, max_files: usize) -> Self {
        Self {
            pattern: pattern.to_string(),
            max_files,
            by_real_path: HashMap::new(),
        }
    }

    pub fn add(&mut self, file: File) -> Result<(), FileError> {
        self.add_at(file.url.clone(), file)
    }

    /// Links may give one file several names. The file's own name is kept, or else the first in
    /// order.
    pub fn add_at(&mut self, real_path: String, file: File) -> Result<(), FileError> {
        if file.url.contains(char::is_control) {
            let cause = "its name has a control character";
            return Err(FileError::refused(&file.url, cause, "Rename it"));
        }
        let is_alias = |file: &File| file.url.rsplit('/').next() != real_path.rsplit('/').next();
        let is_better = self.by_real_path.get(&real_path).is_none_or(|known| {
            let order = is_alias(&file).cmp(&is_alias(known));
            order.then_with(|| natural(&file.url, &known.url)).is_lt()
        });
        if is_better {
            self.by_real_path.insert(real_path, file);
        }
        if self.by_real_path.len() > self.max_files {
            let cause = format!("it matches more than {} files", self.max_files);
            let hint = "Narrow the pattern, or merge small files";
            return Err(FileError::refused(&self.pattern, cause, hint));
        }
        Ok(())
    }

    pub fn in_order(self) -> Vec<File> {
        let mut files: Vec<_> = self.by_real_path.into_values().collect();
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
