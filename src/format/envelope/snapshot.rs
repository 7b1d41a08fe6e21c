//! Reads a plain row of a backfill file, which is an insert in any changelog format.

use crate::format::codec::Codec;
use crate::format::{
    Change, Encoding, Event, Format, Image, Key, KeyNames, Malformed, Passed, SnapshotKind, Source,
};

pub fn decode<'a>(
    format: Format,
    value: Option<&'a [u8]>,
    codec: &'a mut Codec,
) -> Result<Event<'a>, Malformed> {
    let (encoding, names) = match format {
        // As mongoexport writes it.
        Format::Mongodb | Format::DebeziumMongodb => (&Encoding::ExtendedJson, KeyNames::Id),
        _ => (&Encoding::Plain, KeyNames::Untold),
    };
    let Some(row) = codec.read(value, encoding)? else {
        return Ok(Event::Passed(Passed::Empty));
    };
    let source = Source {
        snapshot: SnapshotKind::Initial,
        ..Source::default()
    };
    let insert = Change::Insert(Image::of(row));
    Ok(Event::one(insert, Key::new(None, names), source))
}
