//! The handle to an open device.

use alloc::format;
use alloc::string::ToString;
use alloc::sync::Arc;
use core::fmt;

use crate::backend::{Backend, Counters, DeviceInfo, DeviceKind, Meter};
use crate::intercept::{Chain, Interceptor};
use crate::{CoreError, DType, Result};

/// Where tensors live and ops run. Get one from [`get_device`](crate::get_device).
///
/// Cloning is cheap. Two handles are equal when they name the same open device, whatever
/// interceptors they carry.
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    pub(crate) chain: Chain,
}

struct Shared {
    backend: Arc<dyn Backend>,
    info: DeviceInfo,
    /// One bit for each supported dtype.
    dtypes: u64,
    /// The same, with those that are only stored.
    stored_dtypes: u64,
    meter: Arc<Meter>,
    backend_meters: bool,
}

impl Device {
    /// A new device on `backend`, outside the registry and equal to no other.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let bits = |has: &dyn Fn(DType) -> bool| {
            let dtypes = DType::ALL.iter().filter(|&&dtype| has(dtype));
            dtypes.fold(0, |bits, &dtype| bits | 1 << dtype as u32)
        };
        let dtypes = bits(&|dtype| backend.supports_dtype(dtype));
        let meter = backend.meter();
        let shared = Shared {
            info: backend.info(),
            dtypes,
            stored_dtypes: dtypes | bits(&|dtype| backend.stores_dtype(dtype)),
            backend_meters: meter.is_some(),
            meter: meter.unwrap_or_else(Meter::new),
            backend,
        };
        Self {
            shared: Arc::new(shared),
            chain: Chain::default(),
        }
    }

    /// As [`new`](Self::new), carrying this handle's interceptors: for a backend that wraps this one's.
    #[must_use]
    pub fn with_backend(&self, backend: Arc<dyn Backend>) -> Self {
        Self {
            chain: self.chain.clone(),
            ..Self::new(backend)
        }
    }

    /// The device's name and limits.
    pub fn info(&self) -> &DeviceInfo {
        &self.shared.info
    }

    /// Whether this is the host's processor. A software GPU is not.
    pub fn is_cpu(&self) -> bool {
        self.info().kind() == DeviceKind::Cpu
    }

    /// Whether every op that takes `dtype` runs here.
    #[inline]
    pub fn supports_dtype(&self, dtype: DType) -> bool {
        self.shared.dtypes >> dtype as u32 & 1 == 1
    }

    /// Whether tensors of `dtype` can live here, if only to be [moved and cast](Backend::stores_dtype).
    #[inline]
    pub fn stores_dtype(&self, dtype: DType) -> bool {
        self.shared.stored_dtypes >> dtype as u32 & 1 == 1
    }

    /// Whether some dtype is stored and not supported.
    #[inline]
    pub(crate) fn has_storage_dtypes(&self) -> bool {
        self.shared.stored_dtypes != self.shared.dtypes
    }

    /// The backend, to wrap it or to downcast it through [`Any`](core::any::Any).
    #[inline]
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.shared.backend
    }

    /// Waits for all work so far, and reports a failure that no call has reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.shared.meter.count_sync();
        self.shared.backend.synchronize()
    }

    /// [`synchronize`](Self::synchronize), for where a thread cannot wait, as in a browser.
    pub async fn synchronize_async(&self) -> Result<()> {
        self.shared.meter.count_sync();
        self.shared.backend.synchronize_async().await
    }

    /// The counts of memory, launches, transfers and syncs, and the kernel variants that ran.
    pub fn counters(&self) -> Counters {
        let variants = self.shared.backend.variants();
        self.shared
            .meter
            .read(self.shared.backend_meters, &variants)
    }

    /// Starts [`Counters::peak_bytes`] again from the bytes now in use.
    pub fn reset_peak(&self) {
        self.shared.meter.reset_peak();
    }

    /// The limit that [`set_memory_limit`](Self::set_memory_limit) has set.
    pub fn memory_limit(&self) -> Option<usize> {
        self.shared.meter.limit()
    }

    /// Makes an allocation that would pass `bytes` in use an `oom` error. `None` lifts the limit.
    ///
    /// Fails on a backend that does not count its memory.
    pub fn set_memory_limit(&self, bytes: Option<usize>) -> Result<()> {
        if !self.shared.backend_meters {
            return Err(CoreError::not_implemented(format!(
                "a memory limit on {self}"
            )));
        }
        self.shared.meter.set_limit(bytes);
        Ok(())
    }

    /// The same device, on which every new tensor carries `interceptor`.
    #[must_use]
    pub fn with_interceptor(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        Self {
            shared: self.shared.clone(),
            chain: self.chain.with(&interceptor),
        }
    }

    /// The same device with no interceptors.
    #[must_use]
    #[inline]
    pub fn without_interceptors(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            chain: Chain::default(),
        }
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.shared.meter
    }

    /// Counts a call as a launch if the backend does not count its own.
    #[inline]
    pub(crate) fn count_call(&self) {
        if !self.shared.backend_meters {
            self.shared.meter.count_launch();
        }
    }

    /// Checks that a buffer of `bytes` of `dtype` can exist here.
    #[inline]
    pub(crate) fn check_holds(&self, op: &str, dtype: DType, bytes: usize) -> Result<()> {
        if self.stores_dtype(dtype) && bytes as u64 <= self.info().max_buffer_bytes() {
            return Ok(());
        }
        Err(self.refusal(op, dtype, bytes))
    }

    #[cold]
    fn refusal(&self, op: &str, dtype: DType, bytes: usize) -> CoreError {
        if !self.stores_dtype(dtype) {
            return CoreError::unsupported(op, dtype, self.to_string());
        }
        CoreError::BufferTooLarge {
            op: op.into(),
            requested: bytes as u64,
            limit: self.info().max_buffer_bytes(),
            device: self.to_string(),
        }
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// A computation with a GPU form and a CPU form, picked at run time with no `cfg`.
///
/// This is the plain form of a custom op. Implement [`CustomOp`](crate::op::CustomOp) instead
/// when interceptors should see the computation as one op.
pub trait GpuDispatchable: Send + Sync {
    /// What it takes.
    type Input;
    /// What it gives.
    type Output;

    /// Runs on any device but the CPU.
    fn dispatch_gpu(&self, input: &Self::Input, device: &Device) -> Result<Self::Output>;

    /// Runs on the CPU.
    fn dispatch_cpu(&self, input: &Self::Input, device: &Device) -> Result<Self::Output>;

    /// Runs the form that suits `device`.
    fn dispatch(&self, input: &Self::Input, device: &Device) -> Result<Self::Output> {
        if device.is_cpu() {
            self.dispatch_cpu(input, device)
        } else {
            self.dispatch_gpu(input, device)
        }
    }
}
