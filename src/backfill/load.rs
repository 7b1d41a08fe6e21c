//! A load's list of files and its seam. The serde shapes here are a stored format.
//!
//! A **position** numbers a line: `FIRST_POSITION`, plus its split's number in bits 30 to 47, plus
//! its index in the split.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::bookmark::LoadId;
use super::files::{File, Kind, Span};
use super::shape::Shape;
use super::tracker::Course;
use crate::delivery::Digest;
use crate::format::TimeField;
use crate::process::Overlap;
use crate::record::FIRST_POSITION;

const FORMAT: u32 = 1;
const LINE_BITS: u32 = 30;

pub const MAX_ENTRIES: usize = 16;
pub const MAX_FILES: usize = 100_000;
pub const MAX_SPLITS: usize = (1 << 18) - 1;
/// Of one split.
pub const MAX_LINES: u64 = (1 << LINE_BITS) - 1;

pub fn position(split: usize, line: u64) -> i64 {
    FIRST_POSITION + ((split as i64) << LINE_BITS) + line as i64
}

pub fn split_and_line(position: i64) -> (usize, u64) {
    let number = (position - FIRST_POSITION) as u64;
    ((number >> LINE_BITS) as usize, number & MAX_LINES)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    /// Its place in `WEIR_HISTORY`.
    pub entry: u8,
    /// The splits of its entry are stored one after the other.
    pub in_order: bool,
    pub file: File,
    pub kind: Kind,
    pub shape: Shape,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seam {
    /// By partition, where the topic is read from.
    pub starts: Vec<i64>,
    /// The time that `starts` was found by, in microseconds.
    pub time: Option<i64>,
    pub cut: Option<Cut>,
    /// `starts` follow the highest offsets in the listed files.
    pub follows_archive: bool,
}

impl Seam {
    /// By partition, the offset from which every record is the topic's own.
    pub fn own_starts(&self) -> &[i64] {
        self.cut.as_ref().map_or(&self.starts, |cut| &cut.ends)
    }
}

/// The files own the records whose field is before the seam's time, and the topic the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub field: String,
    /// In microseconds.
    pub tolerance: i64,
    /// By partition, where the topic ended when the files were listed.
    pub ends: Vec<i64>,
    /// The topic's oldest time, if that is after the seam's.
    pub topic_begins: Option<i64>,
    /// Each follows a delete that says the same, and has a time.
    pub passes_tombstones: bool,
}

#[derive(Serialize, Deserialize)]
struct Heading {
    format: u32,
    /// It also makes the id differ from that of an earlier load of the same files.
    listed_at_ms: i64,
    split_bytes: u64,
    files: usize,
    seam: Seam,
}

pub struct Split {
    pub file: usize,
    pub span: usize,
    /// The partition whose owner loads it.
    pub carrier: i32,
}

pub struct Load {
    pub id: LoadId,
    pub files: Vec<Listed>,
    pub splits: Vec<Split>,
    pub split_bytes: u64,
    pub seam: Seam,
    time_field: Option<TimeField>,
    stage_ends: Vec<i64>,
}

impl Load {
    /// What is stored: the heading, and then each file.
    pub fn details(
        files: &[Listed],
        seam: Seam,
        split_bytes: u64,
        listed_at_ms: i64,
    ) -> Result<Vec<String>> {
        let heading = serde_json::to_string(&Heading {
            format: FORMAT,
            listed_at_ms,
            split_bytes,
            files: files.len(),
            seam,
        });
        let files = files.iter().map(serde_json::to_string);
        Ok([heading]
            .into_iter()
            .chain(files)
            .collect::<Result<_, _>>()?)
    }

    pub fn open(details: &[String]) -> Result<Self> {
        let (heading, files) = details.split_first().context("it has no rows")?;
        let format = serde_json::from_str::<serde_json::Value>(heading)?["format"].as_u64();
        ensure!(format == Some(FORMAT.into()), "a newer weir has written it");
        let heading: Heading = serde_json::from_str(heading)?;
        ensure!(heading.files == files.len(), "some of its rows are missing");
        let files = files.iter().map(|file| serde_json::from_str(file));
        let files: Vec<Listed> = files.collect::<Result<_, _>>()?;
        let partitions = heading.seam.starts.len();
        ensure!(partitions > 0 && !files.is_empty(), "it is empty");

        let (mut splits, mut stage_ends) = (Vec::new(), Vec::new());
        for (file, listed) in files.iter().enumerate() {
            for span in 0..listed.spans.len() {
                let carrier = match listed.in_order {
                    true => 0,
                    false => (splits.len() % partitions) as i32,
                };
                splits.push(Split {
                    file,
                    span,
                    carrier,
                });
            }
            if (files.get(file + 1)).is_none_or(|next| next.entry != listed.entry) {
                stage_ends.push(position(splits.len(), 0));
            }
        }
        let field = heading.seam.cut.as_ref().map(|cut| cut.field.parse());
        let digest = |digest: u64, detail: &String| {
            xxhash_rust::xxh3::xxh3_64_with_seed(detail.as_bytes(), digest)
        };
        Ok(Self {
            id: Digest(details.iter().fold(0, digest)),
            files,
            splits,
            split_bytes: heading.split_bytes,
            time_field: field.transpose().map_err(anyhow::Error::msg)?,
            seam: heading.seam,
            stage_ends,
        })
    }

    pub fn course(&self) -> Course {
        Course {
            load: self.id,
            stage_ends: self.stage_ends.clone(),
            starts: self.seam.starts.clone(),
            overlap_ends: (self.seam.cut.as_ref()).map_or_else(Vec::new, |cut| cut.ends.clone()),
        }
    }

    pub fn time_field(&self) -> Option<&TimeField> {
        self.time_field.as_ref()
    }

    pub fn overlap(&self) -> Option<Overlap> {
        let (field, cut) = (self.time_field.clone()?, self.seam.cut.as_ref()?);
        Some(Overlap::new(
            field,
            self.seam.time?,
            &cut.ends,
            cut.passes_tombstones,
        ))
    }

    pub fn listed(&self, split: usize) -> &Listed {
        &self.files[self.splits[split].file]
    }

    /// Whether several partitions carry the file's splits.
    pub fn is_shared(&self, listed: &Listed) -> bool {
        !listed.in_order && listed.spans.len() > 1 && self.seam.starts.len() > 1
    }

    pub fn span(&self, split: usize) -> Span {
        self.listed(split).spans[self.splits[split].span]
    }

    /// The end of the stage that the position is in.
    pub fn stage_end(&self, position: i64) -> i64 {
        let mut ends = self.stage_ends.iter().copied();
        ends.find(|end| *end > position).unwrap_or(position)
    }

    /// The first position of the range that is in one of the partition's splits.
    pub fn first_carried(&self, partition: i32, range: Range<i64>) -> Option<i64> {
        let splits = self.splits.iter().enumerate();
        splits
            .skip(split_and_line(range.start).0)
            .map(|(number, split)| (position(number, 0).max(range.start), split.carrier))
            .take_while(|(start, _)| *start < range.end)
            .find_map(|(start, carrier)| (carrier == partition).then_some(start))
    }

    /// How many splits are stored, and their bytes. `reached` gives a partition's position.
    pub fn done(&self, reached: impl Fn(i32) -> i64) -> (usize, u64) {
        let reached = Vec::from_iter((0..self.seam.starts.len() as i32).map(reached));
        let is_done =
            |split: &usize| reached[self.splits[*split].carrier as usize] >= position(split + 1, 0);
        let done = (0..self.splits.len()).filter(is_done);
        done.fold((0, 0), |(count, bytes), split| {
            (count + 1, bytes + self.span(split).bytes)
        })
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|listed| listed.file.size).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released processes have stored these rows: add files, and change nothing in this one.
    #[test]
    fn the_stored_sample_of_format_1_opens_whole() {
        let details = Vec::from_iter(include_str!("load_v1.jsonl").lines().map(String::from));
        let load = Load::open(&details).unwrap();
        let again = Load::details(&load.files, load.seam.clone(), 100, 1_700_000_000_000);
        assert_eq!(again.unwrap(), details);
        assert_eq!(load.id.to_string(), "5211b8d4008cf84e");
        let carriers = Vec::from_iter(load.splits.iter().map(|it| it.carrier));
        assert_eq!(carriers, [0, 1, 0, 0, 0]);
        assert_eq!(load.course().stage_ends, [position(3, 0), position(5, 0)]);
        assert_eq!(position(1, 42), (1 << 62) + (1 << 30) + 42);

        let to_end = |start| start..position(5, 0);
        let carried = |partition, start| load.first_carried(partition, to_end(start));
        assert_eq!(carried(0, position(0, 7)), Some(position(0, 7)));
        assert_eq!(carried(0, position(1, 0)), Some(position(2, 0)));
        assert_eq!(carried(1, position(2, 0)), None);
        let reached = [position(2, 9), position(3, 0)];
        assert_eq!(load.done(|it| reached[it as usize]), (2, 200));
        assert!(Load::open(&details[..3]).is_err());
    }
}
