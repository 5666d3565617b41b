//! Work that goes on a GPU's stream from outside CubeCL.

use std::any::Any;
use std::sync::Arc;

use cubecl::prelude::ComputeClient;
use cubecl::server::Handle;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdeviceptr, CUstream, cuMemcpyPeerAsync};
use tensorjack::backend::AddressSpace;
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::{Channel, Peers, cubecl};

use crate::cublas::Cublas;
use crate::nccl;
use crate::runtime::CudaRuntime;

#[derive(Clone)]
pub(crate) struct Stream {
    pub(crate) client: ComputeClient<CudaRuntime>,
    pub(crate) context: Arc<CudaContext>,
    pub(crate) raw: CUstream,
    pub(crate) cublas: Cublas,
}

// SAFETY: the driver lets any thread use a stream, and it is never destroyed.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

pub(crate) fn failure(error: impl ToString) -> CoreError {
    CoreError::kernel(error.to_string())
}

impl Stream {
    /// The server answers in turn, so every earlier launch is then on the stream.
    pub(crate) fn pointer(&self, buffer: &Handle) -> Result<CUdeviceptr> {
        Ok(*self
            .client
            .get_resource(buffer.clone())
            .map_err(failure)?
            .resource())
    }

    pub(crate) fn enter(&self) -> Result<()> {
        self.context.bind_to_thread().map_err(failure)
    }
}

impl Peers for Stream {
    fn copy(&self, source: &dyn Peers, from: Handle, to: Handle, bytes: usize) -> Result<()> {
        let source: &Self = (source as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| failure("the source is not a CUDA device"))?;
        let (from, to) = (source.pointer(&from)?, self.pointer(&to)?);
        self.enter()?;
        // SAFETY: the backend holds both buffers, of at least `bytes`, until it has waited for the stream.
        let status = unsafe {
            cuMemcpyPeerAsync(
                to,
                self.context.cu_ctx(),
                from,
                source.context.cu_ctx(),
                bytes,
                self.raw,
            )
        };
        status.result().map_err(failure)
    }

    fn address_space(&self) -> AddressSpace {
        AddressSpace::Cuda(self.context.ordinal())
    }

    fn address(&self, buffer: &Handle) -> Result<usize> {
        Ok(self.pointer(buffer)? as usize)
    }

    unsafe fn handle(&self, address: usize, bytes: usize) -> Handle {
        crate::server::foreign_handle(address as CUdeviceptr, bytes)
    }

    fn wait_for_every_stream(&self) -> Result<()> {
        // Launches may still be on their way to ours.
        self.client.flush().map_err(failure)?;
        self.context.synchronize().map_err(failure)
    }

    fn check_collectives(&self) -> Result<()> {
        nccl::library().map(drop)
    }

    fn new_id(&self) -> Result<Vec<u8>> {
        nccl::new_id()
    }

    fn join(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Channel>> {
        Ok(Box::new(nccl::Member::join(self.clone(), id, rank, size)?))
    }
}
