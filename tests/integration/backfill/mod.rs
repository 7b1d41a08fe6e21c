//! The load of history files, and the switch to the topic.

mod changelogs;
mod faults;
mod parquet;
mod seam;
