//! A matrix whose rows are split over ranks.
//!
//! Every matrix is split by its outputs, and none by its inputs. No sum is then split, so results
//! are those of one device, and no block of a quantized format is cut.

use std::ops::Range;

use tensorjack::{CoreError, DType, Result, Tensor, Weight};
use tensorjack_autodiff::is_tracked;
use tensorjack_collective::Communicator;

use crate::ParameterValue;

/// Part `index` of `count` nearly equal ones.
pub(crate) fn share(total: usize, index: usize, count: usize) -> Range<usize> {
    total * index / count..total * (index + 1) / count
}

/// Which of a layer's outputs each rank computes. Two ranks may have the same run.
#[derive(Debug, Clone)]
pub(crate) struct Split {
    pub(crate) ranks: Communicator,
    runs: Vec<Vec<Range<usize>>>,
}

impl Split {
    pub(crate) fn new(ranks: &Communicator, runs: impl Fn(usize) -> Vec<Range<usize>>) -> Self {
        Self {
            ranks: ranks.clone(),
            runs: (0..ranks.size()).map(runs).collect(),
        }
    }

    pub(crate) fn even(ranks: &Communicator, total: usize) -> Self {
        Self::new(ranks, |rank| vec![share(total, rank, ranks.size())])
    }

    pub(crate) fn own(&self) -> &[Range<usize>] {
        &self.runs[self.ranks.rank()]
    }

    pub(crate) fn leaves_one_idle(&self) -> bool {
        self.runs.iter().flatten().any(Range::is_empty)
    }

    /// This rank's part of the last dim.
    pub(crate) fn pick(&self, whole: &Tensor) -> Result<Tensor> {
        let parts = self
            .own()
            .iter()
            .map(|run| whole.narrow(-1, run.start, run.len()));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, -1)
    }

    /// Puts the last dim together from every rank's part.
    pub(crate) fn gather(&self, own: &Tensor) -> Result<Tensor> {
        check_untracked(own)?;
        let widths = self
            .runs
            .iter()
            .map(|runs| runs.iter().map(Range::len).sum());
        let mut padding = vec![[0, 0]; own.rank()];
        padding[own.rank() - 1][1] = widths.max().unwrap_or(0_usize) - own.size(-1)?;
        let all = match padding[own.rank() - 1] {
            [0, 0] => self.ranks.all_gather(own)?,
            _ => self.ranks.all_gather(&own.pad(padding, 0)?)?,
        };
        let mut parts = std::collections::BTreeMap::new();
        for (rank, runs) in self.runs.iter().enumerate() {
            let (theirs, mut offset) = (all.narrow(0, rank, 1)?.squeeze(0)?, 0);
            for run in runs {
                parts.insert(run.start, theirs.narrow(-1, offset, run.len())?);
                offset += run.len();
            }
        }
        Tensor::cat(&Vec::from_iter(parts.into_values()), -1)
    }
}

fn check_untracked(x: &Tensor) -> Result<()> {
    match is_tracked(x) {
        true => Err(CoreError::not_implemented(
            "training a model whose matrices are split over ranks",
        )),
        false => Ok(()),
    }
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) own: ParameterValue,
    /// For a stack of experts, that of each one.
    pub(crate) split: Split,
    pub(crate) shape: [usize; 2],
}

impl Shard {
    /// This rank's outputs.
    pub(crate) fn project_own(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let bias = bias.map(|it| self.split.pick(it)).transpose()?;
        self.own.project(x, bias.as_ref())
    }
}

impl Weight for Shard {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.split.gather(&self.project_own(x, bias)?)
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        // An id out of range stays so on the first rank or the last, where it is an error.
        let (Range { start, end }, mut near) = (self.split.own()[0].clone(), ids.clone());
        if start > 0 {
            near = near.clamp_min(start)?;
        }
        if end < self.shape[0] {
            near = near.clamp_max(end - 1)?;
        }
        let vectors = self.own.weight().look_up(&near.sub(start)?, dtype)?;
        self.split
            .ranks
            .all_reduce(&vectors.masked_fill(&near.ne(ids)?.unsqueeze(-1)?, 0)?)
    }
}
