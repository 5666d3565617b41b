//! The faults: kinds of mistake that real backends have shipped.

use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensorjack::DType::{BF16, Bool, F16, F32, F64, I32, I64, U32};
use tensorjack::Tensor;
use tensorjack::op::{
    Activations, BinaryOp, ElementwiseOp, Op, Primitive, QuantizedOp, Reduction, ReductionOp,
    TransformerOp, VisionOp,
};
use tensorjack::quant::QuantFormat;

use crate::faulty::Kernel;
use crate::mistakes::*;

/// What is wrong, the op that it is wrong in, and the wrong kernel.
pub type Fault = (&'static str, &'static str, Kernel);

pub const LAYOUTS: &[Fault] = &[
    ("ignores the offset", "add", |c| ignore_offset(c, 0)),
    ("ignores the weight's offset", "conv2d", |c| {
        ignore_offset(c, 1)
    }),
    ("ignores the index's offset", "gather", |c| {
        ignore_offset(c, 1)
    }),
    ("ignores the last part's offset", "cat", |c| {
        ignore_offset(c, c.inputs.len() - 1)
    }),
    ("ignores strides", "exp", |c| ignore_strides(c, 0)),
    ("ignores the strides of the keys", "attention", |c| {
        ignore_strides(c, 1)
    }),
    ("ignores a transposed right side", "matmul", |c| {
        when(c, is_transposed(&c.inputs[1]), |c| ignore_strides(c, 1))
    }),
    ("takes a broadcast for dense", "sum", |c| {
        when(c, is_broadcast(c.x()), |c| ignore_strides(c, 0))
    }),
    ("looks only at the first operand's layout", "mul", |c| {
        let dense_pair =
            c.inputs.len() == 2 && c.x().layout().is_dense() && !is_broadcast(&c.inputs[1]);
        when(c, dense_pair, |c| ignore_strides(c, 1))
    }),
    ("aligns the offset down for vector loads", "tanh", |c| {
        let layout = c.x().layout();
        when(c, layout.is_contiguous() && layout.numel() % 4 == 0, |c| {
            c.misread(0, c.x().layout().strides(), c.x().layout().offset() / 4 * 4)
        })
    }),
];

pub const SIZES: &[Fault] = &[
    ("drops the tail of a vector loop", "neg", |c| {
        keep_first(&c.right()?, (c.x().numel() / 8 * 8).max(8))
    }),
    ("drops the last of a word of bytes", "bitwise_not", |c| {
        when(c, c.x().dtype().size() == 1, |c| {
            keep_first(&c.right()?, c.x().numel() / 4 * 4)
        })
    }),
    ("drops the tail of a long row", "sum", |c| {
        when(c, width(c) > 256, |c| {
            c.with(0, keep_columns(c.x(), width(c) / 256 * 256)?)
        })
    }),
    ("drops an odd last stage", "matmul", |c| {
        when(c, width(c) > 32 && width(c) % 64 == 32, |c| {
            c.with(0, keep_columns(c.x(), width(c) - 32)?)
        })
    }),
    ("stops at 65,535 workgroups", "add", |c| {
        keep_first(&c.right()?, 65_535 * 256)
    }),
    ("stops at 65,535 rows", "softmax", |c| {
        keep_first(&c.right()?, 65_535 * width(c).max(2))
    }),
    ("stops at 65,535 columns", "conv2d", |c| {
        when(c, width(c) > 65_535, |c| keep_columns(&c.right()?, 65_535))
    }),
    (
        "keeps a winner's place in 16 bits",
        "max_pool2d_backward",
        |c| {
            let plane = c.x().shape()[2] * width(c);
            when(c, plane > 1 << 16, |c| keep_first(&c.right()?, 1 << 16))
        },
    ),
    ("counts samples in 16 bits", "rfft", |c| {
        when(c, width(c) > 1 << 16, |c| {
            c.with(0, keep_columns(c.x(), 1 << 16)?)
        })
    }),
    ("loses the carry between blocks", "cumsum", |c| {
        in_blocks(c, 1024, |block| block.cumsum(0))
    }),
    ("sorts only within a workgroup", "sort", |c| {
        in_blocks(c, 2048, |block| Ok(block.sort(0, false)?.0))
    }),
    ("sees only the first 1,024 keys", "attention", |c| {
        let [k, v] = [1, 2].map(|place| c.inputs[place].slice(2, ..1024, 1));
        when(c, c.inputs[1].shape()[2] > 1024, |c| {
            c.x().attention(&k?, &v?, Default::default())
        })
    }),
];

pub const SPECIAL_VALUES: &[Fault] = &[
    ("loses NaN", "amax", |c| {
        c.with_each(|x| replace_nan(x, f64::NEG_INFINITY))
    }),
    ("loses NaN", "maximum", |c| {
        c.with_each(|x| replace_nan(x, f64::NEG_INFINITY))
    }),
    ("loses NaN", "relu", |c| {
        c.with_each(|x| replace_nan(x, 0.0))
    }),
    ("loses NaN", "sign", |c| {
        c.with_each(|x| replace_nan(x, 0.0))
    }),
    ("loses NaN", "max_pool2d", |c| {
        c.with_each(|x| replace_nan(x, f64::NEG_INFINITY))
    }),
    ("skips NaN", "argmax", |c| {
        c.with_each(|x| replace_nan(x, f64::NEG_INFINITY))
    }),
    ("is false for NaN", "ne", |c| {
        c.x().lt(&c.inputs[1])?.logical_or(&c.x().gt(&c.inputs[1])?)
    }),
    ("starts from the lowest finite value", "amax", |c| {
        c.right()?.maximum(c.x().dtype().range().0)
    }),
    ("starts from zero", "amin", |c| c.right()?.minimum(0)),
    ("pads with zero", "max_pool2d", |c| c.right()?.maximum(0)),
    ("selects by multiplying", "where", |c| {
        when(c, c.inputs[1].dtype().is_float(), |c| {
            c.right()?.add(&c.inputs[2].mul(0)?)
        })
    }),
    ("masks by multiplying", "tril", |c| {
        when(c, c.x().dtype().is_float(), |c| {
            c.x().mul(&c.with(0, c.x().full_like(1)?)?)
        })
    }),
    ("skips zeros, even against infinity", "matmul", |c| {
        let finite = |x: &Tensor| {
            Ok::<_, tensorjack::CoreError>(!x.isnan()?.any([0; 0], false)?.item::<bool>()?)
        };
        when(
            c,
            finite(c.x())? && c.x().eq(0)?.any([0; 0], false)?.item()?,
            |c| replace_nan(&c.right()?, 0.0),
        )
    }),
    ("gives NaN for a query that sees no key", "attention", |c| {
        let y = c.right()?;
        y.masked_fill(&y.eq(0)?.all([-1], true)?, f64::NAN)
    }),
    ("does not subtract the peak", "softmax", |c| {
        let Op::Transformer(TransformerOp::Softmax { dim }) = *c.op else {
            unreachable!()
        };
        in_f32(c, |x| x.exp()?.div(&x.exp()?.sum([dim], true)?))
    }),
    ("overflows when saturated", "tanh", |c| {
        let y = c.right()?;
        y.masked_fill(&c.x().mul(2)?.exp()?.isinf()?, f64::NAN)
    }),
    ("gives NaN for a negative base", "pow", |c| {
        when(c, c.x().dtype().is_float(), |c| {
            c.right()?.masked_fill(&c.x().lt(0)?, f64::NAN)
        })
    }),
    ("flushes subnormal halves", "cast", |c| {
        let y = c.right()?;
        when(c, y.dtype() == F16, |_| {
            y.masked_fill(&y.abs()?.lt(6.1e-5)?, 0)
        })
    }),
];

pub const TIES: &[Fault] = &[
    ("lets the last tie win", "argmax", |c| {
        let Op::Primitive(Primitive::ArgReduce { dim, .. }) = *c.op else {
            unreachable!()
        };
        c.with(0, c.x().flip([dim])?)?
            .neg()?
            .add(c.x().shape()[dim] - 1)
    }),
    ("reverses ties when descending", "sort", |c| match *c.op {
        Op::Primitive(Primitive::Sort {
            dim,
            descending: true,
        }) => {
            let ascending = c.run(Primitive::Sort {
                dim,
                descending: false,
            })?;
            c.change_positions(|positions| positions.flip([dim]))?;
            ascending.flip([dim])
        }
        _ => c.right(),
    }),
    ("lets the last tie win", "topk", |c| {
        let Op::Reduction(ReductionOp::TopK { dim, .. }) = *c.op else {
            unreachable!()
        };
        let values = c.with(0, c.x().flip([dim])?)?;
        c.change_positions(|positions| positions.neg()?.add(c.x().shape()[dim] - 1))?;
        Ok(values)
    }),
    ("lets the first duplicate win", "scatter", |c| {
        let Op::Primitive(Primitive::Scatter { dim, .. }) = *c.op else {
            unreachable!()
        };
        c.x()
            .scatter(dim, &c.inputs[1].flip([dim])?, &c.inputs[2].flip([dim])?)
    }),
    ("takes ties away from zero", "round", |c| {
        in_f32(c, |x| x.abs()?.add(0.5)?.floor()?.mul(&x.sign()?))
    }),
    ("truncates to bf16", "cast", |c| match *c.op {
        Op::Primitive(Primitive::Cast { dtype: BF16 }) if c.x().dtype() == F32 => {
            c.with(0, keep_bits(c.x(), 7)?)
        }
        _ => c.right(),
    }),
    ("rounds ties to even", "quantize", |c| {
        let q8_0 = matches!(
            c.op,
            Op::Quantized(QuantizedOp::Quantize {
                format: QuantFormat::Q8_0
            })
        );
        when(
            c,
            q8_0 && c.x().abs()?.amax([0; 0], false)?.item::<f32>()? == 127.0,
            |c| c.with(0, c.x().round()?),
        )
    }),
];

pub const PRECISION: &[Fault] = &[
    ("accumulates in the half type", "sum", |c| {
        when(c, c.x().dtype() == F16 && sums_last_dim(c), running_sum)
    }),
    ("keeps one running f32 total", "sum", |c| {
        when(c, c.x().dtype() == F32 && c.x().rank() == 1, |c| {
            Tensor::full(
                [1],
                c.x().to_vec::<f32>()?.iter().sum::<f32>(),
                F32,
                c.x().device(),
            )
        })
    }),
    ("is done in TF32", "matmul", |c| {
        when(c, c.x().dtype() == F32, |c| c.with_each(to_tf32))
    }),
    ("is done in TF32 when tiles fit", "matmul", |c| {
        let aligned = c
            .inputs
            .iter()
            .all(|x| x.shape().iter().all(|size| size % 32 == 0));
        when(c, c.x().dtype() == F32 && aligned, |c| c.with_each(to_tf32))
    }),
    ("is done in TF32", "conv2d", |c| {
        when(c, c.x().dtype() == F32, |c| c.with_each(to_tf32))
    }),
    ("is done in TF32", "attention", |c| {
        when(c, c.x().dtype() == F32, |c| c.with(0, to_tf32(c.x())?))
    }),
    ("is done in f16", "matmul", |c| {
        when(c, c.x().dtype() == F32, |c| {
            c.with_each(|x| through(x, F16))
        })
    }),
    ("narrows activations to the weight's dtype", "linear", |c| {
        c.with(0, through(c.x(), c.inputs[1].dtype())?)
    }),
    ("is done in f32", "sqrt", |c| {
        when(c, c.x().dtype() == F64, |c| through(&c.right()?, F32))
    }),
    ("goes through f64", "add", |c| {
        when(c, c.x().dtype() == I64, |c| through(&c.right()?, F64))
    }),
    ("takes one pass", "var", |c| {
        let Op::Reduction(ReductionOp::Over {
            kind: Reduction::Var { correction },
            dims,
        }) = c.op
        else {
            unreachable!()
        };
        let count = dims
            .iter()
            .map(|&dim| c.x().shape()[dim] as f64)
            .product::<f64>();
        in_f32(c, |x| {
            one_pass_variance(x, dims)?.mul(count / (count - *correction as f64))
        })
    }),
    ("takes one pass", "layer_norm", |c| {
        let last = [c.x().rank() - 1];
        when(c, c.inputs.len() == 1, |c| {
            in_f32(c, |x| {
                x.sub(&x.mean(last, true)?)?
                    .mul(&one_pass_variance(x, &last)?.add(1e-5)?.rsqrt()?)
            })
        })
    }),
    ("is exp(x) - 1", "expm1", |c| in_f32(c, |x| x.exp()?.sub(1))),
    ("is log(1 + x)", "log1p", |c| in_f32(c, |x| x.add(1)?.log())),
    ("is not zero at zero", "erf", |c| {
        in_f32(c, |x| x.erf()?.add(6e-8))
    }),
    ("reduces angles in f32", "sin", |c| {
        in_f32(c, |x| x.fmod(std::f64::consts::TAU)?.sin())
    }),
    ("is always the tanh form", "gelu", |c| {
        c.run(ElementwiseOp::GeluTanh)
    }),
    ("divides before it floors", "fmod", |c| {
        when(c, c.inputs.len() == 2 && c.x().dtype() == F32, |c| {
            c.x()
                .sub(&c.x().div(&c.inputs[1])?.trunc()?.mul(&c.inputs[1])?)
        })
    }),
    ("rounds its activations unasked", "linear", |c| {
        match *c.op {
            Op::Quantized(QuantizedOp::Linear {
                activations: Activations::Exact,
                ..
            }) => c.with(0, to_levels(c.x(), 127)?),
            _ => c.right(),
        }
    }),
    (
        "rounds its activations to four bits",
        "linear",
        |c| match *c.op {
            Op::Quantized(QuantizedOp::Linear {
                activations: Activations::Int8,
                ..
            }) => c.with(0, to_levels(c.x(), 7)?),
            _ => c.right(),
        },
    ),
];

pub const MEANINGS: &[Fault] = &[
    ("takes the dividend's sign", "remainder", |c| {
        c.run(Primitive::Binary(BinaryOp::Fmod))
    }),
    ("gives the dividend for a zero divisor", "div", |c| {
        when(c, c.inputs.len() == 2 && c.x().dtype() == I32, |c| {
            c.inputs[1].eq(0)?.where_cond(c.x(), &c.right()?)
        })
    }),
    ("wraps the count", "bitwise_left_shift", |c| {
        when(c, c.inputs.len() == 2, |c| {
            c.with(1, c.inputs[1].bitwise_and(31)?)
        })
    }),
    ("compares u32 as signed", "lt", |c| {
        when(c, c.x().dtype() == U32, |c| c.with_each(|x| x.cast(I32)))
    }),
    ("truncates on the way to bool", "cast", |c| {
        when(c, c.right()?.dtype() == Bool, |c| {
            c.with(0, c.x().cast(I64)?)
        })
    }),
    ("wraps and does not saturate", "cast", |c| {
        when(c, c.right()?.dtype().is_integer(), |c| {
            c.with(0, c.x().cast(I64)?)
        })
    }),
    ("always counts the padding", "avg_pool2d", |c| {
        let Op::Vision(VisionOp::AvgPool2d {
            kernel_size,
            window,
            ceil_mode,
            ..
        }) = *c.op
        else {
            unreachable!()
        };
        c.run(VisionOp::AvgPool2d {
            kernel_size,
            window,
            ceil_mode,
            count_include_pad: true,
        })
    }),
    (
        "lines the first query up with the first key",
        "attention",
        |c| match *c.op {
            Op::Transformer(TransformerOp::Attention {
                causal: true,
                scale,
            }) => {
                let seen = Tensor::ones(
                    [c.x().shape()[2], c.inputs[1].shape()[2]],
                    Bool,
                    c.x().device(),
                )?
                .tril(0)?;
                c.x().attention(
                    &c.inputs[1],
                    &c.inputs[2],
                    tensorjack::AttentionOptions::new()
                        .with_scale(scale)
                        .with_mask(&seen),
                )
            }
            _ => c.right(),
        },
    ),
    ("cycles through the key heads", "attention", |c| {
        let heads = c.x().shape()[1];
        c.with_each(|x| {
            if x.rank() == 4 && x.dtype().is_float() {
                x.repeat([1, heads / x.shape()[1], 1, 1])
            } else {
                Ok(x.clone())
            }
        })
    }),
    ("ignores eps", "rms_norm", |c| {
        c.run(TransformerOp::RmsNorm { eps: 1e-6 })
    }),
    ("clamps a bad index", "index_select", |c| match c.right() {
        Err(_) => c.with(1, c.inputs[1].zeros_like()?),
        right => right,
    }),
    ("reads half of an i64 index", "gather", |c| {
        c.with(1, c.inputs[1].cast(I32)?)
    }),
    ("uses half of the seed", "rand", |c| {
        let Op::Create(tensorjack::op::CreateOp::Rand {
            ref shape,
            seed,
            dtype,
        }) = *c.op
        else {
            unreachable!()
        };
        Tensor::rand(shape, seed & 0xffff_ffff, dtype, &c.backend.good)
    }),
    ("swaps the nibbles of NF4", "dequantize", |c| {
        let nf4 = matches!(
            c.op,
            Op::Quantized(QuantizedOp::Dequantize {
                format: QuantFormat::Nf4
            })
        );
        let y = c.right()?;
        when(c, nf4, |_| {
            y.reshape([-1, 2])?.flip([1])?.reshape(y.shape())
        })
    }),
];

pub const SIDE_EFFECTS: &[Fault] = &[
    (
        "writes to an aliased input",
        "slice_scatter",
        overwrite_input,
    ),
    ("writes to an aliased input", "abs", overwrite_input),
    ("reads what it wrote when it reuses a buffer", "sub", |c| {
        when(c, c.reusable, |c| c.with(0, c.right()?))
    }),
    ("adds in a different order each time", "scatter_add", |c| {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let nudge = 1.0 + f64::from(f32::EPSILON) * (CALLS.fetch_add(1, Relaxed) % 2) as f64;
        when(c, c.x().dtype() == F32, |c| c.right()?.mul(nudge))
    }),
];

/// Faults that no single op's result shows.
pub const CONTRACTS: &[Fault] = &[
    ("leaks its result", "cumsum", |c| {
        std::mem::forget(c.backend.meter.reserve(c.x().spec().byte_len())?);
        c.right()
    }),
    ("writes past an odd end, into a neighbour", "abs", |c| {
        let allocations = c.backend.allocations.lock().unwrap();
        let neighbour = allocations
            .iter()
            .filter_map(Weak::upgrade)
            .next()
            .filter(|_| c.x().numel() % 4 != 0);
        if let Some(neighbour) = neighbour {
            let mut contents = neighbour.contents.lock().unwrap();
            *contents = contents.slice_scatter(&contents.narrow(0, 0, 1)?.zeros_like()?, 0, 0)?;
        }
        c.right()
    }),
    ("fails for good after one bad index", "index_select", |c| {
        static FAILURES: AtomicUsize = AtomicUsize::new(0);
        let result = c.right();
        match FAILURES.fetch_add(usize::from(result.is_err()), Relaxed) {
            0 => result,
            _ => Err(tensorjack::CoreError::index_out_of_range(
                "index_select",
                None,
                0,
            )),
        }
    }),
    ("works only on the thread that opened it", "matmul", |c| {
        let y = c.right()?;
        if std::thread::current().name().is_some() {
            Ok(y)
        } else {
            y.zeros_like()
        }
    }),
];
