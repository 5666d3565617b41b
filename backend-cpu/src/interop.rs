//! Conversion to and from candle, for moving a program over one function at a time.

use std::any::Any;

use candle_core::DType as CandleDType;
use tensorjack::{CoreError, DType, Device, Result, Spec, Tensor};

use crate::cpu::Cpu;
use crate::storage::{Data, Storage, candle_bytes};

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

pub(crate) fn candle_error(error: candle_core::Error) -> CoreError {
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
    let device = crate::device()?;
    let cpu = (&**device.backend() as &dyn Any)
        .downcast_ref::<Cpu>()
        .filter(|_| tensor.device().is_cpu());
    let cpu = cpu.ok_or_else(|| {
        refuse(format!(
            "only CPU storage can be shared, got {:?}",
            tensor.device()
        ))
    })?;
    let bytes = candle_bytes(&tensor.storage_and_layout().0).len();
    let buffer = Storage::buffer(Data::Candle(tensor.detach()), cpu.meter.reserve(bytes)?);
    let flat = Tensor::from_buffer(buffer, &Spec::new([bytes / dtype.size()], dtype), &device)?;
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
