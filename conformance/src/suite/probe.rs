//! The device as the suite drives it, noting which kernels each case runs.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{Op, Primitive, TransformerOp};
use tensorjack::{CoreError, Device, Result, Spec};

use crate::case::wrapper::{Hook, Launch, wrap};
use crate::host;

/// Every device must hold a tensor of this size.
pub(super) const LEAST_BUFFER_BYTES: u64 = 1 << 24;

pub(super) struct Probe {
    pub device: Device,
    trace: Arc<Trace>,
}

#[derive(Default)]
struct Trace {
    kernels: Mutex<BTreeSet<String>>,
    /// Whether the case may need more memory than there is.
    vast: AtomicBool,
}

impl Probe {
    pub fn new(device: &Device) -> Self {
        let trace = Arc::new(Trace::default());
        Self {
            device: wrap(device, trace.clone()),
            trace,
        }
    }

    /// Starts a case. A `vast` one is refused what the host has no room for, and is excused for it.
    pub fn start(&self, vast: bool) {
        self.trace.kernels().clear();
        self.trace.vast.store(vast, Relaxed);
    }

    /// The primitives and native ops that have run since the start.
    pub fn kernels(&self) -> Vec<String> {
        self.trace.kernels().iter().cloned().collect()
    }

    /// Forgets all but these kernels.
    pub fn restore(&self, kernels: Vec<String>) {
        *self.trace.kernels() = kernels.into_iter().collect();
    }

    /// Whether `error` says only that a tensor is larger than the device has to hold.
    pub fn is_over_limit(&self, error: &CoreError) -> bool {
        let limit = self.device.info().max_buffer_bytes();
        match *error {
            CoreError::BufferTooLarge { requested, .. } => {
                requested > limit.max(LEAST_BUFFER_BYTES)
            }
            CoreError::OutOfMemory { .. } => self.trace.vast.load(Relaxed),
            _ => false,
        }
    }
}

impl Trace {
    fn kernels(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Hook for Trace {
    fn launch(&self, launch: &Launch<'_>, inputs: &mut [Operand]) -> Result<Vec<Buffer>> {
        self.kernels().insert(kernel_name(launch.op));
        let bytes = room_for(launch.op, inputs, launch.outputs);
        if self.vast.load(Relaxed) && bytes >= host::LARGE_BYTES {
            // Memory is taken only as queued kernels write to it.
            launch.backend.synchronize()?;
            host::check_room(bytes)?;
        }
        // The interface refuses the dtypes that a backend disclaims, so this one was claimed.
        launch.run(inputs).map_err(|error| match error {
            CoreError::Unsupported { dtype, .. } if launch.backend.stores_dtype(dtype) => {
                CoreError::kernel(format!("{error}, which claims to store it"))
            }
            error => error,
        })
    }
}

/// The bytes to find room for, and as many again. A sort's keys and positions may take several times
/// its results, and a kernel for products or images may widen its half tensors whole.
fn room_for(op: &Op, inputs: &[Operand], outputs: &[Spec]) -> usize {
    let total = |specs: &mut dyn Iterator<Item = Spec>| {
        specs.fold(0, |total: usize, spec| {
            total.saturating_add(spec.byte_len())
        })
    };
    let results = || outputs.iter().cloned();
    match (op, outputs) {
        (Op::Primitive(Primitive::Sort { .. }), [values, ..]) => values.numel().saturating_mul(16),
        (
            Op::Primitive(Primitive::Matmul { .. })
            | Op::Transformer(TransformerOp::Attention { .. })
            | Op::Product(_)
            | Op::Quantized(_)
            | Op::Vision(_)
            | Op::Backward(_),
            _,
        ) => {
            let all = inputs
                .iter()
                .map(|x| Spec::new(x.shape(), x.dtype()))
                .chain(results());
            total(&mut all.filter(|spec| spec.dtype().is_half()).chain(results()))
        }
        _ => total(&mut results()),
    }
}

/// A primitive as a backend's `match` spells it, or the name of another op.
fn kernel_name(op: &Op) -> String {
    match op {
        Op::Primitive(Primitive::Reduce { op, .. }) => format!("Reduce({op:?})"),
        Op::Primitive(Primitive::Scatter { mode, .. }) => format!("Scatter({mode:?})"),
        Op::Primitive(primitive) => {
            let mut name = format!("{primitive:?}");
            name.truncate(name.find(' ').unwrap_or(name.len()));
            name
        }
        Op::Quantized(_) => format!("packed {}", op.name()),
        _ => op.name().into(),
    }
}

#[cfg(test)]
mod tests {
    use tensorjack::{DType, Layout};

    use super::*;

    #[test]
    fn attention_in_a_half_type_is_given_room_to_widen() {
        let (causal, scale, shape) = (false, 1.0, [1, 1, 4, 8]);
        let room = |dtype| {
            let inputs = vec![Operand::new(Buffer::new(()), Layout::dense(&shape), dtype); 3];
            let op = TransformerOp::Attention { causal, scale }.into();
            2 * room_for(&op, &inputs, &[Spec::new(shape, dtype)])
        };
        assert_eq!(room(DType::F32), 2 * 128);
        assert_eq!(room(DType::BF16), 2 * 64 + 4 * 128);
    }
}
