//! Running a case with no data, to learn whether it is valid, what it gives and what it costs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand};
use tensorjack::op::Primitive;
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Spec, Tensor};

use super::Script;

pub(crate) struct DryRun {
    pub outputs: Vec<Vec<usize>>,
    /// The multiply-adds and the elements that primitives would go through.
    pub work: usize,
}

impl Script {
    /// Only the shapes and dtypes of the inputs matter.
    pub fn dry_run(&self) -> Result<DryRun> {
        let backend = Arc::new(Shapes::default());
        let device = Device::new(backend.clone());
        let inputs = self.inputs.values().map(|input| {
            let spec = Spec::new(input.shape(), input.array.dtype);
            Tensor::from_buffer(Buffer::new(()), &spec, &device)
        });
        let outputs = self.apply(inputs.collect::<Result<_>>()?, &device, None)?;
        Ok(DryRun {
            outputs: outputs.iter().map(|y| y.shape().to_vec()).collect(),
            work: backend.work.load(Relaxed),
        })
    }
}

#[derive(Default)]
struct Shapes {
    work: AtomicUsize,
}

impl Backend for Shapes {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("shapes", 0, DeviceKind::Gpu)
    }

    fn supports_dtype(&self, _dtype: DType) -> bool {
        true
    }

    fn upload(&self, _bytes: HostBytes, _dtype: DType) -> Result<Buffer> {
        Ok(Buffer::new(()))
    }

    fn download(&self, _operand: &Operand) -> Result<Vec<u8>> {
        Err(CoreError::not_implemented("values in a dry run"))
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let depth = match op {
            Primitive::Matmul { .. } => inputs[0].shape().last().copied().unwrap_or(1),
            _ => 1,
        };
        let read = inputs.first().map_or(0, |x| x.layout().numel());
        let work = read.max(outputs[0].numel().saturating_mul(depth));
        let add = |total: usize| Some(total.saturating_add(work));
        let _ = self.work.fetch_update(Relaxed, Relaxed, add);
        Ok(vec![Buffer::new(()); outputs.len()])
    }
}
