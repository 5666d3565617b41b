//! Timing single ops.

use std::num::NonZeroUsize;
use std::time::Duration;

use serde::Serialize;
use tensorjack::op::{BackwardOp, Window};
use tensorjack::{AttentionOptions, ConvOptions, DType, Device, Result, Tensor};
use web_time::Instant;

const SAMPLES: usize = 7;
const SAMPLE_TIME: Duration = Duration::from_millis(15);

type Op = fn(&[Tensor]) -> Result<Tensor>;
type Shapes = Vec<Vec<usize>>;

/// Each op, with the shapes of its operands at each size that is timed.
fn table() -> Vec<(&'static str, Op, Vec<Shapes>)> {
    let matrices =
        |operands: fn(usize, usize) -> Shapes| vec![operands(64, 256), operands(2048, 2048)];
    let one = || matrices(|rows, columns| vec![vec![rows, columns]]);
    let product = |m, k, n| vec![vec![m, k], vec![k, n]];
    let products = vec![
        product(64, 64, 64),
        product(256, 256, 256),
        product(1024, 1024, 1024),
        product(1, 2048, 2048),
        product(16, 2048, 2048),
        product(4096, 64, 64),
        vec![vec![32, 128, 64], vec![32, 64, 128]],
    ];
    let convolution = |inputs, side, outputs, kernel| {
        vec![
            vec![1, inputs, side, side],
            vec![outputs, inputs, kernel, kernel],
        ]
    };
    let convolutions = vec![
        convolution(16, 32, 16, 3),
        convolution(64, 56, 64, 3),
        convolution(256, 56, 64, 1),
    ];
    let heads = |positions| vec![vec![1, 8, positions, 64]; 3];
    vec![
        ("matmul", |x| x[0].matmul(&x[1]), products),
        (
            "conv2d",
            |x| {
                x[0].conv2d(
                    &x[1],
                    None,
                    ConvOptions::new().with_padding([x[1].size(2)? / 2; 2]),
                )
            },
            convolutions,
        ),
        (
            "causal_attention",
            |x| x[0].attention(&x[1], &x[2], AttentionOptions::new().with_causal(true)),
            vec![heads(64), heads(1024)],
        ),
        ("softmax", |x| x[0].softmax(-1), one()),
        (
            "layer_norm",
            |x| x[0].layer_norm(Some(&x[1]), Some(&x[2]), 1e-5),
            matrices(|rows, columns| vec![vec![rows, columns], vec![columns], vec![columns]]),
        ),
        (
            "rms_norm",
            |x| x[0].rms_norm(Some(&x[1]), 1e-5),
            matrices(|rows, columns| vec![vec![rows, columns], vec![columns]]),
        ),
        ("sum_dim0", |x| x[0].sum([0], true), one()),
        ("sum_dim1", |x| x[0].sum([1], true), one()),
        ("amax_dim0", |x| x[0].amax([0], true), one()),
        ("amax_dim1", |x| x[0].amax([1], true), one()),
        (
            "transposed_copy",
            |x| x[0].transpose(0, 1)?.contiguous(),
            one(),
        ),
        (
            "swapped_heads_copy",
            |x| x[0].transpose(1, 2)?.contiguous(),
            vec![vec![vec![1, 32, 8, 64]], vec![vec![8, 512, 16, 64]]],
        ),
        (
            "add",
            |x| x[0].add(&x[1]),
            [
                vec![vec![vec![1, 1]; 2]],
                matrices(|rows, columns| vec![vec![rows, columns]; 2]),
            ]
            .concat(),
        ),
        (
            "add_row",
            |x| x[0].add(&x[1]),
            matrices(|rows, columns| vec![vec![rows, columns], vec![1, columns]]),
        ),
        ("exp", |x| x[0].exp(), one()),
        ("gelu", |x| x[0].gelu(), one()),
        (
            "chain",
            |x| x[0].mul(&x[1])?.add(&x[2])?.tanh()?.mul(0.5)?.exp(),
            matrices(|rows, columns| vec![vec![rows, columns]; 3]),
        ),
    ]
}

/// The ops that backward passes spend their time in. A convolution's stride is the ratio of its two
/// sides, and it is padded unless the stride is its kernel's size.
fn backward_table() -> Vec<(&'static str, Op, Vec<Shapes>)> {
    let convolution = |[channels, side]: [usize; 2], filters, kernel, stride| {
        vec![
            vec![8, channels, side, side],
            vec![filters, channels, kernel, kernel],
            vec![8, filters, side / stride, side / stride],
        ]
    };
    let convolutions = vec![
        convolution([64, 28], 64, 3, 1),
        convolution([64, 28], 128, 3, 2),
        convolution([3, 64], 192, 16, 16),
    ];
    let pools = || vec![vec![vec![8, 64, 56, 56], vec![8, 64, 28, 28]]];
    let rows = |rows, columns| vec![vec![rows, columns], vec![rows, columns], vec![columns]];
    vec![
        (
            "conv2d_input_backward",
            |x| {
                let (
                    Window {
                        stride, padding, ..
                    },
                    kernel,
                ) = (window_of(x)?, x[1].size(2)?);
                let options = ConvOptions::new().with_stride(stride).with_padding(padding);
                x[2].conv_transpose2d(
                    &x[1],
                    None,
                    options,
                    [stride[0] + 2 * padding[0] - kernel; 2],
                )
            },
            convolutions.clone(),
        ),
        (
            "conv2d_weight_backward",
            |x| {
                let (kernel_size, window) = ([x[1].size(2)?; 2], window_of(x)?);
                backward(
                    BackwardOp::Conv2dWeight {
                        kernel_size,
                        window,
                        groups: 1,
                    },
                    [&x[0], &x[2]],
                )
            },
            convolutions,
        ),
        (
            "max_pool2d_backward",
            |x| {
                let (kernel_size, window) = ([3; 2], square(2, 1));
                backward(
                    BackwardOp::MaxPool2d {
                        kernel_size,
                        window,
                        ceil_mode: false,
                    },
                    x,
                )
            },
            pools(),
        ),
        (
            "avg_pool2d_backward",
            |x| {
                let op = BackwardOp::AvgPool2d {
                    input_size: [x[0].size(2)?; 2],
                    kernel_size: [2; 2],
                    window: square(2, 0),
                    ceil_mode: false,
                    count_include_pad: true,
                };
                backward(op, &x[1..])
            },
            pools(),
        ),
        (
            "batch_norm_backward",
            |x| backward(BackwardOp::BatchNormTraining { eps: 1e-5 }, x),
            vec![vec![vec![8, 64, 56, 56], vec![8, 64, 56, 56], vec![64]]],
        ),
        (
            "layer_norm_backward",
            |x| backward(BackwardOp::LayerNorm { eps: 1e-5 }, x),
            vec![rows(64, 256), rows(2048, 2048)],
        ),
        (
            "causal_attention_backward",
            |x| {
                backward(
                    BackwardOp::Attention {
                        causal: true,
                        scale: 0.125,
                    },
                    x,
                )
            },
            vec![vec![vec![1, 8, 64, 64]; 4], vec![vec![1, 8, 1024, 64]; 4]],
        ),
    ]
}

fn square(stride: usize, padding: usize) -> Window {
    Window {
        stride: [stride; 2],
        padding: [padding; 2],
        dilation: [1; 2],
    }
}

/// From a convolution's input, weight and result.
fn window_of(x: &[Tensor]) -> Result<Window> {
    let (stride, kernel) = (x[0].size(2)? / x[2].size(2)?, x[1].size(2)?);
    Ok(square(
        stride,
        if stride == kernel { 0 } else { kernel / 2 },
    ))
}

fn backward<'a>(op: BackwardOp, operands: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
    let operands = Vec::from_iter(operands);
    Ok(Tensor::apply(&op.into(), &operands, operands[0].device())?.swap_remove(0))
}

/// The product of two squares that a name such as `bf16_matmul_4096` asks for. It is no row of the
/// table, since a size that shows a GPU's speed takes minutes on anything else.
fn named_product(name: &str) -> Option<(&str, Op, Vec<Shapes>)> {
    let side: NonZeroUsize = name.strip_prefix("bf16_matmul_")?.parse().ok()?;
    let operands = vec![vec![side.get(); 2]; 2];
    Some((name, |x| x[0].matmul(&x[1]), vec![operands]))
}

/// The time of one op at one size.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct OpTime {
    /// Such as `matmul`, or `sum_dim0`.
    pub op: String,
    /// Those of its operands.
    pub shapes: Vec<Vec<usize>>,
    /// The median of one call, with the wait for its result.
    pub seconds: f64,
}

/// Times common ops in `f32`, each as the iterator reaches it: those whose names contain `filter`.
///
/// A filter such as `bf16_matmul_4096` times one product of two such squares in `bf16`.
pub fn time_ops(device: &Device, filter: &str) -> impl Iterator<Item = Result<OpTime>> {
    let (mut ops, dtype) = match named_product(filter) {
        Some(product) => (vec![product], DType::BF16),
        None => ([table(), backward_table()].concat(), DType::F32),
    };
    ops.retain(|(name, ..)| name.contains(filter));
    let time = move |name: &str, op, shapes: Shapes| {
        let seeded = shapes.iter().zip(0..);
        let inputs = seeded.map(|(shape, seed)| Tensor::randn(shape, seed, dtype, device));
        Ok(OpTime {
            op: name.into(),
            seconds: median_seconds(op, &inputs.collect::<Result<Vec<_>>>()?, device)?,
            shapes,
        })
    };
    ops.into_iter().flat_map(move |(name, op, sizes)| {
        sizes.into_iter().map(move |shapes| time(name, op, shapes))
    })
}

fn median_seconds(op: Op, inputs: &[Tensor], device: &Device) -> Result<f64> {
    let time = |calls: u32| -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..calls {
            // A lazy backend never computes a result that is dropped before the wait.
            let _result = op(inputs)?;
            if !device.is_cpu() {
                device.synchronize()?;
            }
        }
        Ok(start.elapsed())
    };
    // The first call may compile a kernel. Finding how many calls fill a sample warms up the rest.
    time(1)?;
    let mut calls = 1;
    while time(calls)? < SAMPLE_TIME {
        calls *= 2;
    }
    let mut samples = (0..SAMPLES)
        .map(|_| time(calls))
        .collect::<Result<Vec<_>>>()?;
    samples.sort();
    Ok(samples[SAMPLES / 2].as_secs_f64() / f64::from(calls))
}
