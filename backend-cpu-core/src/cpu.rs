//! What every kernel works with: a level of instructions, and counted memory.

use std::sync::Arc;

use tensorjack::Result;
use tensorjack::backend::{Buffer, Meter};

use crate::memory::Block;
use crate::simd::Level;
use crate::storage::{Data, Storage};

pub(crate) struct Cpu {
    /// The vector instructions that kernels use.
    pub(crate) level: Level,
    pub(crate) meter: Arc<Meter>,
}

impl Cpu {
    pub(crate) fn new(level: Level) -> Self {
        Self {
            level,
            meter: Meter::new(),
        }
    }

    /// A buffer of `bytes`, every one of which `fill` must write.
    #[inline]
    pub(crate) fn filled(
        &self,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Buffer> {
        let reservation = self.meter.reserve(bytes)?;
        let mut block = Block::new(bytes)?;
        fill(block.get_mut())?;
        Ok(Storage::buffer(Data::Owned(block), reservation))
    }
}
