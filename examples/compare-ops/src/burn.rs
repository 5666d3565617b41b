//! The rows on a Burn backend.

use burn_tensor::backend::Backend;
use burn_tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn_tensor::{Distribution, Tensor, TensorPrimitive, activation, module};

use crate::{Row, median_seconds};

/// Times `op` on operands of rank `D`. A GPU is waited for after each call, as `bench --ops` does.
fn timed<B: Backend, const D: usize>(
    row: &Row,
    wait: bool,
    op: impl Fn(&[Tensor<B, D>]) -> Tensor<B, D>,
) -> f64 {
    let device = Default::default();
    let random = |shape: &Vec<usize>| {
        let padded: [usize; D] = std::array::from_fn(|dim| {
            (dim + shape.len())
                .checked_sub(D)
                .map_or(1, |dim| shape[dim])
        });
        Tensor::random(padded, Distribution::Normal(0.0, 1.0), &device)
    };
    let inputs: Vec<_> = row.shapes.iter().map(random).collect();
    median_seconds(|| {
        let result = op(&inputs);
        if wait {
            B::sync(&device).expect("the device works");
        }
        result
    })
}

/// Burn's fused layer norm, which its `LayerNorm` module calls.
fn layer_norm<B: Backend>(x: &[Tensor<B, 2>]) -> Tensor<B, 2> {
    let vector = |row: &Tensor<B, 2>| row.clone().flatten::<1>(0, 1).into_primitive().tensor();
    let normal = B::layer_norm(
        x[0].clone().into_primitive().tensor(),
        vector(&x[1]),
        Some(vector(&x[2])),
        1e-5,
    );
    Tensor::from_primitive(TensorPrimitive::Float(normal))
}

/// Burn has no op that makes a view contiguous, so the copies have no figure.
pub fn time<B: Backend>(row: &Row, wait: bool) -> Option<f64> {
    let matrices = |op: fn(&[Tensor<B, 2>]) -> Tensor<B, 2>| timed(row, wait, op);
    Some(match row.op.as_str() {
        "matmul" if row.shapes[0].len() == 3 => {
            timed::<B, 3>(row, wait, |x| x[0].clone().matmul(x[1].clone()))
        }
        "matmul" => matrices(|x| x[0].clone().matmul(x[1].clone())),
        "conv2d" => timed::<B, 4>(row, wait, |x| {
            let options = ConvOptions::new([1; 2], [row.shapes[1][2] / 2; 2], [1; 2], 1);
            module::conv2d(x[0].clone(), x[1].clone(), None, options)
        }),
        "causal_attention" => timed::<B, 4>(row, wait, |x| {
            let options = AttentionModuleOptions {
                is_causal: true,
                ..Default::default()
            };
            module::attention(
                x[0].clone(),
                x[1].clone(),
                x[2].clone(),
                None,
                None,
                options,
            )
        }),
        "softmax" => matrices(|x| activation::softmax(x[0].clone(), 1)),
        "layer_norm" => matrices(layer_norm),
        "rms_norm" => matrices(|x| {
            x[0].clone() / (x[0].clone().square().mean_dim(1) + 1e-5).sqrt() * x[1].clone()
        }),
        "sum_dim0" => matrices(|x| x[0].clone().sum_dim(0)),
        "sum_dim1" => matrices(|x| x[0].clone().sum_dim(1)),
        "amax_dim0" => matrices(|x| x[0].clone().max_dim(0)),
        "amax_dim1" => matrices(|x| x[0].clone().max_dim(1)),
        "add" | "add_row" => matrices(|x| x[0].clone() + x[1].clone()),
        "exp" => matrices(|x| x[0].clone().exp()),
        "gelu" => matrices(|x| activation::gelu(x[0].clone())),
        "chain" => matrices(|x| ((x[0].clone() * x[1].clone() + x[2].clone()).tanh() * 0.5).exp()),
        _ => return None,
    })
}
