//! Blocking reads in a browser, for code that is written with them, as the suite is.
//!
//! With JavaScript Promise Integration, WebAssembly can be suspended while the event loop runs.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use tensorjack::backend::{
    Backend, Buffer, DeviceInfo, KernelVariant, Meter, Operand, Pending, Support,
};
use tensorjack::op::{Op, Primitive};
use tensorjack::{DType, HostBytes, Result, Spec};

// wasm-bindgen would wrap these in JavaScript, whose frames cannot be suspended.
#[link(wasm_import_module = "../suspend.js")]
unsafe extern "C" {
    safe fn sleep();
    safe fn wake();
}

struct Alarm;

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        wake();
    }
}

/// Only for a call that came through `WebAssembly.promising`.
fn block_on<T>(mut work: Pending<'_, T>) -> T {
    let waker = Waker::from(Arc::new(Alarm));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(done) => return done,
            Poll::Pending => sleep(),
        }
    }
}

/// A backend whose blocking calls wait for the asynchronous ones of another.
pub struct Blocking(pub Arc<dyn Backend>);

impl Backend for Blocking {
    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        block_on(self.0.download_async(operand))
    }

    fn synchronize(&self) -> Result<()> {
        block_on(self.0.synchronize_async())
    }

    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        self.0.supports_dtype(dtype)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        self.0.upload(bytes, dtype)
    }

    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        self.0.support(op, inputs)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.0.run_primitive(op, inputs, outputs)
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.0.run_composite(op, inputs, outputs)
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        self.0.meter()
    }

    fn variants(&self) -> Vec<KernelVariant> {
        self.0.variants()
    }
}
