//! This process's share of descriptors and memory.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

/// The limit on descriptors that this process started with.
static ORIGINAL_FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Readies the process for a command.
pub(crate) fn prepare() {
    // Every binary in use holds a descriptor, so we take as many as we may.
    let original = *ORIGINAL_FILE_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    let raised = Rlimit {
        current: original.maximum,
        ..original
    };
    _ = setrlimit(Resource::Nofile, raised);
    // With a handler for this signal, a write past `ulimit -f` is an error and does not end the process.
    _ = signal_hook::flag::register(libc::SIGXFSZ, Arc::new(AtomicBool::new(false)));
    // If glibc adapts this threshold itself, it keeps each thread's freed symbol tables, which makes the peak of memory
    // up to half as large again.
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
    // Small blocks that wait in glibc's fast bins keep a thread's heap from shrinking, even in `release_freed_memory`.
    #[cfg(target_env = "gnu")]
    // SAFETY: the same holds for this setting.
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0)
    };
}

/// Gives the memory that has been freed back to the kernel. glibc otherwise keeps the most that each thread has ever used.
pub(crate) fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// How many descriptors we may have.
pub(crate) fn file_limit() -> usize {
    match getrlimit(Resource::Nofile).current {
        Some(limit) => limit as usize,
        None => usize::MAX,
    }
}

/// The limit on descriptors from before [`prepare`], if that has run.
pub(super) fn original_file_limit() -> Option<Rlimit> {
    ORIGINAL_FILE_LIMIT.get().copied()
}
