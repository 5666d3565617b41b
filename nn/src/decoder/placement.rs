//! Where a decoder's layers lie, and how a pass goes through them.

use std::ops::Range;
use std::thread;

use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_collective::Communicator;

use super::Decoder;
use super::layer::DecoderLayer;
use crate::builder::Holding;
use crate::placed::InFile;
use crate::warning::warning;
use crate::{Builder, KvCache, Module};

/// Where [`Decoder::load_placed`] puts a model. Results and observations are the same with each.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Placement {
    /// All of it is on the device.
    #[default]
    Resident,
    /// Matrices stay in the file, and visit the device a layer at a time while the next one loads.
    ///
    /// If two layers would take over half of the device's [memory limit](Device::set_memory_limit),
    /// each matrix visits by itself, a run of rows at a time.
    Layerwise,
    /// The layers are split over the device and then these others, in proportion to their memory.
    Pipeline(Vec<Device>),
    /// The layers are split so over the devices of ranks. Each rank makes the same calls and gets the
    /// same logits. A capture sees only its own rank's layers.
    PipelineOverRanks(Communicator),
    /// The heads, the hidden units and the vocabulary are split over ranks, which read only their
    /// share. Each rank makes the same calls and gets the same logits. It cannot be trained.
    Tensor(Communicator),
}

/// A placement, worked out for one model.
#[derive(Debug, Default)]
pub(super) struct Plan {
    placement: Placement,
    /// The layers of each device or rank of a pipeline.
    stages: Vec<Range<usize>>,
}

impl Plan {
    pub(super) fn new(placement: &Placement, layers: usize, device: &Device) -> Result<Self> {
        let memories = match placement {
            Placement::Pipeline(others) => [device].into_iter().chain(others).map(memory).collect(),
            Placement::PipelineOverRanks(ranks) => {
                let all = ranks.all_gather_bytes(&memory(device).to_le_bytes())?;
                all.into_iter()
                    .map(|it| u64::from_le_bytes(it.try_into().unwrap_or_default()))
                    .collect()
            }
            _ => Vec::new(),
        };
        Ok(Self {
            placement: placement.clone(),
            stages: stages(layers, &memories),
        })
    }

    /// The builder of a layer, or else of the embedding and the output matrix.
    pub(super) fn builder(&self, root: &Builder, layer: Option<usize>) -> Builder {
        let stage = layer.map_or(0, |it| self.stage_of(it));
        let holding = match &self.placement {
            Placement::Layerwise => Holding::InFile,
            // What is never used is never read.
            Placement::PipelineOverRanks(ranks) if ranks.rank() != stage => Holding::InFile,
            Placement::Tensor(ranks) => Holding::Shard(ranks.clone(), None),
            _ => Holding::Whole,
        };
        root.placed(self.device_of(stage).unwrap_or(root.device()), holding)
    }

    fn stage_of(&self, layer: usize) -> usize {
        self.stages.partition_point(|it| it.end <= layer)
    }

    fn device_of(&self, stage: usize) -> Option<&Device> {
        match &self.placement {
            Placement::Pipeline(others) => others.get(stage.checked_sub(1)?),
            _ => None,
        }
    }

    /// Those of a pipeline.
    pub(super) fn ranks(&self) -> Option<&Communicator> {
        match &self.placement {
            Placement::PipelineOverRanks(ranks) => Some(ranks),
            _ => None,
        }
    }
}

fn memory(device: &Device) -> u64 {
    let known = device
        .memory_limit()
        .map(|it| it as u64)
        .or(device.info().memory_bytes());
    known.unwrap_or_else(|| {
        let assumed = device.info().max_buffer_bytes().min(8 << 30);
        warning!("{device} does not tell its memory, so it counts as {} MiB; set a memory limit to say otherwise", assumed >> 20);
        assumed
    })
}

/// Each gets a layer if there are enough. The rest go one by one where they leave the most room.
fn stages(layers: usize, memories: &[u64]) -> Vec<Range<usize>> {
    let mut counts = vec![0_usize; memories.len()];
    for _ in 0..layers {
        let load = |stage: usize| match counts[stage] {
            0 => 0.0,
            count => (count + 1) as f64 / memories[stage] as f64,
        };
        if let Some(stage) = (0..counts.len()).min_by(|&a, &b| load(a).total_cmp(&load(b))) {
            counts[stage] += 1;
        }
    }
    let runs = counts.into_iter().scan(0, |end, count| {
        *end += count;
        Some(*end - count..*end)
    });
    runs.collect()
}

impl Decoder {
    /// From ids to the last layer's output, on the model's device.
    pub(super) fn run_layers(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let all = 0..self.layers.len();
        match &self.plan.placement {
            Placement::Resident => self.run_range(all, self.embed(ids, cache)?, cache),
            Placement::Layerwise => self.run_layerwise(self.embed(ids, cache)?, cache),
            Placement::Pipeline(_) => {
                let mut x = self.embed(ids, cache)?;
                for (stage, layers) in self.plan.stages.iter().enumerate() {
                    let device = self.plan.device_of(stage).unwrap_or(self.device());
                    x = self.run_range(layers.clone(), x.to_device(device)?, cache)?;
                }
                x.to_device(self.device())
            }
            Placement::PipelineOverRanks(ranks) => self.run_stage(ranks, ids, cache),
            // Ranks that sampled differently must not mix their halves of two texts.
            Placement::Tensor(ranks) => {
                self.run_range(all, self.embed(&ranks.broadcast(ids, 0)?, cache)?, cache)
            }
        }
    }

    fn run_stage(&self, ranks: &Communicator, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let (rank, last, [batch, positions]) = (ranks.rank(), ranks.size() - 1, ids.sizes()?);
        // The device of the ids carries their capture.
        let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, ids.device());
        let x = match rank {
            0 => self.embed(ids, cache)?,
            _ => ranks.receive(
                &zeros(&[batch, positions, self.config.hidden_size], self.dtype)?,
                rank - 1,
            )?,
        };
        let own = self.plan.stages[rank].clone();
        let x = self.run_range(own.clone(), x, cache)?;
        if tensorjack_autodiff::is_tracked(&x) {
            return Err(CoreError::not_implemented("training a pipeline over ranks"));
        }
        // A window limits how far a cache can go back, and every rank must find the same.
        if let Some(layer) =
            (0..self.layers.len()).find(|it| self.config.sliding[*it] && !own.contains(it))
        {
            let blank = zeros(&[batch, 1, positions, 1], DType::F32)?;
            cache.attend(layer, self.config.window, [&blank; 3], |queries, _, _| {
                Ok(queries.clone())
            })?;
        }
        if rank < last {
            ranks.send(&x, rank + 1)?;
        }
        ranks.broadcast(&x, last)
    }

    fn run_layerwise(&self, mut x: Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let matrices = Vec::from_iter(self.layers.iter().map(matrices));
        let largest = matrices
            .iter()
            .map(|layer| layer.iter().map(|it| it.bytes()).sum())
            .max()
            .unwrap_or(0_usize);
        let loads_ahead = self
            .device()
            .memory_limit()
            .is_none_or(|limit| 2 * largest <= limit / 2);
        let hold = |layer: usize| {
            let wanted = matrices.get(layer).filter(|_| loads_ahead);
            wanted.into_iter().flatten().try_for_each(|it| it.hold())
        };
        let mut run = || {
            hold(0)?;
            for (layer, own) in matrices.iter().enumerate() {
                x = thread::scope(|scope| {
                    let next = thread::Builder::new().spawn_scoped(scope, || hold(layer + 1))?;
                    let output = self.run_range(layer..layer + 1, x.clone(), cache)?;
                    // A device that runs late would hold every layer at once.
                    self.device().synchronize()?;
                    own.iter().for_each(|it| it.release());
                    next.join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                        .map(|()| output)
                })?;
            }
            Ok(x.clone())
        };
        run().inspect_err(|_| matrices.iter().flatten().for_each(|it| it.release()))
    }
}

fn matrices(layer: &DecoderLayer) -> Vec<&InFile> {
    layer
        .parameters()
        .into_iter()
        .filter_map(|it| it.value().in_file())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::stages;

    #[test]
    fn stages_follow_memory_and_leave_none_out() {
        assert_eq!(stages(32, &[24, 8, 32]), [0..12, 12..16, 16..32]);
        assert_eq!(stages(5, &[1, 1000]), [0..1, 1..5]);
        assert_eq!(stages(2, &[1, 1, 1]), [0..1, 1..2, 2..2]);
    }
}
