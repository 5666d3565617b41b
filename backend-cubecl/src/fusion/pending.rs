//! The nodes that still wait, which `synchronize` has to compute.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tensorjack::Result;
use tensorjack::backend::Buffer;

use super::{Node, State};
use crate::device::{Gpu, lock};

/// Producers hold on to large operands and leave the device idle, so few may wait. Attention's
/// three projections must.
const MAX_QUEUED: usize = 4;

#[derive(Default)]
pub(crate) struct PendingNodes {
    nodes: Mutex<Vec<Weak<Node>>>,
    /// The producers among them, oldest first.
    queued: Mutex<VecDeque<Weak<Node>>>,
}

fn is_due(node: &Weak<Node>) -> bool {
    node.upgrade().is_some_and(|node| {
        !(node.was_inlined.load(Relaxed) || matches!(node.state(), State::Stored(_)))
    })
}

impl PendingNodes {
    pub(crate) fn add(&self, gpu: &Gpu, node: Arc<Node>) -> Buffer {
        if matches!(node.state(), State::Queued(_))
            && let Some(oldest) = self.queue(&node)
        {
            // If this fails the node goes on waiting, and the error meets whoever needs it.
            let _ = oldest.memory(gpu);
        }
        let mut nodes = lock(&self.nodes);
        if nodes.len() == nodes.capacity() {
            nodes.retain(is_due);
            let room = nodes.len().max(256);
            nodes.reserve(room);
        }
        nodes.push(Arc::downgrade(&node));
        Buffer::new(node)
    }

    /// Gives the producer that has waited too long, if any.
    fn queue(&self, node: &Arc<Node>) -> Option<Arc<Node>> {
        let mut queued = lock(&self.queued);
        queued.retain(is_due);
        queued.push_back(Arc::downgrade(node));
        let is_full = queued.len() > MAX_QUEUED;
        queued.pop_front_if(|_| is_full)?.upgrade()
    }

    /// Goes from newest to oldest, so that a chain runs as one kernel and its links need none.
    pub(crate) fn run(&self, gpu: &Gpu) -> Result<()> {
        let nodes = std::mem::take(&mut *lock(&self.nodes));
        let due = nodes.iter().rev().filter(|node| is_due(node));
        let failures: Vec<_> = due
            .filter_map(|node| node.upgrade()?.memory(gpu).err())
            .collect();
        failures.into_iter().next().map_or(Ok(()), Err)
    }
}
