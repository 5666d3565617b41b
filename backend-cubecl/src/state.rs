//! What a backend holds, and how a kernel's result becomes its buffer.

use std::sync::Arc;

use tensorjack::backend::{Buffer, DeviceInfo, Operand};
use tensorjack::{Result, Spec};

use crate::device::Gpu;
use crate::fusion::{self, Function, Node, PendingNodes, View};
use crate::kernels::Producer;

pub(crate) struct GpuBackend {
    pub(crate) gpu: Gpu,
    pub(crate) info: DeviceInfo,
    pub(crate) has_f64: bool,
    /// `None` when fusion is off.
    pub(crate) pending: Option<PendingNodes>,
    pub(crate) peers: Option<Arc<dyn crate::Peers>>,
}

impl GpuBackend {
    /// The buffer for a result that waits, and that may go on waiting if fusion is on.
    pub(crate) fn hand_over(&self, node: Arc<Node>) -> Result<Buffer> {
        match &self.pending {
            _ if node.is_oversize() => Ok(Buffer::new(node)),
            Some(pending) => Ok(pending.add(&self.gpu, node)),
            None => node.memory(&self.gpu).map(|_| Buffer::new(node)),
        }
    }

    /// The buffer for the results of what `make` builds from `inputs`.
    pub(crate) fn produce<P: Into<Producer>>(
        &self,
        inputs: &[Operand],
        make: impl FnOnce(&[View]) -> Result<P>,
    ) -> Result<Vec<Buffer>> {
        let views = View::all(&self.gpu, inputs)?;
        let node = Node::queued(&self.gpu, make(&views)?.into(), &views)?;
        Ok(vec![self.hand_over(node)?])
    }

    /// The buffer for the results of `function`, which may take a `constant`.
    pub(crate) fn defer(
        &self,
        function: (Function, u64),
        inputs: &[Operand],
        output: &Spec,
    ) -> Result<Vec<Buffer>> {
        let node = fusion::defer(
            &self.gpu,
            function,
            View::all(&self.gpu, inputs)?,
            output.numel(),
            output.dtype(),
        )?;
        Ok(vec![self.hand_over(node)?])
    }
}
