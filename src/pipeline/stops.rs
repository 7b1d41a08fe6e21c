//! The words for each kind of stop, written for someone woken at night: cause, then cure.

use crate::batch::Rejection;
use crate::clickhouse::{ClickHouseError, TargetError};
use crate::config::Config;
use crate::delivery::{BatchId, Doubt, Hold, Insert, Range};
use crate::observe::{Blocked, Reason};
use crate::record::Partition;
use crate::sql::TableName;

/// Of the ranges that a message lists.
const RANGES_SHOWN: usize = 16;

/// Puts the place in front.
pub fn locate(mut blocked: Blocked, partition: &Partition, committed: Option<i64>) -> Blocked {
    blocked.offset = blocked.offset.or(committed);
    let at = blocked
        .offset
        .map(|offset| format!(" at offset {offset}"))
        .unwrap_or_default();
    let cause = blocked.message.trim_end_matches('.');
    blocked.message = format!("{partition} is blocked{at}: {cause}.");
    blocked
}

/// `None` for an error that passes by itself.
pub fn explain_target_error(error: &TargetError) -> Option<Blocked> {
    let reason = match error {
        TargetError::Sink(error) if error.is_transient() => return None,
        TargetError::Sink(error) => {
            let cure = "Check the user, its password and its grants; weir keeps trying";
            return Some(Blocked::new(Reason::QueryRefused, error.or_cure(cure)));
        }
        TargetError::Missing(_) => Reason::MissingTable,
        TargetError::Unusable(_) => Reason::UnusableTable,
        TargetError::NoWindow { .. } => Reason::NoWindow,
    };
    Some(Blocked::new(reason, error))
}

pub fn bad_record(partition: &Partition, offset: i64, rejection: &Rejection) -> Blocked {
    let skip = format!("WEIR_SKIP={partition}/{offset}");
    let cure = match cure_of(rejection) {
        (cure, _) if cure.is_empty() => format!("Set the record aside with {skip}"),
        (cure, false) => format!("{cure}. Or set the record aside with {skip}"),
        (cure, true) => {
            format!("{cure} and weir resumes by itself, or set the record aside with {skip}")
        }
    };
    let reason = match rejection.is_truncate() {
        true => Reason::Truncate,
        false => Reason::BadRecord,
    };
    let blocked = Blocked::new(reason, format!("{rejection}. {cure}"));
    Blocked {
        settings: vec![skip],
        ..about(rejection, offset, blocked)
    }
}

pub fn truncate(partition: &Partition, offset: i64, obstacle: &impl std::fmt::Display) -> Blocked {
    let skip = format!("WEIR_SKIP={partition}/{offset}");
    let message = format!(
        "the source table was truncated, and weir cannot do the same: {obstacle}. Cure that and \
         weir resumes by itself, or delete the older rows yourself and go on with {skip}"
    );
    Blocked {
        offset: Some(offset),
        settings: vec![skip],
        ..Blocked::new(Reason::Truncate, message)
    }
}

pub fn too_many_bad_records(offset: i64, last: &Rejection, bad: usize, records: usize) -> Blocked {
    let cure = match last {
        Rejection::Unroutable(bad) if bad.cure().is_empty() => "Cure the producer".into(),
        Rejection::Unroutable(bad) => bad.cure(),
        Rejection::NoIdentity { .. } => Rejection::IDENTITY_CURE.into(),
        _ => "Change the table and weir resumes by itself".into(),
    };
    let message = format!(
        "{bad} of the topic's last {records} records do not fit, which is above \
         WEIR_DEAD_LETTER_MAX_COUNT and WEIR_DEAD_LETTER_MAX_SHARE. In this one, {last}. {cure}, \
         or raise either limit"
    );
    about(last, offset, Blocked::new(Reason::DeadLetterLimit, message))
}

/// With whether it takes no restart.
fn cure_of(rejection: &Rejection) -> (String, bool) {
    match rejection {
        Rejection::Misfit(bad) => (bad.cure().into(), bad.is_cured_by_table()),
        Rejection::Unroutable(bad) => (bad.cure(), false),
        Rejection::Constraint { .. } | Rejection::Uncheckable(_) => {
            ("Change the constraint".into(), true)
        }
        Rejection::NoIdentity { .. } => (Rejection::IDENTITY_CURE.into(), false),
        Rejection::Skipped => (String::new(), false),
    }
}

fn about(rejection: &Rejection, offset: i64, blocked: Blocked) -> Blocked {
    Blocked {
        offset: Some(offset),
        ..with_field(rejection, blocked)
    }
}

pub fn with_field(rejection: &Rejection, blocked: Blocked) -> Blocked {
    let Rejection::Misfit(bad) = rejection else {
        return blocked;
    };
    Blocked {
        field: bad.field.clone(),
        value: bad.value.clone(),
        column: bad.column.clone(),
        column_type: bad.column_type.clone(),
        ..blocked
    }
}

pub fn gap(partition: &Partition, offset: i64, beginning: i64, end: i64) -> Blocked {
    let accept = format!("WEIR_ACCEPT_GAP={partition}/{offset}");
    let message = match offset < beginning {
        true => format!(
            "the partition now begins at offset {beginning}, so {} offsets were removed before \
             weir stored them. Go on without them with {accept}",
            beginning - offset
        ),
        false => format!(
            "the partition now ends at offset {end}, {} before that, so it was truncated or \
             recreated. Read it from its beginning with {accept}, or stop weir and reset the \
             group's offset",
            offset - end
        ),
    };
    Blocked {
        offset: Some(offset),
        settings: vec![accept],
        ..Blocked::new(Reason::Gap, message)
    }
}

pub fn recreated_topic(last: i64, end: Option<i64>) -> Blocked {
    let size = end.map(|end| format!(", and the partition now ends at offset {end}"));
    let message = format!(
        "its committed offset is gone{}. So the topic was recreated, and whatever the old one \
         held from offset {last} on is lost. Restart weir with WEIR_START=earliest to read the \
         new topic from its beginning",
        size.unwrap_or_default()
    );
    Blocked {
        offset: Some(last),
        settings: vec!["WEIR_START=earliest".into()],
        ..Blocked::new(Reason::RecreatedTopic, message)
    }
}

pub fn windows_full(offset: i64, config: &Config) -> Blocked {
    let message = format!(
        "its window of identities cannot grow, because those of this process have taken their {} \
         MiB. Raise WEIR_MEMORY_LIMIT, of which they have an eighth, lower WEIR_DEDUP_WINDOW, or \
         start another weir in the group",
        config.window_memory() >> 20
    );
    Blocked {
        offset: Some(offset),
        ..Blocked::new(Reason::DedupMemory, message)
    }
}

pub fn unreadable_partition(error: &str) -> Blocked {
    let message = format!(
        "Kafka cannot deliver it ({}). weir keeps trying",
        error.escape_debug()
    );
    Blocked::new(Reason::UnreadablePartition, message)
}

pub fn insert_refused(table: &TableName, error: &ClickHouseError) -> Blocked {
    let message = format!(
        "the insert into {table} is refused. {error}. Cure that and weir resumes by itself"
    );
    Blocked::new(Reason::InsertRefused, message)
}

pub fn rerouted(batch: BatchId) -> Blocked {
    let message = format!(
        "batch {batch} may be partly stored, and was begun under another route, which alone can find \
         its remaining tables. Restore WEIR_TABLE, WEIR_TABLE_MAP, WEIR_CLICKHOUSE_DATABASE, \
         WEIR_INCLUDE, WEIR_EXCLUDE, WEIR_DEAD_LETTER_TABLE and WEIR_FORMAT until it is finished"
    );
    Blocked::new(Reason::RoutingChanged, message)
}

pub fn swallowed(table: &TableName, found: u64, rows: u64) -> Blocked {
    let message = format!(
        "ClickHouse restarted during a batch, and has acknowledged it since, but {table} has at \
         most {found} of its {rows} rows. A crash can leave a token with no part. Delete the \
         batch's rows from the table and from its views' tables"
    );
    Blocked::new(Reason::InDoubt, message)
}

/// For a stop that holds an announced insert, which the operator may settle instead.
pub fn holding(insert: &str, blocked: Blocked) -> Blocked {
    let settings = answers(insert);
    let message = format!(
        "{}. An announced batch waits for this, and may be partly stored. To settle it instead, \
         stop every weir of the group and start them with {} if the table has all its rows, or \
         with {} if it has none",
        blocked.message, settings[0], settings[1]
    );
    Blocked {
        message,
        settings: settings.into(),
        ..blocked
    }
}

pub fn held(
    hold: &Hold,
    end: Option<i64>,
    evidence: impl Fn(BatchId, &TableName) -> Option<String>,
) -> Blocked {
    match hold {
        Hold::InDoubt {
            batch,
            ranges,
            inserts,
            is_rolling,
        } => {
            let about = |(insert, doubt): &(Insert, Doubt)| {
                let shown = evidence(*batch, &insert.table).map(|it| format!(". {it}"));
                let mut cause = format!("{doubt}{}", shown.unwrap_or_default());
                if *is_rolling && *doubt == Doubt::RecordsGone {
                    cause += ". After either answer, the batch's tables that follow this one by \
                              name get only the records that are left";
                }
                (insert.name(*batch), insert.table.to_string(), cause)
            };
            in_doubt(*batch, ranges, inserts.iter().map(about))
        }
        Hold::Orphan {
            batch,
            anchor,
            range,
        } => {
            let cause = format!(
                "partition {anchor}, which held its intent, knows nothing of it, as after a reset \
                 of that partition's offset"
            );
            let doubts = [(batch.to_string(), "the table".into(), cause)];
            in_doubt(*batch, std::slice::from_ref(range), doubts.into_iter())
        }
        Hold::OffsetGone { last } => recreated_topic(*last, end),
        Hold::Unreadable(why) => {
            let cure = "It may describe a batch in flight. Run the weir that wrote it, or stop \
                        weir and reset the group's offset, which erases it";
            Blocked::new(
                Reason::NewerFormat,
                format!("its commit metadata {why}. {cure}"),
            )
        }
    }
}

/// Each doubt is the subject for `WEIR_RESOLVE`, the table and the cause.
fn in_doubt(
    batch: BatchId,
    ranges: &[Range],
    doubts: impl Iterator<Item = (String, String, String)>,
) -> Blocked {
    let span = |it: &Range| format!("{}:{}-{}", it.partition, it.start, it.end - 1);
    let mut spans: Vec<_> = ranges.iter().take(RANGES_SHOWN).map(span).collect();
    if ranges.len() > RANGES_SHOWN {
        spans.push("and more, which `weir status --json` lists".into());
    }
    let heading = format!(
        "batch {batch} (partition:offsets {}) is in doubt",
        spans.join(", ")
    );
    let mut blocked = Blocked::new(Reason::InDoubt, heading);
    for (subject, table, cause) in doubts {
        let [applied, resend] = answers(&subject);
        blocked.message += &format!(
            ". It cannot be sent again safely: {cause}. Stop every weir of the group. If {table} \
             has all the batch's rows, start them with {applied}. If it has none, or once you \
             have deleted those that it has, start them with {resend}"
        );
        blocked.settings.extend([applied, resend]);
    }
    blocked
}

fn answers(subject: &str) -> [String; 2] {
    ["applied", "resend"].map(|answer| format!("WEIR_RESOLVE={subject}={answer}"))
}
