//! Reads a type as `system.columns` prints it.

use std::str::FromStr;

use super::{ColumnType, unquote};

const MAX_DEPTH: usize = 64;
/// ClickHouse's own limit.
const MAX_FIXED_STRING: usize = 0xFF_FFFF;

impl ColumnType {
    /// `None` is a type that weir cannot fill.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parser = Parser { rest: text };
        let parsed = parser.column_type(0)?;
        parser.rest.trim().is_empty().then_some(parsed)
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn column_type(&mut self, depth: usize) -> Option<ColumnType> {
        if depth > MAX_DEPTH {
            return None;
        }
        let start = self.rest.trim_start();
        let name = self.word()?;
        if !self.eat('(') {
            return without_arguments(name);
        }
        let mut parsed = self.with_arguments(name, depth + 1)?;
        self.expect(')')?;
        if let ColumnType::Json { sql, .. } = &mut parsed {
            *sql = start[..start.len() - self.rest.len()].to_owned();
        }
        Some(parsed)
    }

    fn with_arguments(&mut self, name: &str, depth: usize) -> Option<ColumnType> {
        Some(match name {
            "Nullable" => ColumnType::Nullable(self.column_type(depth)?.into()),
            "Array" => ColumnType::Array(self.column_type(depth)?.into()),
            "LowCardinality" => self.column_type(depth)?,
            "SimpleAggregateFunction" => {
                self.skip_argument()?;
                self.expect(',')?;
                self.column_type(depth)?
            }
            "Map" => {
                let key = self.column_type(depth)?;
                self.expect(',')?;
                ColumnType::Map(key.into(), self.column_type(depth)?.into())
            }
            "Tuple" if self.is_at_member() => {
                ColumnType::NamedTuple(self.list(|p| p.member(depth))?)
            }
            "Tuple" => ColumnType::Tuple(self.list(|p| p.column_type(depth))?),
            "Nested" => ColumnType::Nested(self.list(|p| p.member(depth))?),
            "FixedString" => {
                let length = self
                    .number()
                    .filter(|n| (1..=MAX_FIXED_STRING).contains(n))?;
                ColumnType::FixedString(length)
            }
            "Decimal" => {
                let precision = self.number().filter(|n| (1..=76).contains(n))?;
                self.expect(',')?;
                let scale = self.number().filter(|n| *n <= precision)?;
                ColumnType::Decimal { precision, scale }
            }
            "Enum8" | "Enum16" => ColumnType::Enum {
                bytes: if name == "Enum8" { 1 } else { 2 },
                members: self.list(|p| {
                    let name = p.quoted('\'')?;
                    p.expect('=')?;
                    Some((name, p.number()?))
                })?,
            },
            "DateTime" => ColumnType::DateTime {
                zone: Some(self.quoted('\'')?),
            },
            "DateTime64" => ColumnType::DateTime64 {
                scale: self.number().filter(|n| *n <= 9)?,
                zone: if self.eat(',') {
                    Some(self.quoted('\'')?)
                } else {
                    None
                },
            },
            "Time64" => ColumnType::Time64 {
                scale: self.number().filter(|n| *n <= 9)?,
            },
            "JSON" => {
                let arguments = self.list(|p| p.json_argument(depth))?;
                let typed_paths = arguments.into_iter().flatten().collect();
                ColumnType::Json {
                    sql: String::new(),
                    typed_paths,
                }
            }
            _ => return None,
        })
    }

    /// The inner `None` is a limit, a SKIP, or a path of a type that only the server can judge.
    fn json_argument(&mut self, depth: usize) -> Option<Option<(String, ColumnType)>> {
        let mut ahead = *self;
        self.skip_argument()?;
        Some(if ahead.rest.trim_start().starts_with("SKIP ") {
            None
        } else {
            ahead.member(depth)
        })
    }

    fn is_at_member(mut self) -> bool {
        self.name().is_some() && self.word().is_some()
    }

    fn member(&mut self, depth: usize) -> Option<(String, ColumnType)> {
        Some((self.name()?, self.column_type(depth)?))
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(',') {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn skip_argument(&mut self) -> Option<()> {
        let mut depth = 0_usize;
        loop {
            let next = self.rest.chars().next()?;
            match next {
                ',' | ')' if depth == 0 => return Some(()),
                '(' => depth += 1,
                ')' => depth -= 1,
                '\'' | '`' => {
                    self.quoted(next)?;
                    continue;
                }
                _ => {}
            }
            self.rest = &self.rest[next.len_utf8()..];
        }
    }

    fn name(&mut self) -> Option<String> {
        self.quoted('`').or_else(|| self.word().map(str::to_owned))
    }

    fn quoted(&mut self, mark: char) -> Option<String> {
        let start = Some(self.rest.trim_start()).filter(|rest| rest.starts_with(mark))?;
        let (text, rest) = unquote(start)?;
        self.rest = rest;
        Some(text)
    }

    fn number<T: FromStr>(&mut self) -> Option<T> {
        self.take(|c| c.is_ascii_digit() || c == '-')?.parse().ok()
    }

    fn word(&mut self) -> Option<&'a str> {
        self.take(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.')
    }

    fn take(&mut self, belongs: fn(char) -> bool) -> Option<&'a str> {
        let start = self.rest.trim_start();
        let (taken, rest) = start.split_at(start.find(|c| !belongs(c)).unwrap_or(start.len()));
        self.rest = rest;
        Some(taken).filter(|taken| !taken.is_empty())
    }

    fn expect(&mut self, mark: char) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(mark)?;
        Some(())
    }

    fn eat(&mut self, mark: char) -> bool {
        self.expect(mark).is_some()
    }
}

fn without_arguments(name: &str) -> Option<ColumnType> {
    Some(match name {
        "BFloat16" => ColumnType::BFloat16,
        "Float32" => ColumnType::Float32,
        "Float64" => ColumnType::Float64,
        "Bool" => ColumnType::Bool,
        "String" => ColumnType::String,
        "UUID" => ColumnType::Uuid,
        "IPv4" => ColumnType::Ipv4,
        "IPv6" => ColumnType::Ipv6,
        "Date" => ColumnType::Date,
        "Date32" => ColumnType::Date32,
        "DateTime" => ColumnType::DateTime { zone: None },
        "Time" => ColumnType::Time,
        "JSON" => ColumnType::Json {
            sql: name.to_owned(),
            typed_paths: Vec::new(),
        },
        _ => {
            let bits = name.strip_prefix('U').unwrap_or(name).strip_prefix("Int")?;
            let step = ["8", "16", "32", "64", "128", "256"]
                .iter()
                .position(|b| *b == bits)?;
            ColumnType::Integer {
                bytes: 1 << step,
                signed: !name.starts_with('U'),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_print_as_they_were_read() {
        for text in [
            "UInt256",
            "Decimal(76, 0)",
            "Map(String, Array(Nullable(DateTime64(3, 'Asia/Tokyo'))))",
            r"Tuple(`a b` Int8, `c` Enum8('c' = -2, 'a\'b)' = 1))",
            "Tuple(Time64(3), Tuple(Date, BFloat16))",
            r"Array(JSON(max_dynamic_paths=3, `a.b` Int32, SKIP x, SKIP REGEXP '\\)'))",
        ] {
            assert_eq!(ColumnType::parse(text).unwrap().to_string(), text);
        }
    }

    #[test]
    fn wrappers_give_their_inner_type() {
        let text = "SimpleAggregateFunction(groupUniqArrayArray(3), Array(LowCardinality(String)))";
        assert_eq!(
            ColumnType::parse(text).unwrap().to_string(),
            "Array(String)"
        );
    }

    #[test]
    fn only_typed_paths_are_kept_of_json_arguments() {
        let text = "JSON(max_dynamic_types=2, `a.b` Date, v Variant(Date, String), SKIP Date)";
        let Some(ColumnType::Json { typed_paths, .. }) = ColumnType::parse(text) else {
            panic!("not read as JSON");
        };
        assert_eq!(typed_paths, [("a.b".to_owned(), ColumnType::Date)]);
    }

    #[test]
    fn other_types_are_refused() {
        let deep = format!("{}Int8{}", "Array(".repeat(10_000), ")".repeat(10_000));
        for text in [
            "",
            "Point",
            "Dynamic",
            "Int7",
            "IntervalDay",
            "Array(Variant(Int8, String))",
            "Tuple()",
            "AggregateFunction(sum, UInt8)",
            "Decimal(2, 3)",
            "Array(Int8",
            "Int8 x",
            "Enum8('a",
            &deep,
        ] {
            assert_eq!(ColumnType::parse(text), None, "{text}");
        }
    }
}
