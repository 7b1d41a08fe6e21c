//! One topic's redrive. Each step starts from the head of the journal, and adds an entry or two.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::block::seal;
use super::lease::send;
use super::next_batch::{NextBatch, next_batch, unusable};
use crate::clickhouse::await_earlier_attempts;
use crate::clickhouse::{ClickHouseError, Client};
use crate::commands::Exit;
use crate::commands::dead_letters::journal::{
    EntryState, Journal, JournalEntry, JournalHead, RedriveIntent, is_overtaken,
};
use crate::commands::dead_letters::{
    DeadLetterId, DeadLetterTable, PartitionOffset, StoredDeadLetter,
};
use crate::commands::output::{counted, escape, say};
use crate::config::Config;
use crate::delivery::{Answer, Digest, Resolution, VERDICT_LIFE, Verdict};
use crate::position::Position;
use crate::write::{InsertError, InsertOutcome, Inspector, Lineage, PreparedInsert};

const MAX_DEAD_LETTERS: usize = 10_000;
const REFUSALS_SHOWN: usize = 20;
const BEFORE_ALL: PartitionOffset = (-1, -1);

pub struct Redrive<'a> {
    clickhouse: &'a Client,
    config: &'a Config,
    topic: &'a str,
    letters: DeadLetterTable<'a>,
    journal: Journal<'a>,
    /// The dead letters up to here are announced or refused.
    cursor: PartitionOffset,
    /// The token of the last insert that ClickHouse acknowledged.
    acknowledged: Option<String>,
    stored: usize,
    refused: usize,
    first_refusals: Vec<(PartitionOffset, String)>,
}

enum Step {
    Moved,
    /// Another process was quicker, or is still sending.
    Contested,
    /// An earlier attempt has yet to arrive or time out.
    Waiting,
    Done,
    /// An operator must act. The text has the cause and the hint.
    Stopped(String),
    /// The same as `Stopped`, about an entry that this step has left as it was.
    Doubtful(String),
}

impl<'a> Redrive<'a> {
    pub fn new(
        clickhouse: &'a Client,
        config: &'a Config,
        topic: &'a str,
        letters: DeadLetterTable<'a>,
        journal: Journal<'a>,
    ) -> Self {
        Self {
            clickhouse,
            config,
            topic,
            letters,
            journal,
            cursor: BEFORE_ALL,
            acknowledged: None,
            stored: 0,
            refused: 0,
            first_refusals: Vec::new(),
        }
    }

    /// `None` if there was nothing to do.
    pub async fn run(mut self) -> Result<Option<Exit>> {
        let has_work = self.journal.head().await?.unfinished().is_some()
            || !self.next_page().await?.is_empty();
        let stop = if has_work {
            self.work().await
        } else {
            Ok(None)
        };
        if stop.is_ok()
            && let Err(error) = self.letters.delete_redriven(&self.journal).await
        {
            tracing::warn!(
                "the stored letters stay in {}, and {} keeps them from going twice. Deleting them \
                 takes the privilege ALTER DELETE: {}",
                self.letters.table,
                self.journal.table(),
                escape(&format!("{error:#}"))
            );
        }
        if !has_work {
            return Ok(None);
        }
        self.report()?;
        let stop = stop?;
        if let Some(stop) = &stop {
            say(format!("{} is blocked: {stop}.", self.topic))?;
        }
        let is_blocked = stop.is_some() || self.refused > 0;
        Ok(Some(if is_blocked {
            Exit::Blocked
        } else {
            Exit::Success
        }))
    }

    /// Redrives batch after batch, and gives the reason if it stops early.
    async fn work(&mut self) -> Result<Option<String>> {
        self.journal.ready().await?;
        let mut moved = Instant::now();
        let mut last_number = 0;
        loop {
            let head = self.journal.head().await?;
            let step = match head.unfinished() {
                Some(entry) => self.finish(&head, entry).await?,
                None => self.begin(&head).await?,
            };
            let pause = match step {
                Step::Done => return Ok(None),
                Step::Stopped(why) => return Ok(Some(why)),
                // What another process has settled meanwhile, and perhaps deleted, is no doubt.
                Step::Doubtful(why) if self.journal.head().await?.number == head.number => {
                    return Ok(Some(why));
                }
                Step::Moved => Duration::ZERO,
                Step::Waiting => Duration::from_secs(2),
                Step::Contested | Step::Doubtful(_) => {
                    Duration::from_millis(fastrand::u64(100..600))
                }
            };
            // Announcing one batch over and over is no progress.
            if head.unfinished().is_none() && head.number != last_number || pause.is_zero() {
                (moved, last_number) = (Instant::now(), head.number);
            }
            ensure!(
                moved.elapsed() < self.config.clickhouse.timeout + 2 * VERDICT_LIFE,
                "no batch gets past entry {} of {}. Another redrive is stuck in an insert, or rows \
                 were deleted from the journal",
                head.number,
                self.journal.table()
            );
            tokio::time::sleep(pause).await;
        }
    }

    async fn next_page(&self) -> Result<Vec<DeadLetterId>> {
        let limits = self.config.batch_limits;
        // Dead letters arrive as base64 in JSON, and are held in several forms at once.
        let limits = (limits.rows.min(MAX_DEAD_LETTERS), limits.bytes / 2);
        self.letters.page(&self.journal, self.cursor, limits).await
    }

    async fn begin(&mut self, head: &JournalHead) -> Result<Step> {
        let ids = self.next_page().await?;
        if ids.is_empty() {
            return Ok(Step::Done);
        }
        let offered = self.letters.fetch(&ids).await?;
        if offered.is_empty() {
            return Ok(Step::Contested);
        }
        let time_ms = jiff::Timestamp::now().as_millisecond();
        let next = next_batch(self.clickhouse, self.config, (self.topic, time_ms), offered);
        let NextBatch {
            insert,
            refused,
            last,
        } = match next.await? {
            Ok(next) => next,
            Err(why) => return Ok(Step::Stopped(why)),
        };
        let Some((letters, prepared)) = insert else {
            self.pass(last, refused);
            return Ok(Step::Moved);
        };
        let entry = JournalEntry {
            state: match prepared.fingerprint().rows {
                0 => EntryState::Applied,
                _ => EntryState::Announced,
            },
            letters: letters.into_iter().map(|letter| letter.id()).collect(),
            intent: RedriveIntent {
                batch: Digest(getrandom::u64()?),
                time_ms,
                insert: prepared.announcement(),
            },
        };
        let Some(head) = self.journal.append(head, &entry).await? else {
            return Ok(Step::Contested);
        };
        self.pass(last, refused);
        if entry.state == EntryState::Applied {
            self.stored += entry.letters.len();
            return Ok(Step::Moved);
        }
        match self.send(&head, &entry, &prepared, None).await {
            Ok(step) => Ok(step),
            // Anyone else who sent it would have added an entry, so this fails unless none has.
            Err(failure) if failure.wrote_nothing => {
                match (
                    self.conclude(&head, &entry, EntryState::Withdrawn).await?,
                    failure.error,
                ) {
                    (Step::Moved, ClickHouseError::HeldBack) | (Step::Contested, _) => {
                        Ok(Step::Contested)
                    }
                    (_, error) if error.is_transient() => bail!(error),
                    (_, error) => Ok(Step::Stopped(refusal(&entry, &error))),
                }
            }
            Err(failure) => failed(&entry, failure),
        }
    }

    /// Settles an entry whose insert may have been written, wholly or in part.
    async fn finish(&mut self, head: &JournalHead, entry: &JournalEntry) -> Result<Step> {
        let RedriveIntent {
            batch,
            time_ms,
            insert,
        } = &entry.intent;
        let resolutions = self.config.resolutions.as_slice();
        let answer = Resolution::for_insert(resolutions, *batch, insert);
        if self.acknowledged == Some(entry.intent.token()) || answer == Some(Answer::Applied) {
            return self.conclude(head, entry, EntryState::Applied).await;
        }
        if answer == Some(Answer::Resend) {
            return self.conclude(head, entry, EntryState::Withdrawn).await;
        }
        let stop = |cause: String| Ok(Step::Doubtful(in_doubt(entry, &cause)));
        let letters = self.letters.fetch(&entry.letters).await?;
        if letters.len() < entry.letters.len() {
            return stop(format!(
                "some of its letters are gone from {}",
                self.letters.table
            ));
        }
        let seen = Instant::now();
        let tables = std::slice::from_ref(&insert.table);
        match await_earlier_attempts(self.clickhouse, tables, *batch).await {
            Err(ClickHouseError::Waiting(_)) => return Ok(Step::Waiting),
            settled => settled?,
        }
        let target = match Inspector::new(self.clickhouse, self.config)
            .inspect(&insert.table, None)
            .await
        {
            Ok(target) => target,
            Err(error) => return stop(unusable(error)?),
        };
        let mut prepared = match seal(&target.plan, self.topic, &letters) {
            Ok((block, _)) => PreparedInsert::of_rows(block, &target, *time_ms, 0),
            Err(misfit) => return stop(misfit.to_string()),
        };
        let again = match prepared.judge(insert) {
            Verdict::SameToken(again) => again,
            Verdict::NewToken => return self.conclude(head, entry, EntryState::Withdrawn).await,
            Verdict::InDoubt(doubt) => return stop(doubt.to_string()),
        };
        // A late first attempt would meet no token in the table partitions that these rows miss.
        if !target.state.idempotent && !prepared.fingerprint().has_same_rows(&insert.fingerprint) {
            if entry.state != EntryState::Fenced {
                tracing::info!(
                    "batch {batch} now has other rows, and waits {VERDICT_LIFE:?} for an earlier \
                     attempt to arrive or time out"
                );
                return self.conclude(head, entry, EntryState::Fenced).await;
            }
            if head.age < VERDICT_LIFE {
                return Ok(Step::Waiting);
            }
        }
        // The rows of backfill files do not tell their positions.
        let records: Vec<_> = letters.iter().map(StoredDeadLetter::position).collect();
        let is_from_files = records
            .iter()
            .any(|(_, offset)| Position::from_offset(*offset).is_in_files());
        let lineage = Lineage::of(&target.table).filter(|_| !is_from_files);
        let condition = lineage.map(|lineage| lineage.among_records(self.topic, &records));
        prepared.mark_as_resend(insert, *time_ms, condition);
        let mut entry = JournalEntry {
            state: EntryState::Announced,
            ..entry.clone()
        };
        entry.intent.insert = again;
        let Some(head) = self.journal.append(head, &entry).await? else {
            return Ok(Step::Contested);
        };
        tracing::info!("sending batch {batch} again, because its outcome is unknown");
        let sent = self
            .send(&head, &entry, &prepared, Some(seen + VERDICT_LIFE))
            .await;
        sent.or_else(|failure| failed(&entry, failure))
    }

    async fn send(
        &mut self,
        head: &JournalHead,
        entry: &JournalEntry,
        prepared: &PreparedInsert,
        deadline: Option<Instant>,
    ) -> Result<Step, InsertError> {
        let sent = send(
            self.clickhouse,
            &self.journal,
            (head, entry),
            prepared,
            deadline,
        );
        if let InsertOutcome::Short(found) = sent.await? {
            let cause = format!(
                "ClickHouse restarted during the batch, and has acknowledged it since, but {} has \
                 at most {found} of its rows. A crash can leave a token with no part",
                prepared.table()
            );
            return Ok(Step::Stopped(in_doubt(entry, &cause)));
        }
        self.acknowledged = Some(entry.intent.token());
        Ok(Step::Moved)
    }

    async fn conclude(
        &mut self,
        head: &JournalHead,
        entry: &JournalEntry,
        state: EntryState,
    ) -> Result<Step> {
        let next = JournalEntry {
            state,
            ..entry.clone()
        };
        let written = self.journal.append(head, &next).await?.is_some();
        match state {
            EntryState::Applied if written => self.stored += entry.letters.len(),
            // Its dead letters are waiting again, behind the cursor.
            EntryState::Withdrawn => {
                (self.cursor, self.refused) = (BEFORE_ALL, 0);
                self.first_refusals.clear();
            }
            _ => {}
        }
        Ok(if written {
            Step::Moved
        } else {
            Step::Contested
        })
    }

    fn pass(&mut self, last: PartitionOffset, refused: Vec<(PartitionOffset, String)>) {
        self.cursor = last;
        self.refused += refused.len();
        self.first_refusals.extend(refused);
        self.first_refusals.truncate(REFUSALS_SHOWN);
    }

    fn report(&self) -> Result<()> {
        let (topic, table) = (self.topic, self.config.route_of(self.topic).name());
        say(format!(
            "{topic}: {} stored in {table}.",
            counted(self.stored, "dead letter")
        ))?;
        for ((partition, offset), rejection) in &self.first_refusals {
            say(format!(
                "{topic}/{partition}/{offset} still does not fit: {rejection}"
            ))?;
        }
        if self.refused > 0 {
            let left = counted(self.refused, "dead letter");
            say(format!("{topic}: {left} left in {}.", self.letters.table))?;
        }
        Ok(())
    }
}

/// The step that follows a failed insert that may have written something.
fn failed(entry: &JournalEntry, failure: InsertError) -> Result<Step> {
    match failure.error {
        error if is_overtaken(&error) => Ok(Step::Contested),
        error if error.is_transient() => bail!(error),
        error => Ok(Step::Stopped(in_doubt(entry, &refusal(entry, &error)))),
    }
}

fn refusal(entry: &JournalEntry, error: &ClickHouseError) -> String {
    let table = &entry.intent.insert.table;
    format!("the insert into {table} is refused. {error}. Cure that and redrive again")
}

fn in_doubt(entry: &JournalEntry, cause: &str) -> String {
    let RedriveIntent { batch, insert, .. } = &entry.intent;
    let (name, table) = (insert.name(*batch), &insert.table);
    let shown = entry.letters.iter().take(REFUSALS_SHOWN);
    let mut places: Vec<_> = shown.map(|it| format!("{}:{}", it.0, it.1)).collect();
    if entry.letters.len() > places.len() {
        places.push("and more, which the journal lists".into());
    }
    format!(
        "batch {batch} (partition:offset {}) is in doubt: {cause}. To settle it, stop every other \
         redrive. If {table} has all of its {}, redrive with WEIR_RESOLVE={name}=applied to keep \
         them. If it has none, or once you have deleted those that it has, redrive with \
         WEIR_RESOLVE={name}=resend and its letters go again",
        places.join(", "),
        counted(insert.fingerprint.rows, "row")
    )
}
