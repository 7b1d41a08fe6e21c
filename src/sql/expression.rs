//! What an SQL expression reads and calls, found without parsing it fully.

use std::ops::Range;

use super::unquote;

/// Names are compared in lower case and without underscores.
const UNREPEATABLE_PREFIXES: [&str; 4] = ["rand", "generateuuid", "generaterandom", "nowinblock"];
const UNREPEATABLE_NAMES: [&str; 20] = [
    "generateulid",
    "generatesnowflakeid",
    "generateserialid",
    "datetimetouuidv7",
    "fuzzbits",
    "arrayshuffle",
    "arraypartialshuffle",
    "arrayrandomsample",
    "canonicalrand",
    "blocknumber",
    "rownumberinallblocks",
    "uptime",
    "hostname",
    "fqdn",
    "serveruuid",
    "queryid",
    "initialqueryid",
    "currentqueryid",
    "initialquerystarttime",
    "localtime",
];

/// The first function in `sql` that may give another result for the same row.
pub fn unrepeatable_function(sql: &str) -> Option<String> {
    first_call(sql, |name| Clock::named(name).is_some() || is_erratic(name))
}

/// The same, but for the clock functions that [`with_fixed_clock`] replaces.
pub fn erratic_function(sql: &str) -> Option<String> {
    first_call(sql, is_erratic)
}

/// A lookup in data that can change between two attempts at an insert.
pub fn lookup_function(sql: &str) -> Option<String> {
    first_call(sql, |name| {
        name.starts_with("dict") || name.starts_with("joinget")
    })
}

pub fn reads_clock(sql: &str) -> bool {
    first_call(sql, |name| Clock::named(name).is_some()).is_some()
}

/// Replaces each reading of the clock with a constant of the same type.
pub fn with_fixed_clock(sql: &str, time_ms: i64) -> String {
    let seconds = time_ms.div_euclid(1000);
    let precise = format!("fromUnixTimestamp64Milli(toInt64({time_ms}))");
    let mut fixed = String::new();
    let mut copied = 0;
    for call in calls(sql) {
        let Some(clock) = Clock::named(&call.folded_name) else {
            continue;
        };
        fixed.push_str(&sql[copied..call.head.start]);
        copied = call.head.end;
        fixed.push_str(&match clock {
            Clock::Seconds => format!("toDateTime({seconds}"),
            Clock::Utc => format!("toDateTime({seconds}, 'UTC'"),
            Clock::Precise if call.has_arguments => format!("toDateTime64({precise}"),
            Clock::Precise => format!("toDateTime64({precise}, 3"),
            Clock::Today => format!("toDate(toDateTime({seconds})"),
            Clock::Yesterday => format!("subtractDays(toDate(toDateTime({seconds})), 1"),
        });
        fixed.push_str(if call.has_arguments { ", " } else { ")" });
    }
    fixed + &sql[copied..]
}

/// The names that may be columns. `a.b.c` gives `a`, `a.b` and `a.b.c`.
pub fn names_read(sql: &str) -> Vec<String> {
    let tokens = tokens(sql);
    let kind = |index: usize| tokens.get(index).map(|token| &token.kind);
    let mut names = Vec::new();
    let mut depth = 0_isize;
    // The parameters of the lambdas that are open, each with the depth of its body.
    let mut parameters: Vec<(&str, isize)> = Vec::new();
    let mut index = 0;
    while let Some(token) = kind(index) {
        if let Some((declared, length)) = lambda_head(&tokens[index..]) {
            parameters.extend(declared.into_iter().map(|name| (name, depth)));
            index += length;
            continue;
        }
        index += 1;
        match token {
            Kind::Mark('(' | '[') => depth += 1,
            Kind::Mark(mark @ (')' | ']' | ',')) => {
                parameters.retain(|(_, body_depth)| *body_depth < depth);
                depth -= isize::from(*mark != ',');
            }
            Kind::Word(first) | Kind::Quoted(first) if kind(index) != Some(&Kind::Mark('(')) => {
                let mut chain = vec![first.clone()];
                while kind(index) == Some(&Kind::Mark('.'))
                    && let Some(Kind::Word(part) | Kind::Quoted(part)) = kind(index + 1)
                {
                    chain.push(format!("{}.{part}", chain[chain.len() - 1]));
                    index += 2;
                }
                if parameters.iter().all(|(name, _)| name != first) {
                    names.append(&mut chain);
                }
            }
            _ => {}
        }
    }
    names
}

/// The parameters of `x ->` or `(x, y) ->`, and the number of tokens up to the body.
fn lambda_head(tokens: &[Token]) -> Option<(Vec<&str>, usize)> {
    let is_list = tokens.first()?.kind == Kind::Mark('(');
    let mut declared = Vec::new();
    for (index, token) in tokens.iter().enumerate().skip(is_list.into()) {
        match &token.kind {
            Kind::Word(name) | Kind::Quoted(name) => declared.push(name.as_str()),
            Kind::Mark(',') if is_list => {}
            Kind::Mark(')') if is_list => {}
            _ => return None,
        }
        if !is_list || token.kind == Kind::Mark(')') {
            return (tokens.get(index + 1)?.kind == Kind::Arrow).then_some((declared, index + 2));
        }
    }
    None
}

#[derive(Clone, Copy)]
enum Clock {
    Seconds,
    Utc,
    Precise,
    Today,
    Yesterday,
}

impl Clock {
    fn named(folded_name: &str) -> Option<Self> {
        Some(match folded_name {
            "now" | "currenttimestamp" | "localtimestamp" => Self::Seconds,
            "utctimestamp" => Self::Utc,
            "now64" => Self::Precise,
            "today" | "curdate" | "currentdate" => Self::Today,
            "yesterday" => Self::Yesterday,
            _ => return None,
        })
    }
}

fn is_erratic(folded_name: &str) -> bool {
    UNREPEATABLE_NAMES.contains(&folded_name)
        || UNREPEATABLE_PREFIXES
            .iter()
            .any(|prefix| folded_name.starts_with(prefix))
}

fn first_call(sql: &str, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
    calls(sql)
        .into_iter()
        .find(|call| is_wanted(&call.folded_name))
        .map(|call| call.name)
}

struct Call {
    name: String,
    folded_name: String,
    /// From the name to the first argument, or the whole call if it has none.
    head: Range<usize>,
    has_arguments: bool,
}

fn calls(sql: &str) -> Vec<Call> {
    let tokens = tokens(sql);
    let mut calls = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let Kind::Word(name) = &token.kind else {
            continue;
        };
        let mark = |ahead: usize, mark| {
            tokens
                .get(index + ahead)
                .filter(|token| token.kind == Kind::Mark(mark))
        };
        let needs_no_parentheses = ["current_timestamp", "current_date", "localtimestamp"]
            .iter()
            .any(|keyword| name.eq_ignore_ascii_case(keyword));
        let (last, has_arguments) = match (mark(1, '('), mark(2, ')')) {
            (Some(_), Some(close)) => (close, false),
            (Some(open), None) => (open, true),
            (None, _) if needs_no_parentheses => (token, false),
            (None, _) => continue,
        };
        calls.push(Call {
            name: name.clone(),
            folded_name: name.to_ascii_lowercase().replace('_', ""),
            head: token.span.start..last.span.end,
            has_arguments,
        });
    }
    calls
}

struct Token {
    kind: Kind,
    span: Range<usize>,
}

#[derive(PartialEq)]
enum Kind {
    Word(String),
    Quoted(String),
    Literal,
    Arrow,
    Mark(char),
}

fn tokens(sql: &str) -> Vec<Token> {
    let is_word = |character: char| character.is_alphanumeric() || matches!(character, '_' | '$');
    let mut tokens = Vec::new();
    let mut rest = sql.trim_start();
    while let Some(first) = rest.chars().next() {
        let (kind, after) = match first {
            '\'' | '`' | '"' => match unquote(rest) {
                Some((_, after)) if first == '\'' => (Kind::Literal, after),
                Some((name, after)) => (Kind::Quoted(name), after),
                None => (Kind::Mark(first), &rest[1..]),
            },
            '-' if rest.starts_with("->") => (Kind::Arrow, &rest[2..]),
            _ if is_word(first) => {
                let (word, after) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
                (
                    if first.is_ascii_digit() {
                        Kind::Literal
                    } else {
                        Kind::Word(word.to_owned())
                    },
                    after,
                )
            }
            _ => (Kind::Mark(first), &rest[first.len_utf8()..]),
        };
        tokens.push(Token {
            kind,
            span: sql.len() - rest.len()..sql.len() - after.len(),
        });
        rest = after.trim_start();
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_are_unrepeatable() {
        for (sql, found) in [
            ("toYYYYMM(NOW ())", Some("NOW")),
            ("cityHash64(id) + rand64() + now()", Some("rand64")),
            ("generateUUIDv7()", Some("generateUUIDv7")),
            ("CURRENT_TIMESTAMP + 1", Some("CURRENT_TIMESTAMP")),
            (
                r"concat('it\'s now()', 'a''now()', `rand()`, now, brand(x), range(3))",
                None,
            ),
            ("'unclosed", None),
        ] {
            assert_eq!(unrepeatable_function(sql).as_deref(), found, "{sql}");
        }
    }

    #[test]
    fn the_clock_is_replaced_outside_of_text() {
        assert_eq!(
            with_fixed_clock("f(now(), now('UTC'), 'now()', today())", 5_999),
            "f(toDateTime(5), toDateTime(5, 'UTC'), 'now()', toDate(toDateTime(5)))"
        );
    }

    #[test]
    fn functions_and_lambda_parameters_are_not_columns() {
        assert_eq!(
            names_read("f(arrayMap((x, y) -> g(x, y.z) + k, n.a, x), y -> y, `b c`, 'd', 1e5)"),
            ["k", "n", "n.a", "x", "b c"]
        );
    }
}
