//! A CubeCL runtime with the features of an A100, which keeps the CUDA C++ of each kernel that is
//! launched on it and runs none. Every read gives zeros.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cubecl::bytes::Bytes;
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::features::Plane;
use cubecl::future::DynFut;
use cubecl::ir::{DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties};
use cubecl::prelude::{ComputeClient, CubeCount, ExecutionMode, KernelId, Runtime};
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, KernelArguments, ProfileError, ProfilingToken,
    ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::zspace::{Shape, Strides};
use cubecl::{CubeTask, MemoryAllocationMode, MemoryUsage};
use cubecl_cpp::DialectWmmaCompiler;
use cubecl_cpp::cuda::{arch::CudaArchitecture, mma::CudaWmmaCompiler};
use cubecl_cpp::shared::{CompilationOptions, register_wmma_features};
use cubecl_cuda::{CudaCompiler, CudaDevice, CudaRuntime};
use cubecl_runtime::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::{BytesResource, BytesStorage, ManagedResource};
use tensorjack::Device;
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack_cubecl::{GpuBuilder, cubecl};

/// A kernel as NVRTC would get it.
#[derive(Debug, Clone)]
pub struct Source {
    pub name: String,
    pub code: String,
}

/// The index of a device whose driver refuses every kernel.
pub const REFUSES_KERNELS: usize = 200;

/// What a device has been asked to do.
#[derive(Debug, Default, Clone)]
pub struct Recorded {
    pub sources: Arc<Mutex<Vec<Source>>>,
    /// Of uploads whose host copies the real runtime would still hold.
    pub unflushed_bytes: Arc<AtomicUsize>,
    pub largest_read: Arc<AtomicUsize>,
}

/// The backend as the CUDA crate builds it. Each test takes an `index` of its own.
pub fn device(index: usize) -> tensorjack::Result<(Device, Recorded)> {
    let client = Simulated::client(&CudaDevice { index });
    let recorded = client.info().clone();
    let builder = GpuBuilder::new(client, DeviceInfo::new("cuda", index, DeviceKind::Gpu));
    let backend = builder.with_math_library().with_tensor_cores().build()?;
    Ok((Device::new(backend), recorded))
}

fn a100() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 163 << 10,
        max_cube_count: CudaRuntime::max_cube_count(),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(108),
        num_cpu_cores: None,
        num_tensor_cores: Some(4),
        min_tensor_cores_dim: Some(8),
        max_vector_size: usize::MAX,
    };
    let memory = MemoryDeviceProperties {
        max_page_size: 10 << 30,
        alignment: 512,
    };
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
    cubecl_cpp::register_supported_types(&mut properties);
    properties.features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    (
        properties.features.memory_reinterpret,
        properties.features.alignment,
    ) = (true, true);
    let products = CudaWmmaCompiler::supported_wmma_combinations(&CudaArchitecture { version: 80 });
    register_wmma_features(products, &mut properties);
    properties
}

#[derive(Debug, Clone)]
struct Simulated;

impl Runtime for Simulated {
    type Compiler = CudaCompiler;
    type Server = Recorder;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "simulated"
    }

    fn max_cube_count() -> (u32, u32, u32) {
        CudaRuntime::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        CudaRuntime::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        CudaRuntime::target_properties()
    }

    fn enumerate_devices(_: u16, _: &Recorded) -> Vec<DeviceId> {
        Vec::new()
    }
}

#[derive(Debug)]
struct Recorder {
    utilities: Arc<ServerUtilities<Self>>,
    seen: HashSet<KernelId>,
    refuses_kernels: bool,
}

impl DeviceService for Recorder {
    fn init(id: DeviceId) -> Self {
        let layout = ContiguousMemoryLayoutPolicy::new(512);
        let utilities = ServerUtilities::new(a100(), Arc::default(), Recorded::default(), layout);
        Self {
            utilities: Arc::new(utilities),
            seen: HashSet::new(),
            refuses_kernels: id.index_id as usize == REFUSES_KERNELS,
        }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Recorder {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for Recorder {
    type Kernel = Box<dyn CubeTask<CudaCompiler>>;
    type Info = Recorded;
    type MemoryLayoutPolicy = ContiguousMemoryLayoutPolicy;
    type Storage = BytesStorage;

    unsafe fn launch(
        &mut self,
        kernel: Self::Kernel,
        _: CubeCount,
        _: KernelArguments,
        mode: ExecutionMode,
        _: StreamId,
    ) {
        if !self.seen.insert(kernel.id()) {
            return;
        }
        let mut options = CompilationOptions::default();
        (
            options.supports_features.grid_constants,
            options.supports_features.fast_math,
        ) = (true, true);
        let source = match kernel.compile(
            &mut CudaCompiler::default(),
            &options,
            mode,
            kernel.address_type(),
        ) {
            Ok(compiled) => Source {
                name: compiled.entrypoint_name,
                code: compiled.source,
            },
            Err(error) => Source {
                name: kernel.name().into(),
                code: format!("#error {error}"),
            },
        };
        self.utilities.info.sources.lock().unwrap().push(source);
    }

    fn read(
        &mut self,
        regions: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros = |region: &CopyDescriptor| {
            let len = region.handle.size_in_used() as usize;
            self.utilities.info.largest_read.fetch_max(len, Relaxed);
            Bytes::from_bytes_vec(vec![0; len])
        };
        Box::pin(std::future::ready(Ok(regions.iter().map(zeros).collect())))
    }

    fn sync(&mut self, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.utilities.info.unflushed_bytes.store(0, Relaxed);
        if self.refuses_kernels && !self.seen.is_empty() {
            return Err(ServerError::Generic {
                reason: "unsupported PTX version".into(),
                backtrace: Default::default(),
            });
        }
        Ok(())
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) {}

    fn write(&mut self, writes: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        let bytes = writes.iter().map(|(_, bytes)| bytes.len()).sum();
        self.utilities
            .info
            .unflushed_bytes
            .fetch_add(bytes, Relaxed);
    }

    fn memory_cleanup(&mut self, _: StreamId) {}

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn get_resource(
        &mut self,
        _: Binding,
        _: StreamId,
    ) -> Result<ManagedResource<BytesResource>, ServerError> {
        unreachable!("the backend asks for no raw memory")
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage, ServerError> {
        unreachable!("the backend counts memory itself")
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("the backend does not profile")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("the backend does not profile")
    }
}
