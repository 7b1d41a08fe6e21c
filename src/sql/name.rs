//! The name of a table, with its database.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{quote_name, quote_text};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub name: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, name: impl Into<String>) -> Self {
        let (database, name) = (database.into(), name.into());
        Self { database, name }
    }

    /// The name as SQL. `Display` is for people.
    pub fn quoted(&self) -> String {
        format!("{}.{}", quote_name(&self.database), quote_name(&self.name))
    }

    /// The SQL condition for its rows in a system table, which has its name in `name_column`.
    pub fn condition(&self, name_column: &str) -> String {
        let (database, name) = (quote_text(&self.database), quote_text(&self.name));
        format!("database = {database} AND {name_column} = {name}")
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut whole = self.database.chars().chain(['.']).chain(self.name.chars());
        // A record may have chosen the name, and it must not start a line of the log.
        whole.try_for_each(|character| {
            if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
                write!(f, "{}", character.escape_default())
            } else {
                write!(f, "{character}")
            }
        })
    }
}
