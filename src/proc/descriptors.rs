//! The files that a process has open.

use super::process::Process;
use super::procfs::{first_number, numbered_entries};
use crate::base::id::Inode;
use crate::base::text::Name;
use crate::sys::fs::cached_inode;
use std::io;
use std::path::Path;

/// The fields of /proc/PID/fdinfo/N that we use.
struct FdInfo {
    flags: i32,
    position: Option<u64>,
}

impl FdInfo {
    fn parse(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        Self {
            flags: field(&text, "flags:", 8).unwrap_or(0) as i32,
            position: field(&text, "pos:", 10),
        }
    }

    fn is_for_writing(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }

    /// Opening a file to append to it also leads to its end, and so does not count.
    fn has_written_up_to(&self, size: u64) -> bool {
        self.is_for_writing() && self.flags & libc::O_APPEND == 0 && self.position == Some(size)
    }
}

fn field(text: &str, key: &str, radix: u32) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    u64::from_str_radix(value.trim(), radix).ok()
}

impl Process {
    /// The link of each descriptor, such as `fd/3`.
    fn descriptor_links(&self) -> io::Result<Vec<String>> {
        let numbers = numbered_entries(&*self.dir, "fd")?;
        Ok(numbers
            .iter()
            .map(|number| format!("fd/{number}"))
            .collect())
    }

    fn read_fdinfo(&self, link: &str) -> Vec<u8> {
        self.read(&link.replace("fd/", "fdinfo/"))
            .unwrap_or_default()
    }

    fn leads_to(&self, link: &str, file: Inode) -> bool {
        cached_inode(&*self.dir, link).ok() == Some(file)
    }

    /// The link and the target of each descriptor that has a path.
    pub fn descriptors(&self) -> io::Result<Vec<(String, Name)>> {
        let mut found = Vec::new();
        for link in self.descriptor_links()? {
            if let Some(path) = self.link(&link)
                && path.starts_with(b"/")
            {
                found.push((link, path));
            }
        }
        Ok(found)
    }

    /// Whether one of its descriptors is for this file, by whatever path that was opened.
    pub fn has_open(&self, file: Inode) -> bool {
        let links = self.descriptor_links().unwrap_or_default();
        links.iter().any(|link| self.leads_to(link, file))
    }

    /// Whether it has this file open with its position at the end, as if it had written all of it.
    pub fn has_written_all_of(&self, file: Inode, size: u64) -> bool {
        for link in self.descriptor_links().unwrap_or_default() {
            if self.leads_to(&link, file)
                && FdInfo::parse(&self.read_fdinfo(&link)).has_written_up_to(size)
            {
                return true;
            }
        }
        false
    }

    /// The offset at which one of its descriptors reads or writes next.
    pub fn position_of(&self, descriptor: u32) -> Option<u64> {
        FdInfo::parse(&self.read_fdinfo(&format!("fd/{descriptor}"))).position
    }

    /// Whether it has the file at `path` open for writing.
    pub fn writes_to(&self, path: &Path) -> bool {
        for (link, target) in self.descriptors().unwrap_or_default() {
            if target.as_path() == path && FdInfo::parse(&self.read_fdinfo(&link)).is_for_writing()
            {
                return true;
            }
        }
        false
    }

    /// The IDs of the mounts that its open files are on.
    pub(super) fn mounts_of_open_files(&self) -> Vec<u32> {
        let mut mounts = Vec::new();
        for (link, _) in self.descriptors().unwrap_or_default() {
            mounts.extend(first_number(&self.read_fdinfo(&link), "mnt_id:"));
        }
        mounts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_writer_that_does_not_append_shows_how_much_it_wrote() {
        for (text, is_for_writing, has_written_all) in [
            ("pos:\t64\nflags:\t0100001\n", true, true),
            ("pos:\t64\nflags:\t02100002\n", true, true),
            ("pos:\t32\nflags:\t0100001\n", true, false),
            ("pos:\t64\nflags:\t0102001\n", true, false),
            ("pos:\t64\nflags:\t0100000\n", false, false),
            ("", false, false),
        ] {
            let info = FdInfo::parse(text.as_bytes());
            assert_eq!(info.is_for_writing(), is_for_writing, "{text}");
            assert_eq!(info.has_written_up_to(64), has_written_all, "{text}");
        }
    }
}
