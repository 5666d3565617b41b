//! The CubeCL runtime that joins CubeCL's CUDA C++ to our server.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use cubecl::device::{Device, DeviceId};
use cubecl::ir::TargetProperties;
use cubecl::prelude::{ComputeClient, Runtime};
use cubecl::zspace::{Shape, Strides, striding::has_contiguous_row_major_strides};
use cubecl_common::device_handle::DeviceHandle;
use cudarc::driver::DriverError;
use tensorjack_cubecl::cubecl;

use crate::cublas::Cublas;
use crate::kernels::Generator;
use crate::nvrtc::Nvrtc;
use crate::peers::Stream;
use crate::probe::{Gpu, MOST_BLOCKS};
use crate::server::Server;

/// A GPU has one server, however often it is opened.
pub(crate) fn stream(
    gpu: &Gpu,
    nvrtc: &'static Nvrtc,
    cache_folder: Option<PathBuf>,
) -> Result<Stream, DriverError> {
    static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.get(&gpu.index) {
        return Ok(stream.clone());
    }
    let server = Server::new(gpu, nvrtc, cache_folder)?;
    let (context, raw) = (server.context.clone(), server.stream);
    let ordinal = Ordinal(gpu.index as u16);
    let client = ComputeClient::init(&ordinal, server);
    let server = DeviceHandle::new(ordinal.to_id());
    let stream = Stream {
        client,
        context,
        raw,
        cublas: Cublas::new(server, nvrtc.cublas_candidates()),
    };
    streams.insert(gpu.index, stream.clone());
    Ok(stream)
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Ordinal(u16);

impl Device for Ordinal {
    fn from_id(id: DeviceId) -> Self {
        Self(id.index_id)
    }

    fn to_id(&self) -> DeviceId {
        DeviceId {
            type_id: 0,
            index_id: self.0,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct CudaRuntime;

impl Runtime for CudaRuntime {
    type Compiler = Generator;
    type Server = Server;
    type Device = Ordinal;

    fn client(device: &Ordinal) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "cuda"
    }

    fn require_array_lengths() -> bool {
        true
    }

    fn max_cube_count() -> (u32, u32, u32) {
        MOST_BLOCKS
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        has_contiguous_row_major_strides(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        TargetProperties::default()
    }

    fn enumerate_devices(_: u16, _: &()) -> Vec<DeviceId> {
        let gpus = crate::probe::gpus().unwrap_or_default();
        gpus.iter()
            .map(|gpu| Ordinal(gpu.index as u16).to_id())
            .collect()
    }
}
