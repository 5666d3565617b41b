//! The keys and values of the positions seen so far.

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use super::LlamaConfig;
use super::rope::RopeTable;

/// What [`Llama::next_logits`](super::Llama::next_logits) remembers of one model's earlier tokens.
///
/// Appending within the capacity writes in place. Past it, the capacity doubles and the contents
/// are copied once. A clone shares its memory until one of the two is appended to.
#[derive(Debug, Clone, Default)]
pub struct KvCache {
    len: usize,
    capacity: usize,
    /// Made at the first use, which tells the sizes and the device.
    storage: Option<Storage>,
}

#[derive(Debug, Clone)]
pub(super) struct Storage {
    pub(super) layers: Vec<LayerCache>,
    /// Kept on the device, so that a step uploads only its token.
    pub(super) rope: RopeTable,
}

/// Both are `[batch, key heads, capacity, width]`.
#[derive(Debug, Clone)]
pub(super) struct LayerCache {
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    /// An empty cache that will make room for `positions`, or for the model's context if that is less.
    pub fn with_capacity(positions: usize) -> Self {
        Self {
            capacity: positions,
            ..Self::default()
        }
    }

    /// The positions held.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no positions.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` positions, and keeps the memory.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(super) fn advance(&mut self, positions: usize) {
        self.len += positions;
    }

    /// Storage with room for `needed` positions, which must fit the model's context.
    pub(super) fn reserve(
        &mut self,
        config: &LlamaConfig,
        batch: usize,
        needed: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<&mut Storage> {
        let shape = |capacity| [batch, config.key_heads, capacity, config.head_dim];
        if let Some(Storage { layers, .. }) = &self.storage {
            let (held, held_dtype) = (layers[0].keys.shape(), layers[0].keys.dtype());
            if layers.len() != config.layers || held != shape(self.capacity) || held_dtype != dtype
            {
                let problem = format!(
                    "the cache was made for another model or batch size: its keys are {held:?} of {held_dtype}"
                );
                return Err(CoreError::invalid_argument("llama", problem));
            }
        }
        let slot = &mut self.storage;
        if let Some(storage) = slot.take_if(|_| needed <= self.capacity) {
            return Ok(slot.insert(storage));
        }
        let wanted = if slot.is_some() {
            2 * self.capacity
        } else {
            self.capacity
        };
        let capacity = wanted.clamp(needed, config.context_length);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let empty = || Tensor::zeros(shape(capacity), dtype, device);
            let mut layer = LayerCache {
                keys: empty()?,
                values: empty()?,
            };
            if let Some(old) = slot.as_ref().map(|old| &old.layers[index]) {
                layer.append(&old.keys, &old.values, 0)?;
            }
            layers.push(layer);
        }
        let rope = RopeTable::new(config, capacity, dtype, device)?;
        self.capacity = capacity;
        Ok(slot.insert(Storage { layers, rope }))
    }
}

impl LayerCache {
    /// Writes after the first `len` positions, and gives views of all the keys and values so far.
    ///
    /// Drop the views before the next call, or it must copy the cache to leave them unchanged.
    pub(super) fn append(
        &mut self,
        keys: &Tensor,
        values: &Tensor,
        len: usize,
    ) -> Result<(Tensor, Tensor)> {
        self.keys.slice_assign(keys, 2, len)?;
        self.values.slice_assign(values, 2, len)?;
        let len = len + keys.size(2)?;
        Ok((self.keys.narrow(2, 0, len)?, self.values.narrow(2, 0, len)?))
    }
}
