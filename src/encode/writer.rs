//! Takes one JSON value into the buffers of its node.

use jiter::Peek;

use super::buffer::Buffer;
use super::fault::{Fault, Kind, Misfit, Outcome};
use super::json_column::JsonScratch;
use super::layout::Layout;
use super::names::Names;
use super::node::{Array, Node};
use super::object::Postponed;
use super::old_rows::Unchanged;
use super::scalar::{Scalar, Token, push_string, wrong_kind};
use super::unknown::UnknownLog;
use super::{MAX_BYTES_OF_RECORD, Plan, UnknownFields};
use crate::format::{Reader, Renderer, Tape, ValueScratch};

pub const WRONG_TUPLE_LENGTH: Misfit = Misfit("the tuple has another number of elements");

/// What an encoder keeps between records so that it need not allocate.
#[derive(Default)]
pub struct Scratch {
    /// For each key of each kind of object, the key that followed it last time.
    pub guesses: Vec<usize>,
    /// A stack with a frame for each open object: which of its keys have come.
    pub seen: Vec<bool>,
    /// A stack likewise, of keys that match only when letter case is ignored.
    pub postponed: Vec<Postponed>,
    /// Which slots of the present row have a value.
    pub filled: Vec<bool>,
    pub folded_key: String,
    pub spare_tape: Tape,
    pub json: JsonScratch,
    pub unknown: UnknownLog,
    pub values: ValueScratch,
    pub renderer: Renderer,
    pub text: String,
    pub unchanged: Unchanged,
    pub key_slots: Vec<usize>,
}

impl Scratch {
    pub fn new(layout: &Layout) -> Self {
        Self {
            guesses: vec![0; layout.guess_count],
            filled: vec![false; layout.slots.len()],
            ..Self::default()
        }
    }

    /// Of those that can grow beyond the size of a record.
    #[inline]
    pub fn largest_buffer(&self) -> usize {
        self.json.largest_buffer().max(self.renderer.capacity())
    }
}

/// Writes one record. After a fault the buffers are uneven, and must be rolled back.
pub struct Writer<'a> {
    pub buffers: &'a mut [Buffer],
    pub scratch: &'a mut Scratch,
    pub unknown_fields: UnknownFields,
    /// The record's own size, plus all that is written and is not a copy of it.
    pub spent_bytes: usize,
    /// Whether a field in which some envelope keeps its row has had no column.
    pub may_be_envelope: bool,
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(buffers: &'a mut [Buffer], scratch: &'a mut Scratch, plan: &Plan) -> Self {
        Self {
            buffers,
            scratch,
            unknown_fields: plan.options.unknown_fields,
            spent_bytes: 0,
            may_be_envelope: false,
        }
    }

    #[inline(always)]
    pub fn value(&mut self, node: &Node, reader: &mut Reader, peek: Peek) -> Outcome {
        let start = reader.position();
        let node = match node {
            Node::Nullable { nulls, inner } if peek != Peek::Null => {
                self.buffers[*nulls].data.push(0);
                inner
            }
            _ => node,
        };
        let outcome = match node {
            Node::Scalar { scalar, values } if peek != Peek::Null => {
                scalar.read(reader, peek, &mut self.buffers[*values].data)
            }
            _ => self.composite_or_null(node, reader, peek),
        };
        outcome.map_err(|fault| blame(fault, reader, start))
    }

    fn composite_or_null(&mut self, node: &Node, reader: &mut Reader, peek: Peek) -> Outcome {
        match (node, peek) {
            (_, Peek::Null) => {
                reader.known_null()?;
                self.zero(node);
                Ok(())
            }
            (Node::Array(array) | Node::Map(array), Peek::Array) => self.array(
                array,
                reader,
                #[inline(always)]
                |writer, node, reader, peek| writer.value(node, reader, peek),
            ),
            (Node::Map(entries), Peek::Object) => {
                self.map(entries, reader, |writer, node, reader, peek| {
                    writer.value(node, reader, peek)
                })
            }
            (Node::Tuple { elements, .. }, Peek::Array) => {
                self.positional(elements.len(), reader, |writer, index, reader, peek| {
                    writer.value(&elements[index], reader, peek)
                })
            }
            (
                Node::Tuple {
                    elements,
                    names: Some(names),
                },
                Peek::Object,
            ) => self.named_tuple(elements, names, reader, |writer, index, reader, peek| {
                writer.value(&elements[index], reader, peek)
            }),
            (Node::Json { texts, typed_paths }, _) => {
                let start = reader.position();
                let text = self.scratch.json.prepare(typed_paths, reader, peek)?;
                let growth = text.len().saturating_sub(reader.position() - start);
                push_string(&mut self.buffers[*texts].data, text);
                self.spend(growth)
            }
            _ => Err(wrong_kind(reader, peek)),
        }
    }

    /// The type's own default: zero, empty or NULL.
    pub fn zero(&mut self, node: &Node) {
        match node {
            Node::Scalar { scalar, values } => scalar.write_zero(&mut self.buffers[*values].data),
            Node::Nullable { nulls, inner } => {
                self.buffers[*nulls].data.push(1);
                self.zero(inner);
            }
            Node::Array(array) | Node::Map(array) => self.buffers[array.offsets].end_array(0),
            Node::Tuple { elements, .. } => elements.iter().for_each(|element| self.zero(element)),
            Node::Json { texts, .. } => push_string(&mut self.buffers[*texts].data, b"{}"),
        }
    }

    /// Lets `write` append the value of a `T` or `Nullable(T)`.
    #[inline]
    pub fn with_scalar(
        &mut self,
        node: &Node,
        write: impl FnOnce(&Scalar, &mut Vec<u8>) -> Result<(), Misfit>,
    ) -> Result<(), Misfit> {
        let mut node = node;
        if let Node::Nullable { nulls, inner } = node {
            self.buffers[*nulls].data.push(0);
            node = inner;
        }
        match node {
            Node::Scalar { scalar, values } => write(scalar, &mut self.buffers[*values].data),
            _ => Err(Misfit::WRONG_KIND),
        }
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) -> Outcome {
        self.spent_bytes = self.spent_bytes.saturating_add(bytes);
        if self.spent_bytes > MAX_BYTES_OF_RECORD {
            return Err(Fault::new(Kind::TooManyBytes));
        }
        Ok(())
    }

    /// Calls `write` for each element of an array, and gives their number.
    #[inline]
    pub fn elements(
        &mut self,
        reader: &mut Reader,
        mut write: impl FnMut(&mut Self, u64, &mut Reader, Peek) -> Outcome,
    ) -> Outcome<u64> {
        let mut length = 0;
        let mut next = reader.known_array()?;
        while let Some(peek) = next {
            write(self, length, reader, peek).map_err(|fault| fault.in_element(length))?;
            length += 1;
            next = reader.array_step()?;
        }
        Ok(length)
    }

    /// Reads an array that must have `count` elements.
    pub fn positional(
        &mut self,
        count: usize,
        reader: &mut Reader,
        mut write: impl FnMut(&mut Self, usize, &mut Reader, Peek) -> Outcome,
    ) -> Outcome {
        let length = self.elements(reader, |writer, index, reader, peek| match index as usize {
            index if index < count => write(writer, index, reader, peek),
            _ => Ok(reader.skip(peek).map(drop)?),
        })?;
        if length != count as u64 {
            return Err(WRONG_TUPLE_LENGTH.into());
        }
        Ok(())
    }

    pub fn array(
        &mut self,
        array: &Array,
        reader: &mut Reader,
        mut write: impl FnMut(&mut Self, &Node, &mut Reader, Peek) -> Outcome,
    ) -> Outcome {
        let length = self.elements(reader, |writer, _, reader, peek| {
            writer.spend(array.least_element_bytes)?;
            write(writer, &array.element, reader, peek)
        })?;
        self.buffers[array.offsets].end_array(length);
        Ok(())
    }

    pub fn map(
        &mut self,
        entries: &Array,
        reader: &mut Reader,
        mut write: impl FnMut(&mut Self, &Node, &mut Reader, Peek) -> Outcome,
    ) -> Outcome {
        let (key_node, value_node) = entries.pair().ok_or(Misfit::WRONG_KIND)?;
        let mut length = 0;
        let mut before_key = reader.position();
        let mut next = reader.known_object()?;
        while let Some(key) = next {
            self.spend(entries.least_element_bytes)?;
            if self
                .with_scalar(key_node, |scalar, out| scalar.write(Token::Text(key), out))
                .is_err()
            {
                return Err(bad_map_key(key));
            }
            let peek = reader.peek()?;
            write(self, value_node, reader, peek)
                .map_err(|fault| fault.in_field(&reader.key_after(before_key)))?;
            length += 1;
            before_key = reader.position();
            next = reader.next_key()?;
        }
        self.buffers[entries.offsets].end_array(length);
        Ok(())
    }

    pub fn named_tuple(
        &mut self,
        elements: &[Node],
        names: &Names,
        reader: &mut Reader,
        write: impl FnMut(&mut Self, usize, &mut Reader, Peek) -> Outcome,
    ) -> Outcome {
        let frame = self.object(names, reader, write)?;
        for (index, element) in elements.iter().enumerate() {
            if !self.scratch.seen[frame + index] {
                self.zero(element);
            }
        }
        self.scratch.seen.truncate(frame);
        Ok(())
    }
}

#[cold]
pub fn bad_map_key(key: &str) -> Box<Fault> {
    let fault: Box<Fault> = Misfit("it is a key that the Map's key type cannot hold").into();
    fault
        .with_value(serde_json::Value::from(key).to_string().as_bytes())
        .in_field(key)
}

/// Shows the value at `start`, unless the fault lies deeper and has its own.
#[cold]
pub fn blame(fault: Box<Fault>, reader: &Reader, start: usize) -> Box<Fault> {
    match fault.kind {
        Kind::Malformed(_) | Kind::TooManyBytes => fault,
        _ if fault.value.is_some() => fault,
        _ => fault.with_value(reader.value_at(start)),
    }
}
