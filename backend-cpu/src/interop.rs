//! Conversion to and from candle, for moving a program over one function at a time.

use candle_core::{CpuStorage, DType as CandleDType, StorageRef};
use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_cpu_core::{Locked, share_locked};

const DTYPES: [(DType, CandleDType); 8] = [
    (DType::U8, CandleDType::U8),
    (DType::U32, CandleDType::U32),
    (DType::I32, CandleDType::I32),
    (DType::I64, CandleDType::I64),
    (DType::F16, CandleDType::F16),
    (DType::BF16, CandleDType::BF16),
    (DType::F32, CandleDType::F32),
    (DType::F64, CandleDType::F64),
];

fn candle_error(error: candle_core::Error) -> CoreError {
    CoreError::kernel(format!("candle: {error}")).with_source(error)
}

/// Copies a candle tensor, from any of candle's devices, to any of ours.
pub fn from_candle(tensor: &candle_core::Tensor, device: &Device) -> Result<Tensor> {
    let on_host = tensor
        .to_device(&candle_core::Device::Cpu)
        .map_err(candle_error)?;
    let shared = from_candle_shared(&on_host).map_err(|error| match error {
        CoreError::InvalidArgument { message, .. } => {
            CoreError::invalid_argument("from_candle", message)
        }
        other => other,
    })?;
    Tensor::from_bytes(shared.to_bytes()?, shared.shape(), shared.dtype(), device)
}

/// Views a candle CPU tensor on our CPU device, with no copy and with its strides.
///
/// This backend never writes to the shared storage: an update in place copies it first. candle
/// can, through `Var::set`, `slice_set` or an in-place op, and the result and its views then change
/// too. If that may happen, use [`from_candle`].
pub fn from_candle_shared(tensor: &candle_core::Tensor) -> Result<Tensor> {
    let refuse = |message: String| CoreError::invalid_argument("from_candle_shared", message);
    let known = DTYPES.iter().find(|(_, theirs)| *theirs == tensor.dtype());
    let dtype = known
        .ok_or_else(|| {
            refuse(format!(
                "there is no dtype for candle's {:?}",
                tensor.dtype()
            ))
        })?
        .0;
    if !tensor.device().is_cpu() {
        let device = tensor.device();
        return Err(refuse(format!(
            "only CPU storage can be shared, got {device:?}"
        )));
    }
    let flat = share_locked(Shared(tensor.detach()), dtype)?;
    flat.as_strided(
        tensor.dims(),
        tensor.stride(),
        tensor.layout().start_offset(),
    )
}

/// Copies a tensor, from any of our devices, to any of candle's. candle has no bool: it gets `u8`.
pub fn to_candle(tensor: &Tensor, device: &candle_core::Device) -> Result<candle_core::Tensor> {
    let dtype = if tensor.dtype() == DType::Bool {
        DType::U8
    } else {
        tensor.dtype()
    };
    let known = DTYPES.iter().find(|(ours, _)| *ours == dtype);
    let dtype = known
        .ok_or_else(|| CoreError::unsupported("to_candle", dtype, "candle"))?
        .1;
    let converted = match tensor.to_bytes()? {
        bytes if bytes.is_empty() => candle_core::Tensor::zeros(tensor.shape(), dtype, device),
        bytes => candle_core::Tensor::from_raw_buffer(&bytes, dtype, tensor.shape(), device),
    };
    converted.map_err(candle_error)
}

struct Shared(candle_core::Tensor);

struct Reading<'a>(StorageRef<'a>);

impl Locked for Shared {
    fn read(&self) -> Box<dyn AsRef<[u8]> + Sync + '_> {
        Box::new(Reading(self.0.storage_and_layout().0))
    }
}

impl AsRef<[u8]> for Reading<'_> {
    fn as_ref(&self) -> &[u8] {
        candle_bytes(&self.0)
    }
}

/// The bytes of a CPU storage of one of our dtypes. Any other has none.
fn candle_bytes(storage: &candle_core::Storage) -> &[u8] {
    use bytemuck::cast_slice;
    match storage {
        candle_core::Storage::Cpu(CpuStorage::U8(values)) => values,
        candle_core::Storage::Cpu(CpuStorage::U32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::I32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::I64(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F16(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::BF16(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F64(values)) => cast_slice(values),
        _ => &[],
    }
}
