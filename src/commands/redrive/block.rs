//! Turning dead letters into a block. The same ones under the same plan always give the same block.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use crate::batch::{Limits, Sealed, Slice, TableBlock};
use crate::clickhouse::Client;
use crate::commands::dead_letters::{PartitionOffset, StoredDeadLetter};
use crate::config::Config;
use crate::encode::{Encoder, Plan, Rows};
use crate::process::{Processor, RecordContext, Rejection};
use crate::write::{Inspector, PreparedInsert, Target};

/// What the next batch takes of the dead letters that it was offered, and what it leaves.
pub struct Filled {
    pub letters: Vec<StoredDeadLetter>,
    pub insert: PreparedInsert,
    pub refused: Vec<(PartitionOffset, Rejection)>,
    /// If the batch is full, the last dead letter that was tried.
    pub last: Option<PartitionOffset>,
}

#[derive(Debug, thiserror::Error)]
#[error("the letter of partition {}, offset {}, no longer fits: {rejection}", .position.0, .position.1)]
pub struct Misfit {
    position: PartitionOffset,
    rejection: Rejection,
}

/// A block, and for each slice's number and offset the index of the dead letter.
type Traced = (TableBlock, BTreeMap<(i32, i64), usize>);

/// Takes the dead letters that fit the table and its constraints, until a batch is full.
pub async fn fill(
    clickhouse: &Client,
    config: &Config,
    target: &Target,
    (topic, time_ms): (&str, i64),
    offered: Vec<StoredDeadLetter>,
) -> Result<Filled> {
    let plan = &target.plan;
    let (mut letters, mut refused, last) = sort_out(plan, topic, offered, config.batch_limits);
    loop {
        let (block, indexes) = seal(plan, topic, &letters)?;
        let broken = Inspector::new(clickhouse, config)
            .violations(&block, time_ms)
            .await?;
        if broken.is_empty() {
            return Ok(Filled {
                letters,
                insert: PreparedInsert::of_rows(block, target, time_ms, 0),
                refused,
                last,
            });
        }
        let mut rejections = BTreeMap::new();
        for (key, rejection) in broken {
            let index = indexes[&key];
            let copies = (index..letters.len())
                .take_while(|it| letters[*it].position() == letters[index].position())
                .filter(|it| letters[*it].content == letters[index].content);
            rejections.extend(copies.map(|copy| (copy, rejection.clone())));
        }
        for (index, letter) in std::mem::take(&mut letters).into_iter().enumerate() {
            match rejections.remove(&index) {
                Some(rejection) => refused.push((letter.position(), rejection)),
                None => letters.push(letter),
            }
        }
    }
}

/// A redrive makes no lookups, so a change that lacks its old row is refused.
fn processor_for(plan: &Arc<Plan>) -> Processor {
    Processor::for_table(Encoder::new(plan.clone()))
}

/// Parts the dead letters that fit from the others, until a batch is full.
fn sort_out(
    plan: &Arc<Plan>,
    topic: &str,
    offered: Vec<StoredDeadLetter>,
    limits: Limits,
) -> (
    Vec<StoredDeadLetter>,
    Vec<(PartitionOffset, Rejection)>,
    Option<PartitionOffset>,
) {
    let (mut processor, mut rows) = (processor_for(plan), Rows::new(plan));
    let (mut fitting, mut refused, mut last) = (Vec::new(), Vec::new(), None);
    for letter in offered {
        let is_full = rows.len() >= limits.rows || rows.bytes() >= limits.bytes;
        if is_full && last != Some(letter.position()) {
            return (fitting, refused, last);
        }
        last = Some(letter.position());
        let record = letter.content.record.as_record(topic);
        let outcome = processor.process(&record, RecordContext::default(), |_| &mut rows);
        match outcome.into_rejection(&record) {
            None => fitting.push(letter),
            Some(rejection) => refused.push((letter.position(), rejection)),
        }
    }
    (fitting, refused, None)
}

/// A record that was set aside twice, around a rewind, gives its rows once. Two records with one
/// offset, from a recreated topic, get a slice each, so that a row can be traced to its dead
/// letter.
pub fn seal(plan: &Arc<Plan>, topic: &str, letters: &[StoredDeadLetter]) -> Result<Traced, Misfit> {
    let mut processor = processor_for(plan);
    let (mut slices, mut indexes) = (Vec::new(), BTreeMap::new());
    let (mut number, mut slice) = (0, Slice::new(0, 0));
    for (index, letter) in letters.iter().enumerate() {
        let position @ (_, offset) = letter.position();
        let before = letters[..index].iter().rev();
        let mut twins = before.take_while(|it| it.position() == position);
        if twins.any(|twin| twin.content == letter.content) {
            continue;
        }
        if indexes.contains_key(&(number, offset)) {
            number += 1;
            slices.push(std::mem::replace(&mut slice, Slice::new(number, 0)));
        }
        let record = letter.content.record.as_record(topic);
        let outcome = slice.add(&mut processor, &record, RecordContext::default());
        if let Some(rejection) = outcome.into_rejection(&record) {
            return Err(Misfit {
                position,
                rejection,
            });
        }
        indexes.insert((number, offset), index);
    }
    slices.push(slice);
    Ok((Sealed::new(slices).take_rows(plan).seal(), indexes))
}
