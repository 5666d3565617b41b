//! The composite ops that have kernels of their own. The rest decompose, and mostly fuse.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{
    BackwardOp, ElementwiseOp, IndexOp, Op, ProductOp, QuantizedOp, TransformerOp, VisionOp,
};
use tensorjack::{DType, Result, Spec};

use crate::call::Call;
use crate::device::Array;
use crate::fusion::Function;
use crate::kernels::{self, MAX_ROW, Normalization, Normalize, Pooling, Product, reads_format};
use crate::state::GpuBackend;

/// The longest row of a loss or of a norm's gradient.
const MAX_TRAINING_ROW: usize = 1 << 20;

/// Runs a call, given the spec of its first result.
type Kernel<'a> = Box<dyn FnOnce(&Spec) -> Result<Vec<Buffer>> + 'a>;

fn kernel<'a>(run: impl FnOnce(&Spec) -> Result<Vec<Buffer>> + 'a) -> Option<Kernel<'a>> {
    Some(Box::new(run))
}

/// A kernel that runs at once, on operands that have been computed.
fn eager<'a>(
    backend: &'a GpuBackend,
    inputs: &'a [Operand],
    launch: impl FnOnce(&[Array], &Spec) -> Result<Vec<Array>> + 'a,
) -> Option<Kernel<'a>> {
    kernel(move |output| {
        let call = Call::new(&backend.gpu, inputs)?;
        Ok(call.results(launch(&call.arrays, output)?))
    })
}

/// The kernel for a call, if there is one.
pub(crate) fn select<'a>(
    backend: &'a GpuBackend,
    op: &'a Op,
    inputs: &'a [Operand],
) -> Option<Kernel<'a>> {
    // These kernels compute in f32.
    if inputs.iter().any(|input| input.dtype() == DType::F64) {
        return None;
    }
    let (gpu, first) = (&backend.gpu, inputs.first()?);
    let (shape, last) = (first.shape(), first.shape().len().saturating_sub(1));
    // At most one workgroup reads a row, and few of its threads if it is not contiguous.
    let fits = |dim: usize, most: usize| {
        let row = first.layout().dims().nth(dim);
        row.is_some_and(|(len, stride)| len <= if stride <= 1 { most } else { most / 32 })
    };
    let normalize = |kind, dim, eps, [weight, bias]: [bool; 2]| {
        fits(dim, MAX_ROW).then_some(())?;
        kernel(move |_| {
            backend.produce(inputs, |x| {
                let affine = [x.get(1).filter(|_| weight), x.last().filter(|_| bias)];
                Normalize::new(gpu, kind, (&x[0], dim), eps, affine)
            })
        })
    };
    let linear = |packing| {
        kernel(move |_| {
            backend.produce(inputs, |x| {
                Product::linear(gpu, [&x[0], &x[1]], packing, x.get(2))
            })
        })
    };
    let convolve = |window, groups, transposed| {
        kernels::takes_convolution(shape, inputs[1].shape(), window).then_some(())?;
        kernel(move |output| {
            backend.produce(inputs, |x| {
                let settings = (window, groups, transposed);
                Product::convolution(gpu, ([&x[0], &x[1]], x.get(2)), settings, output.shape())
            })
        })
    };
    let embedding = |format| {
        kernel(move |output| {
            let call = Call::new(gpu, inputs)?;
            let x = &call.arrays;
            call.indexing("embedding".into(), 0, |flag| {
                kernels::embedding(gpu, (&x[0], format), &x[1], output.dtype(), flag)
            })
        })
    };
    let pool = |kernel, window, counts_padding| {
        let pooling = Pooling {
            kernel,
            window,
            counts_padding,
        };
        pooling.is_taken().then_some(())?;
        eager(backend, inputs, move |x, output| {
            Ok(vec![pooling.forward(gpu, &x[0], output.shape())?])
        })
    };
    let pool_backward = |kernel, window, counts_padding| {
        let pooling = Pooling {
            kernel,
            window,
            counts_padding,
        };
        pooling
            .is_taken_backward(inputs.last()?.shape())
            .then_some(())?;
        eager(backend, inputs, move |x, output| {
            let (image, grad) = x.split_at(x.len() - 1);
            Ok(vec![pooling.backward(
                gpu,
                image.first(),
                &grad[0],
                output.shape(),
            )?])
        })
    };
    let norm_backward = |eps, centres| {
        fits(last, MAX_TRAINING_ROW).then_some(())?;
        eager(backend, inputs, move |x, _| {
            Ok(vec![kernels::norm_backward(
                gpu,
                [&x[0], &x[1]],
                x.get(2),
                eps,
                centres,
            )?])
        })
    };
    match *op {
        Op::Elementwise(ElementwiseOp::Remainder) if first.dtype().is_float() => {
            kernel(move |output| {
                backend.defer((Function::Remainder(output.dtype()), 0), inputs, output)
            })
        }
        Op::Index(IndexOp::Embedding { .. }) => embedding(None),
        Op::Quantized(QuantizedOp::Embedding { format }) if reads_format(format) => {
            embedding(Some(format))
        }
        Op::Quantized(QuantizedOp::Dequantize { format }) if reads_format(format) => {
            eager(backend, inputs, move |x, _| {
                Ok(vec![kernels::dequantize(gpu, &x[0], format, DType::F32)?])
            })
        }
        Op::Product(ProductOp::Linear) if first.dtype().is_float() => linear(None),
        Op::Quantized(
            QuantizedOp::Linear {
                format,
                activations,
            }
            | QuantizedOp::HalfLinear {
                format,
                activations,
            },
        ) if reads_format(format) => linear(Some((format, activations))),
        Op::Quantized(QuantizedOp::Matmul { format }) if reads_format(format) => {
            kernel(move |_| {
                backend.produce(inputs, |x| {
                    Product::packed_matmul(gpu, [&x[0], &x[1]], format)
                })
            })
        }
        Op::Vision(VisionOp::Conv2d { window, groups }) => convolve(window, groups, false),
        Op::Vision(VisionOp::ConvTranspose2d { window, groups, .. }) => {
            convolve(window, groups, true)
        }
        Op::Vision(VisionOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => pool(kernel_size, window, None),
        Op::Vision(VisionOp::AvgPool2d {
            kernel_size,
            window,
            count_include_pad,
            ..
        }) => pool(kernel_size, window, Some(count_include_pad)),
        Op::Transformer(TransformerOp::Softmax { dim }) => {
            normalize(Normalization::Softmax, dim, 0.0, [false; 2])
        }
        Op::Transformer(TransformerOp::LogSoftmax { dim }) => {
            normalize(Normalization::LogSoftmax, dim, 0.0, [false; 2])
        }
        Op::Transformer(TransformerOp::RmsNorm { eps }) => {
            normalize(Normalization::Rms, last, eps, [true, false])
        }
        Op::Transformer(TransformerOp::LayerNorm { eps, weight, bias }) => {
            normalize(Normalization::Layer, last, eps, [weight, bias])
        }
        Op::Transformer(TransformerOp::Rope { interleaved }) => {
            kernel(move |output| backend.defer((Function::Rope { interleaved }, 0), inputs, output))
        }
        Op::Transformer(TransformerOp::Attention { causal, scale })
            if kernels::takes_attention(gpu, shape[last]) =>
        {
            eager(backend, inputs, move |x, _| {
                Ok(vec![kernels::attention(
                    gpu,
                    [&x[0], &x[1], &x[2]],
                    x.get(3),
                    causal,
                    scale,
                )?])
            })
        }
        // The backward op has one more operand.
        Op::Transformer(TransformerOp::CrossEntropy { ignore_index })
        | Op::Backward(BackwardOp::CrossEntropy { ignore_index })
            if fits(last, MAX_TRAINING_ROW) =>
        {
            kernel(move |_| {
                let call = Call::new(gpu, inputs)?;
                let x = &call.arrays;
                call.indexing(op.name().to_owned().into(), 1, |flag| {
                    kernels::cross_entropy(gpu, [&x[0], &x[1]], ignore_index, x.get(2), flag)
                })
            })
        }
        Op::Backward(BackwardOp::MaxPool2d {
            kernel_size,
            window,
            ..
        }) => pool_backward(kernel_size, window, None),
        Op::Backward(BackwardOp::AvgPool2d {
            kernel_size,
            window,
            count_include_pad,
            ..
        }) => pool_backward(kernel_size, window, Some(count_include_pad)),
        Op::Backward(BackwardOp::LayerNorm { eps }) => norm_backward(eps, true),
        Op::Backward(BackwardOp::RmsNorm { eps }) => norm_backward(eps, false),
        Op::Backward(BackwardOp::Attention { causal, scale }) => {
            let (keys, values) = (inputs[1].shape(), inputs[2].shape());
            kernels::takes_attention_backward(gpu, keys[2], [keys[3], values[3]]).then_some(())?;
            eager(backend, inputs, move |x, _| {
                kernels::attention_backward(
                    gpu,
                    [&x[0], &x[1], &x[2], &x[3]],
                    x.get(4),
                    causal,
                    scale,
                )
            })
        }
        _ => None,
    }
}
