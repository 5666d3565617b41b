//! Moving data between devices of one runtime, by that runtime's own means.

use std::any::Any;
use std::sync::Arc;

use cubecl::server::Handle;
use tensorjack::backend::{AddressSpace, Buffer, Collective, Interconnect, Link, Operand};
use tensorjack::{Result, Spec};

use crate::call::Call;
use crate::device::{Gpu, PendingChecks};
use crate::fusion::{Node, View};
use crate::state::GpuBackend;

/// One device's ways to the others and to other libraries, for [`GpuBuilder::with_peers`](crate::GpuBuilder::with_peers).
///
/// All work goes on the device's one stream, after what has been launched.
pub trait Peers: Any + Send + Sync {
    /// Starts to copy `bytes` from a buffer of `source`, which is of this type and idle.
    fn copy(&self, source: &dyn Peers, from: Handle, to: Handle, bytes: usize) -> Result<()>;

    /// Where its addresses mean something.
    fn address_space(&self) -> AddressSpace;

    /// That of a buffer's first byte.
    fn address(&self, buffer: &Handle) -> Result<usize>;

    /// A buffer on memory that the runtime did not allocate, and will not free.
    ///
    /// # Safety
    ///
    /// `bytes` from `address` must be readable for as long as the buffer is used.
    unsafe fn handle(&self, address: usize, bytes: usize) -> Handle;

    /// Waits for all work on the device, other libraries' too.
    fn wait_for_every_stream(&self) -> Result<()>;

    /// Fails if the library for collectives is missing.
    fn check_collectives(&self) -> Result<()>;

    /// As [`Interconnect::new_id`].
    fn new_id(&self) -> Result<Vec<u8>>;

    /// As [`Interconnect::join`].
    fn join(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Channel>>;
}

/// A [`Link`] on CubeCL's buffers.
pub trait Channel: Send + Sync {
    /// Starts `collective`. `spec` is that of `input`. A send has no use for `output`.
    fn run(&self, collective: Collective, spec: &Spec, input: Handle, output: Handle)
    -> Result<()>;

    /// As [`Link::abort`].
    fn abort(&self);
}

impl GpuBackend {
    pub(crate) fn copy_from_peer(
        &self,
        source: &Self,
        operand: &Operand,
    ) -> Option<Result<Buffer>> {
        let (own, other) = (self.peers.as_deref()?, source.peers.as_deref()?);
        let copy = || {
            let node = View::new(&source.gpu, operand)?.node;
            let (from, to) = (
                node.memory(&source.gpu)?,
                self.gpu.empty(operand.shape(), operand.dtype())?,
            );
            // One element's read waits for the source, and reports a bad index that has spoiled it.
            source
                .gpu
                .download(&from, operand.dtype().size(), &node.checks)?;
            own.copy(other, from.handle(), to.memory.handle(), to.memory.bytes())?;
            // The source may reuse its buffer once this returns.
            self.gpu.client.wait()?;
            Ok(Buffer::new(Node::stored(
                to.memory,
                PendingChecks::default(),
            )))
        };
        ((own as &dyn Any).type_id() == (other as &dyn Any).type_id()).then(copy)
    }

    pub(crate) fn own_interconnect(&self) -> Option<Result<Box<dyn Interconnect>>> {
        let (gpu, own) = (self.gpu.clone(), self.peers.clone()?);
        Some(
            own.check_collectives()
                .map(|()| Box::new(OnGpu { gpu, own }) as _),
        )
    }
}

struct OnGpu<T> {
    gpu: Gpu,
    own: T,
}

impl Interconnect for OnGpu<Arc<dyn Peers>> {
    fn new_id(&self) -> Result<Vec<u8>> {
        self.own.new_id()
    }

    fn join(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Link>> {
        Ok(Box::new(OnGpu {
            gpu: self.gpu.clone(),
            own: self.own.join(id, rank, size)?,
        }))
    }
}

impl Link for OnGpu<Box<dyn Channel>> {
    fn run(&self, collective: Collective, input: &Operand, output: &Spec) -> Result<Buffer> {
        let call = Call::new(&self.gpu, std::slice::from_ref(input))?;
        let result = match collective {
            Collective::Send(_) => call.arrays[0].clone(),
            _ => self.gpu.empty(output.shape(), output.dtype())?,
        };
        self.own.run(
            collective,
            &Spec::new(input.shape(), input.dtype()),
            call.arrays[0].memory.handle(),
            result.memory.handle(),
        )?;
        Ok(call.results([result]).swap_remove(0))
    }

    fn abort(&self) {
        self.own.abort();
    }
}
