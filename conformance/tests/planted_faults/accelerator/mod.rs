//! A simulated accelerator, which is correct unless one of its planted bugs is switched on.

mod attention;
mod backend;
mod bug;
mod conv;
mod copy;
mod element;
mod elementwise;
mod gemm;
mod index;
mod kernel;
mod loss;
mod memory;
mod pipeline;
mod queue;
mod random;
mod reduce;
mod replay;
mod rowwise;
mod scheduler;
mod transfer;

pub use bug::Bug;

/// Opens a fresh device, with at most one bug.
pub fn device(bug: Option<Bug>) -> tensorjack::Device {
    tensorjack::Device::new(std::sync::Arc::new(backend::Accelerator::new(bug)))
}
