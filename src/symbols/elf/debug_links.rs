//! The sections that say which other files hold a file's debug information.

use super::Elf;
use crate::base::limits;
use crate::base::text::{Name, until_nul};

impl Elf {
    /// The name of the separate debug file, and its CRC-32.
    pub fn debug_link(&self) -> Option<(Name, u32)> {
        let link = self.data_of(".gnu_debuglink")?;
        let name = until_nul(&link);
        let checksum_at = (name.len() + 1).next_multiple_of(4);
        let checksum = self.u32(link.get(checksum_at..)?)?;
        Some((Name::new(name), checksum))
    }

    /// The path and ID of the dwz file that holds part of this file's DWARF.
    pub fn supplement_link(&self) -> Option<(Name, Vec<u8>)> {
        if let Some(link) = self.data_of(".gnu_debugaltlink") {
            let path = until_nul(&link);
            let id = link.get(path.len() + 1..)?;
            return Some((Name::new(path), id.to_vec()));
        }
        // The supplement itself has this section too, with no path.
        self.debug_sup().filter(|(path, _)| !path.is_empty())
    }

    /// The ID by which [`Self::supplement_link`] refers to this file.
    pub fn supplement_id(&self) -> Option<Vec<u8>> {
        match self.debug_sup() {
            Some((_, id)) => Some(id),
            None => Some(self.build_id?.as_bytes().to_vec()),
        }
    }

    /// DWARF 5's form of the link: a version, a flag, a path, and a checksum after its length.
    fn debug_sup(&self) -> Option<(Name, Vec<u8>)> {
        const VERSION_AND_FLAG: usize = 3;
        const NUL_AND_LENGTH: usize = 2;
        let link = self.data_of(".debug_sup")?;
        if link.len() > limits::NAME {
            return None;
        }
        let rest = link.get(VERSION_AND_FLAG..)?;
        let path = until_nul(rest);
        let checksum = rest.get(path.len() + NUL_AND_LENGTH..)?;
        Some((Name::new(path), checksum.to_vec()))
    }
}
