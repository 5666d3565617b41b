//! From a step to the `Tensor` method of its name.

use tensorjack::{
    AttentionOptions, ConvOptions, CoreError, Device, PoolOptions, Result, Scalar, Tensor,
};

use super::call::{Approximation, Binary, Call, Convolution, Over, Pooling, Reduction, Unary};
use crate::number::Number;

impl From<Number> for Scalar {
    fn from(number: Number) -> Self {
        match number {
            Number::Int(value) => value.into(),
            Number::Float(value) => value.into(),
        }
    }
}

/// Runs `call`, which the step spelled `op`.
pub(super) fn invoke(
    op: &str,
    call: &Call,
    args: &[&Tensor],
    device: &Device,
) -> Result<Vec<Tensor>> {
    let invalid = |message| CoreError::invalid_argument(op, message);
    let result = match (call, args) {
        (
            Call::Full {
                shape,
                value,
                dtype,
            },
            [],
        ) => Tensor::full(shape, *value, *dtype, device),
        (
            &Call::Arange {
                start,
                end,
                step,
                dtype,
            },
            [],
        ) => Tensor::arange(start, end, step, dtype, device),
        (&Call::Eye { n, dtype }, []) => Tensor::eye(n, dtype, device),
        (Call::Rand { shape, seed, dtype }, []) => Tensor::rand(shape, *seed, *dtype, device),
        (Call::Randn { shape, seed, dtype }, []) => Tensor::randn(shape, *seed, *dtype, device),

        (Call::Reshape { shape }, [x]) => x.reshape(shape),
        (Call::Permute { dims }, [x]) => x.permute(dims),
        (&Call::Transpose { dim0, dim1 }, [x]) => x.transpose(dim0, dim1),
        (&Call::Squeeze { dim }, [x]) => x.squeeze(dim),
        (&Call::Unsqueeze { dim }, [x]) => x.unsqueeze(dim),
        (Call::Expand { shape }, [x]) => x.expand(shape),
        (&Call::Narrow { dim, start, length }, [x]) => x.narrow(dim, start, length),
        (
            &Call::Slice {
                dim,
                start,
                end,
                step,
            },
            [x],
        ) => {
            let step = step.unwrap_or(1);
            let step = usize::try_from(step)
                .map_err(|_| invalid(format!("the step must be positive, got {step}")))?;
            x.slice(
                dim,
                start.unwrap_or(0) as i64..end.map_or(i64::MAX, |end| end as i64),
                step,
            )
        }
        (&Call::Unfold { dim, size, step }, [x]) => x.unfold(dim, size, step),
        (Call::Detach {}, [x]) => x.detach(),

        (Call::Contiguous {}, [x]) => x.contiguous(),
        (Call::ToDevice {}, [x]) => {
            // A second device on the same backend, since a move to the same device does nothing.
            x.to_device(&Device::new(device.backend().clone()))?
                .to_device(device)
        }
        (&Call::Cast { dtype }, [x]) => x.cast(dtype),
        (&Call::Bitcast { dtype }, [x]) => x.bitcast(dtype),
        (Call::Flip { dims }, [x]) => x.flip(dims),
        (Call::Repeat { repeats }, [x]) => x.repeat(repeats),
        (&Call::Cat { dim }, parts) => Tensor::cat(parts, dim),
        (&Call::Stack { dim }, parts) => Tensor::stack(parts, dim),
        (Call::Pad { pads, value }, [x]) => x.pad(pads, value.unwrap_or(Number::Int(0))),
        (&Call::Tril { diagonal }, [x]) => x.tril(diagonal as i64),
        (&Call::Triu { diagonal }, [x]) => x.triu(diagonal as i64),
        (&Call::SliceScatter { dim, start }, [x, source]) => x.slice_scatter(source, dim, start),

        (&Call::Unary(op), [x]) => unary(op, x),
        (
            Call::Gelu {
                approximate: Approximation::None,
            },
            [x],
        ) => x.gelu(),
        (
            Call::Gelu {
                approximate: Approximation::Tanh,
            },
            [x],
        ) => x.gelu_tanh(),
        (&Call::Clamp { min, max }, [x]) => match (min, max) {
            (Some(min), Some(max)) => x.clamp(min, max),
            (Some(min), None) => x.clamp_min(min),
            (None, Some(max)) => x.clamp_max(max),
            (None, None) => Err(invalid("expected a min, a max or both".into())),
        },
        (&Call::Binary(op), [a, b]) => binary(op, a, b),
        (Call::Where {}, [condition, a, b]) => condition.where_cond(a, b),

        (Call::Reduce(kind, over), [x]) => reduce(*kind, over, x),
        (
            Call::Var {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => x.var(dims, *keepdim, *correction),
        (&Call::Argmax { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Tensor::argmax),
        (&Call::Argmin { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Tensor::argmin),
        (&Call::Cumsum { dim }, [x]) => x.cumsum(dim),
        (&Call::Sort { dim, descending }, [x]) => {
            return Ok(<[_; 2]>::from(x.sort(dim, descending)?).into());
        }
        (&Call::Topk { k, dim, largest }, [x]) => {
            return Ok(<[_; 2]>::from(x.topk(k, dim, largest)?).into());
        }

        (Call::Embedding { dtype }, &[weight, ids]) => {
            Tensor::embedding(weight, ids, dtype.unwrap_or(weight.dtype()))
        }
        (&Call::IndexSelect { dim }, [x, index]) => x.index_select(dim, index),
        (&Call::Gather { dim }, [x, index]) => x.gather(dim, index),
        (&Call::Scatter { dim }, [x, index, source]) => x.scatter(dim, index, source),
        (&Call::ScatterAdd { dim }, [x, index, source]) => x.scatter_add(dim, index, source),
        (&Call::IndexAdd { dim }, [x, index, source]) => x.index_add(dim, index, source),

        (Call::Matmul {}, [a, b]) => a.matmul(b),
        (Call::Linear {}, &([x, weight] | [x, weight, _])) => {
            x.linear(weight, args.get(2).copied())
        }

        (&Call::Softmax { dim }, [x]) => x.softmax(dim),
        (&Call::LogSoftmax { dim }, [x]) => x.log_softmax(dim),
        (&Call::LayerNorm { eps }, [x] | [x, _] | [x, _, _]) => {
            x.layer_norm(args.get(1).copied(), args.get(2).copied(), eps)
        }
        (&Call::RmsNorm { eps }, [x] | [x, _]) => x.rms_norm(args.get(1).copied(), eps),
        (&Call::Rope { interleaved }, [x, cos, sin]) => x.rope(cos, sin, interleaved),
        (&Call::Attention { causal, scale }, [q, k, v] | [q, k, v, _]) => {
            let options = AttentionOptions::new().with_causal(causal);
            let options = scale.map_or(options, |scale| options.with_scale(scale));
            q.attention(
                k,
                v,
                args.get(3).map_or(options, |mask| options.with_mask(mask)),
            )
        }
        (&Call::CrossEntropy { ignore_index }, [logits, target]) => {
            logits.cross_entropy(target, Some(ignore_index))
        }

        (Call::Conv1d(conv), [x, weight] | [x, weight, _]) => x.conv1d(
            weight,
            args.get(2).copied(),
            conv_options(conv).map_err(invalid)?,
        ),
        (Call::Conv2d(conv), [x, weight] | [x, weight, _]) => x.conv2d(
            weight,
            args.get(2).copied(),
            conv_options(conv).map_err(invalid)?,
        ),
        (Call::ConvTranspose2d(conv), [x, weight] | [x, weight, _]) => {
            let (options, more) = (
                conv_options(conv).map_err(invalid)?,
                conv.output_padding.get().map_err(invalid)?,
            );
            x.conv_transpose2d(weight, args.get(2).copied(), options, more)
        }
        (Call::MaxPool2d(pool), [x]) => x.max_pool2d(pool_options(pool).map_err(invalid)?),
        (Call::AvgPool2d(pool), [x]) => x.avg_pool2d(pool_options(pool).map_err(invalid)?),
        (&Call::BatchNorm { eps }, [x, mean, var, weight, bias]) => {
            x.batch_norm(mean, var, weight, bias, eps)
        }

        (Call::Apply { spec }, _) => return Tensor::apply(spec, args, device),
        _ => Err(invalid(format!("cannot take {} arguments", args.len()))),
    };
    Ok(vec![result?])
}

fn unary(op: Unary, x: &Tensor) -> Result<Tensor> {
    match op {
        Unary::Neg => x.neg(),
        Unary::Abs => x.abs(),
        Unary::Sign => x.sign(),
        Unary::Reciprocal => x.reciprocal(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.rsqrt(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.expm1(),
        Unary::Log => x.log(),
        Unary::Log1p => x.log1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => x.erf(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
        Unary::Isnan => x.isnan(),
        Unary::Isinf => x.isinf(),
        Unary::LogicalNot => x.logical_not(),
        Unary::BitwiseNot => x.bitwise_not(),
        Unary::Relu => x.relu(),
        Unary::Sigmoid => x.sigmoid(),
        Unary::Silu => x.silu(),
        Unary::Softplus => x.softplus(),
    }
}

fn binary(op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match op {
        Binary::Add => a.add(b),
        Binary::Sub => a.sub(b),
        Binary::Mul => a.mul(b),
        Binary::Div => a.div(b),
        Binary::FloorDivide => a.floor_divide(b),
        Binary::Remainder => a.remainder(b),
        Binary::Fmod => a.fmod(b),
        Binary::Pow => a.pow(b),
        Binary::Maximum => a.maximum(b),
        Binary::Minimum => a.minimum(b),
        Binary::Eq => a.eq(b),
        Binary::Ne => a.ne(b),
        Binary::Lt => a.lt(b),
        Binary::Le => a.le(b),
        Binary::Gt => a.gt(b),
        Binary::Ge => a.ge(b),
        Binary::LogicalAnd => a.logical_and(b),
        Binary::LogicalOr => a.logical_or(b),
        Binary::LogicalXor => a.logical_xor(b),
        Binary::BitwiseAnd => a.bitwise_and(b),
        Binary::BitwiseOr => a.bitwise_or(b),
        Binary::BitwiseXor => a.bitwise_xor(b),
        Binary::BitwiseLeftShift => a.bitwise_left_shift(b),
        Binary::BitwiseRightShift => a.bitwise_right_shift(b),
    }
}

fn reduce(kind: Reduction, &Over { ref dims, keepdim }: &Over, x: &Tensor) -> Result<Tensor> {
    match kind {
        Reduction::Sum => x.sum(dims, keepdim),
        Reduction::Mean => x.mean(dims, keepdim),
        Reduction::Prod => x.prod(dims, keepdim),
        Reduction::Amax => x.amax(dims, keepdim),
        Reduction::Amin => x.amin(dims, keepdim),
        Reduction::Any => x.any(dims, keepdim),
        Reduction::All => x.all(dims, keepdim),
        Reduction::Logsumexp => x.logsumexp(dims, keepdim),
    }
}

/// With no dim, the position is that in the flattened tensor.
fn arg_extreme(
    x: &Tensor,
    dim: Option<isize>,
    keepdim: bool,
    method: fn(&Tensor, isize, bool) -> Result<Tensor>,
) -> Result<Tensor> {
    match dim {
        Some(dim) => method(x, dim, keepdim),
        None => method(&x.reshape([x.numel()])?, 0, false)?.reshape(vec![
            1;
            if keepdim {
                x.rank()
            } else {
                0
            }
        ]),
    }
}

fn conv_options<const AXES: usize>(conv: &Convolution) -> Result<ConvOptions<AXES>, String> {
    let options = ConvOptions::new()
        .with_stride(conv.stride.get()?)
        .with_padding(conv.padding.get()?);
    Ok(options
        .with_dilation(conv.dilation.get()?)
        .with_groups(conv.groups))
}

fn pool_options(pool: &Pooling) -> Result<PoolOptions, String> {
    let options = PoolOptions::new(pool.kernel_size.get()?).with_stride(pool.stride().get()?);
    let options = options
        .with_padding(pool.padding.get()?)
        .with_dilation(pool.dilation.get()?);
    Ok(options
        .with_ceil_mode(pool.ceil_mode)
        .with_count_include_pad(pool.count_include_pad))
}
