//! What a batch holds, beside what its intent says.

use super::PreparedInsert;
use crate::batch::{Head, Sealed, Sealing};

#[derive(Default)]
pub struct BatchContents {
    pub inserts: Vec<PreparedInsert>,
    pub records: usize,
    /// How many of the records were dropped as duplicates.
    pub duplicates: usize,
    /// The memory that the batch takes.
    pub bytes: usize,
    /// This is `None` if the batch was rebuilt from an intent.
    pub sealing: Option<Sealing>,
    pub heads: Vec<Head>,
}

impl BatchContents {
    /// The contents of a batch whose inserts are not prepared yet.
    pub fn of(sealed: &Sealed) -> Self {
        Self {
            inserts: Vec::new(),
            records: sealed.records,
            duplicates: sealed.duplicates,
            bytes: sealed.bytes,
            sealing: sealed.sealing,
            heads: sealed.heads.clone(),
        }
    }
}
