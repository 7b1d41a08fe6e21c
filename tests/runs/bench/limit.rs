//! The limit: the CPU of only consuming the topic, plus that of only inserting Native blocks.

use std::cell::OnceCell;
use std::ptr;
use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Offset, TopicPartitionList, bindings as sys};

use super::figures::{Figures, per_record};
use super::trial::Trial;
use crate::support::clients::kafka::client_config;
use crate::support::http_client;
use crate::support::process::own_cpu_time;
use crate::support::wait::PATIENCE;

/// About as many as in one of weir's batches.
const BLOCK_ROWS: usize = 500_000;
/// As many as weir takes from the queue at once.
const CALL_RECORDS: usize = 512;

#[derive(Default)]
pub struct Limit {
    /// The same for every run.
    blocks: OnceCell<Vec<Vec<u8>>>,
}

impl Limit {
    pub fn measure(&self, trial: &Trial) -> Figures {
        let blocks = self.blocks.get_or_init(|| make_blocks(trial));
        let before = own_cpu_time();
        consume(trial, |_| {});
        let client_cpu = per_record(own_cpu_time() - before, trial.records());
        trial.bench.clickhouse.process.forget_peak_memory();
        let before = trial.clickhouse_cpu();
        for block in blocks {
            insert(
                trial,
                &format!("{} FORMAT Native", trial.target.table),
                block,
            );
        }
        trial.finish(Figures {
            client_cpu,
            clickhouse_cpu: per_record(trial.clickhouse_cpu() - before, trial.records()),
            ..Figures::default()
        })
    }
}

/// It is spared the check of CRCs, which weir makes, and has larger fetches.
fn consume(trial: &Trial, mut take: impl FnMut(&[u8])) {
    let topic = &trial.backlog.topic;
    let consumer: BaseConsumer = client_config(&trial.sandbox.brokers)
        .set("group.id", &trial.sandbox.name)
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("fetch.queue.backoff.ms", "10")
        .create()
        .expect("a consumer");
    let mut list = TopicPartitionList::new();
    list.add_partition_range(&topic.name, 0, topic.partitions - 1);
    let start = Offset::Offset(trial.offset as i64);
    list.set_all_offsets(start).expect("an offset");
    consumer.assign(&list).expect("the partitions are assigned");
    let (mut left, mut heard) = (trial.records(), Instant::now());
    while left > 0 {
        match take_batch(&consumer, CALL_RECORDS.min(left as usize), &mut take) {
            0 => assert!(heard.elapsed() < PATIENCE, "Kafka is silent"),
            count => (left, heard) = (left - count as u64, Instant::now()),
        }
    }
}

/// The crate has only `poll`, which costs up to three times as much for each record.
#[expect(unsafe_code)]
fn take_batch(consumer: &BaseConsumer, most: usize, take: &mut impl FnMut(&[u8])) -> usize {
    let mut messages = [ptr::null_mut(); CALL_RECORDS];
    let messages = &mut messages[..most];
    // SAFETY: the client is alive. librdkafka writes at most `most` pointers and gives up their
    // ownership, and each value lives until its message is destroyed.
    unsafe {
        let queue = sys::rd_kafka_queue_get_consumer(consumer.client().native_ptr());
        assert!(!queue.is_null(), "the consumer has a group");
        let count = sys::rd_kafka_consume_batch_queue(queue, 100, messages.as_mut_ptr(), most);
        sys::rd_kafka_queue_destroy(queue);
        let messages = &messages[..count.try_into().expect("the call succeeds")];
        for &message in messages {
            let fields = &*message;
            assert_eq!(fields.err, RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR);
            assert!(!fields.payload.is_null(), "a value");
            take(std::slice::from_raw_parts(
                fields.payload.cast(),
                fields.len,
            ));
            sys::rd_kafka_message_destroy(message);
        }
        messages.len()
    }
}

/// The rows are in the order in which a consumer gets them, so ClickHouse has them to sort.
fn make_blocks(trial: &Trial) -> Vec<Vec<u8>> {
    let (sandbox, table) = (&trial.sandbox, trial.target.table);
    let mut texts = Vec::<Vec<u8>>::new();
    let mut count = 0..;
    consume(trial, |value| {
        let index = count.next().expect("no end") / BLOCK_ROWS;
        texts.resize_with(index + 1, Vec::new);
        texts[index].extend_from_slice(value);
    });
    let convert = |text: Vec<u8>| {
        sandbox.sql(&format!("CREATE TABLE staged AS {table} ENGINE = Memory"));
        insert(
            trial,
            "staged SETTINGS input_format_parallel_parsing = 0 FORMAT JSONEachRow",
            &text,
        );
        let block = sandbox.bytes("SELECT * FROM staged SETTINGS max_threads = 1 FORMAT Native");
        sandbox.sql("DROP TABLE staged SYNC");
        block
    };
    texts.into_iter().map(convert).collect()
}

fn insert(trial: &Trial, into: &str, body: &[u8]) {
    let mut answer = (http_client().post(&trial.sandbox.url))
        .query("database", &trial.sandbox.database)
        .query("async_insert", "0")
        .query("query", format!("INSERT INTO {into}"))
        .send(body)
        .expect("ClickHouse answers");
    let text = answer.body_mut().read_to_string().expect("a whole answer");
    assert!(answer.status().is_success(), "{text}");
}
