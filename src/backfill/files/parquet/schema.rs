//! A file's schema as the shape of a JSON object.

use std::ops::Range;

use parquet::basic::{ConvertedType, LogicalType, Repetition};
use parquet::schema::types::{Type, TypePtr};

use super::value::ValueKind;

const MAX_DEPTH: usize = 100;

pub struct ParquetSchema {
    pub root: FieldNode,
    /// The leaves are in the order of a row group's columns.
    pub leaves: Vec<ValueKind>,
}

pub struct FieldNode {
    /// Below this definition level it is null.
    pub defined: i16,
    /// The leaves below it, of which there is at least one.
    pub leaves: Range<usize>,
    pub shape: Shape,
}

pub enum Shape {
    Leaf,
    /// Each field with its name as JSON, and a colon.
    Object(Vec<(String, FieldNode)>),
    /// An array of a fixed length.
    Tuple(Vec<FieldNode>),
    /// An object's key and value.
    KeyValue(Box<[FieldNode; 2]>),
    /// An array, or an object if the element is an entry.
    Repeated {
        element: Box<FieldNode>,
        /// The levels from which it has an element, and at which one more starts.
        levels: Levels,
    },
}

#[derive(Clone, Copy, Default)]
pub struct Levels {
    pub definition: i16,
    pub repetition: i16,
}

impl ParquetSchema {
    pub fn new(root: &Type) -> Result<Self, String> {
        let mut builder = Builder::default();
        if root.is_primitive() || root.get_fields().is_empty() {
            return Err("it has no columns".into());
        }
        let shape = builder.object(root.get_fields(), Levels::default())?;
        Ok(Self {
            root: builder.node(0, Levels::default(), shape),
            leaves: builder.leaves,
        })
    }
}

#[derive(Default)]
struct Builder {
    leaves: Vec<ValueKind>,
    path: Vec<String>,
}

impl Builder {
    fn node(&self, first_leaf: usize, levels: Levels, shape: Shape) -> FieldNode {
        FieldNode {
            defined: levels.definition,
            leaves: first_leaf..self.leaves.len(),
            shape,
        }
    }

    fn unsupported(&self, what: &str) -> String {
        let column = self.path.join(".");
        format!("column {column:?} is {what}, which weir does not read")
    }

    fn field(&mut self, field: &Type, mut levels: Levels) -> Result<FieldNode, String> {
        self.path.push(field.name().to_owned());
        if self.path.len() > MAX_DEPTH {
            return Err(self.unsupported(&format!("more than {MAX_DEPTH} levels deep")));
        }
        let first_leaf = self.leaves.len();
        let repetition = field.get_basic_info().repetition();
        levels.definition += i16::from(repetition == Repetition::OPTIONAL);
        let shape = match repetition {
            Repetition::REPEATED => self.repeated(levels, |it, inner| it.shape(field, inner))?,
            _ => self.shape(field, levels)?,
        };
        self.path.pop();
        Ok(self.node(first_leaf, levels, shape))
    }

    fn repeated(
        &mut self,
        outer: Levels,
        element: impl FnOnce(&mut Self, Levels) -> Result<Shape, String>,
    ) -> Result<Shape, String> {
        let (first_leaf, levels) = (self.leaves.len(), outer.inside_list());
        let shape = element(self, levels)?;
        let element = Box::new(self.node(first_leaf, levels, shape));
        Ok(Shape::Repeated { element, levels })
    }

    /// The shape of one value of the type, whatever its repetition.
    fn shape(&mut self, field: &Type, levels: Levels) -> Result<Shape, String> {
        if field.is_primitive() {
            let kind = ValueKind::of(field).map_err(|what| self.unsupported(&what))?;
            self.leaves.push(kind);
            return Ok(Shape::Leaf);
        }
        let info = field.get_basic_info();
        match (info.converted_type(), field.get_fields()) {
            (_, []) => Err(self.unsupported("an empty group")),
            (ConvertedType::LIST, [inner]) if is_repeated(inner) => self.list(field, inner, levels),
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [inner])
                if is_repeated(inner) && inner.is_group() =>
            {
                self.map(inner, levels)
            }
            (_, fields) => match info.logical_type_ref() {
                None => self.record(fields, levels),
                Some(LogicalType::Variant(_)) => Err(self.unsupported("a VARIANT")),
                Some(other) => Err(self.unsupported(&format!("an odd kind of {other:?}"))),
            },
        }
    }

    /// The element is the repeated group's only field, except in the forms of older writers.
    fn list(&mut self, list: &Type, inner: &Type, outer: Levels) -> Result<Shape, String> {
        let is_old_name =
            inner.name() == "array" || inner.name() == format!("{}_tuple", list.name());
        match inner.is_group().then(|| inner.get_fields()) {
            Some([only]) if !is_old_name && !is_repeated(only) => self.list_of(only, outer),
            _ => self.repeated(outer, |it, levels| it.shape(inner, levels)),
        }
    }

    fn list_of(&mut self, element: &Type, outer: Levels) -> Result<Shape, String> {
        let levels = outer.inside_list();
        let element = Box::new(self.field(element, levels)?);
        Ok(Shape::Repeated { element, levels })
    }

    /// A map is an object if its keys are text, and otherwise an array of pairs.
    fn map(&mut self, entries: &Type, outer: Levels) -> Result<Shape, String> {
        match entries.get_fields() {
            [key] => self.list_of(key, outer),
            [key, value] => self.repeated(outer, |it, levels| {
                let pair = [it.field(key, levels)?, it.field(value, levels)?];
                let is_text = matches!(pair[0].shape, Shape::Leaf)
                    && pair[0].defined == levels.definition
                    && it.leaves[pair[0].leaves.start] == ValueKind::Text;
                Ok(if is_text {
                    Shape::KeyValue(Box::new(pair))
                } else {
                    Shape::Tuple(pair.into())
                })
            }),
            _ => Err(self.unsupported("an odd kind of Map")),
        }
    }

    /// ClickHouse numbers the fields of a Tuple that has no names, and wants an array for one.
    fn record(&mut self, fields: &[TypePtr], levels: Levels) -> Result<Shape, String> {
        let mut numbered = fields.iter().zip(1_usize..);
        if !numbered.all(|(field, number)| field.name() == number.to_string()) {
            return self.object(fields, levels);
        }
        let nodes = fields.iter().map(|field| self.field(field, levels));
        Ok(Shape::Tuple(nodes.collect::<Result<_, _>>()?))
    }

    fn object(&mut self, fields: &[TypePtr], levels: Levels) -> Result<Shape, String> {
        let mut named = Vec::new();
        for field in fields {
            let name = serde_json::Value::from(field.name());
            named.push((format!("{name}:"), self.field(field, levels)?));
        }
        Ok(Shape::Object(named))
    }
}

impl Levels {
    fn inside_list(self) -> Self {
        Self {
            definition: self.definition + 1,
            repetition: self.repetition + 1,
        }
    }
}

fn is_repeated(field: &Type) -> bool {
    field.get_basic_info().repetition() == Repetition::REPEATED
}
