//! Memory that is shared with another library, which works on streams of its own.
//!
//! The whole device is waited for when memory changes hands, either way, and when it is given back.

use std::sync::Arc;

use tensorjack::backend::{Buffer, Loan, Operand};
use tensorjack::{CoreError, DType, Result};

use crate::Peers;
use crate::device::{Gpu, PendingChecks};
use crate::fusion::{Node, View};

/// Keeps memory until the work that may read it is done.
struct UntilIdle<T> {
    peers: Arc<dyn Peers>,
    _held: T,
}

impl<T> Drop for UntilIdle<T> {
    fn drop(&mut self) {
        // It fails only on a device that has stopped.
        let _ = self.peers.wait_for_every_stream();
    }
}

pub(crate) fn lend(gpu: &Gpu, peers: Arc<dyn Peers>, operand: &Operand) -> Result<Loan> {
    let node = View::new(gpu, operand)?.node;
    let memory = node.memory(gpu)?;
    // One element's read waits for the rest, and reports a bad index that has spoiled them.
    gpu.download(&memory, operand.dtype().size(), &node.checks)?;
    let (space, start, bytes) = (
        peers.address_space(),
        peers.address(&memory.handle())?,
        memory.bytes(),
    );
    let owner = UntilIdle {
        peers,
        _held: memory,
    };
    // SAFETY: the owner keeps the memory, and nothing writes to memory that has two holders.
    Ok(unsafe { Loan::new(space, std::ptr::without_provenance(start), bytes, owner) })
}

pub(crate) fn adopt(
    gpu: &Gpu,
    peers: Arc<dyn Peers>,
    loan: Loan,
    dtype: DType,
) -> Result<(Buffer, usize)> {
    let space = peers.address_space();
    if loan.space() != space {
        let message = format!("a device in {space:?} cannot read {loan:?}");
        return Err(CoreError::invalid_argument("from_loan", message));
    }
    // Kernels load aligned vectors, so they reach to either end of the driver's blocks of allocation.
    let (start, block) = (
        loan.start().addr(),
        gpu.properties.memory.alignment as usize,
    );
    let (first, count) = (start % block / dtype.size(), loan.bytes() / dtype.size());
    let bytes = gpu.bytes_for(first + count, dtype)?;
    peers.wait_for_every_stream()?;
    // SAFETY: those blocks hold the loan, which lives as long as the handle is used.
    let handle = unsafe { peers.handle(start - start % block, bytes.next_multiple_of(block)) };
    let memory = gpu.borrowed(handle, bytes, UntilIdle { peers, _held: loan })?;
    Ok((
        Buffer::new(Node::stored(memory, PendingChecks::default())),
        first,
    ))
}
