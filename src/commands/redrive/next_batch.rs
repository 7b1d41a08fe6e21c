//! Choosing the dead letters that go next. A journal entry has one insert, so they share a table.

use anyhow::Result;

use super::block::fill;
use crate::clickhouse::{Client, TargetError};
use crate::commands::dead_letters::{PartitionOffset, StoredDeadLetter};
use crate::config::Config;
use crate::process::Processor;
use crate::process::route::{Destination, Route};
use crate::sql::TableName;
use crate::write::{Inspector, PreparedInsert};

pub struct NextBatch {
    /// `None` if no dead letter fits.
    pub insert: Option<(Vec<StoredDeadLetter>, PreparedInsert)>,
    /// The dead letters up to `last` that stay, in order, with the reasons.
    pub refused: Vec<(PartitionOffset, String)>,
    /// Every dead letter up to here is in the insert or refused.
    pub last: PartitionOffset,
}

#[derive(Default)]
struct Routed {
    /// The table of the first dead letter that has one.
    table: Option<TableName>,
    letters: Vec<StoredDeadLetter>,
    /// The dead letters that go to no table, with the reason.
    refused: Vec<(PartitionOffset, String)>,
    /// The first dead letter that is left for another table's batch.
    other: Option<PartitionOffset>,
}

/// The inner error says why the topic's only table cannot be written.
pub async fn next_batch(
    clickhouse: &Client,
    config: &Config,
    (topic, time_ms): (&str, i64),
    offered: Vec<StoredDeadLetter>,
) -> Result<Result<NextBatch, String>> {
    let route = config.route_of(topic);
    let [first, mut last] = [offered.first(), offered.last()]
        .map(|it| it.map(StoredDeadLetter::position).unwrap_or_default());
    let choice = choose(config, &route, topic, offered);
    let (mut refused, mut insert) = (choice.refused, None);
    if let Some(table) = &choice.table {
        match Inspector::new(clickhouse, config)
            .inspect(table, None)
            .await
        {
            Ok(target) => {
                let batch = (topic, time_ms);
                let filled = fill(clickhouse, config, &target, batch, choice.letters).await?;
                refused.extend(
                    filled
                        .refused
                        .iter()
                        .map(|(at, why)| (*at, why.to_string())),
                );
                last = filled.last.unwrap_or(last);
                insert = (!filled.letters.is_empty()).then_some((filled.letters, filled.insert));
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
    // Two dead letters of a recreated topic may share an offset and not a table. Each batch must
    // still move on.
    if insert.is_none() {
        last = last.max(first);
    }
    refused.retain(|(position, _)| *position <= last);
    refused.sort();
    Ok(Ok(NextBatch {
        insert,
        refused,
        last,
    }))
}

/// The cause and the hint, for a table that an operator must change. The server's own failure is an
/// error.
pub fn unusable(error: TargetError) -> Result<String> {
    match error {
        TargetError::ClickHouse(error) => Err(error.into()),
        other => Ok(other.diagnosis().text("redrive again")),
    }
}

/// Dead letters go by the route as it is now, which may be the cure for what set them aside.
fn choose(config: &Config, route: &Route, topic: &str, offered: Vec<StoredDeadLetter>) -> Routed {
    let mut processor = Processor::new(route.clone(), &config.encode_options);
    let mut choice = Routed::default();
    for letter in offered {
        let position = letter.position();
        let sole = |table: &TableName| route.table().map(|_| table.clone());
        let record = letter.content.record.as_record(topic);
        let (_, destination) = processor.route(&record, sole);
        match destination {
            Ok(Destination::Known(table) | Destination::New(table)) => {
                if *choice.table.get_or_insert_with(|| table.clone()) == table {
                    choice.letters.push(letter);
                } else {
                    choice.other.get_or_insert(position);
                }
            }
            Ok(Destination::Passed(kind)) => {
                let kind = kind.name();
                (choice.refused).push((position, format!("its route passes it over ({kind})")));
            }
            Err(bad) => choice.refused.push((position, bad.to_string())),
        }
    }
    choice
}
