//! Which letters of a page go next. A journal entry has one insert, so they are one table's.

use anyhow::Result;

use super::load::load;
use crate::clickhouse::{Client, TargetError};
use crate::commands::letters::{Letter, Position};
use crate::config::Config;
use crate::process::route::{Destination, Route, Router};
use crate::sql::TableName;
use crate::write::{Inspector, PreparedInsert};

pub struct Turn {
    /// `None` if no letter fits.
    pub insert: Option<(Vec<Letter>, PreparedInsert)>,
    /// In order, up to `last`, with the reasons.
    pub refused: Vec<(Position, String)>,
    /// Every letter up to here is in the insert or refused.
    pub last: Position,
}

#[derive(Default)]
struct Choice {
    /// That of the first letter that has one.
    table: Option<TableName>,
    letters: Vec<Letter>,
    /// Those that go to no table, with the reason.
    refused: Vec<(Position, String)>,
    /// The first letter that is left for another table's turn.
    other: Option<Position>,
}

/// The inner error says why the topic's only table cannot be written.
pub async fn next_turn(
    clickhouse: &Client,
    config: &Config,
    (topic, time_ms): (&str, i64),
    offered: Vec<Letter>,
) -> Result<Result<Turn, String>> {
    let route = config.route_of(topic);
    let [first, mut last] =
        [offered.first(), offered.last()].map(|it| it.map(Letter::position).unwrap_or_default());
    let choice = choose(&route, topic, offered);
    let (mut refused, mut insert) = (choice.refused, None);
    if let Some(table) = &choice.table {
        match Inspector::new(clickhouse, config)
            .inspect(table, None)
            .await
        {
            Ok(target) => {
                let batch = (topic, time_ms);
                let load = load(clickhouse, config, &target, batch, choice.letters).await?;
                refused.extend(load.refused.iter().map(|(at, why)| (*at, why.to_string())));
                last = load.last.unwrap_or(last);
                insert = (!load.letters.is_empty()).then_some((load.letters, load.insert));
            }
            Err(error) if route.table().is_some() => return unusable(error).map(Err),
            Err(error) => {
                let why = unusable(error)?;
                refused.extend(choice.letters.iter().map(|it| (it.position(), why.clone())));
            }
        }
    }
    if let Some((partition, offset)) = choice.other {
        last = last.min((partition, offset - 1));
    }
    // Two letters of a recreated topic may share a position and not a table. Each turn must move.
    if insert.is_none() {
        last = last.max(first);
    }
    refused.retain(|(position, _)| *position <= last);
    refused.sort();
    Ok(Ok(Turn {
        insert,
        refused,
        last,
    }))
}

/// The cause, for a table that an operator must cure.
pub fn unusable(error: TargetError) -> Result<String> {
    match error {
        TargetError::ClickHouse(error) => Err(error.into()),
        other => Ok(other.diagnosis().text("redrive again")),
    }
}

/// Letters go by the route as it is now, which may be the cure for what set them aside.
fn choose(route: &Route, topic: &str, offered: Vec<Letter>) -> Choice {
    let (mut router, mut choice) = (Router::new(route.clone()), Choice::default());
    for letter in offered {
        let position = letter.position();
        let sole = |table: &TableName| route.table().map(|_| table.clone());
        match router.aim(&letter.content.record.as_record(topic), sole) {
            Ok(Destination::Known(table) | Destination::New(table)) => {
                if *choice.table.get_or_insert_with(|| table.clone()) == table {
                    choice.letters.push(letter);
                } else {
                    choice.other.get_or_insert(position);
                }
            }
            Ok(Destination::Passed(kind)) => {
                (choice.refused).push((position, format!("its route passes it over ({kind})")));
            }
            Err(bad) => choice.refused.push((position, bad.to_string())),
        }
    }
    choice
}
