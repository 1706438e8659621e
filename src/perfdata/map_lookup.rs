//! Which mappings perf names from a map file.

use super::mmap::Mmap;
use crate::base::mapping::Mapping;

/// perf takes memory for anonymous if it has one of these names, or its name has one of these prefixes.
const ANONYMOUS_NAMES: [&[u8]; 2] = [b"//anon", b"[heap]"];
const ANONYMOUS_PREFIXES: [&[u8]; 4] = [b"/dev/zero", b"/anon_hugepage", b"[stack", b"/SYSV"];

/// Whether perf looks a mapping's code up in /tmp/perf-PID.map. It does not for `[anon:NAME]`.
pub(crate) fn reads_map(record: &Mmap) -> bool {
    let name: &[u8] = &record.name;
    ANONYMOUS_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || ANONYMOUS_NAMES.contains(&name)
        || record.is_hugetlb()
}

/// The same for a running process's mapping.
pub(crate) fn reads_map_for(mapping: &Mapping) -> bool {
    reads_map(&Mmap::of_mapping(mapping, 0, &[]))
}
