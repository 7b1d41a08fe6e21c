use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut whole = self.database.chars().chain(['.']).chain(self.name.chars());
        // A record may have chosen the name, and it must not start a line of the log.
        whole.try_for_each(|it| match it {
            _ if it.is_control() => write!(f, "{}", it.escape_default()),
            '\u{2028}' | '\u{2029}' => write!(f, "{}", it.escape_default()),
            _ => write!(f, "{it}"),
        })
    }
}

pub fn quote_name(name: &str) -> String {
    quote(name, '`')
}

pub fn quote_text(text: &str) -> String {
    quote(text, '\'')
}

fn quote(text: &str, mark: char) -> String {
    let mut quoted = String::from(mark);
    for character in text.chars() {
        if character.is_ascii_control() {
            quoted.push_str(&format!("\\x{:02X}", character as u8));
            continue;
        }
        if character == mark || character == '\\' {
            quoted.push('\\');
        }
        quoted.push(character);
    }
    quoted.push(mark);
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_leaves_no_way_out() {
        assert_eq!(quote_name("a`; DROP\\\n"), r"`a\`; DROP\\\x0A`");
        assert_eq!(quote_text("it's `x`"), r"'it\'s `x`'");
    }
}
