//! Columns that tell what kind of change a row is, and where in the source it was made.

use jiter::Peek;

use super::VersionSource;
use super::fault::{Fault, Kind, Misfit, Outcome};
use super::node::Node;
use super::refusal::Refusal;
use super::scalar::{Scalar, Token};
use super::version::Version;
use super::writer::Writer;
use crate::format::{Encoding, Image, Json, Snapshot, Source, Unit, Value, is_placeholder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Insert,
    UpdateBefore,
    UpdateAfter,
    Delete,
    Truncate,
}

impl Op {
    const OF_ROWS: [Self; 4] = [
        Self::Insert,
        Self::UpdateBefore,
        Self::UpdateAfter,
        Self::Delete,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Insert => "+I",
            Self::UpdateBefore => "-U",
            Self::UpdateAfter => "+U",
            Self::Delete => "-D",
            Self::Truncate => "T",
        }
    }

    pub fn adds(self) -> bool {
        matches!(self, Self::Insert | Self::UpdateAfter)
    }
}

/// All that the marks of one row are made of.
pub struct Marked<'a> {
    pub op: Op,
    pub image: Image<'a>,
    pub source: &'a Source<'a>,
    pub epoch: u8,
    pub offset: i64,
    pub rank: Option<u64>,
    /// For each slot, the one that a setting gives it.
    pub encodings: &'a [Option<Encoding>],
    pub change: usize,
    pub may_have_placeholders: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Op,
    Version(VersionSource),
    Deleted,
    Sign,
    Database,
    Table,
    Time,
    Position,
    Transaction,
    TransactionOrder,
    Snapshot,
    Document,
}

impl Mark {
    pub fn named(column: &str, versions: VersionSource) -> Option<Self> {
        Some(match column {
            "_op" => Self::Op,
            "_version" => Self::Version(versions),
            "_deleted" => Self::Deleted,
            "_sign" => Self::Sign,
            "_source_db" => Self::Database,
            "_source_table" => Self::Table,
            "_source_ts" => Self::Time,
            "_source_position" => Self::Position,
            "_tx_id" => Self::Transaction,
            "_tx_order" => Self::TransactionOrder,
            "_snapshot" => Self::Snapshot,
            "_document" => Self::Document,
            _ => return None,
        })
    }

    pub fn usual_type(self) -> &'static str {
        match self {
            Self::Op | Self::Database | Self::Table => "LowCardinality(String)",
            Self::Version(VersionSource::Offset) | Self::TransactionOrder => "UInt64",
            Self::Version(VersionSource::SourcePosition) => "UInt256",
            Self::Deleted => "UInt8",
            Self::Sign => "Int8",
            Self::Time => "DateTime64(3)",
            Self::Snapshot => "Bool",
            Self::Position | Self::Transaction | Self::Document => "String",
        }
    }

    pub fn fits(self, node: &Node) -> bool {
        let Some(scalar) = node.scalar() else {
            return self == Self::Document && matches!(node.without_null(), Node::Json { .. });
        };
        match (self, scalar) {
            (Self::Version(source), Scalar::FixedPoint(numbers)) => {
                let least_bytes = if source == VersionSource::Offset {
                    8
                } else {
                    32
                };
                !numbers.is_signed() && numbers.bytes >= least_bytes
            }
            (Self::Sign, Scalar::FixedPoint(numbers)) => numbers.is_signed(),
            (Self::Deleted | Self::Snapshot, Scalar::Bool | Scalar::FixedPoint(_)) => true,
            (Self::Version(_) | Self::Sign | Self::Deleted | Self::Snapshot, _) => false,
            (Self::Op, Scalar::Enum(members)) => {
                Op::OF_ROWS.iter().all(|op| members.has(op.name()))
            }
            (Self::Op, Scalar::FixedString(length)) => *length >= 2,
            (Self::Database | Self::Table, Scalar::Enum(_) | Scalar::FixedString(_)) => true,
            (
                Self::Time | Self::Position | Self::Transaction | Self::TransactionOrder,
                Scalar::FixedPoint(_),
            ) => true,
            (Self::Time, Scalar::Instant(_)) => true,
            (_, scalar) => matches!(scalar, Scalar::String),
        }
    }

    pub fn part(self) -> &'static str {
        match self {
            Self::Op => "operation",
            Self::Version(_) => "version",
            Self::Deleted => "is_deleted",
            Self::Sign => "sign",
            Self::Database => "source database",
            Self::Table => "source table",
            Self::Time => "source time",
            Self::Position => "source position",
            Self::Transaction => "transaction",
            Self::TransactionOrder => "place in its transaction",
            Self::Snapshot => "snapshot flag",
            Self::Document => "row",
        }
    }
}

/// Whether weir fills a column of this name itself, whatever fields the record has.
pub fn is_own_column(name: &str, is_changelog: bool) -> bool {
    super::lineage::Lineage::named(name).is_some()
        || (is_changelog && Mark::named(name, VersionSource::Offset).is_some())
}

impl Writer<'_> {
    /// Tells whether the change has this part.
    pub fn mark(&mut self, mark: Mark, node: &Node, row: &Marked) -> Outcome<bool> {
        let source = row.source;
        let outcome = match mark {
            Mark::Op => self.bytes(node, row.op.name().as_bytes()).map(Some),
            Mark::Version(versions) => self.version(node, versions, row).map(Some),
            Mark::Deleted => self.flag(node, !row.op.adds()).map(Some),
            Mark::Sign if row.op == Op::Truncate => Ok(None),
            Mark::Sign => self
                .count(node, if row.op.adds() { 1 } else { -1 })
                .map(Some),
            Mark::Database => source
                .database
                .map(|it| self.as_written(node, it))
                .transpose(),
            Mark::Table => source.table.map(|it| self.as_written(node, it)).transpose(),
            Mark::Transaction => source
                .transaction
                .map(|it| self.transaction(node, it))
                .transpose(),
            Mark::TransactionOrder => {
                let block = source.in_transaction.map(|it| it.pick(["total_order"]));
                let order = block.transpose()?.and_then(|[order]| order);
                order.map(|it| self.as_written(node, it)).transpose()
            }
            Mark::Time => source
                .time
                .map(|(count, unit)| self.source_time(node, count, unit))
                .transpose(),
            Mark::Position => self.position(node, source),
            Mark::Snapshot => self.flag(node, source.snapshot != Snapshot::No).map(Some),
            Mark::Document => self.document(node, row).map(Some),
        };
        outcome
            .map(|written| written.is_some())
            .map_err(|mut fault| {
                if let (Kind::Misfit(misfit), None) = (&fault.kind, &fault.path) {
                    fault.kind = Kind::LineageMisfit(mark.part(), *misfit);
                }
                fault
            })
    }

    fn flag(&mut self, node: &Node, flag: bool) -> Outcome {
        Ok(self.with_scalar(node, |scalar, out| match scalar {
            Scalar::FixedPoint(numbers) if numbers.bytes == 1 => {
                out.push(flag.into());
                Ok(())
            }
            _ => scalar.write(Token::Bool(flag), out),
        })?)
    }

    fn version(&mut self, node: &Node, versions: VersionSource, row: &Marked) -> Outcome {
        let version = Version {
            epoch: row.epoch,
            position: match versions {
                VersionSource::Offset => 0,
                VersionSource::SourcePosition => row.source.rank().ok_or(Refusal::NoPosition)?,
            },
            offset: row.offset,
            rank: row.rank,
            change: row.change,
            is_new_row: row.op.adds(),
        };
        self.with_scalar(node, |scalar, out| {
            if let (8, Some(number)) = (scalar.bytes(), version.number(8)) {
                out.extend_from_slice(&number.as_u64().to_le_bytes());
                return Ok(());
            }
            let number = version.number(scalar.bytes());
            let number = number.ok_or(Misfit("a version has no room for so high an offset"))?;
            out.extend_from_slice(&number.to_le_bytes()[..scalar.bytes()]);
            Ok(())
        })
        .map_err(|misfit| Box::<Fault>::from(misfit).with_value(row.offset.to_string().as_bytes()))
    }

    /// It is written once for each row of the record.
    pub fn as_written(&mut self, node: &Node, json: Json) -> Outcome {
        self.spend(json.raw().len())?;
        let mut reader = json.reader();
        let peek = reader.peek()?;
        self.value(node, &mut reader, peek)?;
        Ok(reader.finish()?)
    }

    /// MongoDB's number may be marked as a long.
    fn transaction(&mut self, node: &Node, id: Json) -> Outcome {
        let digits = (id.peek() == Peek::Object)
            .then(|| id.pick(["$numberLong"]))
            .transpose()?;
        self.as_written(node, digits.and_then(|[digits]| digits).unwrap_or(id))
    }

    fn source_time(&mut self, node: &Node, count: i64, unit: Unit) -> Outcome {
        let shown = |fault: Box<Fault>| fault.with_value(count.to_string().as_bytes());
        match node.scalar() {
            Some(Scalar::FixedPoint(_)) => {
                let millis = i128::from(count) * 1000 / i128::from(unit.per_second());
                self.count(
                    node,
                    millis
                        .try_into()
                        .map_err(|_| shown(Misfit::OUT_OF_RANGE.into()))?,
                )
            }
            _ => self.store(node, Value::Instant(count, unit)).map_err(shown),
        }
    }

    fn position(&mut self, node: &Node, source: &Source) -> Outcome<Option<()>> {
        let mut text = std::mem::take(&mut self.scratch.text);
        text.clear();
        let outcome = source
            .write_position(&mut text)
            .then(|| self.bytes(node, text.as_bytes()));
        self.scratch.text = text;
        outcome.transpose()
    }

    fn document(&mut self, node: &Node, row: &Marked) -> Outcome {
        for part in row
            .image
            .parts()
            .filter(|_| row.may_have_placeholders && row.op.adds())
        {
            for member in part.json.members() {
                let (name, value) = member?;
                if is_placeholder(value.raw().as_bytes()) {
                    self.scratch.unchanged.add_member(&name);
                }
            }
        }
        let mut renderer = std::mem::take(&mut self.scratch.renderer);
        let text = renderer.image(row.image)?;
        self.as_written(node, Json::new(text))?;
        self.scratch.renderer = renderer;
        Ok(())
    }
}
