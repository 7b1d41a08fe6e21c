//! Writing records to one topic, plainly or in transactions.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext};

use crate::support::clients::kafka::{Topic, client_config};
use crate::support::wait::PATIENCE;
use crate::support::workloads::events;

#[derive(Default)]
struct FirstFailure(OnceLock<KafkaError>);

impl ClientContext for FirstFailure {}

impl ProducerContext for FirstFailure {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.0.get_or_init(|| error.clone());
        }
    }
}

pub struct Producer {
    client: BaseProducer<FirstFailure>,
    topic: String,
    partitions: u64,
}

impl Producer {
    pub(super) fn new(brokers: &str, topic: &Topic, options: &[(&str, &str)]) -> Self {
        let mut config = client_config(brokers);
        config
            .set("enable.idempotence", "true")
            .set("compression.type", "lz4")
            .set("message.max.bytes", (80 << 20).to_string());
        for (name, value) in options {
            config.set(*name, *value);
        }
        let client = config.create_with_context(FirstFailure::default());
        Self {
            client: client.expect("a producer"),
            topic: topic.name.clone(),
            partitions: topic.partitions as u64,
        }
    }

    /// A record with no value yet, for [`Self::send_record`].
    pub fn record(&self, partition: i32) -> BaseRecord<'_, [u8], [u8]> {
        BaseRecord::to(&self.topic).partition(partition)
    }

    /// Queues a record. [`Self::flush`] or [`Self::commit`] reports what became of it.
    pub fn send_record(&self, mut record: BaseRecord<'_, [u8], [u8]>) {
        while let Err((error, returned)) = self.client.send(record) {
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                self.client.context().0.get_or_init(|| error);
                return;
            }
            self.client.poll(Duration::from_millis(5));
            record = returned;
        }
    }

    pub fn send(&self, partition: i32, value: impl AsRef<[u8]>) {
        self.send_record(self.record(partition).payload(value.as_ref()));
    }

    /// Queues an [`events::record`] for each id, to partition `id % partitions`.
    pub fn send_events(&self, ids: Range<u64>) {
        for id in ids {
            self.send((id % self.partitions) as i32, events::record(id));
        }
    }

    /// Frees the room in the queue of the records that Kafka has taken.
    pub fn take_receipts(&self) {
        self.client.poll(Duration::ZERO);
    }

    pub fn try_flush(&self) -> KafkaResult<()> {
        self.client.flush(PATIENCE)?;
        self.client.context().0.get().cloned().map_or(Ok(()), Err)
    }

    #[track_caller]
    pub fn flush(&self) {
        self.try_flush().expect("Kafka takes the records");
    }

    pub(super) fn init_transactions(&self) -> KafkaResult<()> {
        self.client.init_transactions(PATIENCE)
    }

    pub fn begin(&self) -> KafkaResult<()> {
        self.client.begin_transaction()
    }

    pub fn commit(&self) -> KafkaResult<()> {
        self.try_flush()?;
        self.client.commit_transaction(PATIENCE)
    }

    /// Aborts once the records are in the log, where a careless consumer would find them.
    pub fn abort(&self) -> KafkaResult<()> {
        self.try_flush()?;
        self.client.abort_transaction(PATIENCE)
    }
}
