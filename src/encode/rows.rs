use super::Plan;
use super::old_rows::Needs;

const COPIES_IN_LOOKUP: usize = 3;

/// Encoded rows of one plan, in the order of their records.
#[derive(Debug)]
pub struct Rows {
    pub(super) buffers: Vec<Buffer>,
    pub(super) fingerprint: u64,
    pub(super) needs: Needs,
    len: usize,
    bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Buffer {
    pub data: Vec<u8>,
    /// The length after the last whole record.
    kept: usize,
}

impl Rows {
    pub fn new(plan: &Plan) -> Self {
        let buffers = vec![Buffer::default(); plan.layout.holds_offsets.len()];
        Self {
            buffers,
            fingerprint: plan.fingerprint(),
            needs: Needs::default(),
            len: 0,
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The encoded size, with room for a lookup if one is needed.
    pub fn bytes(&self) -> usize {
        match self.needs.is_empty() {
            true => self.bytes,
            false => COPIES_IN_LOOKUP * self.bytes + self.needs.bytes(),
        }
    }

    /// Whether a [`Lookup`](super::Lookup) must complete them before they are sealed.
    pub fn lack_old_rows(&self) -> bool {
        !self.needs.is_empty()
    }

    #[inline]
    pub(super) fn keep(&mut self, added_rows: usize) {
        self.len += added_rows;
        let mut bytes = 0;
        for buffer in &mut self.buffers {
            buffer.kept = buffer.data.len();
            bytes += buffer.kept;
        }
        self.bytes = bytes;
    }

    /// Also frees what a huge refused record made the buffers grow to.
    #[cold]
    pub(super) fn roll_back(&mut self) {
        self.needs.truncate(self.len);
        for buffer in &mut self.buffers {
            buffer.data.truncate(buffer.kept);
            buffer.data.shrink_to(buffer.kept * 2);
        }
    }
}

/// Native gives each array the count of all elements up to its end.
impl Buffer {
    #[inline]
    pub fn end_array(&mut self, length: u64) {
        let end = self.offset_from_end(0) + length;
        self.data.extend_from_slice(&end.to_le_bytes());
    }

    pub fn last_array_length(&self) -> u64 {
        self.offset_from_end(0) - self.offset_from_end(1)
    }

    /// Makes these arrays follow `elements` others, and gives the new total.
    pub fn rebase_offsets(&mut self, elements: u64) -> u64 {
        let total = elements + self.offset_from_end(0);
        if elements > 0 {
            for offset in self.data.as_chunks_mut::<8>().0 {
                *offset = (u64::from_le_bytes(*offset) + elements).to_le_bytes();
            }
        }
        total
    }

    #[inline]
    fn offset_from_end(&self, back: usize) -> u64 {
        let offset = self.data.as_chunks::<8>().0.iter().nth_back(back);
        offset.map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}
