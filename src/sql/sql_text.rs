//! Just enough of ClickHouse's SQL to read the definitions that the server prints.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    pub text: &'a str,
    pub start: usize,
    /// How many brackets enclose it. A bracket does not enclose itself.
    pub depth: usize,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// The identifier that it spells, if it is one.
    pub fn name(&self) -> Option<String> {
        match self.text.chars().next()? {
            '`' => Some(unquote(self.text)),
            first if first.is_alphabetic() || first == '_' => Some(self.text.to_owned()),
            _ => None,
        }
    }
}

pub fn tokens(sql: &str) -> Vec<Token<'_>> {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let mut tokens = Vec::new();
    let mut depth = 0_usize;
    let mut characters = sql.char_indices().peekable();
    while let Some((start, first)) = characters.next() {
        match first {
            '\'' | '`' => {
                while let Some((_, next)) = characters.next().filter(|(_, next)| *next != first) {
                    if next == '\\' {
                        characters.next();
                    }
                }
            }
            ')' | ']' => depth = depth.saturating_sub(1),
            _ if first.is_whitespace() => continue,
            _ if is_word(first) => while characters.next_if(|(_, it)| is_word(*it)).is_some() {},
            _ => {}
        }
        let end = characters.peek().map_or(sql.len(), |(end, _)| *end);
        let text = &sql[start..end];
        tokens.push(Token { text, start, depth });
        depth += usize::from(matches!(first, '(' | '['));
    }
    tokens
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

pub fn text_of<'a>(sql: &'a str, tokens: &[Token]) -> &'a str {
    match (tokens.first(), tokens.last()) {
        (Some(first), Some(last)) => &sql[first.start..last.end()],
        _ => "",
    }
}

pub fn unquote(quoted: &str) -> String {
    let mut characters = quoted.chars();
    characters.next();
    characters.next_back();
    let mut text = String::new();
    while let Some(character) = characters.next() {
        text.extend(match character {
            '\\' => characters.next().map(|escaped| match escaped {
                'n' => '\n',
                't' => '\t',
                'r' => '\r',
                '0' => '\0',
                'b' => '\x08',
                'f' => '\x0c',
                other => other,
            }),
            other => Some(other),
        });
    }
    text
}
