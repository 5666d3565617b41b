//! The operands of a kernel that runs at once, and the pending index checks that its results inherit.

use std::borrow::Cow;

use tensorjack::Result;
use tensorjack::backend::{Buffer, Operand};

use crate::device::{Array, Gpu, IndexFlag, PendingChecks};
use crate::fusion::{Node, View, checks_of};

pub(crate) struct Call<'a> {
    gpu: &'a Gpu,
    pub(crate) arrays: Vec<Array>,
    checks: PendingChecks,
}

impl<'a> Call<'a> {
    /// Computes whichever operands are still waiting.
    pub(crate) fn new(gpu: &'a Gpu, operands: &[Operand]) -> Result<Self> {
        let views = View::all(gpu, operands)?;
        let arrays = views
            .iter()
            .map(|view| view.array(gpu))
            .collect::<Result<_>>()?;
        Ok(Self {
            gpu,
            arrays,
            checks: checks_of(&views),
        })
    }

    pub(crate) fn results(&self, arrays: impl IntoIterator<Item = Array>) -> Vec<Buffer> {
        arrays
            .into_iter()
            .map(|array| Buffer::new(Node::stored(array.memory, self.checks.clone())))
            .collect()
    }

    /// Runs a kernel for `op` whose indices address `dim` of the first operand.
    pub(crate) fn indexing(
        &self,
        op: Cow<'static, str>,
        dim: usize,
        launch: impl FnOnce(IndexFlag<'_>) -> Result<Array>,
    ) -> Result<Vec<Buffer>> {
        let (result, check) = self
            .gpu
            .checking_indices(op, self.arrays[0].shape()[dim], launch)?;
        Ok(vec![Buffer::new(Node::stored(
            result.memory,
            PendingChecks::of([&self.checks, &check]),
        ))])
    }
}
