//! MongoDB's `updateDescription`: what an update changed in a document.

use jiter::Peek;

use crate::format::value::extended_json;

use crate::format::envelope::TextBuffers;
use crate::format::value::render::push_quoted;
use crate::format::{Encoding, Malformed, Part};
use crate::json::{Json, JsonError, MAX_NESTING};

const BROKEN: Malformed = Malformed::Envelope("its \"updateDescription\" cannot be read");

#[derive(Clone, Copy)]
pub struct Delta<'a> {
    /// The top-level fields that are set whole, and a null for each that is set in part.
    pub fields: Part<'a>,
    lists: Lists<'a>,
}

#[derive(Clone, Copy)]
struct Lists<'a> {
    updated: Option<Json<'a>>,
    removed: Option<Json<'a>>,
    truncated: Option<Json<'a>>,
    /// The steps of each path in which a name has a dot.
    spelled_out: Option<Json<'a>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    /// The path as MongoDB wrote it.
    pub name: String,
    pub path: Vec<String>,
    pub kind: EditKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EditKind {
    /// Sets the field to this Extended JSON.
    Set(String),
    Remove,
    /// Cuts an array to this length.
    Truncate(usize),
}

impl Edit {
    pub fn bytes(&self) -> usize {
        let value = match &self.kind {
            EditKind::Set(json) => json.len(),
            _ => 0,
        };
        size_of::<Self>() + size_of_val(&self.path[..]) + 2 * self.name.len() + value
    }
}

impl<'a> Delta<'a> {
    pub(in crate::format) fn of(
        event: Json<'a>,
        texts: &mut TextBuffers<'a>,
    ) -> Result<Option<Self>, Malformed> {
        let [Some(description)] = event.pick(["updateDescription"])? else {
            return Ok(None);
        };
        let [updated, removed, truncated, spelled_out] = texts.inside(description)?.pick([
            "updatedFields",
            "removedFields",
            "truncatedArrays",
            "disambiguatedPaths",
        ])?;
        let lists = Lists {
            updated: updated.map(|it| texts.inside(it)).transpose()?,
            spelled_out: spelled_out.map(|it| texts.inside(it)).transpose()?,
            removed,
            truncated,
        };
        let object = texts.buffer()?;
        object.push('{');
        for member in lists.updated.into_iter().flat_map(Json::members) {
            let (name, value) = member?;
            let path = lists.path_of(&name)?;
            object.push_str(if object.len() > 1 { "," } else { "" });
            push_quoted(object, &path[0]);
            object.extend([":", if path.len() == 1 { value.raw() } else { "null" }]);
        }
        object.push('}');
        let (json, encoding) = (Json::new(object), &Encoding::ExtendedJson);
        let fields = Part { json, encoding };
        Ok(Some(Self { fields, lists }))
    }

    /// Lists the edits in the order in which they apply. No path is empty.
    pub fn edits(self) -> Result<Vec<Edit>, Malformed> {
        let (lists, mut edits) = (self.lists, Vec::new());
        let mut add = |name: &str, kind| {
            let (name, path) = (name.to_owned(), lists.path_of(name)?);
            edits.push(Edit { name, path, kind });
            Ok::<_, Malformed>(())
        };
        for entry in lists.truncated.into_iter().flat_map(Json::elements) {
            // Debezium says `size`.
            let [name, new_size, size] = entry?.pick(["field", "newSize", "size"])?;
            let length = new_size.or(size).and_then(extended_json::integer);
            let length = length.and_then(|it| it.try_into().ok()).ok_or(BROKEN)?;
            add(
                &name.and_then(Json::text).ok_or(BROKEN)?,
                EditKind::Truncate(length),
            )?;
        }
        for name in lists.removed.into_iter().flat_map(Json::elements) {
            add(&name?.text().ok_or(BROKEN)?, EditKind::Remove)?;
        }
        for member in lists.updated.into_iter().flat_map(Json::members) {
            let (name, value) = member?;
            add(&name, EditKind::Set(value.raw().to_owned()))?;
        }
        Ok(edits)
    }
}

impl Lists<'_> {
    fn path_of(self, name: &str) -> Result<Vec<String>, Malformed> {
        let steps = self.spelled_out.map(|it| it.pick([name])).transpose()?;
        let step = |step: Result<Json, JsonError>| match step? {
            step if step.peek() == Peek::String => step.text().map(String::from).ok_or(BROKEN),
            index => (extended_json::integer(index).map(|it| it.to_string())).ok_or(BROKEN),
        };
        let path: Vec<_> = match steps {
            Some([Some(steps)]) => steps.elements().map(step).collect::<Result<_, _>>()?,
            _ => name.split('.').map(String::from).collect(),
        };
        match path.len() {
            0 => Err(BROKEN),
            1..=MAX_NESTING => Ok(path),
            _ => Err(JsonError::TooDeep.into()),
        }
    }
}
