use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use clickhouse::query::Query;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, Semaphore};

use super::access::Access;
use super::failover::Choice;
use super::rounds::OpenRound;
use super::{ClickHouseError, settings};
use crate::sql::quote_text;

const CONCURRENT_QUERIES: usize = 8;
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULTS_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Connection {
    /// Without credentials, so it may be printed.
    pub url: String,
    pub access: Arc<Access>,
    pub timeout: Duration,
    /// The user's own, for inserts.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Client {
    pub(super) connection: Arc<Connection>,
    pub(super) open_round: Arc<OpenRound>,
    pub(super) choice: Arc<Choice>,
    queries: Arc<Semaphore>,
    shard_queries: Arc<Semaphore>,
    defaults: Arc<Mutex<Option<Arc<Defaults>>>>,
}

/// What changes only when the server is restarted or reconfigured.
#[derive(Deserialize)]
pub(super) struct Defaults {
    #[serde(skip, default = "Instant::now")]
    read: Instant,
    pub timezone: String,
    /// Those of [`settings::FIXED`] that this version has.
    pub known_settings: Vec<String>,
    /// Of [`settings::contrary`]. An insert passes on to shards only what it has to change here.
    #[serde(default)]
    pub contrary_settings: Vec<String>,
    pub merge_tree: BTreeMap<String, String>,
    pub replicated_merge_tree: BTreeMap<String, String>,
    /// `system.zookeeper` was refused, and is not asked again until these are read anew.
    #[serde(skip)]
    pub hides_keeper: AtomicBool,
}

impl Client {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection: Arc::new(connection),
            queries: Arc::new(Semaphore::new(CONCURRENT_QUERIES)),
            shard_queries: Arc::new(Semaphore::new(CONCURRENT_QUERIES)),
            defaults: Arc::default(),
            open_round: Arc::default(),
            choice: Arc::default(),
        }
    }

    /// Its queries take turns apart from the others, since a shard that hangs keeps each waiting.
    pub(super) fn for_shards(&self) -> Self {
        Self {
            queries: self.shard_queries.clone(),
            ..self.clone()
        }
    }

    pub(super) fn client(&self) -> clickhouse::Client {
        self.connection.access.client(self.choice.index())
    }

    /// The rows of a SELECT that has no FORMAT clause.
    pub async fn query<Row: DeserializeOwned>(
        &self,
        sql: &str,
    ) -> Result<Vec<Row>, ClickHouseError> {
        let limit = self.connection.timeout.min(QUERY_TIMEOUT);
        self.query_within(limit, sql).await
    }

    pub async fn query_within<Row: DeserializeOwned>(
        &self,
        limit: Duration,
        sql: &str,
    ) -> Result<Vec<Row>, ClickHouseError> {
        let _turn = self.queries.acquire().await;
        let query = self.select(sql);
        let body = within(limit, query.fetch_bytes("JSONEachRow")?.collect()).await?;
        let text = String::from_utf8_lossy(&body);
        let rows = serde_json::Deserializer::from_str(&text).into_iter();
        rows.collect::<Result<_, _>>().map_err(|error| {
            ClickHouseError::Unreachable(format!("the answer is not the JSON asked for ({error})"))
        })
    }

    /// The answer to a SELECT in a binary format. `None` if it has more than `most_bytes`.
    pub async fn query_bytes(
        &self,
        sql: &str,
        format: &str,
        most_bytes: usize,
    ) -> Result<Option<Vec<u8>>, ClickHouseError> {
        let _turn = self.queries.acquire().await;
        let mut answer = self.select(sql).fetch_bytes(format)?;
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = answer.next().await? {
                if bytes.len() + chunk.len() > most_bytes {
                    return Ok(None);
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(Some(bytes))
        };
        within(self.timeout(), read).await
    }

    fn select(&self, sql: &str) -> Query {
        (self.client().query_raw(sql))
            .with_setting("output_format_json_quote_64bit_integers", "0")
            .with_setting("wait_end_of_query", "1")
            // Whatever the user's profile says, an answer is from every shard, and merged.
            .with_setting("skip_unavailable_shards", "0")
            .with_setting("distributed_group_by_no_merge", "0")
            .with_setting("max_query_size", (sql.len() + (256 << 10)).to_string())
    }

    pub fn timeout(&self) -> Duration {
        self.connection.timeout
    }

    /// Only on the first server, since a table that is made on another would not be shared.
    pub async fn execute(&self, sql: &str) -> Result<(), ClickHouseError> {
        let query = (self.connection.access.client(self.home()?))
            .query_raw(sql)
            .with_setting("wait_end_of_query", "1");
        within(self.connection.timeout, query.execute()).await
    }

    pub async fn ping(&self) -> Result<(), ClickHouseError> {
        ping(self.client()).await
    }

    /// Whether the server takes this setting from this user, with this value.
    pub async fn try_setting(&self, name: &str, value: &str) -> Result<(), ClickHouseError> {
        let query = self
            .client()
            .query_raw("SELECT 1")
            .with_setting(name, value);
        within(QUERY_TIMEOUT, query.execute()).await
    }

    pub(super) async fn forget_defaults(&self) {
        *self.defaults.lock().await = None;
    }

    pub(super) async fn defaults(&self) -> Result<Arc<Defaults>, ClickHouseError> {
        if let Some(defaults) = &*self.defaults.lock().await
            && defaults.read.elapsed() < DEFAULTS_LIFE
        {
            return Ok(defaults.clone());
        }
        let names: Vec<_> = settings::FIXED.iter().map(|it| quote_text(it.0)).collect();
        let table_defaults = |table| {
            format!(
                "(SELECT mapFromArrays(groupArray(name), groupArray(value)) FROM system.{table} \
                 WHERE name = 'async_insert' OR name LIKE '%deduplication_window%')"
            )
        };
        let sql = format!(
            "SELECT timezone() AS timezone, {} AS merge_tree, {} AS replicated_merge_tree, \
             (SELECT groupArray(name) FROM system.settings WHERE name IN ({})) AS known_settings, \
             (SELECT groupArray(name) FROM system.settings WHERE {}) AS contrary_settings",
            table_defaults("merge_tree_settings"),
            table_defaults("replicated_merge_tree_settings"),
            names.join(", "),
            settings::contrary(),
        );
        let empty = || ClickHouseError::Unreachable("the answer is empty".into());
        let defaults = Arc::<Defaults>::new(self.query(&sql).await?.pop().ok_or_else(empty)?);
        *self.defaults.lock().await = Some(defaults.clone());
        Ok(defaults)
    }
}

pub(super) async fn ping(client: clickhouse::Client) -> Result<(), ClickHouseError> {
    let limit = Duration::from_secs(5);
    within(limit, client.query_raw("SELECT 1").execute()).await
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = clickhouse::error::Result<T>>,
) -> Result<T, ClickHouseError> {
    match tokio::time::timeout(limit, request).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(ClickHouseError::Unreachable(format!(
            "{limit:?} have passed"
        ))),
    }
}
