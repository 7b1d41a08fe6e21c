//! An operator's answers about batches in doubt.

use std::str::FromStr;

use super::{BatchId, Insert};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The table has the rows.
    Applied,
    /// The table has none of them.
    Resend,
}

/// One entry of `WEIR_RESOLVE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// An insert's name, or a batch id for members whose anchor knows nothing of the batch.
    pub subject: String,
    pub answer: Answer,
}

impl Resolution {
    pub fn for_batch(resolutions: &[Self], batch: BatchId) -> Option<Answer> {
        Self::find(resolutions, &batch.to_string())
    }

    /// A batch id is no answer here: what is true of one insert is seldom true of the next.
    pub fn for_insert(resolutions: &[Self], batch: BatchId, insert: &Insert) -> Option<Answer> {
        Self::find(resolutions, &insert.name(batch))
    }

    fn find(resolutions: &[Self], subject: &str) -> Option<Answer> {
        let found = resolutions.iter().find(|entry| entry.subject == subject);
        found.map(|entry| entry.answer)
    }
}

impl FromStr for Resolution {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            "expected batch/table=applied or batch/table=resend, as the log and /status print it";
        let (subject, answer) = match text.rsplit_once('=') {
            Some((subject, "applied")) => (subject, Answer::Applied),
            Some((subject, "resend")) => (subject, Answer::Resend),
            _ => return Err(EXPECTED),
        };
        let batch = subject.split(['/', '.']).next().unwrap_or_default();
        batch.parse::<BatchId>().map_err(|_| EXPECTED)?;
        let subject = subject.to_owned();
        Ok(Self { subject, answer })
    }
}
