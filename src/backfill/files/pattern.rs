//! A path or glob, as the user wrote it.

use std::fmt;
use std::str::FromStr;

use super::address::{self, Root, Service};
use super::glob::Glob;

const MAX_ALTERNATIVES: usize = 1000;
const MAX_BYTES: usize = 4096;

/// It holds no credentials: a text with any is refused, by an error that does not quote it.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    /// It is `None` for local files.
    pub(super) root: Option<Root>,
    /// There is one glob for each choice among braces.
    pub(super) globs: Vec<Glob>,
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_BYTES || text.contains(char::is_control) {
            return Err(format!(
                "expected a path or URL of 1 to {MAX_BYTES} bytes, without control characters"
            ));
        }
        let (root, path) = address::parse(text)?;
        if root.as_ref().is_some_and(|root| has_query(root, path)) {
            return Err("a URL cannot have a query; credentials go in the environment".into());
        }
        let key = |name: &str| root.as_ref().map_or(name.to_owned(), |root| root.key(name));
        let mut globs = Vec::new();
        for choice in choices(path)? {
            if root.is_some() && choice.split('/').any(|name| matches!(name, "." | "..")) {
                return Err("a URL cannot have . or .. as a step of its path".into());
            }
            globs.push(Glob::new(&choice, key)?);
        }
        Ok(Self {
            text: text.to_owned(),
            root,
            globs,
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// Outside HTTP a question mark is a wildcard, unless `name=` follows it.
fn has_query(root: &Root, path: &str) -> bool {
    let is_name = |c: char| c.is_ascii_alphabetic() || matches!(c, '.' | '-');
    path.split('?').skip(1).any(|after| {
        let value = after.trim_start_matches(is_name);
        root.service == Service::Http || (value.len() < after.len() && value.starts_with('='))
    })
}

/// Multiplies out the braces, so that each choice is listed under a fixed prefix of its own.
fn choices(path: &str) -> Result<Vec<String>, String> {
    let (mut done, mut open) = (Vec::new(), vec![path.to_owned()]);
    while let Some(path) = open.pop() {
        let marks = first_braces(&path)?;
        if let [first, .., last] = marks[..] {
            let (before, after) = (&path[..first], &path[last + 1..]);
            let inner = marks.windows(2).map(|pair| &path[pair[0] + 1..pair[1]]);
            open.extend(inner.map(|choice| format!("{before}{choice}{after}")));
        } else {
            done.push(path);
        }
        if done.len() + open.len() > MAX_ALTERNATIVES {
            return Err(format!(
                "the braces give more than {MAX_ALTERNATIVES} paths: use * or [..] instead"
            ));
        }
    }
    Ok(done)
}

/// Where the first pair of braces and its own commas are.
fn first_braces(path: &str) -> Result<Vec<usize>, String> {
    let (mut marks, mut depth, mut in_class) = (Vec::new(), 0, false);
    let mut bytes = path.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b']' => in_class = false,
            _ if in_class => {}
            b'[' => in_class = true,
            b'\\' => drop(bytes.next()),
            b'{' => {
                depth += 1;
                marks.extend((depth == 1).then_some(at));
            }
            b',' if depth == 1 => marks.push(at),
            b'}' if depth == 1 => {
                marks.push(at);
                return Ok(marks);
            }
            b'}' if depth > 1 => depth -= 1,
            _ => {}
        }
    }
    match depth {
        0 => Ok(marks),
        _ => Err("a { is not closed; write \\{ for the character itself".into()),
    }
}
