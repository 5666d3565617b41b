//! One stream of one GPU, as a CubeCL server.
//!
//! CubeCL's own server panics when memory is full or the context is dead, takes memory in pages of up
//! to a quarter of the GPU, and has a cache on disk that a damaged or read-only file stops.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt::Display;
use std::sync::Arc;

use cubecl::bytes::Bytes;
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::prelude::{CubeCount, ExecutionMode, KernelId};
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, Handle, IoError, KernelArguments, ProfileError,
    ProfilingToken, ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::{MemoryAllocationMode, MemoryConfiguration, MemoryUsage};
use cubecl_runtime::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{
    ManagedMemoryHandle, MemoryManagement, MemoryManagementOptions,
};
use cubecl_runtime::storage::ManagedResource;
use cubecl_runtime::timestamp_profiler::TimestampProfiler;
use cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async, stream};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::driver::{CudaContext, DriverError};
use tensorjack_cubecl::cubecl;

use crate::kernels::{Compiler, Function, Task};
use crate::nvrtc::Nvrtc;
use crate::probe::{ALIGNMENT, Gpu};
use crate::storage::Storage;

type Result<T, E = ServerError> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Server {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) stream: CUstream,
    memory: MemoryManagement<Storage>,
    compiler: Compiler,
    functions: HashMap<KernelId, Function>,
    /// Host memory that the stream may still be copying from.
    uploads: Vec<Bytes>,
    /// An allocation or a kernel's first launch that failed. Its caller asks at once.
    refusal: Option<ServerError>,
    /// Any other failure. It spoils data that nobody is watching, so every later call reports it.
    loss: Option<ServerError>,
    timestamps: TimestampProfiler,
    utilities: Arc<ServerUtilities<Self>>,
}

// SAFETY: the driver lets any thread use a stream or a function, and `enter` makes the context current.
unsafe impl Send for Server {}

pub(crate) fn failure(reason: impl Display) -> ServerError {
    ServerError::Generic {
        reason: reason.to_string(),
        backtrace: Default::default(),
    }
}

/// Marks a handle's stream as the address of another library's memory. CubeCL's handles have no
/// other field to carry one, and this server has no use for their streams.
const FOREIGN: u64 = 1 << 63;

pub(crate) fn foreign_handle(address: CUdeviceptr, bytes: usize) -> Handle {
    Handle::new(
        StreamId {
            value: FOREIGN | address,
        },
        bytes as u64,
    )
}

impl Server {
    pub(crate) fn new(
        gpu: &Gpu,
        nvrtc: &'static Nvrtc,
        cache_folder: Option<std::path::PathBuf>,
    ) -> Result<Self, DriverError> {
        let context = CudaContext::new(gpu.index)?;
        let stream = stream::create(stream::StreamKind::NonBlocking)?;
        let (properties, logger) = (gpu.properties(), Arc::<ServerLogger>::default());
        let memory = MemoryManagement::from_configuration(
            Storage::new(stream, gpu.has_memory_pools),
            &properties.memory,
            MemoryConfiguration::Custom {
                pool_options: Vec::new(),
            },
            logger.clone(),
            MemoryManagementOptions::new("CUDA").mode(MemoryAllocationMode::Persistent),
        );
        let layout = ContiguousMemoryLayoutPolicy::new(ALIGNMENT);
        Ok(Self {
            context,
            stream,
            memory,
            compiler: Compiler {
                nvrtc,
                capability: gpu.capability,
                shared_bytes: properties.hardware.max_shared_memory_size,
                cache_folder,
            },
            functions: HashMap::new(),
            uploads: Vec::new(),
            refusal: None,
            loss: None,
            timestamps: TimestampProfiler::default(),
            utilities: Arc::new(ServerUtilities::new(properties, logger, (), layout)),
        })
    }

    /// Must come before each use of the driver.
    pub(crate) fn enter(&self) -> Result<()> {
        self.loss.clone().map_or(Ok(()), Err)?;
        self.context.bind_to_thread().map_err(failure)
    }

    /// [`Self::enter`], for a call that can report a refusal.
    fn report(&mut self) -> Result<()> {
        let refusal = self.refusal.take();
        self.enter()?;
        refusal.map_or(Ok(()), Err)
    }

    pub(crate) fn lose(&mut self, error: ServerError) -> ServerError {
        self.loss.get_or_insert(error).clone()
    }

    fn wait(&mut self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { stream::synchronize(self.stream) }.map_err(|error| self.lose(failure(error)))?;
        self.uploads.clear();
        Ok(())
    }

    pub(crate) fn address(&mut self, binding: Binding) -> Result<CUdeviceptr> {
        if binding.stream.value & FOREIGN != 0 {
            return Ok((binding.stream.value ^ FOREIGN) + binding.offset_start.unwrap_or(0));
        }
        Ok(self
            .memory
            .get_resource(binding.memory, binding.offset_start, binding.offset_end)?)
    }

    fn allocate(&mut self, handle: ManagedMemoryHandle, size: u64) -> Result<()> {
        self.enter()?;
        let reserved = self.memory.reserve(size).map_err(|error| match error {
            // Its own message leaves the description out.
            IoError::Unknown { description, .. } => failure(description),
            other => other.into(),
        })?;
        Ok(self.memory.bind(reserved, handle, 0)?)
    }

    fn upload(&mut self, to: Binding, bytes: Bytes) -> Result<()> {
        self.enter()?;
        if bytes.len() as u64 > to.size_in_used() {
            return Err(failure("an upload is larger than its buffer"));
        }
        let address = self.address(to)?;
        self.uploads.push(bytes);
        let bytes: &[u8] = &self.uploads[self.uploads.len() - 1];
        // SAFETY: the buffer has room, and `uploads` keeps the bytes until the stream has been waited for.
        unsafe { memcpy_htod_async(address, bytes, self.stream) }.map_err(failure)
    }

    fn download(&mut self, from: Binding) -> Result<Bytes> {
        let mut bytes = vec![0_u8; from.size_in_used() as usize];
        let address = self.address(from)?;
        // SAFETY: the binding has this many bytes, and the stream is waited for before they are touched.
        let copied = unsafe { memcpy_dtoh_async(&mut bytes, address, self.stream) };
        self.wait()?;
        copied.map_err(failure)?;
        Ok(Bytes::from_bytes_vec(bytes))
    }

    /// # Safety
    ///
    /// `arguments` must be those that `function` declares.
    unsafe fn start(
        &mut self,
        function: Function,
        count: CubeCount,
        arguments: KernelArguments,
    ) -> Result<()> {
        let KernelArguments {
            buffers,
            info,
            tensor_maps,
            ..
        } = arguments;
        let is_plain = tensor_maps.is_empty() && info.dynamic_metadata_offset >= info.data.len();
        let (CubeCount::Static(x, y, z), true) = (count, is_plain) else {
            return Err(failure(
                "a launch takes only arrays, scalars and a fixed count",
            ));
        };
        let addresses = buffers
            .into_iter()
            .map(|buffer| self.address(buffer))
            .collect::<Result<Vec<_>>>()?;
        let parameters = addresses
            .iter()
            .map(std::ptr::from_ref)
            .chain([info.data.as_ptr()]);
        let mut parameters: Vec<_> = parameters
            .map(|parameter| parameter as *mut c_void)
            .collect();
        // SAFETY: CubeCL's kernels take their buffers and then `info`. The driver copies both before it returns.
        unsafe { function.launch((x, y, z), self.stream, &mut parameters) }.map_err(failure)
    }
}

impl ComputeServer for Server {
    type Kernel = Task;
    type Info = ();
    type MemoryLayoutPolicy = ContiguousMemoryLayoutPolicy;
    type Storage = Storage;

    fn initialize_memory(&mut self, handle: ManagedMemoryHandle, size: u64, _: StreamId) {
        self.refusal = self.allocate(handle, size).err();
    }

    fn get_resource(
        &mut self,
        binding: Binding,
        _: StreamId,
    ) -> Result<ManagedResource<CUdeviceptr>> {
        self.report()?;
        Ok(ManagedResource::new(
            binding.memory.clone(),
            self.address(binding)?,
        ))
    }

    fn write(&mut self, writes: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        // After a refusal there is no buffer to write to.
        if self.refusal.is_none() {
            let mut writes = writes.into_iter();
            self.refusal = writes
                .try_for_each(|(to, bytes)| self.upload(to.handle, bytes))
                .err();
        }
    }

    fn read(&mut self, reads: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>>> {
        let read = self.report().and_then(|()| {
            reads
                .into_iter()
                .map(|from| self.download(from.handle))
                .collect()
        });
        Box::pin(std::future::ready(read))
    }

    unsafe fn launch(
        &mut self,
        task: Task,
        count: CubeCount,
        arguments: KernelArguments,
        mode: ExecutionMode,
        _: StreamId,
    ) {
        let mut id = task.id();
        id.mode(mode);
        let known = self.functions.get(&id).copied();
        let launched = self.enter().and_then(|()| {
            let load = || {
                self.compiler
                    .load(&task, mode, &self.utilities.logger)
                    .map_err(failure)
            };
            let function = known.map_or_else(load, Ok)?;
            // SAFETY: the caller gives the kernel's own arguments.
            unsafe { self.start(function, count, arguments) }.map(|()| function)
        });
        match (launched, known) {
            (Ok(function), None) => _ = self.functions.insert(id, function),
            (Ok(_), Some(_)) => {}
            (Err(error), None) => self.refusal = Some(error),
            (Err(error), Some(_)) => _ = self.lose(error),
        }
    }

    fn flush(&mut self, _: StreamId) -> Result<()> {
        self.report()?;
        if self.uploads.is_empty() {
            Ok(())
        } else {
            self.wait()
        }
    }

    fn sync(&mut self, _: StreamId) -> DynFut<Result<()>> {
        Box::pin(std::future::ready(self.report().and_then(|()| self.wait())))
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage> {
        Ok(self.memory.memory_usage())
    }

    fn memory_cleanup(&mut self, _: StreamId) {
        if self.enter().is_ok() {
            self.memory.cleanup(true);
        }
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken> {
        self.enter().and_then(|()| self.wait())?;
        Ok(self.timestamps.start())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        token: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        let waited = self.enter().and_then(|()| self.wait());
        waited.map_err(|error| ProfileError::Server(Box::new(error)))?;
        self.timestamps.stop(token)
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }
}

impl ServerCommunication for Server {
    const SERVER_COMM_ENABLED: bool = false;
}

impl DeviceService for Server {
    fn init(_: DeviceId) -> Self {
        unreachable!("`runtime::stream` makes each server, since that can fail")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}
