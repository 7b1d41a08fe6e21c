//! Sending an announced insert, under a lease that the journal renews.

use std::time::Instant;

use tokio::sync::watch;

use crate::clickhouse::Client;
use crate::commands::dead_letters::journal::{
    EntryState, Journal, JournalEntry, JournalHead, LEASE,
};
use crate::write::{InsertError, InsertOutcome, PreparedInsert};

/// `head` is the announcement. `deadline` is when the verdict that allowed a resend lapses.
pub async fn send(
    clickhouse: &Client,
    journal: &Journal<'_>,
    (head, entry): (&JournalHead, &JournalEntry),
    insert: &PreparedInsert,
    deadline: Option<Instant>,
) -> Result<InsertOutcome, InsertError> {
    let until = |head: &JournalHead| (head.seen + LEASE).min(deadline.unwrap_or(head.seen + LEASE));
    let (holder, lease) = watch::channel(until(head));
    let token = entry.intent.token();
    // Another process's announcement of the same rows does as well, so that neither starves.
    let stands = |now: &JournalEntry| {
        let rows = &now.intent.insert.fingerprint;
        now.state == EntryState::Announced
            && now.intent.token() == token
            && rows.has_same_rows(&entry.intent.insert.fingerprint)
    };
    let renew = async {
        loop {
            tokio::time::sleep(LEASE / 4).await;
            if let Ok(head) = journal.head().await
                && head.entry.as_ref().is_some_and(stands)
            {
                holder.send_replace(until(&head));
            }
        }
    };
    tokio::select! {
        sent = insert.send(clickhouse,  &token, lease) => sent,
        never = renew => never,
    }
}
