//! Answers that are worked out once.

use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::hash::Hash;

pub(super) struct Memo<K, V>(RefCell<FxHashMap<K, V>>);

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    /// The answer for `key`. `make` gives it the first time, and must not use this memo.
    pub fn get(&self, key: K, make: impl FnOnce() -> V) -> V {
        self.0.borrow_mut().entry(key).or_insert_with(make).clone()
    }

    pub fn retain(&self, keep: impl Fn(&V) -> bool) {
        self.0.borrow_mut().retain(|_, value| keep(value));
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
