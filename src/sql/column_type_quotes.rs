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
