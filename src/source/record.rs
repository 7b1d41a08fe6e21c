use std::fmt;
use std::sync::Arc;

/// One Kafka record, borrowed from the buffer that it arrived in.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    pub headers: &'a dyn Headers,
}

/// A header's name and value. Kafka requires neither to be UTF-8.
pub type Header = (Vec<u8>, Option<Vec<u8>>);

pub type HeaderVisitor<'a> = dyn FnMut(&[u8], Option<&[u8]>) + 'a;

/// Headers are parsed on demand, because most tables store none.
pub trait Headers {
    fn visit(&self, visitor: &mut HeaderVisitor);
}

impl Headers for Vec<Header> {
    fn visit(&self, visitor: &mut HeaderVisitor) {
        for (name, value) in self {
            visitor(name, value.as_deref());
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition {
    pub topic: Arc<str>,
    pub index: i32,
}

impl Partition {
    pub fn new(topic: impl Into<Arc<str>>, index: i32) -> Self {
        let topic = topic.into();
        Self { topic, index }
    }

    pub fn sibling(&self, index: i32) -> Self {
        Self::new(self.topic.clone(), index)
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.index)
    }
}
