//! The composite ops that have kernels of their own.

use std::cell::Cell;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{
    BackwardOp, CopyOp, ElementwiseOp, IndexOp, Op, ProductOp, QuantizedOp, RecurrentOp,
    ReductionOp, ResampleOp, SignalOp, TransformerOp, VisionOp,
};
use tensorjack::{DType, Result, Spec};

use crate::cpu::Cpu;
use crate::kernels::phases::Phases;
use crate::kernels::pool::Windows;
use crate::kernels::product::conv::{self, Slide};
use crate::kernels::{
    attention, copy, elementwise, fourier, index, interpolate, loss, norm, pool, product,
    recurrent, reduce, rows,
};

type Kernel<'a> = &'a dyn Fn(&Cpu, &mut [Operand], &[Spec]) -> Result<Vec<Buffer>>;
/// The kernel of an op with one result.
type Single<'a> = &'a dyn Fn(&Cpu, &mut [Operand], &Spec) -> Result<Buffer>;

/// Hands `then` the kernel for a call, if there is one. It is lent, not boxed, since a small op takes
/// little longer than an allocation.
pub(crate) fn select<I: AsRef<[Operand]>, R>(
    op: &Op,
    inputs: I,
    then: impl FnOnce(I, Kernel<'_>) -> R,
) -> Option<R> {
    let first = inputs
        .as_ref()
        .first()
        .filter(|_| suits(op, inputs.as_ref()))?;
    let in_f32 = first.dtype().accumulator() == DType::F32;
    let innermost = first
        .shape()
        .iter()
        .rposition(|&size| size != 1)
        .unwrap_or(0);
    let reads = |format| product::unpacker(format).is_some();
    let call = Cell::new(Some((inputs, then)));
    let run_all = |kernel: Kernel<'_>| call.take().map(|(inputs, then)| then(inputs, kernel));
    let run = |kernel: Single<'_>| run_all(&|cpu, x, out| Ok(vec![kernel(cpu, x, &out[0])?]));
    match *op {
        Op::Copy(CopyOp::Cat { dim }) => run(&|cpu, x, out| copy::cat(cpu, x, dim, out)),
        Op::Index(IndexOp::IndexSelect { dim }) => {
            run(&|cpu, x, _| index::select(cpu, op.name(), x, dim))
        }
        Op::Index(IndexOp::Embedding { .. }) => run(&|cpu, x, out| index::embedding(cpu, x, out)),
        Op::Elementwise(ElementwiseOp::WithScalar {
            op,
            value,
            reversed,
        }) => run(&|cpu, x, out| elementwise::with_scalar(cpu, op, value, reversed, x, out)),
        Op::Reduction(ReductionOp::Over { kind, ref dims }) => {
            let (op, dims) = reduce::as_primitive(kind, dims)?;
            run(&|cpu, x, out| reduce::reduce(cpu, op, &x[0], dims.clone(), out))
        }
        Op::Quantized(QuantizedOp::Dequantize { format }) if reads(format) => {
            run(&|cpu, x, out| product::dequantize(cpu, format, &x[0], out))
        }
        Op::Quantized(QuantizedOp::Embedding { format }) if reads(format) => {
            run(&|cpu, x, out| product::packed_embedding(cpu, format, x, out))
        }
        Op::Quantized(QuantizedOp::Linear {
            format,
            activations,
        }) if reads(format) => {
            run(&|cpu, x, out| product::packed_linear(cpu, format, activations, x, out))
        }
        Op::Quantized(QuantizedOp::Matmul { format }) if reads(format) => {
            run(&|cpu, x, out| product::packed_matmul(cpu, format, x, out))
        }
        // The kernels below compute in f32.
        _ if !in_f32 => None,
        Op::Elementwise(ElementwiseOp::Clamp { min, max }) => {
            run(&|cpu, x, out| elementwise::clamp(cpu, min, max, x, out))
        }
        Op::Elementwise(op) => {
            let function = elementwise::function(op)?;
            run(&|cpu, x, out| elementwise::apply(cpu, function, x, out))
        }
        Op::Product(ProductOp::Linear) => run(&|cpu, x, out| product::linear(cpu, x, out)),
        Op::Transformer(TransformerOp::Softmax { dim }) if dim >= innermost => {
            run(&|cpu, x, out| rows::softmax(cpu, &x[0], dim, false, out))
        }
        Op::Transformer(TransformerOp::LogSoftmax { dim }) if dim >= innermost => {
            run(&|cpu, x, out| rows::softmax(cpu, &x[0], dim, true, out))
        }
        Op::Transformer(TransformerOp::LayerNorm { eps, weight, bias }) => run(&|cpu, x, out| {
            let affine = [x.get(1).filter(|_| weight), x.last().filter(|_| bias)];
            norm::rows(cpu, &x[0], affine, eps, true, out)
        }),
        Op::Transformer(TransformerOp::RmsNorm { eps }) => {
            run(&|cpu, x, out| norm::rows(cpu, &x[0], [x.get(1), None], eps, false, out))
        }
        Op::Transformer(TransformerOp::Rope { interleaved }) => {
            run(&|cpu, x, out| rows::rope(cpu, x, interleaved, out))
        }
        Op::Transformer(TransformerOp::Attention { causal, scale }) => {
            run(&|cpu, x, out| attention::attention(cpu, x, causal, scale as f32, out))
        }
        Op::Transformer(TransformerOp::CrossEntropy { ignore_index }) => {
            run(&|cpu, x, out| loss::cross_entropy(cpu, x, ignore_index, out))
        }
        Op::Recurrent(RecurrentOp::Lstm) => run_all(&|cpu, x, out| recurrent::lstm(cpu, x, out)),
        Op::Vision(VisionOp::Conv2d { window, groups }) => {
            run(&|cpu, x, out| conv::conv2d(cpu, x, window, groups, false, out))
        }
        Op::Vision(VisionOp::Conv2dRelu { window, groups }) => {
            run(&|cpu, x, out| conv::conv2d(cpu, x, window, groups, true, out))
        }
        Op::Vision(VisionOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => run(&|cpu, x, out| pool::max_pool(cpu, &x[0], kernel_size, window, out)),
        Op::Vision(VisionOp::ConvTranspose2d { window, groups, .. }) => {
            run(&|cpu, x, out| conv::conv_transpose2d(cpu, x, window, groups, out))
        }
        Op::Vision(VisionOp::Conv3d {
            stride,
            padding,
            dilation,
            groups,
        }) => {
            let slides = [0, 1, 2].map(|axis| Slide {
                stride: stride[axis],
                padding: padding[axis],
                dilation: dilation[axis],
            });
            run(&|cpu, x, out| conv::convolve(cpu, x, &slides, groups, out))
        }
        // A sum over a large window is left to the reductions, which go in rounds.
        Op::Vision(VisionOp::AvgPool2d {
            kernel_size,
            window,
            count_include_pad,
            ..
        }) if kernel_size[0].saturating_mul(kernel_size[1]) <= 25 => run(&|cpu, x, out| {
            let windows = Windows::new(kernel_size, window, x[0].shape(), out.shape());
            pool::avg_pool(cpu, x, windows, count_include_pad, out)
        }),
        Op::Vision(VisionOp::BatchNorm { eps }) => {
            run(&|cpu, x, out| norm::channels(cpu, x, eps, out))
        }
        Op::Vision(VisionOp::BatchNormTraining { eps }) => {
            run_all(&|cpu, x, out| norm::batch(cpu, x, eps, out))
        }
        Op::Vision(VisionOp::GroupNorm { num_groups, eps }) => {
            run(&|cpu, x, out| norm::groups(cpu, x, num_groups, eps, out))
        }
        Op::Resample(ResampleOp::Interpolate {
            ref size,
            mode,
            align_corners,
            antialias: false,
        }) if size.len() <= 2 && interpolate::knows(mode) => {
            run(&|cpu, x, out| interpolate::interpolate(cpu, x, mode, align_corners, out))
        }
        Op::Signal(op @ (SignalOp::Rfft { n } | SignalOp::Irfft { n })) => {
            let (radices, inverse) = (fourier::radices(n)?, op == SignalOp::Irfft { n });
            run(&|cpu, x, out| fourier::transform(cpu, &x[0], n, &radices, inverse, out))
        }
        Op::Backward(BackwardOp::Attention { causal, scale }) => {
            run_all(&|cpu, x, out| attention::gradients(cpu, x, causal, scale as f32, out))
        }
        Op::Backward(BackwardOp::CrossEntropy { ignore_index }) => {
            run(&|cpu, x, out| loss::cross_entropy_backward(cpu, x, ignore_index, out))
        }
        Op::Backward(BackwardOp::Lstm) => {
            run_all(&|cpu, x, out| recurrent::lstm_backward(cpu, x, out))
        }
        Op::Backward(BackwardOp::LayerNorm { eps }) => {
            run(&|cpu, x, out| norm::rows_backward(cpu, x, eps, true, out))
        }
        Op::Backward(BackwardOp::RmsNorm { eps }) => {
            run(&|cpu, x, out| norm::rows_backward(cpu, x, eps, false, out))
        }
        Op::Backward(BackwardOp::BatchNormTraining { eps }) => {
            run_all(&|cpu, x, out| norm::batch_backward(cpu, x, eps, out))
        }
        Op::Backward(BackwardOp::Conv2dWeight { window, groups, .. }) => {
            run(&|cpu, x, out| conv::weight_gradient(cpu, x, window, groups, out))
        }
        Op::Backward(BackwardOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => run(&|cpu, x, out| {
            let windows = Windows::new(kernel_size, window, out.shape(), x[1].shape());
            pool::max_pool_backward(cpu, x, windows, out)
        }),
        Op::Backward(BackwardOp::AvgPool2d {
            kernel_size,
            window,
            count_include_pad,
            ..
        }) => run(&|cpu, x, out| {
            let windows = Windows::new(kernel_size, window, out.shape(), x[0].shape());
            pool::avg_pool_backward(cpu, x, windows, count_include_pad, out)
        }),
        _ => None,
    }
}

/// False at the sizes where an op's kernel is slower than its decomposition, or cannot count.
fn suits(op: &Op, inputs: &[Operand]) -> bool {
    let (first, second) = (inputs[0].shape(), |dim: usize| inputs[1].shape()[dim]);
    let has_phases = |kernel, window| !Phases::is_wasteful([first[2], first[3]], kernel, window);
    match *op {
        Op::Vision(VisionOp::Conv2d { window, .. } | VisionOp::Conv2dRelu { window, .. }) => {
            has_phases([second(2), second(3)], window)
        }
        Op::Vision(VisionOp::ConvTranspose2d { .. }) => second(1) >= conv::LEAST_FILTERS,
        Op::Vision(VisionOp::Conv3d { groups, .. }) => second(0) / groups >= conv::LEAST_FILTERS,
        Op::Backward(BackwardOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => first[2] * first[3] < u32::MAX as usize && has_phases(kernel_size, window),
        Op::Recurrent(RecurrentOp::Lstm) | Op::Backward(BackwardOp::Lstm) => {
            first[0] * first[1] >= recurrent::LEAST_ROWS
        }
        _ => true,
    }
}
