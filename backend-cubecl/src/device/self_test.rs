//! What a device must get right before it opens.
//!
//! wgpu leaves Metal's fast math on and DirectX's IEEE strictness off, so both compilers may assume
//! that no float is NaN or infinite. Kernels hide such values from them, and this shows that it worked.

use tensorjack::op::BinaryOp::{Maximum, Mul, Sub};
use tensorjack::{CoreError, DType, Result};

use super::{Gpu, PendingChecks, Waiting};
use crate::fusion::{self, Function};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;
/// `x`, `y` and `maximum(x * y - y, y)`: special values that are loaded, made, passed on and compared.
const CASES: [[f32; 3]; 8] = [
    [5.0, 2.0, 8.0],
    [NAN, 1.0, NAN],
    [NAN, 0.0, NAN],
    [0.0, INFINITY, NAN],
    [1.0, INFINITY, NAN],
    [INFINITY, 2.0, INFINITY],
    [-INFINITY, 2.0, 2.0],
    [f32::MAX, 4.0, INFINITY],
];

impl Gpu {
    /// Compiles one small kernel, runs it, and checks its results.
    pub(crate) async fn self_test(&self, waiting: Waiting) -> Result<()> {
        let gpu = self.uncounted();
        let column = |i| gpu.upload(bytemuck::cast_slice(&CASES.map(|case| case[i])), DType::F32);
        let functions = [Mul, Sub, Maximum].map(|op| Function::Binary(op, DType::F32));
        let result = fusion::chain(&gpu, &column(0)?, &column(1)?, functions)?.memory;
        let (bytes, checks) = (size_of::<f32>() * CASES.len(), PendingChecks::default());
        let bytes = gpu.download_by(&result, bytes, &checks, waiting).await?;
        judge(bytemuck::pod_read_unaligned(&bytes))
    }
}

fn judge(results: [f32; CASES.len()]) -> Result<()> {
    for ([x, y, expected], actual) in CASES.into_iter().zip(results) {
        if actual != expected && !(actual.is_nan() && expected.is_nan()) {
            let hint = if x.is_finite() && expected.is_finite() {
                ""
            } else {
                ": its compiler does not keep NaN and infinity"
            };
            return Err(CoreError::kernel(format!(
                "maximum({x} * {y} - {y}, {y}) gave {actual} in place of {expected}{hint}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{CASES, judge};

    #[test]
    fn a_device_that_drops_nan_is_refused() {
        let keeping = |a: f32, b: f32| if a.is_nan() { a } else { a.max(b) };
        judge(CASES.map(|[x, y, _]| keeping(x * y - y, y))).unwrap();
        let error = judge(CASES.map(|[x, y, _]| (x * y - y).max(y))).unwrap_err();
        assert!(error.to_string().contains("does not keep NaN"), "{error}");
    }
}
