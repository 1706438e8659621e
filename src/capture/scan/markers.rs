//! The mappings that announce a jitdump. A runtime maps the start of that file as code, and never runs it.

use crate::base::addr::FileOffset;
use crate::base::mapping::{Backing, Mapping, path_of};
use crate::capture::locate::Surroundings;
use crate::proc::Process;
use crate::runtimes::dump;
use crate::sys::blob::Blob;

/// Whether a mapping that has no ELF file is a marker, going by what its file holds.
pub(super) fn has_jitdump(process: &Process, mapping: &Mapping) -> bool {
    if mapping.backing() != Backing::File || mapping.offset != FileOffset(0) {
        return false;
    }
    // An empty file has no code to run. Its header may still be in the writer's buffer.
    open_marked(process, mapping)
        .is_some_and(|file| file.len() == 0 || dump::writer(&file).is_some())
}

/// Whether `file` is the one that `marker` maps.
pub(in crate::capture) fn is_mapped_by(marker: &Mapping, file: &Blob) -> bool {
    file.stamp()
        .is_some_and(|stamp| stamp.inode.number == marker.inode.number)
}

/// Opens a marker's file through `map_files`, or else by its path, or else through a descriptor.
pub(in crate::capture) fn open_marked(mapper: &Process, marker: &Mapping) -> Option<Blob> {
    if let Ok(file) = mapper.open_link(Process::mapping_link(marker.span)) {
        return Some(file);
    }
    if let Ok(root) = mapper.root()
        && let Ok(file) = root.open(Surroundings::of(mapper).own_path(&marker.name).as_path())
        && is_mapped_by(marker, &file)
    {
        return Some(file);
    }
    for (link, path) in mapper.descriptors().unwrap_or_default() {
        if path_of(&path) == path_of(&marker.name)
            && let Ok(file) = mapper.open_link(link)
            && is_mapped_by(marker, &file)
        {
            return Some(file);
        }
    }
    None
}
