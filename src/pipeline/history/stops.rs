//! The words for what holds up a history load.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backfill::PlanError;
use crate::backfill::files::FileError;
use crate::clickhouse::TargetError;
use crate::delivery::Digest;
use crate::error::StepError;
use crate::observe::{Blocked, Reason};
use crate::record::RecordId;

/// Why the group's load is not known yet.
pub enum Holdup {
    /// weir exits.
    Setting(String),
    Blocked(Box<Blocked>),
    /// By partition.
    Gaps(BTreeMap<i32, Blocked>),
    Passing(String),
    /// There is nothing to tell.
    Quiet,
}

impl From<PlanError> for Holdup {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Setting(problem) => Self::Setting(problem),
            PlanError::Passing(_) => Self::Passing(error.to_string()),
            PlanError::File(error) => StepError::from(error).into(),
        }
    }
}

impl From<TargetError> for Holdup {
    fn from(error: TargetError) -> Self {
        StepError::from(error).into()
    }
}

impl From<StepError> for Holdup {
    fn from(error: StepError) -> Self {
        let blocked = error.triage().disposition.into_block();
        blocked.map_or_else(
            || Self::Passing(error.to_string()),
            |it| Self::Blocked(it.into()),
        )
    }
}

/// `None` if the partition holds the seam. `doubt` is why a seam by time cannot be shown to be there.
pub fn gap(
    seam: &RecordId,
    held: Range<i64>,
    doubt: Option<&String>,
    is_fixed: bool,
) -> Option<Blocked> {
    let offset = seam.offset;
    let cause = match doubt {
        Some(doubt) => {
            format!("{doubt}, so records may be missing between the files and the topic")
        }
        None if offset < held.start => format!(
            "the files end at offset {offset} and the partition now begins at {}, so {} offsets \
             are in neither",
            held.start,
            held.start - offset
        ),
        None if offset > held.end => format!(
            "the files end at offset {offset}, past the partition's end at {}, as those of an \
             earlier topic would",
            held.end
        ),
        None => return None,
    };
    let cure = match is_fixed {
        true => "Empty the targets and load newer files under a new WEIR_GROUP",
        false => {
            "Add newer files, with which a switch at auto resumes by itself, or change \
             WEIR_SWITCH_AT or WEIR_SWITCH_TOLERANCE"
        }
    };
    let accept = format!("WEIR_ACCEPT_GAP={seam}");
    let mut message = format!("{cause}. {cure}. Or take what the partition has, with {accept}");
    if doubt.is_some() && !held.is_empty() {
        message += ". A cut by a time field then moves up for all partitions, so the files must \
                    lack nothing before this one's first record";
    }
    Some(Blocked {
        offset: Some(offset),
        settings: vec![accept],
        ..Blocked::new(Reason::Gap, message)
    })
}

/// For what the last check of the files has found, with the number of further ones.
pub fn stored_files(error: &FileError, more: usize, load: Digest) -> Holdup {
    let accept = format!("WEIR_HISTORY_ACCEPT={load}");
    let others = (more > 0).then(|| format!(", and {more} more files have changed"));
    let message = format!(
        "{}{}. The tables have the lines of the files as they were listed, and may lack new \
         ones. Put those back, or empty the targets and load again under a new WEIR_GROUP, or go on \
         to the topic with {accept}",
        error.to_string().trim_end_matches('.'),
        others.unwrap_or_default()
    );
    let blocked = Blocked {
        settings: vec![accept],
        ..Blocked::new(Reason::HistoryFile, message)
    };
    Holdup::Blocked(blocked.into())
}
