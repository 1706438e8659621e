//! Caches that threads share.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// Locks a mutex even if it is poisoned. Ours guard caches, which are still sound after another thread's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like `get_or_init`, but never waits for another thread. A thread that waits inside `make` for
/// rayon's pool may be handed other work that needs this very cell.
pub(crate) fn get_or_race<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    if let Some(value) = cell.get() {
        return value;
    }
    let value = make();
    cell.get_or_init(|| value)
}
