//! A complete tensorjack backend, written to be read: it runs the primitives with plain loops on
//! the host, and gets every other op from the interface's decompositions.
//!
//! Link it with `use minimal_backend as _;` and select it by the name `minimal`.

mod elements;
mod functions;
mod primitives;

use std::sync::Arc;

use tensorjack::backend::{
    Backend, Buffer, DeviceInfo, DeviceKind, Meter, Operand, Provider, Reservation,
};
use tensorjack::op::Primitive;
use tensorjack::{DType, Device, DeviceConfig, HostBytes, Result, Spec};

/// Opens this backend's one device.
pub fn device() -> Result<Device> {
    tensorjack::get_device(&DeviceConfig::new().with_backend("minimal"))
}

struct MinimalProvider;

tensorjack::register_backend!(MinimalProvider);

impl Provider for MinimalProvider {
    fn name(&self) -> &str {
        "minimal"
    }

    /// Any other backend is faster.
    fn priority(&self) -> u32 {
        0
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![info()])
    }

    fn open(&self, _index: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Minimal {
            meter: Meter::new(),
        }))
    }
}

fn info() -> DeviceInfo {
    // The interface refuses a larger tensor, so no allocation here needs to be fallible.
    DeviceInfo::new("minimal", 0, DeviceKind::Cpu)
        .with_description("plain loops")
        .with_max_buffer_bytes(1 << 28)
}

struct Minimal {
    meter: Arc<Meter>,
}

/// What a [`Buffer`] of this backend holds.
struct Storage {
    bytes: Vec<u8>,
    _counted: Reservation,
}

impl Minimal {
    fn buffer(&self, bytes: Vec<u8>) -> Result<Buffer> {
        Ok(Buffer::new(Storage {
            _counted: self.meter.reserve(bytes.len())?,
            bytes,
        }))
    }
}

impl Backend for Minimal {
    fn info(&self) -> DeviceInfo {
        info()
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        use DType::*;
        matches!(dtype, Bool | U8 | U32 | I32 | I64 | F16 | BF16 | F32 | F64)
    }

    fn upload(&self, bytes: HostBytes, _dtype: DType) -> Result<Buffer> {
        self.buffer(bytes.to_vec())
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        elements::bytes(operand)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.meter.count_launch();
        if let Primitive::Copy | Primitive::Bitcast { .. } = op {
            return Ok(vec![self.buffer(elements::bytes(&inputs[0])?)?]);
        }
        let inputs: Vec<_> = inputs.iter().map(elements::load).collect::<Result<_>>()?;
        let results = primitives::run(op, &inputs, &outputs[0])?;
        let store =
            |(values, spec): (Vec<_>, &Spec)| self.buffer(elements::store(&values, spec.dtype()));
        results.into_iter().zip(outputs).map(store).collect()
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        Some(self.meter.clone())
    }
}
