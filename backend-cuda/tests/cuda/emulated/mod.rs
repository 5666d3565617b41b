//! Tests on the emulator. Its settings belong to a process, so each test runs itself in a new one.

mod cache;
mod compile;
mod failures;
mod library;
mod loans;
mod memory;
mod oversize;
mod peers;
mod planted;
mod tensor_cores;

use std::process::Command;

use tensorjack::{CoreError, DType, Device, Result, Spec, Tensor};
use tensorjack_cubecl::custom::{self, GpuKernel};

/// Set in a test's own process.
const INSIDE: &str = "TENSORJACK_TEST_IS_EMULATED";

/// Runs the calling test again under the emulator with `settings`. There, runs `body`.
///
/// Gives whether this is the outer process.
fn emulated(settings: &[(&str, &str)], body: impl FnOnce()) -> bool {
    if std::env::var_os(INSIDE).is_some() {
        body();
        return false;
    }
    let thread = std::thread::current();
    let test = thread
        .name()
        .expect("the harness names a thread after its test");
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/emulated"));
    for name in ["SM", "DEVICES", "MEMORY_MIB", "FAIL", "RECORD"] {
        command.env_remove(format!("EMULATOR_{name}"));
    }
    let output = command
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test, "--include-ignored", "--nocapture"])
        .envs([(INSIDE, "1"), ("TENSORJACK_CACHE", "off")])
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    // A panic on another thread would not fail the test.
    let passed = output.status.success() && log.contains(" 1 passed") && !log.contains("panicked");
    assert!(passed, "with {settings:?}:\n{log}");
    true
}

fn open() -> Result<Device> {
    tensorjack_cuda::provider().open(0).map(Device::new)
}

/// Runs `kernel` on `threads` threads, for an `f32` result of `len` elements.
fn launch(kernel: impl GpuKernel, threads: usize, len: usize, device: &Device) -> Result<Tensor> {
    let spec = Spec::new([len], DType::F32);
    let outputs = std::slice::from_ref(&spec);
    let mut buffers = custom::launch(&**device.backend(), kernel, threads, &[], &[], outputs)?;
    Tensor::from_buffer(buffers.remove(0), &spec, device)
}

#[track_caller]
fn assert_kernel_error<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("an error");
    let is_right = matches!(error, CoreError::Kernel { .. }) && error.to_string().contains(cause);
    assert!(is_right, "expected `{cause}`, got {error:?}");
}
