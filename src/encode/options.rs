use crate::changelog::Format;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub format: Format,
    pub unknown_fields: UnknownFields,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum UnknownFields {
    /// Count a field that has no column, and store the rest
    Ignore,
    /// Block on a field that has no column
    Error,
}
