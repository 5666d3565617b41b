//! The keys and values of the positions seen so far.

use std::collections::BTreeMap;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use super::rotary::Rotary;

/// What [`next_logits`](crate::CausalLm::next_logits) remembers of one model's earlier tokens.
///
/// Appending within the capacity writes in place. Past it, the capacity doubles and the contents
/// are copied once. A clone shares its memory until one of the two is appended to.
#[derive(Debug, Clone, Default)]
pub struct KvCache {
    len: usize,
    capacity: usize,
    /// Each is made at its first use, which tells the sizes and the device.
    layers: BTreeMap<usize, Layer>,
    /// Kept on the device, so that a step uploads only its token.
    tables: Vec<(Rotary, [Tensor; 2])>,
    /// For a pass over a whole text, which needs no copy of its keys and values.
    keeps_nothing: bool,
}

/// The tensors are `[batch, key heads, capacity, width]`.
#[derive(Debug, Clone)]
struct Layer {
    keys: Tensor,
    values: Tensor,
    len: usize,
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

    /// For [`decode`](crate::CausalLm::decode): stores a layer's `keys` and `values` after the
    /// positions held, and gives all so far. They are `[batch, key heads, positions, width]`.
    ///
    /// Drop the results before the next step, or it must copy the cache to leave them unchanged.
    pub fn append(
        &mut self,
        layer: usize,
        keys: &Tensor,
        values: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        if self.keeps_nothing {
            return Ok((keys.clone(), values.clone()));
        }
        let (start, [_, _, positions, _]) = (self.len, keys.sizes()?);
        let (len, capacity) = (start + positions, self.capacity.max(start + positions));
        let empty = || {
            let zeros = |like: &Tensor| {
                let [batch, heads, _, width] = like.sizes()?;
                Tensor::zeros([batch, heads, capacity, width], like.dtype(), like.device())
            };
            Ok::<_, CoreError>(Layer {
                keys: zeros(keys)?,
                values: zeros(values)?,
                len: 0,
            })
        };
        let held = match self.layers.get_mut(&layer) {
            Some(held) => held,
            None if start == 0 => self.layers.entry(layer).or_insert(empty()?),
            None => return Err(mismatch(format!("it has no layer {layer}"))),
        };
        let form = |it: &Tensor| (it.shape()[0], it.shape()[1], it.shape()[3], it.dtype());
        if form(&held.keys) != form(keys) {
            let (shape, dtype) = (held.keys.shape(), held.keys.dtype());
            return Err(mismatch(format!("its keys are {shape:?} of {dtype}")));
        }
        if held.keys.size(2)? < len {
            let mut grown = empty()?;
            grown.write(&held.keys, &held.values, 0)?;
            *held = grown;
        }
        held.write(keys, values, start)?;
        Ok((held.keys.narrow(2, 0, len)?, held.values.narrow(2, 0, len)?))
    }

    /// For [`decode`](crate::CausalLm::decode): the cosines and sines of the next `positions`, as
    /// [`Tensor::rope`] takes them. They are computed once for the cache's whole capacity.
    pub fn rotary(
        &mut self,
        rotary: &Rotary,
        positions: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        let len = self.len.saturating_add(positions);
        self.tables.retain(|(_, [cos, _])| cos.shape()[0] >= len);
        let known = self.tables.iter().position(|(angles, [cos, _])| {
            angles == rotary && cos.dtype() == dtype && cos.device() == device
        });
        let index = known.unwrap_or(self.tables.len());
        if known.is_none() {
            let tables = rotary.tables(self.capacity.max(len), dtype, device)?;
            self.tables.push((rotary.clone(), tables));
        }
        let [cos, sin] = &self.tables[index].1;
        let next = |table: &Tensor| table.narrow(0, self.len, positions);
        Ok((next(cos)?, next(sin)?))
    }

    pub(super) fn pass_through(positions: usize) -> Self {
        Self {
            keeps_nothing: true,
            ..Self::with_capacity(positions)
        }
    }

    /// Sets the capacity that layers grow to. `needed` is within `context`.
    pub(super) fn reserve(&mut self, needed: usize, context: usize) {
        let doubles = needed > self.capacity && !self.layers.is_empty();
        let wanted = self.capacity.saturating_mul(if doubles { 2 } else { 1 });
        self.capacity = wanted.clamp(needed, context);
    }

    /// Counts the positions that every layer has just been given.
    pub(super) fn advance(&mut self, positions: usize) -> Result<()> {
        let len = self.len + positions;
        if let Some((index, _)) = self.layers.iter().find(|(_, layer)| layer.len != len) {
            return Err(mismatch(format!("its layer {index} was left behind")));
        }
        self.len = len;
        Ok(())
    }
}

impl Layer {
    fn write(&mut self, keys: &Tensor, values: &Tensor, start: usize) -> Result<()> {
        self.keys.slice_assign(keys, 2, start)?;
        self.values.slice_assign(values, 2, start)?;
        self.len = start + keys.size(2)?;
        Ok(())
    }
}

fn mismatch(detail: String) -> CoreError {
    let problem = format!("the cache was made for another model or batch size: {detail}");
    CoreError::invalid_argument("decode", problem)
}
