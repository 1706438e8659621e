//! What a rewrite has changed, so that it can be taken back.

use super::edits::Edits;
use crate::base::error::invalid;
use crate::sys::blob::Blob;
use serde::{Deserialize, Serialize};
use std::io;

/// Records that we wrote, and what was in their place.
#[derive(Serialize, Deserialize)]
struct Replacement {
    /// Their offset in the rewritten data, not counting the records of an appendix.
    at: u64,
    size: usize,
    /// Empty if they were added.
    #[serde(with = "hex", default, skip_serializing_if = "Vec::is_empty")]
    original: Vec<u8>,
}

/// The changes to the data of one file, in order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Journal {
    replacements: Vec<Replacement>,
    /// The CRC-32 of all the records that we wrote. It shows whether another program has moved them since.
    checksum: u32,
}

fn extend_checksum(checksum: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    hasher.update(bytes);
    hasher.finalize()
}

impl Journal {
    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty()
    }

    /// Notes that `new` stands at `at`. A record that is left out is not noted: it was left out so that nobody reads it.
    pub fn add(&mut self, at: u64, new: &[u8], original: &[u8]) {
        if new.is_empty() {
            return;
        }
        self.replacements.push(Replacement {
            at,
            size: new.len(),
            original: original.into(),
        });
        self.checksum = extend_checksum(self.checksum, new);
    }

    /// Adds to `edits` those that turn `data` back into what it was. `data` lacks the first `skipped` bytes.
    pub fn reverse(self, data: &Blob, skipped: u64, edits: &mut Edits) -> io::Result<()> {
        let mut previous_end = match edits.last_key_value() {
            Some((at, (size, _))) => at + *size as u64,
            None => 0,
        };
        let mut checksum = 0;
        for Replacement { at, size, original } in self.replacements {
            let at = match at.checked_sub(skipped) {
                Some(at) if at >= previous_end && size > 0 => at,
                _ => return Err(invalid("its list of changes is out of order")),
            };
            checksum = extend_checksum(checksum, &data.read(at, size as u64)?);
            previous_end = at + size as u64;
            edits.insert(at, (size, original));
        }
        if checksum != self.checksum {
            return Err(invalid("another program has changed the records since"));
        }
        Ok(())
    }
}
