//! What a backend implements, and what it is handed.
//!
//! Implement [`Backend`] for one open device and [`Provider`] to find devices, then call
//! [`register_backend!`](crate::register_backend).

mod buffer;
mod info;
mod link;
mod loan;
mod meter;
mod variant;

pub use buffer::{Buffer, Operand};
pub use info::{DeviceInfo, DeviceKind};
pub use link::{Collective, Interconnect, Link};
pub use loan::{AddressSpace, Loan};
pub use meter::{Counters, Meter, Reservation};
pub use variant::KernelVariant;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::pin::Pin;

use crate::op::{Op, Primitive};
use crate::{CoreError, DType, HostBytes, Result, Spec};

/// What an asynchronous method gives.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// One open device.
///
/// # For implementors
///
/// The interface checks every call first. Shapes and dtypes are valid and supported, no operand or
/// result is empty, and no result is over [`DeviceInfo::max_buffer_bytes`]. The operands of
/// elementwise ops, the batch dims of `Matmul`, the tables of `Rope` and the mask of attention are
/// already broadcast. Others, such as a norm's weight or a bias, keep their own shape.
///
/// - Return one [`Buffer`] for each output spec, holding its elements in row-major order from the
///   start. It may be longer than that.
/// - Never change an input unless [`Operand::reusable`] hands it to you, and leave it whole if you
///   then return an error.
/// - You may run late or asynchronously. A failure must surface, as an error, no later than
///   [`synchronize`](Self::synchronize) or the download of any value that depends on it.
/// - Never panic, and never fall back to the host unseen.
/// - [`Tensor::from_buffer`](crate::Tensor::from_buffer) takes a caller's word for a buffer's
///   length, so `unsafe` code must check [`Layout::end`](crate::Layout::end) against it.
pub trait Backend: Any + Send + Sync {
    /// The device's name and limits. Asked once.
    fn info(&self) -> DeviceInfo;

    /// Whether every primitive works in `dtype`. Asked once for each.
    ///
    /// `F32`, `I32`, `U32` and `Bool` are mandatory. Answer false for a dtype you do not know.
    fn supports_dtype(&self, dtype: DType) -> bool;

    /// Whether you hold `dtype` for storage, though you do not support it. Asked once for each.
    ///
    /// It must then work in `upload`, `download` and the primitives that only move or convert:
    /// `Fill`, `Copy`, `Cast`, `Bitcast`, `WriteSlice` and the values of `Gather`. The interface
    /// refuses it in the others. Composite ops are offered with it, so check dtypes in
    /// [`support`](Self::support). Half weights need `BF16` or `F16`, and packed ones `U8` and `F16`.
    fn stores_dtype(&self, dtype: DType) -> bool {
        let _ = dtype;
        false
    }

    /// Makes a buffer from elements of `dtype`. The bytes may be unaligned.
    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer>;

    /// Gives exactly the bytes of a dense operand.
    fn download(&self, operand: &Operand) -> Result<Vec<u8>>;

    /// Runs a primitive.
    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>>;

    /// Whether, and in which layouts, you take this call.
    ///
    /// The default takes primitives in any layout and declines the rest, which the interface then
    /// decomposes. Decline every op that you do not know.
    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        let _ = inputs;
        match op {
            Op::Primitive(_) => Support::Strided,
            _ => Support::Declined,
        }
    }

    /// Runs a composite op that [`support`](Self::support) took.
    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let _ = (inputs, outputs);
        Err(CoreError::not_implemented(alloc::format!(
            "{} took {} and cannot run it",
            self.info(),
            op.name()
        )))
    }

    /// Waits for all work so far, and reports a failure that no call has reported yet.
    ///
    /// With several pending, report any one. The others may be dropped or kept for the next calls,
    /// one each, but the download of a value that depends on any of them must still fail.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// The meter on which you count memory, launches and compilations. Asked once.
    ///
    /// Without one, each call you run counts as a launch, and memory is not counted.
    fn meter(&self) -> Option<Arc<Meter>> {
        None
    }

    /// The kernel variants that have run or have been dropped, for [`Counters::variants`], which
    /// keeps the first 64. The conformance suite fails a device that has dropped one.
    fn variants(&self) -> Vec<KernelVariant> {
        Vec::new()
    }

    /// Copies a dense operand of another device, if you can without the host.
    fn copy_from(&self, source: &dyn Backend, operand: &Operand) -> Option<Result<Buffer>> {
        let _ = (source, operand);
        None
    }

    /// Your own collectives, or why they are not installed. Without them, data goes through the host.
    fn interconnect(&self) -> Option<Result<Box<dyn Interconnect>>> {
        None
    }

    /// [`download`](Self::download), without blocking. Needed only where a thread cannot block.
    fn download_async<'a>(&'a self, operand: &'a Operand) -> Pending<'a, Result<Vec<u8>>> {
        Box::pin(async move { self.download(operand) })
    }

    /// [`synchronize`](Self::synchronize), without blocking.
    fn synchronize_async(&self) -> Pending<'_, Result<()>> {
        Box::pin(async move { self.synchronize() })
    }

    /// The memory of an operand's whole buffer, once it is written, if other programs can address it.
    fn lend(&self, operand: &Operand) -> Option<Result<Loan>> {
        let _ = operand;
        None
    }

    /// A buffer on another's memory, which you must never write to, and the position in the buffer
    /// of the loan's first element. The loan is not empty, and is aligned for `dtype`.
    fn adopt(&self, loan: Loan, dtype: DType) -> Option<Result<(Buffer, usize)>> {
        let _ = (loan, dtype);
        None
    }
}

/// A backend's answer to "do you take this call?".
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// Yes, in the layouts that the operands have.
    Strided,
    /// Yes, once every operand [is dense](crate::Layout::is_dense). The interface copies those
    /// that are not.
    Dense,
    /// No. A composite op is decomposed; for a primitive this is an error.
    Declined,
}

/// Finds and opens the devices of one backend.
pub trait Provider: Sync {
    /// The name that selects it, in lower case and with no `:`, such as `"cuda"`.
    fn name(&self) -> &str;

    /// Higher is tried first. CUDA has 300, ROCm 250, wgpu 200 and the CPU 100.
    fn priority(&self) -> u32;

    /// Lists the devices, best first, each with its position as its index. With none, the error
    /// says what is missing and how to get it. Must not panic or print.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens a listed device. Called again for an index only if it failed.
    fn open(&self, index: usize) -> Result<Arc<dyn Backend>>;

    /// Does whatever `devices` and `open` would have to wait for, where a thread cannot block. They
    /// report its failure. [`get_device_async`](crate::get_device_async) awaits it each time.
    fn prepare(&self) -> Pending<'_, ()> {
        Box::pin(async {})
    }
}

/// Registers a [`Provider`], given as a constant expression, in every program that links the crate.
///
/// The linker drops a crate that nothing names, so applications write `use your_backend as _;`.
#[macro_export]
macro_rules! register_backend {
    ($provider:expr) => {
        $crate::__private::inventory::submit! { $crate::__private::Linked(&$provider) }
    };
}
