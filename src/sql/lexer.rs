//! Splits SQL into tokens. It knows enough to read what the server prints, which has no comments.

use super::unquote;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A keyword, or a name without quotes.
    Word,
    /// A word that starts with a digit. A sign or a decimal point is a token of its own.
    Number,
    QuotedName,
    String,
    /// `->`, or any other single character, such as a quotation mark that is never closed.
    Symbol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    pub kind: TokenKind,
    /// The token as it is written, with any quotes.
    pub text: &'a str,
    pub start: usize,
    /// How many brackets enclose it. A bracket does not enclose itself.
    pub depth: usize,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// The text without quotes and escapes.
    pub fn value(&self) -> String {
        let is_quoted = matches!(self.kind, TokenKind::QuotedName | TokenKind::String);
        let unquoted = is_quoted.then(|| unquote(self.text)).flatten();
        unquoted.map_or_else(|| self.text.to_owned(), |(value, _)| value)
    }

    /// The identifier that it spells, if it is one.
    pub fn name(&self) -> Option<String> {
        matches!(self.kind, TokenKind::Word | TokenKind::QuotedName).then(|| self.value())
    }

    /// Whether it is this keyword or symbol, outside all brackets.
    pub fn is_top_level(&self, text: &str) -> bool {
        self.depth == 0 && self.text == text
    }
}

/// An iterator over tokens. A parser looks ahead in a clone of it.
#[derive(Clone)]
pub struct Lexer<'a> {
    sql: &'a str,
    offset: usize,
    depth: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a str) -> Self {
        Self {
            sql,
            offset: 0,
            depth: 0,
        }
    }

    /// The text from the byte at `start` to the end of the last token.
    pub fn text_since(&self, start: usize) -> &'a str {
        &self.sql[start..self.offset]
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let rest = self.sql[self.offset..].trim_start();
        let (kind, length) = first_token(rest)?;
        let (text, start) = (&rest[..length], self.sql.len() - rest.len());
        if matches!(text, ")" | "]") {
            self.depth = self.depth.saturating_sub(1);
        }
        let token = Token {
            kind,
            text,
            start,
            depth: self.depth,
        };
        self.depth += usize::from(matches!(text, "(" | "["));
        self.offset = token.end();
        Some(token)
    }
}

/// The kind and the length of the token that `sql` starts with.
fn first_token(sql: &str) -> Option<(TokenKind, usize)> {
    let is_word = |character: char| character.is_alphanumeric() || matches!(character, '_' | '$');
    let word_length = || {
        sql.find(|character| !is_word(character))
            .unwrap_or(sql.len())
    };
    let quoted = |kind| match unquote(sql) {
        Some((_, after)) => (kind, sql.len() - after.len()),
        None => (TokenKind::Symbol, 1),
    };
    Some(match sql.chars().next()? {
        '\'' => quoted(TokenKind::String),
        '`' | '"' => quoted(TokenKind::QuotedName),
        '0'..='9' => (TokenKind::Number, word_length()),
        '-' if sql.starts_with("->") => (TokenKind::Symbol, 2),
        first if is_word(first) => (TokenKind::Word, word_length()),
        other => (TokenKind::Symbol, other.len_utf8()),
    })
}

pub fn tokens(sql: &str) -> Vec<Token<'_>> {
    Lexer::new(sql).collect()
}

/// The comma-separated items in the brackets that `tokens` begins with.
pub fn items<'t, 'a>(tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let Some((open, rest)) = tokens.split_first().filter(|(open, _)| open.text == "(") else {
        return Vec::new();
    };
    let length = rest
        .iter()
        .take_while(|token| token.depth > open.depth)
        .count();
    let items = rest[..length].split(|token| token.text == "," && token.depth == open.depth + 1);
    items.filter(|item| !item.is_empty()).collect()
}

/// The part of `sql` that a run of its tokens covers.
pub fn text_of<'a>(sql: &'a str, tokens: &[Token]) -> &'a str {
    match (tokens.first(), tokens.last()) {
        (Some(first), Some(last)) => &sql[first.start..last.end()],
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_have_a_kind_a_value_and_a_depth() {
        let found = tokens(r"f(x$1 -> [1e5, 'a\')'], `b``c`) é 'open");
        let found = Vec::from_iter(found.iter().map(|it| (it.kind, it.value(), it.depth)));
        let expected = [
            (TokenKind::Word, "f", 0),
            (TokenKind::Symbol, "(", 0),
            (TokenKind::Word, "x$1", 1),
            (TokenKind::Symbol, "->", 1),
            (TokenKind::Symbol, "[", 1),
            (TokenKind::Number, "1e5", 2),
            (TokenKind::Symbol, ",", 2),
            (TokenKind::String, "a')", 2),
            (TokenKind::Symbol, "]", 1),
            (TokenKind::Symbol, ",", 1),
            (TokenKind::QuotedName, "b`c", 1),
            (TokenKind::Symbol, ")", 0),
            (TokenKind::Word, "é", 0),
            (TokenKind::Symbol, "'", 0),
            (TokenKind::Word, "open", 0),
        ];
        assert_eq!(
            found,
            expected.map(|(kind, value, depth)| (kind, value.to_owned(), depth))
        );
    }
}
