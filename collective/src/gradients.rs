//! The collectives, each with its adjoint.

use tensorjack::backend::Collective::{self, *};
use tensorjack::{Result, Tensor};
use tensorjack_autodiff::custom_backward;

use crate::Communicator;
use crate::communicator::name;

/// Gradients are those of the sum of every rank's loss. The backward pass of a collective is one
/// too, so each rank's loss must reach the call.
impl Communicator {
    /// The sum over the ranks, with the same bits on each. Half types are summed in `f32`.
    pub fn all_reduce(&self, x: &Tensor) -> Result<Tensor> {
        self.tracked(AllReduce, x, |ranks, gradient| {
            ranks.run(AllReduce, gradient)
        })
    }

    /// The tensors of all ranks, as `[ranks, ...]`.
    pub fn all_gather(&self, x: &Tensor) -> Result<Tensor> {
        self.tracked(AllGather, x, |ranks, gradient| {
            ranks.run(ReduceScatter, gradient)
        })
    }

    /// This rank's row of the sum of `[ranks, ...]`.
    pub fn reduce_scatter(&self, x: &Tensor) -> Result<Tensor> {
        self.tracked(ReduceScatter, x, |ranks, gradient| {
            ranks.run(AllGather, gradient)
        })
    }

    /// The tensor of `root`. The others give any values of its shape and dtype.
    pub fn broadcast(&self, x: &Tensor, root: usize) -> Result<Tensor> {
        self.tracked(Broadcast(root), x, move |ranks, gradient| {
            let sum = ranks.run(AllReduce, gradient)?;
            if ranks.rank() == root {
                Ok(sum)
            } else {
                sum.full_like(0)
            }
        })
    }

    /// Waits until rank `to` receives `x`, and gives `x` back. For the receiver's gradient to
    /// return, let the result reach the loss, if only times zero.
    pub fn send(&self, x: &Tensor, to: usize) -> Result<Tensor> {
        self.tracked(Send(to), x, move |ranks, gradient| {
            gradient.add(&ranks.run(Receive(to), gradient)?)
        })
    }

    /// What rank `from` sends, which must have the shape and dtype of `like`, on its device. To send
    /// a gradient back, ask for that of a tracked `like`, which is zero.
    pub fn receive(&self, like: &Tensor, from: usize) -> Result<Tensor> {
        self.tracked(Receive(from), like, move |ranks, gradient| {
            ranks.run(Send(from), gradient)?.full_like(0)
        })
    }

    fn tracked(
        &self,
        collective: Collective,
        x: &Tensor,
        adjoint: impl Fn(&Self, &Tensor) -> Result<Tensor> + std::marker::Send + Sync + 'static,
    ) -> Result<Tensor> {
        let ranks = self.clone();
        let backward = move |gradients: &[Tensor]| Ok(vec![Some(adjoint(&ranks, &gradients[0])?)]);
        let forward = |inputs: &[Tensor]| Ok((vec![self.run(collective, &inputs[0])?], backward));
        Ok(custom_backward(&name(collective), &[x], forward)?.swap_remove(0))
    }
}
