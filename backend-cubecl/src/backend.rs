//! The backend itself: how it is made, and how calls reach it.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use cubecl::future::block_on;
use cubecl::prelude::{ComputeClient, Runtime};
use tensorjack::backend::{
    Backend, Buffer, DeviceInfo, Interconnect, KernelVariant, Loan, Meter, Operand, Pending,
    Support,
};
use tensorjack::op::{Op, Primitive};
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Spec};

use crate::device::{Faults, Gpu, Guarded, Hardware, PendingChecks, Variants, Waiting};
use crate::fusion::{Node, PendingNodes, View};
use crate::ir::Cores;
use crate::state::GpuBackend;
use crate::upload::upload;
use crate::{Blas, Peers, composites, loans, primitives};

/// Makes a backend from a client of any CubeCL runtime.
pub struct GpuBuilder<R: Runtime> {
    client: Arc<Guarded<R>>,
    info: DeviceInfo,
    faults: Faults,
    cache_folder: Option<PathBuf>,
    has_math_library: bool,
    tensor_cores: Vec<Cores>,
    peers: Option<Arc<dyn Peers>>,
    blas: Option<Box<dyn Blas>>,
}

impl<R: Runtime> GpuBuilder<R> {
    /// Starts with the kernels that every device can run. The backend adds the device's buffer
    /// limit to `info`.
    pub fn new(client: ComputeClient<R>, info: DeviceInfo) -> Self {
        let faults = Faults::default();
        let client = Arc::new(Guarded::new(client, faults.clone()));
        Self {
            client,
            info,
            faults,
            cache_folder: None,
            has_math_library: false,
            tensor_cores: Vec::new(),
            peers: None,
            blas: None,
        }
    }

    /// Where to record the errors that the driver reports through a callback.
    pub fn faults(&self) -> Faults {
        self.faults.clone()
    }

    /// Keeps what is learned about the device in `folder`, which [`cache_folder`](crate::cache_folder) gives.
    #[must_use]
    pub fn with_cache_folder(self, folder: Option<PathBuf>) -> Self {
        Self {
            cache_folder: folder,
            ..self
        }
    }

    /// States that the runtime compiles `exp`, `sin` and the like to a C math library, accurate
    /// for every argument. The backend then uses it, and supports `f64`.
    #[must_use]
    pub fn with_math_library(self) -> Self {
        Self {
            has_math_library: true,
            ..self
        }
    }

    /// Runs products and attention on tensor cores, in each type that the runtime lists them for.
    #[must_use]
    pub fn with_tensor_cores(self) -> Self {
        Self {
            tensor_cores: vec![Cores::F16, Cores::Bf16, Cores::Tf32, Cores::Int8],
            ..self
        }
    }

    /// Copies and collectives that do not pass through the host.
    #[must_use]
    pub fn with_peers(self, peers: impl Peers) -> Self {
        Self {
            peers: Some(Arc::new(peers)),
            ..self
        }
    }

    /// Gives large products to a vendor's library.
    #[must_use]
    pub fn with_blas(self, blas: impl Blas) -> Self {
        Self {
            blas: Some(Box::new(blas)),
            ..self
        }
    }

    /// Makes the backend. Fails if a first kernel does not run or loses a NaN, or if `TENSORJACK_FUSION` is
    /// set to anything but `on` or `off`.
    pub fn build(self) -> Result<Arc<dyn Backend>> {
        block_on(self.build_by(Waiting::Blocks))
    }

    /// [`build`](Self::build), for where a thread cannot wait, as in a browser.
    pub async fn build_async(self) -> Result<Arc<dyn Backend>> {
        self.build_by(Waiting::Yields).await
    }

    async fn build_by(self, waiting: Waiting) -> Result<Arc<dyn Backend>> {
        let properties = self.client.inner().properties().clone();
        let gpu = Gpu::new(Hardware {
            variants: Variants::new(
                &properties,
                self.info.kind(),
                self.has_math_library,
                &self.tensor_cores,
            ),
            client: self.client,
            blas: self.blas,
            properties,
            usage: Default::default(),
            choices: Default::default(),
            pool: Default::default(),
            kernels: Default::default(),
            checks: Default::default(),
            cache_folder: self.cache_folder,
        });
        let fuses = fusion_setting(
            &std::env::var_os("TENSORJACK_FUSION")
                .unwrap_or_default()
                .to_string_lossy(),
        )?;
        // A compiler that is newer than the driver, say, must not pass for a working device.
        gpu.self_test(waiting).await.map_err(|error| {
            CoreError::device_not_available(format!("{} failed its self-test: {error}", self.info))
                .with_source(error)
        })?;
        let info = self
            .info
            .with_max_buffer_bytes(gpu.max_buffer_bytes() as u64);
        Ok(Arc::new(GpuBackend {
            gpu,
            info,
            has_f64: self.has_math_library,
            pending: fuses.then(PendingNodes::default),
            peers: self.peers,
        }))
    }
}

fn fusion_setting(value: &str) -> Result<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "" | "on" | "1" | "true" => Ok(true),
        "off" | "0" | "false" => Ok(false),
        _ => Err(CoreError::invalid_config(format!(
            "TENSORJACK_FUSION must be `on` or `off`, got `{value}`"
        ))),
    }
}

/// A device on the same GPU that launches each op by itself, at once.
///
/// It gives the same bits as the fusing one, and shares its counters. Tensors move between the
/// two with [`to_device`](tensorjack::Tensor::to_device).
pub fn unfused(device: &Device) -> Result<Device> {
    let GpuBackend {
        gpu,
        info,
        has_f64,
        peers,
        ..
    } = GpuBackend::of(&**device.backend(), "unfused")?;
    Ok(Device::new(Arc::new(GpuBackend {
        gpu: gpu.clone(),
        info: info.clone(),
        has_f64: *has_f64,
        pending: None,
        peers: peers.clone(),
    })))
}

impl GpuBackend {
    async fn read(&self, operand: &Operand, waiting: Waiting) -> Result<Vec<u8>> {
        let View {
            node,
            layout,
            dtype,
        } = View::new(&self.gpu, operand)?;
        let (memory, bytes) = (node.memory(&self.gpu)?, layout.numel() * dtype.size());
        self.gpu
            .download_by(&memory, bytes, &node.checks, waiting)
            .await
    }

    async fn finish(&self, waiting: Waiting) -> Result<()> {
        self.pending
            .iter()
            .try_for_each(|pending| pending.run(&self.gpu))?;
        self.gpu.wait(waiting).await
    }

    pub(crate) fn downcast(backend: &dyn Backend) -> Option<&Self> {
        (backend as &dyn Any).downcast_ref()
    }

    pub(crate) fn of<'a>(backend: &'a dyn Backend, op: &str) -> Result<&'a Self> {
        Self::downcast(backend).ok_or_else(|| {
            CoreError::invalid_argument(op, format!("{} is not a CubeCL device", backend.info()))
        })
    }
}

impl Backend for GpuBackend {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        match dtype {
            DType::Bool
            | DType::U8
            | DType::U32
            | DType::I32
            | DType::F16
            | DType::BF16
            | DType::F32 => true,
            DType::I64 => self.gpu.variants.offered().has_64_bit_integers,
            DType::F64 => self.has_f64,
            _ => false,
        }
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        Ok(Buffer::new(Node::stored(
            upload(&self.gpu, &bytes, dtype)?.memory,
            PendingChecks::default(),
        )))
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        block_on(self.read(operand, Waiting::Blocks))
    }

    fn download_async<'a>(&'a self, operand: &'a Operand) -> Pending<'a, Result<Vec<u8>>> {
        Box::pin(self.read(operand, Waiting::Yields))
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        primitives::run(self, op, inputs, &outputs[0])
    }

    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        if matches!(op, Op::Primitive(_)) || composites::select(self, op, inputs).is_some() {
            Support::Strided
        } else {
            Support::Declined
        }
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let missing = || CoreError::not_implemented(format!("a GPU kernel for {}", op.name()));
        composites::select(self, op, inputs).ok_or_else(missing)?(&outputs[0])
    }

    fn synchronize(&self) -> Result<()> {
        block_on(self.finish(Waiting::Blocks))
    }

    fn synchronize_async(&self) -> Pending<'_, Result<()>> {
        Box::pin(self.finish(Waiting::Yields))
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        Some(self.gpu.meter.clone())
    }

    fn variants(&self) -> Vec<KernelVariant> {
        self.gpu.usage.read()
    }

    fn copy_from(&self, source: &dyn Backend, operand: &Operand) -> Option<Result<Buffer>> {
        self.copy_from_peer(Self::downcast(source)?, operand)
    }

    fn interconnect(&self) -> Option<Result<Box<dyn Interconnect>>> {
        self.own_interconnect()
    }

    fn lend(&self, operand: &Operand) -> Option<Result<Loan>> {
        Some(loans::lend(&self.gpu, self.peers.clone()?, operand))
    }

    fn adopt(&self, loan: Loan, dtype: DType) -> Option<Result<(Buffer, usize)>> {
        Some(loans::adopt(&self.gpu, self.peers.clone()?, loan, dtype))
    }
}

#[cfg(test)]
mod tests {
    use super::fusion_setting;

    #[test]
    fn a_misspelt_fusion_setting_is_refused() {
        assert!(
            fusion_setting("").unwrap()
                && fusion_setting("on").unwrap()
                && !fusion_setting("OFF").unwrap()
        );
        assert!(
            fusion_setting("of")
                .unwrap_err()
                .to_string()
                .contains("TENSORJACK_FUSION")
        );
    }
}
