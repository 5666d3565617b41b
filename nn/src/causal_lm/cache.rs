//! The keys and values of the positions seen so far.

use std::collections::BTreeMap;

use tensorjack::{DType, Device, Result, Tensor};

use super::layer_cache::{LayerCache, mismatch};
use super::rotary::Rotary;

/// What [`next_logits`](crate::CausalLm::next_logits) remembers of one model's earlier tokens.
///
/// Appending within the capacity writes in place. Past it, the capacity doubles and the contents
/// are copied once. A clone shares its memory until one of the two is appended to. A layer with a
/// sliding window holds that window, and at most 64 positions more.
#[derive(Debug, Clone)]
pub struct KvCache {
    /// One, except while caches of unequal lengths are fed as a batch: then one for each row.
    sequences: Vec<Sequence>,
}

/// The rows of a batch that have one length.
#[derive(Debug, Clone, Default)]
struct Sequence {
    len: usize,
    /// The length once the ids that are being fed are all in.
    goal: usize,
    capacity: usize,
    /// Each is made at its first use, which tells the sizes and the device.
    layers: BTreeMap<usize, LayerCache>,
    /// Kept on the device, so that a step uploads only its token.
    tables: Vec<(Rotary, [Tensor; 2])>,
    /// For a pass over a whole text, which needs no copy of its keys and values.
    keeps_nothing: bool,
    history: Option<History>,
}

/// Kept for a model whose angles change past some length, since every key must then be made again.
#[derive(Debug, Clone)]
struct History {
    threshold: usize,
    is_long: bool,
    /// Each run of ids, by its first position.
    ids: BTreeMap<usize, Tensor>,
}

impl Default for KvCache {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl From<Sequence> for KvCache {
    fn from(sequence: Sequence) -> Self {
        Self {
            sequences: vec![sequence],
        }
    }
}

impl KvCache {
    /// An empty cache that will make room for `positions`, or for the model's context if that is less.
    pub fn with_capacity(positions: usize) -> Self {
        Self::from(Sequence {
            capacity: positions,
            ..Sequence::default()
        })
    }

    /// The positions held.
    pub fn len(&self) -> usize {
        self.lens().max().unwrap_or(0)
    }

    /// Whether it holds no positions.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Forgets all but the first `len` positions, and keeps the memory.
    ///
    /// The next step fails unless [`can_truncate`](Self::can_truncate) held.
    pub fn truncate(&mut self, len: usize) {
        for sequence in &mut self.sequences {
            sequence.len = sequence.len.min(len);
        }
    }

    /// Whether a text could go on from its first `len` positions. It cannot once a sliding window
    /// has moved past what the next position sees. Starting again from 0 always works.
    pub fn can_truncate(&self, len: usize) -> bool {
        self.sequences.iter().all(|sequence| {
            let mut layers = sequence.layers.values();
            layers.all(|layer| layer.can_continue(len.min(sequence.len)))
        })
    }

    /// For [`decode`](crate::CausalLm::decode): stores a layer's keys and values after the positions
    /// held, and gives what `attention` makes of the queries and of all keys and values so far.
    ///
    /// All are `[batch, heads, positions, width]`. Where the rows of a batch have unequal lengths,
    /// `attention` is called for each. With a `window`, it gets only the keys that some query sees:
    /// each sees its own, and `window - 1` before it.
    pub fn attend(
        &mut self,
        layer: usize,
        window: Option<usize>,
        [queries, keys, values]: [&Tensor; 3],
        attention: impl Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let attend = |sequence: &mut Sequence, [queries, keys, values]: [&Tensor; 3]| {
            let [keys, values] = sequence.append(layer, window, [keys, values])?;
            attention(queries, &keys, &values)
        };
        if let [only] = &mut self.sequences[..] {
            return attend(only, [queries, keys, values]);
        }
        let rows = self.sequences.iter_mut().enumerate().map(|(row, each)| {
            let row = |all: &Tensor| all.narrow(0, row, 1);
            attend(each, [&row(queries)?, &row(keys)?, &row(values)?])
        });
        Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)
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
        if let [only] = &mut self.sequences[..] {
            return only.rotary(rotary, positions, dtype, device);
        }
        let rows = self.sequences.iter_mut();
        let (cos, sin): (Vec<_>, Vec<_>) = rows
            .map(|each| each.rotary(rotary, positions, dtype, device))
            .collect::<Result<_>>()?;
        let for_every_head = |rows: &[Tensor]| Tensor::stack(rows, 0)?.unsqueeze(1);
        Ok((for_every_head(&cos)?, for_every_head(&sin)?))
    }

    /// For [`decode`](crate::CausalLm::decode): the numbers of the next `positions`, as `u32` of
    /// `[batch or 1, positions]`.
    pub fn positions(&self, positions: usize, device: &Device) -> Result<Tensor> {
        let numbers = self.lens().flat_map(|len| len..len + positions);
        let numbers = numbers.map(|number| number as u32).collect();
        Tensor::from_vec(numbers, [self.sequences.len(), positions], device)
    }

    pub(super) fn pass_through(positions: usize) -> Self {
        Self::from(Sequence {
            keeps_nothing: true,
            capacity: positions,
            goal: positions,
            ..Sequence::default()
        })
    }

    /// Lends `caches` to `run` as the rows of one.
    pub(super) fn joined<T>(caches: &mut [&mut Self], run: impl FnOnce(&mut Self) -> T) -> T {
        let sequences = caches.iter_mut().flat_map(|it| it.sequences.drain(..));
        let mut joined = Self {
            sequences: sequences.collect(),
        };
        let result = run(&mut joined);
        for (cache, sequence) in caches.iter_mut().zip(joined.sequences) {
            cache.sequences.push(sequence);
        }
        result
    }

    pub(super) fn lens(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().map(|sequence| sequence.len)
    }

    pub(super) fn rewind(&mut self, lens: &[usize]) {
        for (sequence, &len) in self.sequences.iter_mut().zip(lens) {
            sequence.len = len;
        }
    }

    /// Gets ready for `positions` more, which fit `context`. `replay` feeds ids to an empty cache.
    pub(super) fn prepare(
        &mut self,
        positions: usize,
        context: usize,
        replay: impl Fn(&Tensor, &mut Self) -> Result<()>,
    ) -> Result<()> {
        for sequence in &mut self.sequences {
            let goal = sequence.len + positions;
            let doubles = goal > sequence.capacity && !sequence.layers.is_empty();
            let capacity = sequence.capacity.saturating_mul(1 + usize::from(doubles));
            (sequence.goal, sequence.capacity) = (goal, capacity.clamp(goal, context));
            if let Some(ids) = sequence.ids_to_replay()? {
                let mut fresh = Self::from(Sequence {
                    goal,
                    capacity: sequence.capacity,
                    ..Sequence::default()
                });
                replay(&ids, &mut fresh)?;
                *sequence = fresh.sequences.remove(0);
            }
        }
        Ok(())
    }

    /// Counts the `ids` that every layer has just been given.
    pub(super) fn advance(&mut self, ids: &Tensor) -> Result<()> {
        let is_one = self.sequences.len() == 1;
        for (row, sequence) in self.sequences.iter_mut().enumerate() {
            let len = sequence.len + ids.size(1)?;
            if let Some((index, _)) = sequence.layers.iter().find(|(_, it)| it.end() != len) {
                return Err(mismatch(format!("its layer {index} was left behind")));
            }
            if let Some(history) = &mut sequence.history {
                let own = ids.narrow(0, row, if is_one { ids.size(0)? } else { 1 })?;
                history.ids.split_off(&sequence.len);
                history.ids.insert(sequence.len, own.cast(DType::U32)?);
                history.is_long = sequence.goal > history.threshold;
            }
            sequence.len = len;
        }
        Ok(())
    }
}

impl Sequence {
    fn append(
        &mut self,
        layer: usize,
        window: Option<usize>,
        new: [&Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        if self.keeps_nothing {
            return Ok(new.map(Tensor::clone));
        }
        let held = match self.layers.get_mut(&layer) {
            Some(held) => held,
            None if self.len == 0 => {
                let empty = LayerCache::new(new, window, self.capacity)?;
                self.layers.entry(layer).or_insert(empty)
            }
            None => return Err(mismatch(format!("it has no layer {layer}"))),
        };
        held.append(new, window, self.len, self.capacity)
    }

    fn rotary(
        &mut self,
        rotary: &Rotary,
        positions: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        if let Some(threshold) = rotary.threshold() {
            self.history.get_or_insert_with(|| History {
                threshold,
                is_long: false,
                ids: BTreeMap::new(),
            });
        }
        let len = self.len.saturating_add(positions);
        let rotary = rotary.for_length(self.goal.max(len));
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

    /// Every id held, if their keys have other angles than a text of the goal's length needs.
    fn ids_to_replay(&self) -> Result<Option<Tensor>> {
        let is_stale = |it: &&History| self.len > 0 && it.is_long != (self.goal > it.threshold);
        let Some(history) = self.history.as_ref().filter(is_stale) else {
            return Ok(None);
        };
        // Truncation leaves a run longer than what still counts of it.
        let (mut runs, mut end) = (Vec::new(), self.len);
        for (&start, ids) in history.ids.range(..self.len).rev() {
            runs.push(ids.narrow(1, 0, end - start)?);
            end = start;
        }
        runs.reverse();
        Tensor::cat(&runs, 1).map(Some)
    }
}
