//! The words for what holds up a history load.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backfill::files::FileError;
use crate::backfill::{Failure, PlanError};
use crate::clickhouse::TargetError;
use crate::delivery::Digest;
use crate::observe::messages::explain_target_error;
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
            // Until the list is fixed, a file may change as it likes.
            PlanError::Passing(_)
            | PlanError::File(FileError::Unreachable { .. } | FileError::Changed { .. }) => {
                Self::Passing(error.to_string())
            }
            PlanError::File(error) => {
                let message = format!(
                    "{}. Nothing is loaded yet, and weir keeps trying",
                    error.to_string().trim_end_matches('.')
                );
                Self::Blocked(Blocked::new(Reason::HistoryFile, message).into())
            }
        }
    }
}

impl From<TargetError> for Holdup {
    fn from(error: TargetError) -> Self {
        let blocked = explain_target_error(&error);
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

/// `place` is where its partition stands, unless a batch in flight needs the file.
pub fn file(failure: &Failure, place: Option<&RecordId>) -> Blocked {
    let accept = failure.tag.map(|tag| format!("WEIR_HISTORY_ACCEPT={tag}"));
    let pass = place.map(|place| format!("WEIR_ACCEPT_GAP={place}"));
    let cause = failure.cause.trim_end_matches('.');
    let mut message = format!("{cause}. weir resumes by itself once it can read the listed file");
    if let Some(accept) = &accept {
        message += &format!(
            ". If its earlier lines are the same, go on with it as it is with {accept}. New lines \
             are then loaded too, unless the switch leaves them to the topic or the file's end is \
             stored already"
        );
    }
    if let Some(pass) = &pass {
        message += &format!(". To go on without the rest of this split, set {pass}");
    }
    Blocked {
        settings: accept.into_iter().chain(pass).collect(),
        ..Blocked::new(Reason::HistoryFile, message)
    }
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
