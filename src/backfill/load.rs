//! A load: its list of files and its switch point. The serde shapes here are a stored format.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::bookmark::LoadId;
use super::files::{File, FileKind, FileSpan};
use super::plan::LineFormat;
use super::tracker::LoadOutline;
use crate::delivery::Digest;
use crate::format::TimeField;
use crate::position::{FilePosition, Position};
use crate::process::Overlap;

const FORMAT: u32 = 1;

pub const MAX_ENTRIES: usize = 16;
pub const MAX_FILES: usize = 100_000;
pub const MAX_SPLITS: usize = (1 << 18) - 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedFile {
    /// The index of its entry in `WEIR_HISTORY`.
    pub entry: u8,
    /// The splits of its entry are stored one after the other.
    pub in_order: bool,
    pub file: File,
    pub kind: FileKind,
    #[serde(rename = "shape")]
    pub line_format: LineFormat,
    pub spans: Vec<FileSpan>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwitchPoint {
    /// The offset from which each partition is read.
    pub starts: Vec<i64>,
    /// The time that `starts` was found by, in microseconds.
    pub time: Option<i64>,
    pub cut: Option<Cut>,
    /// `starts` follow the highest offsets in the listed files.
    pub follows_archive: bool,
}

impl SwitchPoint {
    /// By partition, the offset from which every record is the topic's own.
    pub fn own_starts(&self) -> &[i64] {
        self.cut.as_ref().map_or(&self.starts, |cut| &cut.ends)
    }
}

/// The files own the records whose field is before the switch point's time, and the topic the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub field: String,
    /// How far the times may be out of order, in microseconds.
    pub tolerance: i64,
    /// By partition, where the topic ended when the files were listed.
    pub ends: Vec<i64>,
    /// The topic's oldest time, if that is after the switch point's.
    pub topic_begins: Option<i64>,
    /// Tombstones are passed over, because each follows a delete that has a time.
    pub passes_tombstones: bool,
}

#[derive(Serialize, Deserialize)]
struct LoadHeader {
    format: u32,
    /// It also makes the id differ from that of an earlier load of the same files.
    listed_at_ms: i64,
    split_bytes: u64,
    files: usize,
    #[serde(rename = "seam")]
    switch_point: SwitchPoint,
}

pub struct Split {
    pub file: usize,
    pub span: usize,
    /// The partition whose owner loads it.
    pub partition: i32,
}

pub struct Load {
    pub id: LoadId,
    pub files: Vec<ListedFile>,
    pub splits: Vec<Split>,
    pub split_bytes: u64,
    pub switch_point: SwitchPoint,
    time_field: Option<TimeField>,
    stage_ends: Vec<FilePosition>,
}

impl Load {
    /// What is stored: the heading, and then each file.
    pub fn details(
        files: &[ListedFile],
        switch_point: SwitchPoint,
        split_bytes: u64,
        listed_at_ms: i64,
    ) -> Result<Vec<String>> {
        let heading = serde_json::to_string(&LoadHeader {
            format: FORMAT,
            listed_at_ms,
            split_bytes,
            files: files.len(),
            switch_point,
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
        let heading: LoadHeader = serde_json::from_str(heading)?;
        ensure!(heading.files == files.len(), "some of its rows are missing");
        let files = files.iter().map(|file| serde_json::from_str(file));
        let files: Vec<ListedFile> = files.collect::<Result<_, _>>()?;
        let partitions = heading.switch_point.starts.len();
        ensure!(partitions > 0 && !files.is_empty(), "it is empty");

        let (mut splits, mut stage_ends) = (Vec::new(), Vec::new());
        for (file, listed) in files.iter().enumerate() {
            for span in 0..listed.spans.len() {
                let turn = if listed.in_order { 0 } else { splits.len() };
                let partition = (turn % partitions) as i32;
                splits.push(Split {
                    file,
                    span,
                    partition,
                });
            }
            if (files.get(file + 1)).is_none_or(|next| next.entry != listed.entry) {
                stage_ends.push(FilePosition::new(splits.len(), 0));
            }
        }
        let field = heading
            .switch_point
            .cut
            .as_ref()
            .map(|cut| cut.field.parse());
        let digest = |digest: u64, detail: &String| {
            xxhash_rust::xxh3::xxh3_64_with_seed(detail.as_bytes(), digest)
        };
        Ok(Self {
            id: Digest(details.iter().fold(0, digest)),
            files,
            splits,
            split_bytes: heading.split_bytes,
            time_field: field.transpose().map_err(anyhow::Error::msg)?,
            switch_point: heading.switch_point,
            stage_ends,
        })
    }

    pub fn outline(&self) -> LoadOutline {
        LoadOutline {
            load: self.id,
            stage_ends: self.stage_ends.clone(),
            starts: self.switch_point.starts.clone(),
            overlap_ends: (self.switch_point.cut.as_ref())
                .map_or_else(Vec::new, |cut| cut.ends.clone()),
        }
    }

    pub fn time_field(&self) -> Option<&TimeField> {
        self.time_field.as_ref()
    }

    pub fn overlap(&self) -> Option<Overlap> {
        let (field, cut) = (self.time_field.clone()?, self.switch_point.cut.as_ref()?);
        Some(Overlap::new(
            field,
            self.switch_point.time?,
            &cut.ends,
            cut.passes_tombstones,
        ))
    }

    pub fn listed(&self, split: usize) -> &ListedFile {
        &self.files[self.splits[split].file]
    }

    /// Whether several partitions carry the file's splits.
    pub fn is_shared(&self, listed: &ListedFile) -> bool {
        !listed.in_order && listed.spans.len() > 1 && self.switch_point.starts.len() > 1
    }

    pub fn span(&self, split: usize) -> FileSpan {
        self.listed(split).spans[self.splits[split].span]
    }

    /// The end of the stage that the position is in.
    pub fn stage_end(&self, position: FilePosition) -> FilePosition {
        let mut ends = self.stage_ends.iter().copied();
        ends.find(|end| *end > position).unwrap_or(position)
    }

    /// The first position of the range that is in one of the partition's splits.
    pub fn first_line_of(
        &self,
        partition: i32,
        range: Range<FilePosition>,
    ) -> Option<FilePosition> {
        let splits = self.splits.iter().enumerate().skip(range.start.split());
        splits
            .map(|(number, split)| (FilePosition::new(number, 0).max(range.start), split))
            .take_while(|(start, _)| *start < range.end)
            .find_map(|(start, split)| (split.partition == partition).then_some(start))
    }

    /// How many splits are stored, and their bytes. `reached` gives a partition's position.
    pub fn done(&self, reached: impl Fn(i32) -> Position) -> (usize, u64) {
        let reached = Vec::from_iter((0..self.switch_point.starts.len() as i32).map(reached));
        let is_done = |split: &usize| {
            reached[self.splits[*split].partition as usize]
                >= Position::Files(FilePosition::after(*split))
        };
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
        let again = Load::details(
            &load.files,
            load.switch_point.clone(),
            100,
            1_700_000_000_000,
        );
        assert_eq!(again.unwrap(), details);
        assert_eq!(load.id.to_string(), "5211b8d4008cf84e");
        let partitions = Vec::from_iter(load.splits.iter().map(|it| it.partition));
        assert_eq!(partitions, [0, 1, 0, 0, 0]);
        assert_eq!(
            load.outline().stage_ends,
            [FilePosition::new(3, 0), FilePosition::new(5, 0)]
        );

        let to_end = |start| start..FilePosition::new(5, 0);
        let carried = |partition, start| load.first_line_of(partition, to_end(start));
        assert_eq!(
            carried(0, FilePosition::new(0, 7)),
            Some(FilePosition::new(0, 7))
        );
        assert_eq!(
            carried(0, FilePosition::new(1, 0)),
            Some(FilePosition::new(2, 0))
        );
        assert_eq!(carried(1, FilePosition::new(2, 0)), None);
        let reached = [FilePosition::new(2, 9), FilePosition::new(3, 0)];
        assert_eq!(
            load.done(|it| Position::Files(reached[it as usize])),
            (2, 200)
        );
        assert!(Load::open(&details[..3]).is_err());
    }
}
