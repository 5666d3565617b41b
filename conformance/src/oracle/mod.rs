//! What each op should give, computed plainly in f64 and i64, with the error that is allowed.
//!
//! It shares no code with any backend or decomposition. It takes shapes and dtypes to be valid.

mod backward;
mod bound;
mod create;
mod elementwise;
mod index;
mod movement;
mod product;
mod quantized;
mod reduce;
#[cfg(test)]
mod tests;
mod transformer;
mod vision;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use tensorjack::DType;
use tensorjack::op::{ElementwiseOp, Op, Precision, Primitive};

pub(crate) use self::bound::Estimate;
pub(crate) use self::create::random_word;
use crate::array::Array;
use crate::case::Script;
use crate::case::call::Call;
use crate::number::Number;

/// The outputs of a case, or the error that it must end in.
pub(crate) fn evaluate(case: &Script) -> Result<Vec<Estimate>, String> {
    let inputs = case
        .inputs
        .iter()
        .map(|(name, input)| (name, input.array.clone().into()));
    let mut values: BTreeMap<_, Estimate> = inputs.collect();
    for step in &case.steps {
        let args: Vec<_> = step.args.iter().map(|name| &values[name]).collect();
        let mut results = apply_to_estimates(&step.call()?, &args)?;
        if case.steps.len() > 1 {
            results = results.into_iter().map(allow_contraction).collect();
        }
        values.extend(step.out.iter().zip(results));
    }
    case.outputs
        .iter()
        .map(|name| values.remove(name).ok_or(format!("no value for `{name}`")))
        .collect()
}

/// A shader compiler may fuse a multiply into the next add, and so skip one rounding of an f32 or
/// an f64. The rounding of a half type is never skipped.
fn allow_contraction(result: Estimate) -> Estimate {
    match result.exact.dtype {
        dtype @ (DType::F32 | DType::F64) => {
            result.widened(|_, value| bound::Precision::of(dtype).ulps(1.0, value))
        }
        _ => result,
    }
}

/// Carries the uncertainty of earlier steps through this one by trying each argument at both of
/// its extremes. That is sound for an op that is monotonic in each argument.
fn apply_to_estimates(call: &Call, args: &[&Estimate]) -> Result<Vec<Estimate>, String> {
    let nearest: Vec<_> = args.iter().map(|arg| arg.rounded()).collect();
    let mut results = apply(call, &nearest.iter().collect::<Vec<_>>())?;
    let uncertain: Vec<_> = args
        .iter()
        .enumerate()
        .filter_map(|(place, arg)| Some((place, arg.range()?)))
        .collect();
    for corner in (0..1 << uncertain.len()).filter(|_| !uncertain.is_empty()) {
        let mut args: Vec<_> = nearest.iter().collect();
        for (bit, (place, range)) in uncertain.iter().enumerate() {
            args[*place] = &range[corner >> bit & 1];
        }
        results
            .iter_mut()
            .zip(apply(call, &args)?)
            .for_each(|(result, other)| result.cover(&other));
    }
    Ok(results)
}

fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let optional = |place: usize| args.get(place).copied();
    let result: Estimate = match (call, args) {
        (
            Call::Full {
                shape,
                value,
                dtype,
            },
            [],
        ) => Array::from_fn(*dtype, shape, |_| value.cast(*dtype)).into(),
        (
            &Call::Arange {
                start,
                end,
                step,
                dtype,
            },
            [],
        ) => create::arange(start, end, step, dtype),
        (&Call::Eye { n, dtype }, []) => {
            Array::from_fn(dtype, &[n, n], |at| (at[0] == at[1]).into()).into()
        }
        (Call::Rand { shape, seed, dtype }, []) => create::rand(shape, *seed, *dtype).into(),
        (Call::Randn { shape, seed, dtype }, []) => create::randn(shape, *seed, *dtype),

        (Call::Detach {} | Call::Contiguous {} | Call::ToDevice {}, &[x]) => x.clone().into(),
        (Call::Reshape { shape }, [x]) => movement::reshape(x, shape).into(),
        (Call::Permute { dims }, [x]) => movement::permute(x, dims).into(),
        (&Call::Transpose { dim0, dim1 }, [x]) => movement::transpose(x, dim0, dim1).into(),
        (&Call::Squeeze { dim }, [x]) => movement::squeeze(x, dim).into(),
        (&Call::Unsqueeze { dim }, [x]) => movement::unsqueeze(x, dim).into(),
        (Call::Expand { shape }, [x]) => movement::expand(x, shape).into(),
        (&Call::Narrow { dim, start, length }, [x]) => {
            movement::narrow(x, dim, start, length).into()
        }
        (
            &Call::Slice {
                dim,
                start,
                end,
                step,
            },
            [x],
        ) => movement::slice(x, dim, [start, end, step]).into(),
        (&Call::Unfold { dim, size, step }, [x]) => movement::unfold(x, dim, size, step).into(),
        (&Call::Bitcast { dtype }, [x]) => movement::bitcast(x, dtype).into(),
        (Call::Flip { dims }, [x]) => movement::flip(x, dims).into(),
        (Call::Repeat { repeats }, [x]) => movement::repeat(x, repeats).into(),
        (&Call::Cat { dim }, parts) => movement::cat(parts, dim).into(),
        (&Call::Stack { dim }, parts) => movement::stack(parts, dim).into(),
        (Call::Pad { pads, value }, [x]) => {
            movement::pad(x, pads, value.unwrap_or(Number::Int(0))).into()
        }
        (&Call::Tril { diagonal }, [x]) => movement::triangle(x, |above| above <= diagonal).into(),
        (&Call::Triu { diagonal }, [x]) => movement::triangle(x, |above| above >= diagonal).into(),
        (&Call::SliceScatter { dim, start }, [x, source]) => {
            movement::slice_scatter(x, source, dim, start).into()
        }

        (&Call::Cast { dtype }, [x]) => elementwise::cast(x, dtype),
        (&Call::Unary(op), [x]) => elementwise::unary(op, x),
        (&Call::Gelu { approximate }, [x]) => elementwise::gelu(x, approximate),
        (&Call::Clamp { min, max }, [x]) => elementwise::clamp(x, min, max).into(),
        (&Call::Binary(op), [a, b]) => elementwise::binary(op, a, b),
        (Call::Where {}, [condition, a, b]) => elementwise::select(condition, a, b).into(),

        (Call::Reduce(kind, over), [x]) => reduce::reduce(*kind, x, &over.dims, over.keepdim),
        (
            Call::Var {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => reduce::var(x, dims, *keepdim, *correction),
        (&Call::Argmax { dim, keepdim }, [x]) => {
            reduce::arg_extreme(x, dim, keepdim, Ordering::Greater)
        }
        (&Call::Argmin { dim, keepdim }, [x]) => {
            reduce::arg_extreme(x, dim, keepdim, Ordering::Less)
        }
        (&Call::Cumsum { dim }, [x]) => reduce::cumsum(x, dim),
        (&Call::Sort { dim, descending }, [x]) => {
            return Ok(reduce::sort(x, dim, descending).map(Into::into).into());
        }
        (&Call::Topk { k, dim, largest }, [x]) => {
            return Ok(reduce::sort(x, dim, largest)
                .map(|sorted| movement::narrow(&sorted, dim, 0, k).into())
                .into());
        }

        (Call::Embedding { dtype }, [weight, ids]) => elementwise::cast(
            &index::embedding(weight, ids)?,
            dtype.unwrap_or(weight.dtype),
        ),
        (&Call::IndexSelect { dim }, [x, index]) => index::index_select(x, index, dim)?.into(),
        (&Call::Gather { dim }, [x, index]) => index::gather(x, index, dim)?.into(),
        (&Call::Scatter { dim }, [x, index, source]) => {
            index::scatter(x, index, source, dim)?.into()
        }
        (&Call::ScatterAdd { dim }, [x, index, source]) => {
            index::scatter_add(x, index, source, dim)?
        }
        (&Call::IndexAdd { dim }, [x, index, source]) => index::index_add(x, index, source, dim)?,

        (Call::Matmul {}, [a, b]) => product::matmul(a, b),
        (Call::Linear {}, [x, weight, ..]) => product::linear(x, weight, optional(2)),

        (&Call::Softmax { dim }, [x]) => transformer::softmax(x, dim),
        (&Call::LogSoftmax { dim }, [x]) => transformer::log_softmax(x, dim),
        (&Call::LayerNorm { eps }, [x, ..]) => {
            transformer::layer_norm(x, optional(1), optional(2), eps)
        }
        (&Call::RmsNorm { eps }, [x, ..]) => transformer::rms_norm(x, optional(1), eps),
        (&Call::Rope { interleaved }, [x, cos, sin]) => transformer::rope(x, cos, sin, interleaved),
        (&Call::Attention { causal, scale }, &[q, k, v, ..]) => {
            transformer::attention([q, k, v], optional(3), causal, scale)
        }
        (&Call::CrossEntropy { ignore_index }, [logits, target]) => {
            transformer::cross_entropy(logits, target, ignore_index)?
        }

        (Call::Conv1d(conv), [x, weight, ..]) => vision::conv1d(x, weight, optional(2), conv)?,
        (Call::Conv2d(conv), [x, weight, ..]) => vision::conv2d(x, weight, optional(2), conv)?,
        (Call::ConvTranspose2d(conv), [x, weight, ..]) => {
            vision::conv_transpose2d(x, weight, optional(2), conv)?
        }
        (Call::MaxPool2d(pool), [x]) => vision::max_pool2d(x, pool)?.into(),
        (Call::AvgPool2d(pool), [x]) => vision::avg_pool2d(x, pool)?,
        (&Call::BatchNorm { eps }, &[x, mean, var, weight, bias]) => {
            vision::batch_norm(x, [mean, var, weight, bias], eps)
        }

        (
            Call::Apply {
                spec: Op::Quantized(op),
            },
            _,
        ) => quantized::apply(op, args)?,
        (
            Call::Apply {
                spec: Op::Backward(op),
            },
            _,
        ) => return backward::apply(op, args),
        (
            &Call::Apply {
                spec:
                    Op::Elementwise(ElementwiseOp::WithScalar {
                        op,
                        value,
                        reversed,
                    }),
            },
            [x],
        ) => elementwise::with_scalar(op, x, value, reversed)?,
        (
            Call::Apply {
                spec:
                    Op::Primitive(Primitive::Matmul {
                        precision: Precision::Tf32,
                    }),
            },
            [a, b],
        ) => product::matmul_tf32(a, b),
        _ => {
            return Err(format!(
                "the oracle does not know {call:?} with {} arguments",
                args.len()
            ));
        }
    };
    Ok(vec![result])
}

/// Resolves a dim or a position that may count from the end.
fn axis(dim: isize, rank: usize) -> usize {
    (if dim < 0 { dim + rank as isize } else { dim }) as usize
}

fn broadcast_shape(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back: usize| shape.iter().rev().nth(back).copied().unwrap_or(1);
    let joint = |back| {
        if size(a, back) == 1 {
            size(b, back)
        } else {
            size(a, back)
        }
    };
    (0..a.len().max(b.len())).rev().map(joint).collect()
}
