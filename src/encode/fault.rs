//! A failure on its way out of a value, gathering the path that led there.

use jiter::JiterError;

use super::bad_record::excerpt;
use super::refusal::Refusal;
use crate::format::{Malformed, Unreadable};

pub type Outcome<T = ()> = Result<T, Box<Fault>>;

/// A value that its type cannot hold, with the reason if value and type do not show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Misfit(pub &'static str);

impl Misfit {
    pub const WRONG_KIND: Self = Self("");
    pub const OUT_OF_RANGE: Self = Self("it is out of range");
}

#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    pub path: Option<String>,
    pub value: Option<String>,
    /// An index into the table's columns.
    pub column: Option<usize>,
}

#[derive(Debug)]
pub enum Kind {
    Malformed(Malformed),
    Misfit(Misfit),
    /// The named part of the Kafka record does not fit its lineage column.
    LineageMisfit(&'static str, Misfit),
    UnknownField,
    UnsupportedType,
    NoFieldMatches,
    UnequalLengths {
        length: u64,
        other: String,
        other_length: u64,
    },
    TooManyRows,
    TooManyBytes,
    Refused(Refusal),
}

impl Fault {
    #[cold]
    pub fn new(kind: Kind) -> Box<Self> {
        Box::new(Self {
            kind,
            path: None,
            value: None,
            column: None,
        })
    }

    pub fn is_refusal(&self, refusal: &Refusal) -> bool {
        matches!(&self.kind, Kind::Refused(own) if own == refusal)
    }

    /// The innermost value is the one to show.
    #[cold]
    pub fn with_value(mut self: Box<Self>, json: &[u8]) -> Box<Self> {
        self.value.get_or_insert_with(|| excerpt(json));
        self
    }

    #[cold]
    pub fn in_column(mut self: Box<Self>, column: usize) -> Box<Self> {
        self.column.get_or_insert(column);
        self
    }

    #[cold]
    pub fn in_field(self: Box<Self>, name: &str) -> Box<Self> {
        self.under(excerpt(name.as_bytes()))
    }

    #[cold]
    pub fn in_element(self: Box<Self>, index: u64) -> Box<Self> {
        self.under(format!("[{index}]"))
    }

    /// For a fault in JSON that was itself the content of a string or a key.
    #[cold]
    pub fn in_embedded_json(mut self: Box<Self>) -> Box<Self> {
        if let Kind::Malformed(Malformed::Syntax { .. }) = self.kind {
            self = Misfit("its text is not valid JSON").into();
        }
        self
    }

    fn under(mut self: Box<Self>, mut step: String) -> Box<Self> {
        if let Some(inner) = &self.path {
            if !inner.starts_with('[') {
                step.push('.');
            }
            step.push_str(inner);
        }
        self.path = Some(step);
        self
    }
}

impl From<Misfit> for Box<Fault> {
    #[cold]
    fn from(misfit: Misfit) -> Self {
        Fault::new(Kind::Misfit(misfit))
    }
}

impl From<Malformed> for Box<Fault> {
    #[cold]
    fn from(malformed: Malformed) -> Self {
        Fault::new(Kind::Malformed(malformed))
    }
}

impl From<JiterError> for Box<Fault> {
    #[cold]
    fn from(error: JiterError) -> Self {
        Malformed::from(error).into()
    }
}

impl From<Unreadable> for Box<Fault> {
    #[cold]
    fn from(Unreadable(reason): Unreadable) -> Self {
        Misfit(reason).into()
    }
}

impl From<Refusal> for Box<Fault> {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Fault::new(Kind::Refused(refusal))
    }
}
