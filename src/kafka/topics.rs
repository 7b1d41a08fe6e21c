//! Which topics are read.

use std::str::FromStr;

use regex::Regex;

/// The entries of `WEIR_TOPICS`. weir matches the patterns itself, because librdkafka and the
/// broker each have their own dialect, and the group protocol chooses between them.
#[derive(Clone, Debug)]
pub struct Topics {
    pub names: Vec<String>,
    pub patterns: Vec<Regex>,
    excluded: Option<Box<Self>>,
}

impl Topics {
    pub fn without(mut self, excluded: Option<Self>) -> Self {
        self.excluded = excluded.map(Box::new);
        self
    }

    pub fn matches(&self, topic: &str) -> bool {
        const INTERNAL: [&str; 3] = [
            "__consumer_offsets",
            "__transaction_state",
            "__share_group_state",
        ];
        let is_excluded = || self.excluded.as_ref().is_some_and(|it| it.matches(topic));
        self.names.iter().any(|name| name == topic)
            || (!INTERNAL.contains(&topic)
                && self.patterns.iter().any(|it| it.is_match(topic))
                && !is_excluded())
    }
}

/// Splits a list of names and regexes. The comma in `^a{1,3}` separates nothing.
pub fn list_entries(list: &str) -> impl Iterator<Item = &str> {
    let mut in_braces = false;
    let entries = list.split(move |character| {
        in_braces = character == '{' || (in_braces && character != '}');
        character == ',' && !in_braces
    });
    entries.map(str::trim).filter(|entry| !entry.is_empty())
}

impl FromStr for Topics {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let (mut names, mut patterns) = (Vec::new(), Vec::new());
        for entry in list_entries(list) {
            let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
            if entry.starts_with('^') {
                patterns.push(Regex::new(entry).map_err(|error| error.to_string())?);
            } else if entry.bytes().all(legal) && entry.len() <= 249 {
                names.push(entry.to_owned());
            } else {
                return Err(format!(
                    "{entry:?} is not a topic name (letters, digits, '.', '_' and '-'); a regex \
                     starts with ^"
                ));
            }
        }
        if names.is_empty() && patterns.is_empty() {
            return Err("expected topic names or ^regexes, separated by commas".into());
        }
        Ok(Self {
            names,
            patterns,
            excluded: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_exact_and_patterns_may_hold_commas() {
        let topics: Topics = r"a.b, ^x\d{1,2}$,^_".parse().unwrap();
        let all = [
            "a.b",
            "axb",
            "a.bc",
            "x12",
            "x123",
            "_own",
            "__consumer_offsets",
        ];
        let matching: Vec<_> = all.into_iter().filter(|it| topics.matches(it)).collect();
        assert_eq!(matching, ["a.b", "x12", "_own"]);
        for bad in ["shop.*", "^(", " , "] {
            assert!(bad.parse::<Topics>().is_err(), "{bad}");
        }
    }
}
