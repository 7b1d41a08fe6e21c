//! Quotes names and strings for SQL, and reads them back.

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

/// Splits SQL that starts with a quotation mark into the quoted text and what follows it.
pub fn unquote(sql: &str) -> Option<(String, &str)> {
    let mut characters = sql.chars();
    let mark = characters.next()?;
    let mut text = String::new();
    loop {
        let character = characters.next()?;
        if character == mark {
            if !characters.as_str().starts_with(mark) {
                return Some((text, characters.as_str()));
            }
            characters.next();
        }
        text.push(match character {
            '\\' => match characters.next()? {
                '0' => '\0',
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0C',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0B',
                'x' => {
                    let (high, low) = (characters.next()?, characters.next()?);
                    char::from_u32(high.to_digit(16)? * 16 + low.to_digit(16)?)?
                }
                other => other,
            },
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_leaves_no_way_out() {
        assert_eq!(quote_name("a`; DROP\\\n"), r"`a\`; DROP\\\x0A`");
        assert_eq!(quote_text("it's `x`"), r"'it\'s `x`'");
    }

    #[test]
    fn what_is_quoted_reads_back() {
        let text = "a`'\\\n\u{1b}é";
        for quoted in [quote_name(text), quote_text(text)] {
            assert_eq!(
                unquote(&format!("{quoted} x")),
                Some((text.to_owned(), " x"))
            );
        }
        assert_eq!(unquote("'a''b'"), Some(("a'b".to_owned(), "")));
        assert_eq!(unquote(r"'a\'"), None);
    }
}
