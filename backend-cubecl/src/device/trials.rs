//! Trying a variant against the portable code, on the device itself.

use tensorjack::op::{Activations, BinaryOp, Precision, ReduceOp, UnaryOp};
use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Layout, Result};

use super::{Array, Gpu, PendingChecks, Variant};
use crate::fusion::{self, Function, View};
use crate::ir::Cores;
use crate::kernels::{self, Producer, Product, Reduce};

impl Gpu {
    /// What is wrong with `variant` on this device, if anything. An error is no fault of the
    /// variant's, which is tried again later.
    pub(super) fn trial_of(&self, variant: Variant) -> Result<Option<String>> {
        // Elsewhere the samples' sums are exact, so that even a half result must be the same.
        let tolerance = match variant {
            Variant::Attention(_) => 1.0 / 64.0,
            _ => 1e-5,
        };
        let [special, portable] =
            [Some(variant), None].map(|only| sample(&self.on_trial(only), variant));
        match (special, portable?) {
            (Ok(special), portable) => Ok(difference(&special, &portable, tolerance)),
            (Err(error @ CoreError::OutOfMemory { .. }), _) => Err(error),
            (Err(error), _) => Ok(Some(error.to_string())),
        }
    }
}

fn difference(special: &[f32], portable: &[f32], tolerance: f32) -> Option<String> {
    let agree = |a: f32, b: f32| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * a.abs().min(b.abs())
    };
    let (a, b) = special
        .iter()
        .zip(portable)
        .find(|&(&a, &b)| !agree(a, b))?;
    Some(format!("it gave {a} where the portable kernel gave {b}"))
}

fn shaped(x: &Array, shape: &[usize]) -> Array {
    x.viewed(Layout::dense(shape))
}

/// Computes something that depends on `variant`, if `gpu` has it.
fn sample(gpu: &Gpu, variant: Variant) -> Result<Vec<f32>> {
    let upload = |value: fn(i32) -> f32| {
        let values: Vec<_> = (0..128 * 128).map(value).collect();
        gpu.upload(bytemuck::cast_slice(&values), DType::F32)
    };
    // Small multiples of 1/4, whose sums and products are exact in any order.
    let x = upload(|i| ((i * i + i / 7) % 31 - 15) as f32 / 4.0)?;
    let row = shaped(&x, &[255]);
    let cast = |x: &Array, to: DType| fusion::cast(gpu, x, to);
    let in_type = |x: &Array, cores| match cores {
        Cores::F16 => cast(x, DType::F16),
        Cores::Bf16 => cast(x, DType::BF16),
        Cores::Tf32 | Cores::Int8 => Ok(x.clone()),
    };
    let results = match variant {
        Variant::Planes => {
            let odd = View::of(&shaped(&x, &[31, 509]));
            let sum = |dim| Producer::from(Reduce::new(gpu, &odd, ReduceOp::Sum, dim)?).run(gpu);
            vec![sum(1)?, sum(0)?]
        }
        Variant::NarrowTypes => vec![cast(&row, DType::F16)?, cast(&row, DType::U8)?],
        Variant::MathLibrary => {
            use UnaryOp::{Cos, Erf, Exp, Log, Log1p, Sin, Sqrt, Tanh};
            // No function here magnifies the error of those before it by much, so one kernel tries all.
            let unary = [Sin, Exp, Sqrt, Log1p, Tanh, Erf, Cos, Log, Exp]
                .map(|op| Function::Unary(op, DType::F32));
            let binary = [BinaryOp::Pow, BinaryOp::Div].map(|op| Function::Binary(op, DType::F32));
            vec![fusion::chain(
                gpu,
                &row,
                &row,
                unary.into_iter().chain(binary),
            )?]
        }
        Variant::Product(Cores::Int8) => {
            // Whole numbers with 127 in each run lose nothing to rounding. Each block's scale is 1.
            let x = upload(|i| {
                if i % 32 == 0 {
                    127.0
                } else {
                    (i * i % 255 - 127) as f32
                }
            })?;
            let byte = |i: usize| {
                [0x00, 0x3c]
                    .get(i % 34)
                    .copied()
                    .unwrap_or((i * i / 3) as u8)
            };
            let blocks = gpu.upload(&(0..72 * 102).map(byte).collect::<Vec<_>>(), DType::U8)?;
            let factors =
                [shaped(&x, &[77, 96]), shaped(&blocks, &[72, 102])].map(|it| View::of(&it));
            let packing = Some((QuantFormat::Q8_0, Activations::Int8));
            vec![
                Producer::from(Product::linear(gpu, factors.each_ref(), packing, None)?)
                    .run(gpu)?,
            ]
        }
        Variant::Product(cores) => {
            // Ragged, and with one factor in each of the layouts that fragments are loaded from.
            let x = in_type(&x, cores)?;
            let [a, b] = [[77, 136], [136, 72]].map(|shape| View::of(&shaped(&x, &shape)));
            vec![Producer::from(Product::matmul(gpu, &a, &b, Precision::Tf32)?).run(gpu)?]
        }
        Variant::Attention(cores) => {
            // Values of one sign keep the results away from zero.
            let (x, v) = (
                in_type(&x, cores)?,
                in_type(&upload(|i| (1 + i * i % 13) as f32)?, cores)?,
            );
            let [q, k, v] = [(&x, 4, 37), (&x, 2, 75), (&v, 2, 75)]
                .map(|(x, heads, positions)| shaped(x, &[1, heads, positions, 64]));
            vec![kernels::attention(gpu, [&q, &k, &v], None, true, 0.125)?]
        }
    };
    let mut numbers = Vec::new();
    for result in results {
        let result = cast(&result, DType::F32)?;
        let bytes = gpu.download(
            &result.memory,
            result.memory.bytes(),
            &PendingChecks::default(),
        )?;
        numbers.extend(
            bytes
                .chunks_exact(4)
                .map(bytemuck::pod_read_unaligned::<f32>),
        );
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::difference;

    #[test]
    fn a_trial_allows_rounding_and_nothing_more() {
        let portable = [1.0, f32::NAN, f32::INFINITY, 0.0];
        assert_eq!(
            difference(
                &[1.000_000_2, f32::NAN, f32::INFINITY, -0.0],
                &portable,
                1e-5
            ),
            None
        );
        for (position, wrong) in [(0, 1.001), (1, 0.0), (2, f32::MAX), (3, 1e-20)] {
            let mut special = portable;
            special[position] = wrong;
            assert!(
                difference(&special, &portable, 1e-5).is_some(),
                "{special:?}"
            );
        }
    }
}
