//! Rewrites a view's query to read the Null table in place of the Kafka table.

use std::ops::Range;

use crate::sql::lexer::{Token, tokens};
use crate::sql::{TableName, quote_name};

type Edit = (Range<usize>, String);

/// `added` are real columns of `to` that were virtual, so no `*` may take them in. Returns `None`
/// if the query does not name the table.
pub fn redirect(query: &str, from: &TableName, to: &TableName, added: &[&str]) -> Option<String> {
    let tokens = tokens(query);
    let text = |at: usize| tokens.get(at).map_or("", |it| it.text);
    let name = |at: usize| tokens.get(at).and_then(Token::name);
    let mentions = (1..tokens.len()).filter(|&at| {
        name(at).as_ref() == Some(&from.database)
            && text(at + 1) == "."
            && name(at + 2).as_ref() == Some(&from.name)
    });
    let (qualifiers, sources): (Vec<_>, Vec<_>) = mentions.partition(|at| text(at + 3) == ".");
    let span = |at: usize| tokens[at].start..tokens[at + 2].end();
    let (mut edits, mut first_alias) = (Vec::<Edit>::new(), None);
    for at in sources {
        if !matches!(text(at - 1), "FROM" | "JOIN" | ",") {
            continue;
        }
        let own_alias = name(at + 4).filter(|_| text(at + 3) == "AS");
        edits.push(match own_alias {
            Some(_) => (span(at), to.quoted()),
            // Columns may be qualified with the old name.
            None => (
                span(at),
                format!("{} AS {}", to.quoted(), quote_name(&from.name)),
            ),
        });
        let alias = own_alias.unwrap_or_else(|| from.name.clone());
        if !added.is_empty() {
            let names = Vec::from_iter(added.iter().map(|it| quote_name(it))).join(", ");
            let ends = asterisks(&tokens, at, [&alias, &from.name]).into_iter();
            edits.extend(ends.map(|end| (end..end, format!(" EXCEPT ({names})"))));
        }
        first_alias.get_or_insert(alias);
    }
    let alias = quote_name(&first_alias?);
    edits.extend(qualifiers.into_iter().map(|at| (span(at), alias.clone())));
    edits.sort_by_key(|(range, _)| range.start);
    edits.dedup();
    let mut redirected = query.to_owned();
    for (range, text) in edits.into_iter().rev() {
        redirected.replace_range(range, &text);
    }
    Some(redirected)
}

/// The end of each `*` that stands for the columns of the table that is named at `source`.
fn asterisks(tokens: &[Token], source: usize, names: [&String; 2]) -> Vec<usize> {
    let depth = tokens[source].depth;
    let is_select = |it: &Token| it.depth == depth && it.text == "SELECT";
    let start = tokens[..source].iter().rposition(is_select).unwrap_or(0);
    let (mut ends, mut subquery) = (Vec::new(), None);
    for (at, token) in tokens.iter().enumerate().skip(start + 1) {
        if token.depth < depth || is_select(token) {
            break;
        }
        subquery = subquery.filter(|inner| token.depth >= *inner);
        if token.text == "SELECT" {
            subquery.get_or_insert(token.depth);
        }
        let before = tokens[at.saturating_sub(2)].name().unwrap_or_default();
        let is_matcher = match tokens[at - 1].text {
            "SELECT" | "DISTINCT" | "BY" | "," => true,
            "(" => !before.eq_ignore_ascii_case("count"),
            "." => names.contains(&&before),
            // The list of a DISTINCT ON, after which a product cannot end.
            ")" => matches!(tokens.get(at + 1).map(|it| it.text), Some("," | "FROM")),
            _ => false,
        };
        if token.text == "*" && is_matcher && subquery.is_none() {
            ends.push(token.end());
        }
    }
    ends
}

/// The user with whose rights a view runs, if it names one.
pub fn definer(create_view: &str) -> Option<&str> {
    let tokens = tokens(create_view);
    let head = tokens.split(|token| token.is_top_level("AS")).next()?;
    let is_clause = |clause: &&[Token]| clause[0].is_top_level("DEFINER") && clause[1].text == "=";
    Some(head.windows(3).find(is_clause)?[2].text)
}
