//! From the files into the topic's batcher.

use super::History;
use crate::delivery::Moment;
use crate::pipeline::driver::Pipeline;
use crate::record::{Partition, is_position};

impl Pipeline {
    /// Gives the feed what is meant for it, and leaves Kafka's reader the rest.
    pub(in crate::pipeline) fn seek_history(&mut self, seeks: &mut [(Partition, Option<i64>)]) {
        let Some(history) = &mut self.history else {
            return;
        };
        for (partition, offset) in seeks {
            if let (true, Some(feed)) = (history.is_of(partition), &mut history.feed) {
                feed.seek(partition.index, offset.take_if(|it| is_position(*it)));
            }
        }
    }

    /// As `read_until`, for the files.
    pub(in crate::pipeline) fn read_history(&mut self, deadline: Moment) -> bool {
        if !self.history.as_ref().is_some_and(History::is_under_way) {
            return false;
        }
        let (mut room, mut has_read) = (self.room_for_batches(), false);
        while !self.context.is_stopping() && room > 0 {
            let now = self.context.now();
            let taken = self.history.as_mut().and_then(|history| {
                let (name, feed) = (&history.reading.topic, history.feed.as_mut()?);
                let (batcher, run) = (&mut self.topics.get_mut(name)?.batcher, feed.run()?);
                let (before, was_awaiting) = (batcher.bytes(), batcher.awaits_tables());
                let taken =
                    batcher.accept_with(&mut self.workers, run.partition, run.items(name), now);
                feed.consume(taken);
                room = room.saturating_sub(batcher.bytes().saturating_sub(before));
                (taken > 0 || was_awaiting != batcher.awaits_tables()).then_some(taken)
            });
            has_read |= taken.is_some();
            if taken.is_none() || now >= deadline {
                break;
            }
        }
        has_read
    }
}
