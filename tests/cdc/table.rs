//! A source table, column by column, and the ClickHouse tables that should equal it.

use fastrand::Rng;

use crate::connect::Wrapper;

/// How each side prints a value, so that equal values give equal text. `$` stands for the column.
#[derive(Clone, Copy)]
pub struct Shown {
    pub source: &'static str,
    pub clickhouse: &'static str,
    /// Applied to both texts, where the servers have no common way to print the type.
    pub normalize: fn(&str) -> String,
}

impl Shown {
    pub const PLAIN: Self = Self::new("$", "$");
    pub const CENTS: Self = Self::new("$", "toDecimalString($, 2)");

    pub const fn new(source: &'static str, clickhouse: &'static str) -> Self {
        Self {
            source,
            clickhouse,
            normalize: str::to_owned,
        }
    }

    /// Compares exactly: the shortest digits of a double name one double.
    pub const fn double(source: &'static str) -> Self {
        Self {
            normalize: |text| format!("{:?}", text.parse::<f64>().expect("a double")),
            ..Self::new(source, "toFloat64($)")
        }
    }
}

pub struct Column {
    pub name: &'static str,
    pub source_type: &'static str,
    pub clickhouse_type: &'static str,
    pub shown: Shown,
    /// Draws a literal in the source's language.
    pub draw: fn(&mut Rng) -> String,
    /// Its entry in `WEIR_COLUMN_ENCODINGS`, and whether the wrapper makes that needless.
    encoding: Option<(&'static str, bool)>,
}

pub fn column(
    name: &'static str,
    source_type: &'static str,
    clickhouse_type: &'static str,
    shown: Shown,
    draw: fn(&mut Rng) -> String,
) -> Column {
    Column {
        name,
        source_type,
        clickhouse_type,
        shown,
        draw,
        encoding: None,
    }
}

impl Column {
    pub fn without_wrapper(mut self, encoding: &'static str) -> Self {
        self.encoding = Some((encoding, true));
        self
    }

    pub fn always(mut self, encoding: &'static str) -> Self {
        self.encoding = Some((encoding, false));
        self
    }

    pub fn is_nullable(&self) -> bool {
        self.clickhouse_type.starts_with("Nullable")
    }
}

/// The ClickHouse tables that [`Table::create_in_clickhouse`] makes.
pub const BY_KEY: &str = "by_key";
pub const BY_OWNER: &str = "by_owner";
pub const SIGNED: &str = "signed";

pub struct Table {
    pub name: &'static str,
    /// The first is the primary key.
    pub columns: Vec<Column>,
}

impl Table {
    pub fn key(&self) -> &Column {
        &self.columns[0]
    }

    pub fn create_in_source(&self) -> String {
        let columns = self.list(|column| {
            let constraint = if column.is_nullable() { "" } else { "NOT " };
            format!("{} {} {constraint}NULL", column.name, column.source_type)
        });
        let (name, key) = (self.name, self.key().name);
        format!("CREATE TABLE {name} ({columns}, PRIMARY KEY ({key}));\n")
    }

    /// Needs the columns `region` and `owner`, whose updates move a row within [`BY_OWNER`].
    /// The engines' columns have unusual names, which weir has to read from the engine.
    pub fn create_in_clickhouse(&self, name: &str) -> String {
        let columns = self.list(|column| format!("{} {}", column.name, column.clickhouse_type));
        let key = self.key().name;
        let replacing = "revision UInt64, gone UInt8) ENGINE = ReplacingMergeTree(revision, gone)";
        let rest = match name {
            BY_KEY => format!("{replacing} ORDER BY {key}"),
            BY_OWNER => format!("{replacing} PARTITION BY region ORDER BY (owner, {key})"),
            _ => format!("weight Int8) ENGINE = CollapsingMergeTree(weight) ORDER BY {key}"),
        };
        format!("CREATE TABLE {name} ({columns}, {rest}")
    }

    /// The value of `WEIR_COLUMN_ENCODINGS`.
    pub fn encodings(&self, wrapper: Wrapper) -> String {
        let entries = self.columns.iter().filter_map(|column| {
            let (encoding, in_schema) = column.encoding?;
            let needed = !in_schema || wrapper == Wrapper::Without;
            needed.then(|| format!("{}={encoding}", column.name))
        });
        entries.collect::<Vec<_>>().join(",")
    }

    pub fn list(&self, item: impl Fn(&Column) -> String) -> String {
        let items: Vec<_> = self.columns.iter().map(item).collect();
        items.join(", ")
    }
}
