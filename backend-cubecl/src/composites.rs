//! The composite ops that have kernels of their own. The rest decompose, and mostly fuse.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{IndexOp, Op, ProductOp, QuantizedOp, TransformerOp};
use tensorjack::{CoreError, DType, Result};

use crate::call::Call;
use crate::device::Gpu;
use crate::kernels::{self, MAX_ROW, Normalization, reads_format};

pub(crate) fn takes(gpu: &Gpu, op: &Op, inputs: &[Operand]) -> bool {
    // These kernels compute in f32.
    let Some(x) = inputs
        .first()
        .filter(|_| inputs.iter().all(|input| input.dtype() != DType::F64))
    else {
        return false;
    };
    let width = x.shape().last().copied().unwrap_or(1);
    match *op {
        Op::Product(ProductOp::Linear) => x.dtype().is_float(),
        Op::Index(IndexOp::Embedding { .. }) | Op::Transformer(TransformerOp::Rope { .. }) => true,
        Op::Transformer(TransformerOp::Softmax { dim } | TransformerOp::LogSoftmax { dim }) => {
            // Few threads share a row that is not contiguous.
            x.shape()[dim]
                <= if x.layout().strides()[dim] <= 1 {
                    MAX_ROW
                } else {
                    MAX_ROW / 32
                }
        }
        Op::Transformer(TransformerOp::RmsNorm { .. } | TransformerOp::LayerNorm { .. }) => {
            width
                <= if x.layout().strides().last() <= Some(&1) {
                    MAX_ROW
                } else {
                    MAX_ROW / 32
                }
        }
        Op::Transformer(TransformerOp::Attention { .. }) => kernels::takes_attention(gpu, width),
        Op::Quantized(
            QuantizedOp::Dequantize { format }
            | QuantizedOp::Linear { format, .. }
            | QuantizedOp::Matmul { format }
            | QuantizedOp::Embedding { format },
        ) => reads_format(format),
        _ => false,
    }
}

pub(crate) fn run(gpu: &Gpu, op: &Op, inputs: &[Operand]) -> Result<Vec<Buffer>> {
    let call = Call::new(gpu, inputs)?;
    let operands = &call.arrays[..];
    let (x, last) = (&operands[0], operands[0].shape().len() - 1);
    let softmax = |kind, dim| kernels::normalize(gpu, kind, (x, dim), 0.0, [None, None]);
    let embedding = |format, dtype| {
        call.indexing("embedding".into(), 0, |flag| {
            kernels::embedding(gpu, (x, format), &operands[1], dtype, flag)
        })
    };
    let result = match *op {
        Op::Index(IndexOp::Embedding { dtype }) => return embedding(None, dtype),
        Op::Quantized(QuantizedOp::Embedding { format }) => {
            return embedding(Some(format), DType::F32);
        }
        Op::Quantized(QuantizedOp::Dequantize { format }) => kernels::dequantize(gpu, x, format),
        Op::Quantized(QuantizedOp::Linear { format, .. }) => {
            kernels::linear(gpu, x, &operands[1], Some(format), None)
        }
        Op::Quantized(QuantizedOp::Matmul { format }) => {
            kernels::packed_matmul(gpu, x, &operands[1], format)
        }
        Op::Product(ProductOp::Linear) => {
            kernels::linear(gpu, x, &operands[1], None, operands.get(2))
        }
        Op::Transformer(TransformerOp::Softmax { dim }) => softmax(Normalization::Softmax, dim),
        Op::Transformer(TransformerOp::LogSoftmax { dim }) => {
            softmax(Normalization::LogSoftmax, dim)
        }
        Op::Transformer(TransformerOp::RmsNorm { eps }) => kernels::normalize(
            gpu,
            Normalization::Rms,
            (x, last),
            eps,
            [operands.get(1), None],
        ),
        Op::Transformer(TransformerOp::LayerNorm { eps, weight, bias }) => {
            let affine = [
                operands.get(1).filter(|_| weight),
                operands.last().filter(|_| bias),
            ];
            kernels::normalize(gpu, Normalization::Layer, (x, last), eps, affine)
        }
        Op::Transformer(TransformerOp::Rope { interleaved }) => {
            kernels::rope(gpu, [x, &operands[1], &operands[2]], interleaved)
        }
        Op::Transformer(TransformerOp::Attention { causal, scale }) => kernels::attention(
            gpu,
            [x, &operands[1], &operands[2]],
            operands.get(3),
            causal,
            scale,
        ),
        _ => Err(CoreError::not_implemented(format!(
            "a GPU kernel for {}",
            op.name()
        ))),
    };
    Ok(call.results([result?]))
}
