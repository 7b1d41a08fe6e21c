//! Finds where a plainly written value ends, and checks that it is valid, without reading it. Each
//! function takes the index of a value's first byte and returns the index after its last. As in
//! [`super::plain`], `None` only means that the full parser must decide.

use std::hint::cold_path;

use super::plain::{count_length, digit_count, early_string_stop, string_stop};

/// These limits are far below the parser's own, so that whatever passes here passes there.
const MAX_DEPTH: u32 = 32;
const MAX_DIGITS: usize = 100;

#[inline(always)]
pub fn value(text: &[u8], at: usize) -> Option<usize> {
    nested(text, at, 0)
}

/// Lets `member` skip each value. It gets the key and the value's index, and returns the value's
/// end.
#[inline(always)]
pub fn object(
    text: &[u8],
    mut at: usize,
    mut member: impl FnMut(&[u8], usize) -> Option<usize>,
) -> Option<usize> {
    match text.get(at..)? {
        [b'{', b'}', ..] => return Some(at + 2),
        [b'{', ..] => {}
        _ => return None,
    }
    loop {
        let (key, start) = key(text, at)?;
        at = member(key, start)?;
        match text.get(at)? {
            b',' => {}
            b'}' => return Some(at + 1),
            _ => return None,
        }
    }
}

/// Returns the key after the brace or comma at `at`, and the index of its value.
#[inline(always)]
fn key(text: &[u8], at: usize) -> Option<(&[u8], usize)> {
    // Most keys are short and have no space around them. Within a window of a fixed size, one
    // bounds check serves for all of such a key.
    if let Some([_, b'"', window @ ..]) = text.get(at..)?.first_chunk::<20>()
        && let Some(length) = early_string_stop(window)
        && let (key, [b'"', b':', b'!'..=u8::MAX, ..]) = window.split_at(length)
    {
        return Some((key, at + length + 4));
    }
    let start = match text.get(at..)? {
        [_, b'"', ..] => at + 2,
        [_, b' ', b'"', ..] => at + 3,
        _ => return None,
    };
    let end = string_stop(text, start)?;
    let value = match text.get(end..)? {
        [b'"', b':', b' ', ..] => end + 3,
        [b'"', b':', ..] => end + 2,
        _ => return None,
    };
    Some((text.get(start..end)?, value))
}

#[inline(always)]
fn nested(text: &[u8], at: usize, depth: u32) -> Option<usize> {
    match text.get(at..)? {
        [b'"', ..] => string(text, at),
        [b'0'..=b'9', ..] => unsigned_number(text, at),
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(at + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(at + 5),
        _ => {
            cold_path();
            rarer(text, at, depth)
        }
    }
}

#[inline(never)]
fn rarer(text: &[u8], mut at: usize, depth: u32) -> Option<usize> {
    match text.get(at..)? {
        _ if depth == MAX_DEPTH => None,
        [b'{', ..] => object(
            text,
            at,
            #[inline(always)]
            |_, at| nested(text, at, depth + 1),
        ),
        [b'-', ..] => unsigned_number(text, at + 1),
        [b'[', b']', ..] => Some(at + 2),
        [b'[', ..] => loop {
            let space = usize::from(*text.get(at + 1)? == b' ');
            at = nested(text, at + 1 + space, depth + 1)?;
            match text.get(at)? {
                b',' => {}
                b']' => return Some(at + 1),
                _ => return None,
            }
        },
        _ => None,
    }
}

#[inline(always)]
fn string(text: &[u8], at: usize) -> Option<usize> {
    let mut at = at + 1;
    loop {
        at = string_stop(text, at)?;
        at += match text.get(at..)? {
            [b'"', ..] => return Some(at + 1),
            [b'\\', letter, ..] if b"\"\\/bfnrt".contains(letter) => 2,
            _ => return None,
        };
    }
}

#[inline(always)]
fn unsigned_number(text: &[u8], at: usize) -> Option<usize> {
    match count_length(text.get(at..)?) {
        Some(length) => Some(at + length),
        None => any_unsigned_number(text, at),
    }
}

#[cold]
#[inline(never)]
fn any_unsigned_number(text: &[u8], at: usize) -> Option<usize> {
    let digits = |at| Some(digit_count(text, at)).filter(|count| (1..MAX_DIGITS).contains(count));
    let mut end = at + digits(at)?;
    if text[at] == b'0' && end > at + 1 {
        return None;
    }
    if text.get(end) == Some(&b'.') {
        end += 1 + digits(end + 1)?;
    }
    (!matches!(text.get(end), Some(b'e' | b'E'))).then_some(end)
}

#[cfg(test)]
mod tests {
    use jiter::Jiter;

    use super::*;

    #[test]
    fn what_is_skimmed_is_valid_and_ends_where_the_parser_says() {
        let sample = r#"{"a":[0,-1.50, 12345678901234567,[],{}], "":"x\"\\\n", "é":{"n":null,"c":[true,false]},"long key":"éeight or more"},1"#;
        let marks: Vec<char> = "\"\\{}[],: \n\u{1}\u{1f}!#/\u{7f}é\u{a2}0189.-+eun"
            .chars()
            .collect();
        let mut rng = fastrand::Rng::with_seed(2);
        let mut skimmed = 0;
        for _ in 0..50_000 {
            let mut characters: Vec<char> = sample.chars().collect();
            for _ in 0..rng.u8(1..3) {
                let at = rng.usize(..characters.len());
                let added = rng.bool().then(|| marks[rng.usize(..marks.len())]);
                characters.splice(at..at + rng.usize(..2), added);
            }
            let text = String::from_iter(characters).into_bytes();
            for start in [0, rng.usize(..text.len())] {
                if let Some(end) = value(&text, start) {
                    let mut parser = Jiter::new(&text[start..]);
                    let parsed = parser.next_skip().map(|()| start + parser.current_index());
                    assert_eq!(parsed.ok(), Some(end), "{}", text[start..].escape_ascii());
                    skimmed += usize::from(start == 0);
                }
            }
        }
        assert!((10_000..40_000).contains(&skimmed), "{skimmed}");
        assert_eq!(value(&b"[".repeat(1_000_000), 0), None);
    }

    #[test]
    fn a_key_is_read_alike_inside_and_outside_the_window() {
        for (length, trailing) in (0..24).flat_map(|length| [(length, 0), (length, 24)]) {
            let (name, rest) = ("k".repeat(length), "1".repeat(1 + trailing));
            for (before, after) in [("", ""), (" ", ""), ("", " "), (" ", " ")] {
                let text = format!(",{before}\"{name}\":{after}{rest}");
                let expected = (name.as_bytes(), text.len() - rest.len());
                assert_eq!(key(text.as_bytes(), 0), Some(expected), "{text}");
            }
            for ending in ["\\\":", "\n\":", "\"", "\" :"] {
                let text = format!(",\"{name}{ending}{rest}");
                assert_eq!(key(text.as_bytes(), 0), None, "{text}");
            }
        }
    }
}
