//! Shares equal values between many jobs.

use foldhash::HashSet;
use std::hash::Hash;
use std::sync::Arc;

pub struct Interner<T>(HashSet<Arc<T>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// Returns the one shared copy of `value`.
    pub fn intern_value(&mut self, value: T) -> Arc<T> {
        if let Some(known) = self.0.get(&value) {
            return known.clone();
        }
        let shared = Arc::new(value);
        self.0.insert(shared.clone());
        shared
    }
}
