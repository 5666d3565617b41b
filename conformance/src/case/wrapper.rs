//! A backend that stands in front of another, and has a hand in each launch.

use std::sync::Arc;

use tensorjack::backend::{Backend, Buffer, DeviceInfo, KernelVariant, Meter, Operand, Support};
use tensorjack::op::{Op, Primitive};
use tensorjack::{DType, Device, HostBytes, Result, Spec};

/// One call of a kernel.
pub(crate) struct Launch<'a> {
    pub backend: &'a dyn Backend,
    pub op: &'a Op,
    pub outputs: &'a [Spec],
}

impl Launch<'_> {
    pub fn run(&self, inputs: &mut [Operand]) -> Result<Vec<Buffer>> {
        match self.op {
            Op::Primitive(op) => self.backend.run_primitive(op, inputs, self.outputs),
            op => self.backend.run_composite(op, inputs, self.outputs),
        }
    }
}

pub(crate) trait Hook: Send + Sync + 'static {
    /// Gives the results, as a rule from [`Launch::run`].
    fn launch(&self, launch: &Launch<'_>, inputs: &mut [Operand]) -> Result<Vec<Buffer>>;
}

/// A device like `device`, on which `hook` makes each launch.
pub(crate) fn wrap(device: &Device, hook: Arc<dyn Hook>) -> Device {
    device.with_backend(Arc::new(Wrapper {
        backend: device.backend().clone(),
        hook,
    }))
}

struct Wrapper {
    backend: Arc<dyn Backend>,
    hook: Arc<dyn Hook>,
}

impl Backend for Wrapper {
    fn info(&self) -> DeviceInfo {
        self.backend.info()
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        self.backend.supports_dtype(dtype)
    }

    fn stores_dtype(&self, dtype: DType) -> bool {
        self.backend.stores_dtype(dtype)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        self.backend.upload(bytes, dtype)
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        self.backend.download(operand)
    }

    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        self.backend.support(op, inputs)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.run_composite(&op.clone().into(), inputs, outputs)
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let backend = &*self.backend;
        let launch = Launch {
            backend,
            op,
            outputs,
        };
        self.hook.launch(&launch, inputs)
    }

    fn synchronize(&self) -> Result<()> {
        self.backend.synchronize()
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        self.backend.meter()
    }

    fn variants(&self) -> Vec<KernelVariant> {
        self.backend.variants()
    }
}
