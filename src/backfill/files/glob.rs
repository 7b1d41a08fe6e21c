//! Matches paths against a pattern without braces, a name at a time.

use globset::GlobBuilder;
use regex::bytes::Regex;

/// Checksums, folder markers and uploads in progress.
const MARKER_ENDINGS: [&str; 7] = [
    ".crc",
    "_$folder$",
    "._COPYING_",
    ".inprogress",
    ".partial",
    ".tmp",
    "+tmp",
];

#[derive(Clone, Debug)]
pub struct Glob {
    /// The path up to the first name with a wildcard. Nothing outside it is listed.
    pub base: String,
    /// The segments below the base. The last is `AnyDepth`, because a directory stands for its
    /// files.
    segments: Vec<Segment>,
}

#[derive(Clone, Debug)]
enum Segment {
    Name(String),
    Wild { names: Regex, takes_hidden: bool },
    AnyDepth,
}

impl Glob {
    /// `decode` turns a name as it is written into the name in the store.
    pub fn new(path: &str, decode: impl Fn(&str) -> String) -> Result<Self, String> {
        let (mut fixed, mut segments) = (Vec::new(), Vec::new());
        let any_name = path.ends_with('/').then_some("*");
        let names = path.split('/').filter(|name| !name.is_empty());
        for name in names.chain(any_name) {
            match literal(name).map(|name| decode(&name)) {
                Some(name) if segments.is_empty() => fixed.push(name),
                Some(name) => segments.push(Segment::Name(name)),
                None if name == "**" => segments.push(Segment::AnyDepth),
                None => segments.push(wild(&decode(name))?),
            }
        }
        segments.push(Segment::AnyDepth);
        let top = if path.starts_with('/') { "/" } else { "" };
        let base = format!("{top}{}", fixed.join("/"));
        Ok(Self { base, segments })
    }

    /// Whether the base itself may be the file that is meant.
    pub fn may_name_file(&self) -> bool {
        self.segments.len() == 1 && !self.base.is_empty()
    }

    /// Whether a file at this path below the base is meant.
    pub fn takes(&self, below: &str) -> bool {
        self.next_segments(below)[self.segments.len() - 1]
    }

    /// Whether a directory at this path below the base may hold a file that is meant.
    pub fn enters(&self, below: &str) -> bool {
        self.next_segments(below).contains(&true)
    }

    /// For each segment, whether it may match the name that follows the path.
    fn next_segments(&self, path: &str) -> Vec<bool> {
        let mut now = vec![false; self.segments.len()];
        self.reach(0, &mut now);
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let mut next = vec![false; self.segments.len()];
            let is_plain = !is_hidden(name);
            for (at, segment) in self.segments.iter().enumerate().filter(|(at, _)| now[*at]) {
                match segment {
                    Segment::Name(wanted) if wanted == name => self.reach(at + 1, &mut next),
                    Segment::Wild {
                        names,
                        takes_hidden,
                    } if (is_plain || *takes_hidden) && names.is_match(name.as_bytes()) => {
                        self.reach(at + 1, &mut next);
                    }
                    Segment::AnyDepth if is_plain => self.reach(at, &mut next),
                    _ => {}
                }
            }
            now = next;
        }
        now
    }

    fn reach(&self, first: usize, reached: &mut [bool]) {
        for (segment, is_reached) in self.segments.iter().zip(reached).skip(first) {
            *is_reached = true;
            if !matches!(segment, Segment::AnyDepth) {
                break;
            }
        }
    }
}

/// A name such as `_day=2024-01-02` is a partition's directory, and not hidden.
fn is_hidden(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || MARKER_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// The name without its escapes, unless it has a wildcard.
fn literal(name: &str) -> Option<String> {
    let (mut plain, mut characters) = (String::new(), name.chars());
    while let Some(character) = characters.next() {
        match character {
            '*' | '?' | '[' => return None,
            '\\' => plain.push(characters.next()?),
            _ => plain.push(character),
        }
    }
    Some(plain)
}

fn wild(name: &str) -> Result<Segment, String> {
    let mut classes = name.split('[').skip(1).filter_map(|it| it.split_once(']'));
    if !name.contains("\\[") && classes.any(|(class, _)| !class.is_ascii()) {
        return Err("[..] takes only ASCII characters: list others in braces".into());
    }
    let mut builder = GlobBuilder::new(name);
    let glob = builder.literal_separator(true).backslash_escape(true);
    let glob = glob.build().map_err(|error| error.kind().to_string())?;
    // As globset writes it, `?` is one byte and not one character.
    let names = Regex::new(&glob.regex().replace("[^/]", "(?u:[^/])"));
    Ok(Segment::Wild {
        names: names.map_err(|_| "the wildcards are too intricate")?,
        takes_hidden: is_hidden(name),
    })
}
