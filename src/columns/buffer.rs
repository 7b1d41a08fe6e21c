//! One stream of a column's bytes, kept in pages.
//!
//! One growing `Vec` would leave holes of every size in the heap. glibc also grows an allocation in
//! the arena of the thread that first made it, so every thread's arena would come to hold the peak
//! of a batch. Pages all have one size, and come from the arena of the thread that writes them.

use std::mem;

const PAGE_BYTES: usize = 64 << 10;
/// A smaller buffer grows as a `Vec` does, since a table may have thousands that stay small.
const MIN_MANAGED_BYTES: usize = PAGE_BYTES / 128;
/// A writer may append this many bytes and then truncate, because a fixed-size copy is faster.
const OVERSHOOT: usize = 64;

/// The bytes of one record never span two pages.
#[derive(Clone, Debug, Default)]
pub struct Buffer {
    /// The open page, to which writers append.
    pub data: Vec<u8>,
    /// The length of the open page after the last complete record.
    kept: usize,
    full: Vec<Vec<u8>>,
}

impl Buffer {
    pub fn pages(&self) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.full.iter().chain([&self.data]).map(Vec::as_slice)
    }

    pub fn into_pages(self) -> impl Iterator<Item = Vec<u8>> {
        self.full.into_iter().chain([self.data])
    }

    /// Ends a record, and returns the number of bytes that it added.
    #[inline]
    pub fn keep(&mut self) -> usize {
        let added = self.data.len() - self.kept;
        self.kept = self.data.len();
        let wanted = 2 * added + OVERSHOOT;
        if self.data.capacity() - self.kept < wanted {
            std::hint::cold_path();
            if self.kept >= MIN_MANAGED_BYTES {
                self.make_room(wanted.min(PAGE_BYTES / 2));
            }
        }
        added
    }

    /// Removes the unfinished record, and frees the memory that a huge one has taken.
    pub fn roll_back(&mut self) {
        self.data.truncate(self.kept);
        self.data.shrink_to(self.kept * 2);
    }

    /// Appends another buffer. Neither buffer may have an unfinished record.
    pub fn append(&mut self, later: &Self) {
        for page in later.pages() {
            self.make_room(page.len());
            self.data.extend_from_slice(page);
            self.kept = self.data.len();
        }
    }

    #[cold]
    fn make_room(&mut self, wanted: usize) {
        let needed = self.data.len() + wanted;
        if needed <= self.data.capacity() {
            return;
        }
        if needed <= PAGE_BYTES || self.data.is_empty() {
            let mut larger = Vec::with_capacity(needed.next_power_of_two().min(PAGE_BYTES));
            larger.extend_from_slice(&self.data);
            self.data = larger;
            return;
        }
        let mut page = mem::replace(&mut self.data, Vec::with_capacity(PAGE_BYTES));
        if page.capacity() - page.len() > PAGE_BYTES / 8 {
            page.shrink_to_fit();
        }
        self.full.push(page);
        self.kept = 0;
    }
}

/// These methods are for a buffer of array offsets. Native stores for each array the count of all
/// elements up to its end.
impl Buffer {
    #[inline]
    pub fn end_array(&mut self, length: u64) {
        let end = self.element_count() + length;
        self.data.extend_from_slice(&end.to_le_bytes());
    }

    #[inline]
    pub fn element_count(&self) -> u64 {
        match self.data.last_chunk() {
            Some(offset) => u64::from_le_bytes(*offset),
            None => self.offset_from_end(0),
        }
    }

    pub fn last_array_length(&self) -> u64 {
        self.element_count() - self.offset_from_end(1)
    }

    /// Shifts the offsets as if `elements` others came before them, and returns the new total.
    pub fn rebase_offsets(&mut self, elements: u64) -> u64 {
        let total = elements + self.element_count();
        if elements > 0 {
            let pages = self.full.iter_mut().chain([&mut self.data]);
            for offset in pages.flat_map(|page| page.as_chunks_mut::<8>().0) {
                *offset = (u64::from_le_bytes(*offset) + elements).to_le_bytes();
            }
        }
        total
    }

    fn offset_from_end(&self, back: usize) -> u64 {
        let mut offsets = self.pages().flat_map(|page| page.as_chunks::<8>().0);
        (offsets.nth_back(back)).map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Returns a record that is usually small, and sometimes as large as three pages.
    fn record(rng: &mut fastrand::Rng) -> Vec<u8> {
        let max = [64, 64, 64, 12, 12].map(|share| PAGE_BYTES / share);
        let max = max.get(rng.usize(..6)).copied().unwrap_or(3 * PAGE_BYTES);
        vec![rng.u8(..); rng.usize(..max)]
    }

    #[test]
    fn pages_hold_the_kept_records_whole_and_waste_little() {
        let mut full_pages = 0;
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [mut buffer, mut later] = [(); 2].map(|()| Buffer::default());
            let (mut expected, mut ends) = (Vec::new(), BTreeSet::from([0]));
            for count in 0..400 {
                let (bytes, is_later) = (record(&mut rng), count % 100 >= 80);
                let target = if is_later { &mut later } else { &mut buffer };
                target.data.extend_from_slice(&bytes);
                if rng.u8(..10) == 0 {
                    target.roll_back();
                } else {
                    assert_eq!(target.keep(), bytes.len());
                    expected.extend(bytes);
                    ends.insert(expected.len());
                }
                if count % 100 == 99 {
                    buffer.append(&mem::take(&mut later));
                }
            }
            full_pages += buffer.full.len();
            let mut end = 0;
            for page in &buffer.full {
                end += page.len();
                assert!(!page.is_empty() && ends.contains(&end), "seed {seed}");
                assert!(page.capacity() - page.len() <= PAGE_BYTES / 8);
            }
            assert!(
                Vec::from_iter(buffer.into_pages()).concat() == expected,
                "seed {seed}"
            );
        }
        assert!(full_pages > 200, "{full_pages}");
    }

    #[test]
    fn arrays_count_on_across_pages() {
        let (mut buffer, arrays) = (Buffer::default(), PAGE_BYTES as u64 / 2);
        for length in 0..arrays {
            buffer.end_array(length);
            assert_eq!(buffer.last_array_length(), length);
            buffer.keep();
            assert_eq!(buffer.last_array_length(), length);
        }
        assert!(buffer.full.len() > 2);
        assert_eq!(buffer.rebase_offsets(7), 7 + arrays * (arrays - 1) / 2);
        let ends = (0..arrays).flat_map(|index| (7 + index * (index + 1) / 2).to_le_bytes());
        assert!(buffer.into_pages().flatten().eq(ends));
    }
}
