//! Publishes the state of the pipeline for /status and the gauges.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Context;
use super::offsets::OffsetsSnapshot;
use super::topics::OwnedTopics;
use crate::backfill::Backfill;
use crate::batch::Head;
use crate::delivery::{Moment, OwnedPartition};
use crate::kafka::is_compacted;
use crate::observe::lag::{LagInput, Lags, Probe, ProbeRequest};
use crate::observe::{Blocks, Freshness, Metrics, PartitionStatus, RetryKind, RetryLabel, System};
use crate::process::route::LOST_TOMBSTONES;
use crate::record::Partition;

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Reporter {
    /// The last request to Kafka that failed, until the offsets are next read whole.
    kafka_error: Option<String>,
    lags: Lags,
    probe: Probe,
    next: Moment,
}

impl Reporter {
    /// Says whether it is time for a report, which the caller then makes.
    pub fn take_turn(&mut self, now: Moment) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + INTERVAL;
        }
        is_due
    }

    pub fn kafka_error(&self) -> Option<&String> {
        self.kafka_error.as_ref()
    }

    pub fn kafka_failed(&mut self, metrics: &Metrics, kind: RetryKind, message: String) {
        metrics.count_retries(RetryLabel::new(System::Kafka, kind), 1);
        if self.kafka_error.as_ref() != Some(&message) {
            tracing::warn!("Kafka is in trouble, and weir keeps trying: {message}");
        }
        self.kafka_error = Some(message);
    }

    pub fn kafka_answered(&mut self) {
        self.kafka_error = None;
    }

    /// Notes the oldest records of a topic's partitions, by which their lag is measured.
    pub fn learn(&mut self, topic: &Arc<str>, heads: impl IntoIterator<Item = Head>) {
        for head in heads {
            let partition = Partition::new(topic.clone(), head.partition);
            self.lags.learn(partition, head, now_ms());
        }
    }

    pub fn retain_owned(&mut self, is_owned: impl Fn(&Partition) -> bool) {
        self.lags.retain(is_owned);
    }

    pub(super) fn partitions(
        &mut self,
        context: &Context,
        owned: &[OwnedPartition],
        topics: &OwnedTopics,
        offsets: &OffsetsSnapshot,
        blocks: &Blocks,
        backfill: Option<&Backfill>,
    ) -> Vec<PartitionStatus> {
        while let Some((partition, head)) = self.probe.next_answer() {
            if owned.iter().any(|owned| *owned.partition == partition) {
                self.lags.learn(partition, head, now_ms());
            }
        }
        for (name, topic) in topics.iter() {
            self.learn(name, topic.batcher().heads());
        }

        let (now, now_ms) = (context.now(), now_ms());
        let (mut statuses, mut requests) = (Vec::new(), BTreeMap::new());
        for &OwnedPartition {
            partition,
            mut committed,
            batch,
        } in owned
        {
            if let Some(backfill) = backfill.filter(|it| *it.topic() == partition.topic) {
                committed = committed.map(|it| backfill.kafka_offset(partition.index, it));
            }
            let blocked = blocks.reported(partition).cloned();
            let mut end = offsets.ends.get(partition).copied();
            // The end is up to a second older than the commit, so only a block shows a real gap.
            if blocked.is_none() {
                end = end.and(end.max(committed));
            }

            let is_paused = topics.get(&partition.topic).is_none_or(|it| it.is_paused());
            let is_stuck = is_paused || blocked.is_some() || batch.is_some();
            let last_known = committed.or(offsets.committed.get(partition).copied());
            let lag = last_known.zip(end).map(|(committed, end)| {
                let input = LagInput {
                    committed,
                    end,
                    is_stuck,
                };
                self.lags.measure(partition, input, (now, now_ms))
            });
            if let Some(offset) = lag.as_ref().and_then(|lag| lag.wanted)
                && !offsets.lacks_leader(partition)
                && let Some(beginning) = offsets.beginnings.get(partition)
            {
                let from = offset.max(*beginning);
                requests.insert(partition.clone(), ProbeRequest { offset, from });
            }

            let answered_at = offsets
                .answered_at
                .get(partition)
                .copied()
                .unwrap_or_default();
            let transaction = offsets.open_transactions.get(partition);
            statuses.push(PartitionStatus {
                topic: partition.topic.to_string(),
                partition: partition.index,
                committed,
                end,
                lag: end
                    .zip(committed)
                    .map(|(end, committed)| (end - committed).max(0)),
                batch: batch.map(|batch| batch.to_string()),
                blocked,
                freshness: Freshness {
                    lag_seconds: lag.and_then(|lag| lag.seconds),
                    staleness_seconds: now.saturating_sub(answered_at).as_secs_f64(),
                    held_back_offsets: transaction.map_or(0, |it| it.offsets),
                    held_back_seconds: transaction
                        .map_or(0., |it| answered_at.saturating_sub(it.since).as_secs_f64()),
                },
            });
        }
        self.probe.ask(&context.config.kafka, requests);
        statuses
    }
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// On a compacted topic, a tombstone that is dropped may be the only sign of its delete.
pub(super) async fn warn_if_compacted(context: Arc<Context>, topic: Arc<str>) {
    // Each request takes a Kafka client, and there may be hundreds of topics.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    if let Ok(true) = is_compacted(&context.config.kafka, &topic).await {
        tracing::warn!("{topic}: {LOST_TOMBSTONES}");
    }
}
