//! Finding out what is installed, through calls that do not panic when it is not.

use std::sync::OnceLock;

use cubecl_cpp::DialectWmmaCompiler;
use cubecl_cpp::cuda::{arch::CudaArchitecture, mma::CudaWmmaCompiler};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUdevice_attribute::*};
use cudarc::driver::{CudaContext, DriverError, result::device};
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::cubecl::features::{Plane, TypeUsage};
use tensorjack_cubecl::cubecl::ir::{
    DeviceProperties, ElemType, FloatKind, HardwareProperties, IntKind, MemoryDeviceProperties,
    UIntKind,
};
use tensorjack_cubecl::cubecl::profile::TimingMethod;

use crate::nvrtc::Nvrtc;

/// The driver aligns each allocation to this many bytes.
pub(crate) const ALIGNMENT: usize = 256;
pub(crate) const MOST_BLOCKS: (u32, u32, u32) = (i32::MAX as u32, 65_535, 65_535);

pub(crate) fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
    let found = NVRTC.get_or_init(Nvrtc::find).as_ref();
    found.map_err(CoreError::device_not_available)
}

pub(crate) fn gpus() -> Result<Vec<Gpu>> {
    // SAFETY: this only tries to load NVIDIA's library, whose initializers may run at any time.
    if !unsafe { sys::is_culib_present() } {
        return Err(CoreError::device_not_available(
            "NVIDIA's driver (libcuda) was not found",
        ));
    }
    nvrtc()?;
    let listed = CudaContext::device_count()
        .and_then(|count| (0..count).map(Gpu::query).collect::<Result<Vec<_>, _>>());
    match listed {
        Ok(gpus) if gpus.is_empty() => Err(CoreError::device_not_available(
            "NVIDIA's driver found no GPU",
        )),
        Ok(gpus) => Ok(gpus),
        Err(error) => Err(CoreError::device_not_available(format!(
            "NVIDIA's driver found no usable GPU: {error}"
        ))),
    }
}

/// What the driver says of a device.
pub(crate) struct Gpu {
    pub(crate) index: usize,
    name: String,
    /// As 80 for sm_80.
    pub(crate) capability: u32,
    pub(crate) has_memory_pools: bool,
    bytes: u64,
    shared_bytes: u32,
    multiprocessors: u32,
    driver_version: i32,
}

impl Gpu {
    fn query(ordinal: i32) -> Result<Self, DriverError> {
        let gpu: CUdevice = device::get(ordinal)?;
        let attribute = |which: CUdevice_attribute| {
            // SAFETY: the driver has just returned `gpu`.
            unsafe { device::get_attribute(gpu, which) }.map(|value| value as u32)
        };
        let mut driver_version = 0;
        // SAFETY: the driver has just returned `gpu`, and the pointer is live.
        let bytes = unsafe {
            sys::cuDriverGetVersion(&mut driver_version).result()?;
            device::total_mem(gpu)?
        };
        Ok(Self {
            index: ordinal as usize,
            name: device::get_name(gpu)?,
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            has_memory_pools: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
                .is_ok_and(|has| has != 0),
            bytes: bytes as u64,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            driver_version,
        })
    }

    pub(crate) fn info(&self) -> DeviceInfo {
        let description = format!(
            "{}, sm_{}, {} GiB",
            self.name,
            self.capability,
            self.bytes >> 30
        );
        DeviceInfo::new("cuda", self.index, DeviceKind::Gpu)
            .with_description(description)
            .with_max_buffer_bytes(self.bytes)
            .with_memory_bytes(Some(self.bytes))
    }

    /// Whatever decides a kernel's machine code or its speed, besides its source.
    pub(crate) fn identity(&self, nvrtc_version: &str) -> String {
        let Self {
            name,
            capability,
            driver_version,
            ..
        } = self;
        format!("cuda sm{capability} {name} driver {driver_version} nvrtc {nvrtc_version}")
    }

    pub(crate) fn properties(&self) -> DeviceProperties {
        let architecture = CudaArchitecture {
            version: self.capability,
        };
        // CubeCL lists every type of fragment from sm_70 on.
        let mut products = CudaWmmaCompiler::supported_wmma_combinations(&architecture);
        products.retain(|product| match product.a_type.elem_type() {
            ElemType::Float(FloatKind::BF16) => self.capability >= 80,
            ElemType::Int(IntKind::I8) | ElemType::UInt(UIntKind::U8) => self.capability >= 72,
            _ => true,
        });
        // The limits that are not asked for are the same on every compute capability from 5.0.
        let hardware = HardwareProperties {
            load_width: 128,
            plane_size_min: 32,
            plane_size_max: 32,
            // A kernel's parameters take at most 4,096 bytes, and a buffer 16 of them.
            max_bindings: 192,
            max_shared_memory_size: self.shared_bytes as usize,
            max_cube_count: MOST_BLOCKS,
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: Some(self.multiprocessors),
            num_cpu_cores: None,
            num_tensor_cores: None,
            min_tensor_cores_dim: (!products.is_empty()).then_some(8),
            max_vector_size: usize::MAX,
        };
        let memory = MemoryDeviceProperties {
            max_page_size: self.bytes,
            alignment: ALIGNMENT as u64,
        };
        let mut properties =
            DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
        cubecl_cpp::register_supported_types(&mut properties);
        cubecl_cpp::shared::register_wmma_features(products, &mut properties);
        properties.register_type_usage(ElemType::Float(FloatKind::TF32), TypeUsage::Conversion);
        let features = &mut properties.features;
        features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
        (features.memory_reinterpret, features.alignment) = (true, true);
        properties
    }
}
