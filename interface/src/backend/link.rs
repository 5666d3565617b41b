//! A backend's own collectives. `tensorjack-collective` is what calls them.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::{Buffer, Operand};
use crate::{Result, Spec};

/// What the ranks of a group do together. Each gives a tensor of the same shape and dtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Each gets the sum.
    AllReduce,
    /// Each gets all the tensors, stacked in a new first dim.
    AllGather,
    /// Rank `r` gets row `r` of the sum, whose first dim has a row for each rank.
    ReduceScatter,
    /// Each gets the tensor of this rank.
    Broadcast(usize),
    /// Only with this rank, which receives. The sender gets its own tensor.
    Send(usize),
    /// Only with this rank, which sends. The values of the receiver's tensor are not used.
    Receive(usize),
}

/// A library, such as NCCL, that moves data among a backend's devices.
pub trait Interconnect {
    /// A name for a new group, which one rank makes and gives to the others.
    fn new_id(&self) -> Result<Vec<u8>>;

    /// Waits for all `size` ranks, each on a device of its own.
    fn join(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Link>>;
}

/// One device's place in a group.
///
/// The ranks have agreed on each call. Operands are dense and not empty, and no sum is of `bool`
/// or of a half type.
pub trait Link: Send + Sync {
    /// Starts `collective` after the device's work so far, and gives the result's buffer.
    fn run(&self, collective: Collective, input: &Operand, output: &Spec) -> Result<Buffer>;

    /// Ends the calls that the device is waiting in, because a rank has failed. Any thread may call it.
    fn abort(&self);
}
