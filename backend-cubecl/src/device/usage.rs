//! Counting the launches of each variant.

use std::collections::HashSet;
use std::sync::{LazyLock, Mutex};

use tensorjack::backend::KernelVariant;

use super::{intern, lock};

/// Counters are `Copy`, so their text must last. There is little of it.
pub(crate) fn lasting(text: &str) -> &'static str {
    static TEXTS: LazyLock<Mutex<HashSet<&str>>> = LazyLock::new(Mutex::default);
    intern(&TEXTS, text)
}

#[derive(Default)]
pub(crate) struct Usage(Mutex<Vec<KernelVariant>>);

impl Usage {
    fn update(&self, variant: KernelVariant, change: impl FnOnce(&mut KernelVariant)) {
        let mut all = lock(&self.0);
        let index = all.iter().position(|it| it.name == variant.name);
        let index = index.unwrap_or_else(|| {
            all.push(variant);
            all.len() - 1
        });
        change(&mut all[index]);
    }

    /// Counts a launch for each of `variants`, and its multiply-adds for the first.
    pub(super) fn count(&self, variants: &[KernelVariant], mut multiply_adds: u64) {
        for &variant in variants {
            self.update(variant, |counts| {
                counts.launches += 1;
                counts.multiply_adds += std::mem::take(&mut multiply_adds);
            });
        }
    }

    pub(super) fn drop_variant(&self, name: &str, reason: &str) {
        tracing::warn!("the GPU kernel variant {name} is dropped: {reason}");
        self.update(KernelVariant::new(lasting(name)), |counts| {
            counts.dropped.get_or_insert_with(|| lasting(reason));
        });
    }

    pub(crate) fn read(&self) -> Vec<KernelVariant> {
        lock(&self.0).clone()
    }
}
