//! The device as the suite drives it, noting which kernels each case runs.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tensorjack::backend::{Buffer, DeviceKind, Operand};
use tensorjack::op::{Op, Primitive};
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
    #[must_use]
    pub fn start(&self, vast: bool) -> Option<HostLimit<'_>> {
        self.trace.kernels().clear();
        self.trace.vast.store(vast, Relaxed);
        let is_limited = vast && self.device.info().kind() == DeviceKind::Cpu;
        is_limited.then(|| HostLimit::set(&self.device))?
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
        let bytes = room_for(launch.op, launch.outputs);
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
/// its results.
fn room_for(op: &Op, outputs: &[Spec]) -> usize {
    match (op, outputs) {
        (Op::Primitive(Primitive::Sort { .. }), [values, ..]) => values.numel().saturating_mul(16),
        _ => (outputs.iter()).fold(0, |total, spec| total.saturating_add(spec.byte_len())),
    }
}

/// Keeps a CPU device within the host's free memory until it is dropped. Its kernels may widen or
/// pad whole tensors, which no result's size tells.
pub(super) struct HostLimit<'a> {
    device: &'a Device,
    before: Option<usize>,
}

impl<'a> HostLimit<'a> {
    fn set(device: &'a Device) -> Option<Self> {
        let (before, free) = (device.memory_limit(), host::free_bytes()?);
        // The rest is for what the device does not count.
        let room = usize::try_from(free / 8 * 7).ok()?;
        let limit = device.counters().bytes_in_use?.saturating_add(room);
        let limit = before.map_or(limit, |own| own.min(limit));
        device.set_memory_limit(Some(limit)).ok()?;
        Some(Self { device, before })
    }
}

impl Drop for HostLimit<'_> {
    fn drop(&mut self) {
        // The device has taken a limit already.
        let _ = self.device.set_memory_limit(self.before);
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_vast_case_limits_a_cpu_to_the_hosts_memory_while_it_runs() {
        // Other tests share the usual device.
        let device = Device::new(tensorjack_cpu::provider().open(0).unwrap());
        let probe = Probe::new(&device);
        let limit_in = |vast| {
            let _limit = probe.start(vast);
            device.memory_limit()
        };
        let installed = device.info().memory_bytes().unwrap() as usize;
        assert!((1..installed).contains(&limit_in(true).unwrap()));
        assert_eq!(limit_in(false), None);
        device.set_memory_limit(Some(1000)).unwrap();
        assert_eq!([limit_in(true), device.memory_limit()], [Some(1000); 2]);
    }
}
