//! Finds what an SQL expression reads and calls, without parsing it fully.

use std::ops::Range;

use super::lexer::{Token, TokenKind, tokens};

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

/// Like [`unrepeatable_function`], but it allows the clocks that [`with_fixed_clock`] replaces.
pub fn erratic_function(sql: &str) -> Option<String> {
    first_call(sql, is_erratic)
}

/// The first function that reads a dictionary or a Join table, which can change between two
/// attempts at an insert.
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
    let text = |index: usize| tokens.get(index).map_or("", |token| token.text);
    let mut names = Vec::new();
    // The parameters of the lambdas that are open, each with the depth of its body.
    let mut parameters: Vec<(String, usize)> = Vec::new();
    let mut index = 0;
    while let Some(token) = tokens.get(index) {
        if let Some((declared, length)) = lambda_head(&tokens[index..]) {
            parameters.extend(declared.into_iter().map(|name| (name, token.depth)));
            index += length;
            continue;
        }
        index += 1;
        // A body ends at the next comma of its depth, or with the brackets around it.
        parameters.retain(|(_, depth)| {
            *depth < token.depth || (*depth == token.depth && token.text != ",")
        });
        let Some(first) = token.name().filter(|_| text(index) != "(") else {
            continue;
        };
        let is_parameter = parameters.iter().any(|(name, _)| *name == first);
        let mut chain = vec![first];
        while text(index) == "."
            && let Some(part) = tokens.get(index + 1).and_then(Token::name)
        {
            chain.push(format!("{}.{part}", chain[chain.len() - 1]));
            index += 2;
        }
        if !is_parameter {
            names.append(&mut chain);
        }
    }
    names
}

/// The parameters of `x ->` or `(x, y) ->`, and the number of tokens up to the body.
fn lambda_head(tokens: &[Token]) -> Option<(Vec<String>, usize)> {
    let is_list = tokens.first()?.text == "(";
    let mut declared = Vec::new();
    for (index, token) in tokens.iter().enumerate().skip(is_list.into()) {
        if !(is_list && matches!(token.text, "," | ")")) {
            declared.push(token.name()?);
        }
        if !is_list || token.text == ")" {
            return (tokens.get(index + 1)?.text == "->").then_some((declared, index + 2));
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
    /// The text from the name to the first argument, or the whole call if it has no arguments.
    head: Range<usize>,
    has_arguments: bool,
}

fn calls(sql: &str) -> Vec<Call> {
    let tokens = tokens(sql);
    let mut calls = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        if token.kind != TokenKind::Word {
            continue;
        }
        let name = token.text;
        let symbol =
            |ahead: usize, text| tokens.get(index + ahead).filter(|token| token.text == text);
        let needs_no_parentheses = ["current_timestamp", "current_date", "localtimestamp"]
            .iter()
            .any(|keyword| name.eq_ignore_ascii_case(keyword));
        let (last, has_arguments) = match (symbol(1, "("), symbol(2, ")")) {
            (Some(_), Some(close)) => (close, false),
            (Some(open), None) => (open, true),
            (None, _) if needs_no_parentheses => (token, false),
            (None, _) => continue,
        };
        calls.push(Call {
            name: name.to_owned(),
            folded_name: name.to_ascii_lowercase().replace('_', ""),
            head: token.start..last.end(),
            has_arguments,
        });
    }
    calls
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
