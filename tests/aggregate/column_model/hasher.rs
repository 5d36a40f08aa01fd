//! A cheap hash. The standard one is not optimised in tests, and would take a third of their time.

use std::hash::{BuildHasherDefault, Hasher};

use super::choices::mix;

pub type Map<K, V> = std::collections::HashMap<K, V, BuildHasherDefault<CheapHasher>>;

#[derive(Default)]
pub struct CheapHasher(u64);

impl Hasher for CheapHasher {
    fn write(&mut self, mut bytes: &[u8]) {
        while let &[a, b, c, d, e, f, g, h, ref rest @ ..] = bytes {
            (self.0, bytes) = (mix(self.0 ^ u64::from_le_bytes([a, b, c, d, e, f, g, h])), rest);
        }
        while let &[byte, ref rest @ ..] = bytes {
            (self.0, bytes) = (mix(self.0 ^ byte as u64), rest);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
