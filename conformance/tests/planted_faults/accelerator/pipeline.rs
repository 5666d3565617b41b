//! Pipelines specialised to a row width, in the fixed number of slots that the driver has.

use std::collections::HashMap;

use super::bug::Bug;
use super::kernel::Context;

const SLOTS: usize = 256;

#[derive(Default)]
pub struct Pipelines {
    slot_of: HashMap<usize, usize>,
    widths: Vec<usize>,
    oldest: usize,
}

impl Pipelines {
    /// Finds or builds the pipeline for `width`, and gives the width that it was built with.
    pub fn bind(&mut self, context: &Context, width: usize) -> usize {
        if let Some(&slot) = self.slot_of.get(&width) {
            return self.widths[slot];
        }
        let slot = self.oldest;
        self.oldest = (slot + 1) % SLOTS;
        if let Some(held) = self.widths.get_mut(slot) {
            let evicted = std::mem::replace(held, width);
            if !context.has(Bug::EvictedPipelineKept) {
                self.slot_of.remove(&evicted);
            }
        } else {
            self.widths.push(width);
        }
        self.slot_of.insert(width, slot);
        width
    }
}
