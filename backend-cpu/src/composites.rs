//! The composite ops that have kernels of their own.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{
    CopyOp, ElementwiseOp, IndexOp, Op, ProductOp, QuantizedOp, ReductionOp, TransformerOp,
    VisionOp,
};
use tensorjack::{DType, Result, Spec};

use crate::cpu::Cpu;
use crate::kernels::{attention, copy, elementwise, index, pool, product, reduce, rows};

type Kernel<'a> = &'a dyn Fn(&Cpu, &mut [Operand], &Spec) -> Result<Buffer>;

/// Hands `then` the kernel for a call, if there is one. It is lent, not boxed, since a small op takes
/// little longer than an allocation.
pub(crate) fn select<I: AsRef<[Operand]>, R>(
    op: &Op,
    inputs: I,
    then: impl FnOnce(I, Kernel<'_>) -> R,
) -> Option<R> {
    let first = inputs.as_ref().first()?;
    let in_f32 = first.dtype().accumulator() == DType::F32;
    let innermost = first
        .shape()
        .iter()
        .rposition(|&size| size != 1)
        .unwrap_or(0);
    let reads = |format| product::unpacker(format).is_some();
    let run = |kernel: Kernel<'_>| Some(then(inputs, kernel));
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
            rows::norm(cpu, &x[0], affine, eps, true, out)
        }),
        Op::Transformer(TransformerOp::RmsNorm { eps }) => {
            run(&|cpu, x, out| rows::norm(cpu, &x[0], [x.get(1), None], eps, false, out))
        }
        Op::Transformer(TransformerOp::Rope { interleaved }) => {
            run(&|cpu, x, out| rows::rope(cpu, x, interleaved, out))
        }
        Op::Transformer(TransformerOp::Attention { causal, scale }) => {
            run(&|cpu, x, out| attention::attention(cpu, x, causal, scale as f32, out))
        }
        Op::Vision(VisionOp::Conv2d { window, groups }) => {
            run(&|cpu, x, out| product::conv2d(cpu, x, window, groups, out))
        }
        Op::Vision(VisionOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => run(&|cpu, x, out| pool::max_pool(cpu, &x[0], kernel_size, window, out)),
        _ => None,
    }
}
