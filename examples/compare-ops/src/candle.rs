//! The rows on candle's CPU device.

use candle_core::{Device, Result, Tensor};
use candle_nn::ops;

use crate::{Row, median_seconds};

pub fn time(row: &Row) -> Option<f64> {
    let op: fn(&[Tensor]) -> Result<Tensor> = match row.op.as_str() {
        "matmul" => |x| x[0].matmul(&x[1]),
        "conv2d" => |x| x[0].conv2d(&x[1], x[1].dim(2)? / 2, 1, 1, 1),
        "causal_attention" => |x| {
            let scores = (x[0].matmul(&x[1].t()?)? * (x[0].dim(3)? as f64).powf(-0.5))?;
            ops::softmax_last_dim(&scores.broadcast_add(&x[3])?)?.matmul(&x[2])
        },
        "softmax" => |x| ops::softmax_last_dim(&x[0]),
        "layer_norm" => |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5),
        "rms_norm" => |x| ops::rms_norm(&x[0], &x[1], 1e-5),
        "sum_dim0" => |x| x[0].sum_keepdim(0),
        "sum_dim1" => |x| x[0].sum_keepdim(1),
        "amax_dim0" => |x| x[0].max_keepdim(0),
        "amax_dim1" => |x| x[0].max_keepdim(1),
        "transposed_copy" => |x| x[0].t()?.contiguous(),
        "swapped_heads_copy" => |x| x[0].transpose(1, 2)?.contiguous(),
        "add" => |x| &x[0] + &x[1],
        "add_row" => |x| x[0].broadcast_add(&x[1]),
        "exp" => |x| x[0].exp(),
        "gelu" => |x| x[0].gelu_erf(),
        "chain" => |x| (((&x[0] * &x[1])? + &x[2])?.tanh()? * 0.5)?.exp(),
        _ => return None,
    };
    let random = |shape: &Vec<usize>| Tensor::randn(0_f32, 1.0, shape.as_slice(), &Device::Cpu);
    let mut inputs = row
        .shapes
        .iter()
        .map(random)
        .collect::<Result<Vec<_>>>()
        .ok()?;
    if row.op == "causal_attention" {
        inputs.push(
            Tensor::tril2(row.shapes[0][2], candle_core::DType::F32, &Device::Cpu)
                .ok()?
                .log()
                .ok()?,
        );
    }
    op(&inputs).ok()?;
    Some(median_seconds(|| op(&inputs)))
}
