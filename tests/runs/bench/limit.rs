//! The limit: the CPU of only consuming the topic, plus that of only inserting Native blocks.

use std::cell::OnceCell;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::figures::{Figures, per_record};
use super::trial::Trial;
use crate::support::http_client;
use crate::support::kafka::client_config;
use crate::support::process::own_cpu_time;
use crate::support::wait::PATIENCE;

/// About as many as in one of weir's batches.
const BLOCK_ROWS: usize = 330_000;

#[derive(Default)]
pub struct Limit {
    /// The same for every run.
    blocks: OnceCell<Vec<Vec<u8>>>,
}

impl Limit {
    pub fn measure(&self, trial: &Trial) -> Figures {
        let blocks = self.blocks.get_or_init(|| make_blocks(trial));
        let before = own_cpu_time();
        consume(trial, |value| assert!(!value.is_empty()));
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
    for _ in 0..trial.records() {
        let record = consumer.poll(PATIENCE).expect("Kafka answers");
        take(record.expect("a record").payload().expect("a value"));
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
