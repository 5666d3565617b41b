//! Each rule against finite differences in `f64`, and by value where differences say nothing.

use tensorjack::op::{RecurrentOp, ScatterReduction};
use tensorjack::quant::QuantFormat;
use tensorjack::{AttentionOptions, ConvOptions, DType, PoolOptions, Quantize, Result, Tensor};
use tensorjack_autodiff::{GradientCheck, grad, variable};

use crate::{assert_close, cpu, floats, normal, tracked, values};

#[track_caller]
fn check(shapes: &[&[usize]], function: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let inputs: Vec<_> = (1..)
        .zip(shapes)
        .map(|(seed, shape)| normal(shape, seed, DType::F64))
        .collect();
    GradientCheck::new()
        .run(&inputs.iter().collect::<Vec<_>>(), function)
        .unwrap();
}

fn ids(values: &[i64], shape: &[usize]) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape, &cpu()).unwrap()
}

fn positive(x: &Tensor) -> Result<Tensor> {
    x.abs()?.add(0.3)
}

#[test]
fn elementwise() {
    use Tensor as T;
    for op in [
        T::neg,
        T::abs,
        T::sign,
        T::exp,
        T::expm1,
        T::sin,
        T::cos,
        T::tanh,
        T::erf,
        T::floor,
        T::ceil,
        T::round,
        T::trunc,
        T::relu,
        T::sigmoid,
        T::silu,
        T::softplus,
        T::gelu,
        T::gelu_tanh,
    ] {
        check(&[&[9]], |x| op(&x[0].mul(2)?));
    }
    for op in [T::reciprocal, T::sqrt, T::rsqrt, T::log, T::log1p] {
        check(&[&[5]], |x| op(&positive(&x[0])?));
    }
    let binary: [fn(&Tensor, &Tensor) -> Result<Tensor>; 10] = [
        |a, b| a + b,
        |a, b| a - b,
        |a, b| a * b,
        |a, b| a / b,
        |a, b| a.maximum(b),
        |a, b| a.minimum(b),
        |a, b| a.fmod(b),
        |a, b| a.remainder(b),
        |a, b| a.floor_divide(b),
        |a, b| positive(a)?.pow(b),
    ];
    for op in binary {
        check(&[&[2, 1, 3], &[4, 1]], |x| op(&x[0], &x[1]));
    }
    check(&[&[6]], |x| {
        (1.5 - &x[0].div(3)?.add(1)?.sub(2)?.pow(3)?)?.maximum(2.5)
    });
    check(&[&[6]], |x| 2.0 / &positive(&x[0])?);
    check(&[&[9]], |x| x[0].clamp(-0.5, 0.7));
    check(&[&[3, 4], &[4]], |x| x[0].gt(0)?.where_cond(&x[0], &x[1]));
}

#[test]
fn views_and_copies() {
    check(&[&[2, 3, 4]], |x| {
        x[0].permute([1, 2, 0])?.reshape([6, 4])?.contiguous()
    });
    check(&[&[3, 1]], |x| x[0].expand([2, 3, 4]));
    check(&[&[3, 8]], |x| x[0].slice(1, 1..7, 2)?.narrow(0, 1, 2));
    check(&[&[2, 7, 2]], |x| x[0].unfold(1, 3, 2));
    check(&[&[3, 4]], |x| {
        x[0].transpose(0, 1)?.as_strided([3, 3], [2, 1], 1)
    });
    check(&[&[2, 3]], |x| x[0].flip([1])?.repeat([2, 1, 2]));
    check(&[&[2, 3], &[2, 0], &[2, 1]], |x| {
        Tensor::cat(&[&x[0], &x[1], &x[2], &x[0]], 1)
    });
    check(&[&[3, 4]], |x| x[0].pad([[1, 2], [-1, 1]], 5));
    check(&[&[3, 4]], |x| x[0].tril(1)?.triu(0));
    check(&[&[4, 3], &[2, 3]], |x| x[0].slice_scatter(&x[1], 0, 1));
    check(&[&[3], &[3]], |x| {
        let mut sum = x[0].exp()?;
        sum.mul_assign(&x[1])?;
        sum.add_assign(&x[0].narrow(0, 1, 0)?.sum_all()?)?;
        Ok(sum)
    });
}

#[test]
fn indexing_with_duplicates() {
    let (rows, cells) = (ids(&[2, 0, 2], &[3]), ids(&[1, 1, 0, 3, 2, 3], &[2, 3]));
    check(&[&[4, 2]], |x| Tensor::embedding(&x[0], &cells, DType::F64));
    check(&[&[2, 4]], |x| x[0].index_select(1, &rows));
    check(&[&[2, 4], &[2, 3]], |x| x[0].index_add(1, &rows, &x[1]));
    check(&[&[3, 4]], |x| x[0].gather(1, &cells));
    check(&[&[3, 4], &[3, 4]], |x| x[0].scatter(1, &cells, &x[1]));
    check(&[&[3, 4], &[2, 3]], |x| x[0].scatter_add(1, &cells, &x[1]));
}

#[test]
fn reductions() {
    type Reduce = fn(&Tensor, [i32; 2], bool) -> Result<Tensor>;
    let ops: [Reduce; 7] = [
        Tensor::sum,
        Tensor::mean,
        Tensor::prod,
        Tensor::amax,
        Tensor::amin,
        Tensor::logsumexp,
        |x, dims, keepdim| x.var(dims, keepdim, 1),
    ];
    for op in ops {
        check(&[&[2, 3, 2]], |x| op(&x[0], [0, -1], false));
    }
    check(&[&[]], |x| x[0].prod([0], false));
    check(&[&[2, 4]], |x| x[0].cumsum(1));
    check(&[&[4, 2]], |x| Ok(x[0].sort(0, true)?.0));
    check(&[&[2, 5]], |x| Ok(x[0].topk(2, 1, false)?.0));
}

#[test]
fn products() {
    check(&[&[2, 3, 4], &[4, 2]], |x| x[0].matmul(&x[1]));
    check(&[&[2, 1, 3, 4], &[3, 4, 2]], |x| x[0].matmul(&x[1]));
    check(&[&[4], &[2, 4, 3]], |x| x[0].matmul(&x[1]));
    check(&[&[2, 3, 4], &[5, 4], &[5]], |x| {
        x[0].linear(&x[1], Some(&x[2]))
    });
    check(&[&[4], &[5, 4]], |x| x[0].linear(&x[1], None));
}

#[test]
fn transformer_ops() {
    check(&[&[3, 4]], |x| x[0].softmax(0));
    check(&[&[3, 4]], |x| x[0].log_softmax(1));
    check(&[&[2, 5], &[5], &[5]], |x| {
        x[0].layer_norm(Some(&x[1]), Some(&x[2]), 0.1)
    });
    check(&[&[2, 5], &[5]], |x| {
        x[0].layer_norm(None, Some(&x[1]), 0.1)
    });
    check(&[&[2, 5], &[5]], |x| x[0].rms_norm(Some(&x[1]), 0.1));
    let [cos, sin] = [7, 8].map(|seed| normal(&[3, 2], seed, DType::F64));
    for interleaved in [false, true] {
        check(&[&[2, 3, 4]], |x| x[0].rope(&cos, &sin, interleaved));
        check(&[&[2, 3, 4], &[3, 2], &[2]], |x| {
            x[0].rope(&x[1], &x[2], interleaved)
        });
    }
    check(&[&[4, 3]], |x| {
        x[0].cross_entropy(&ids(&[2, -100, 0, 2], &[4]), Some(-100))
    });
}

#[test]
fn attention_with_shared_heads_masks_and_blind_queries() {
    for (queries, keys) in [(3, 3), (2, 4), (4, 2)] {
        let shapes: [&[usize]; 4] = [
            &[2, 4, queries, 3],
            &[2, 2, keys, 3],
            &[2, 2, keys, 2],
            &[queries, keys],
        ];
        let seen = normal(&[4, queries, keys], 9, DType::F64).gt(0).unwrap();
        for causal in [false, true] {
            let options = AttentionOptions::new().with_causal(causal);
            check(&shapes[..3], |x| x[0].attention(&x[1], &x[2], options));
            check(&shapes[..3], |x| {
                x[0].attention(&x[1], &x[2], options.with_mask(&seen).with_scale(0.3))
            });
            check(&shapes, |x| {
                x[0].attention(&x[1], &x[2], options.with_mask(&x[3]))
            });
        }
    }
}

#[test]
fn attention_in_blocks_agrees_with_its_decomposition() -> Result<()> {
    for (queries, keys) in [(150, 170), (300, 140)] {
        let shapes = [[1, 2, queries, 4], [1, 1, keys, 4], [1, 1, keys, 4]];
        let [q, k, v] =
            [0, 1, 2].map(|at| variable(&normal(&shapes[at], at as u64, DType::F32)).unwrap());
        let gradients = |mask: &Tensor| {
            let attended = q.attention(
                &k,
                &v,
                AttentionOptions::new().with_causal(true).with_mask(mask),
            )?;
            grad(&attended.sin()?.sum_all()?, &[&q, &k, &v])
        };
        // A tracked mask takes the decomposition.
        let mask = normal(&[queries, keys], 5, DType::F32);
        for (blocked, whole) in gradients(&mask)?.iter().zip(gradients(&variable(&mask)?)?) {
            assert_close(blocked, &whole, 1e-4);
        }
    }
    Ok(())
}

#[test]
fn vision_ops() {
    let options = ConvOptions::new()
        .with_stride([2, 1])
        .with_padding([1, 2])
        .with_dilation([1, 2])
        .with_groups(2);
    check(&[&[2, 4, 6, 4], &[2, 2, 3, 2], &[2]], |x| {
        x[0].conv2d(&x[1], Some(&x[2]), options)
    });
    check(&[&[2, 4, 3, 4], &[4, 3, 3, 2], &[6]], |x| {
        x[0].conv_transpose2d(&x[1], Some(&x[2]), options, [1, 1])
    });
    check(&[&[2, 9], &[3, 2, 2]], |x| {
        x[0].conv1d(
            &x[1],
            None,
            ConvOptions::new().with_stride([3]).with_padding([3]),
        )
    });
    let pool = PoolOptions::new([3, 2])
        .with_stride([2, 1])
        .with_padding([1, 1])
        .with_ceil_mode(true);
    check(&[&[2, 2, 6, 4]], |x| {
        x[0].max_pool2d(pool.with_dilation([1, 2]))
    });
    check(&[&[1, 2, 6, 4]], |x| {
        x[0].avg_pool2d(pool.with_count_include_pad(false))
    });
    check(&[&[2, 3, 2], &[3], &[3], &[3], &[3]], |x| {
        x[0].batch_norm(&x[1], &positive(&x[2])?, &x[3], &x[4], 0.1)
    });
    check(&[&[3, 2, 4], &[2], &[2]], |x| {
        Ok(x[0].batch_norm_training(&x[1], &x[2], 0.1)?[0].clone())
    });
    check(&[&[3, 2], &[2], &[2]], |x| {
        let [y, mean, variance] = x[0].batch_norm_training(&x[1], &x[2], 0.1)?;
        y.mul(&mean)?.add(&variance)
    });
    // The output padding makes room for a window that no input stands for.
    check(&[&[1, 2, 2, 3], &[2, 1, 2, 2]], |x| {
        x[0].conv_transpose2d(
            &x[1],
            None,
            ConvOptions::new().with_dilation([3, 2]),
            [2, 1],
        )
    });
}

#[test]
fn an_lstm_through_each_result() {
    for used in [0..1, 1..2, 0..2, 0..3] {
        check(&[&[3, 2, 8], &[8, 2], &[2, 2], &[2, 2]], |x| {
            let op = RecurrentOp::Lstm.into();
            let results = Tensor::apply(&op, &Vec::from_iter(x), x[0].device())?;
            let flat = results[used.clone()].iter().map(|it| it.reshape([-1]));
            Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)
        });
    }
}

#[test]
fn gradients_that_arrive_in_pieces() {
    let rows = |x: &Tensor, starts: &[usize]| {
        let rows = starts
            .iter()
            .map(|&start| x.narrow(0, start, 2)?.mul(start as f64 + 1.0));
        Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)
    };
    for starts in [&[4, 0, 2][..], &[0, 4], &[0, 1, 4], &[2, 0, 4, 2, 0, 3, 3]] {
        check(&[&[6, 3]], |x| rows(&x[0], starts));
        check(&[&[6, 3]], |x| {
            rows(&x[0], starts)?.mul(&x[0].sum([0], true)?)
        });
    }
    check(&[&[4, 4]], |x| {
        x[0].narrow(0, 0, 2)?
            .mul(&x[0].narrow(1, 2, 2)?.transpose(0, 1)?)
    });
    // Enough steps that the weight's products are summed more than once.
    check(&[&[1, 6], &[6, 6]], |x| {
        (0..8).try_fold(x[0].clone(), |state, _| {
            state.linear(&x[1], None)?.mul(0.4)?.tanh()
        })
    });
}

#[test]
fn kinks_ties_and_extremes_follow_pytorch() {
    #[track_caller]
    fn expect(at: &[f32], function: impl Fn(&Tensor) -> Result<Tensor>, expected: &[f32]) {
        let x = tracked(at);
        let loss = function(&x).unwrap().sum_all().unwrap();
        assert_close(&grad(&loss, &[&x]).unwrap()[0], &floats(expected), 1e-6);
    }
    expect(&[0.0, 1.0], Tensor::relu, &[0.0, 1.0]);
    expect(&[0.0, -1.0], Tensor::abs, &[0.0, -1.0]);
    expect(&[0.0, 1.0, 2.0], |x| x.clamp(0, 1), &[1.0, 1.0, 0.0]);
    expect(&[1.0, 2.0], |x| x.maximum(&floats(&[1.0])), &[0.5, 1.0]);
    expect(&[3.0, 1.0, 3.0], |x| x.amax([0], false), &[0.5, 0.0, 0.5]);
    expect(&[2.0, 0.0, 3.0], |x| x.prod([0], false), &[0.0, 6.0, 0.0]);
    expect(&[0.0, 0.0, 3.0], |x| x.prod([0], false), &[0.0; 3]);
    expect(&[0.0], |x| x.pow(0), &[0.0]);
    expect(&[2.0], |x| floats(&[0.0]).pow(x), &[0.0]);
    let pooled = |x: &Tensor| x.reshape([1, 2, 2])?.max_pool2d(PoolOptions::new([2, 2]));
    expect(&[1.0, 5.0, 5.0, 5.0], pooled, &[0.0, 1.0, 0.0, 0.0]);
    let kinks = [-4.0, -3.0, 0.0, 3.0, 4.0];
    expect(&kinks, Tensor::hardswish, &[0.0, 0.0, 0.5, 1.0, 1.0]);
    expect(
        &kinks,
        Tensor::hardsigmoid,
        &[0.0, 0.0, 1.0 / 6.0, 0.0, 0.0],
    );
    for op in [
        Tensor::asin,
        Tensor::atan,
        Tensor::sinh,
        Tensor::asinh,
        Tensor::atanh,
    ] {
        expect(&[0.0], op, &[1.0]);
    }
    expect(&[0.0, 200.0], |x| x.elu(2.0), &[2.0, 1.0]);
    expect(&[0.0, 0.0], |x| x.vector_norm(2.0, [0], false), &[0.0; 2]);
    expect(&[2.0, 0.0, 3.0], |x| x.cumprod(0), &[1.0, 8.0, 0.0]);
    let largest = |x: &Tensor| {
        floats(&[3.0]).scatter_reduce(0, &ids(&[0; 3], &[3]), x, ScatterReduction::Amax)
    };
    expect(&[3.0, 1.0, 3.0], largest, &[1.0 / 3.0, 0.0, 1.0 / 3.0]);
    expect(
        &[0.0, 1.0, 0.0, 1.0],
        |x| x.reshape([2, 2])?.det(),
        &[1.0, 0.0, -1.0, 0.0],
    );
    for op in [
        Tensor::mish,
        Tensor::silu,
        Tensor::softplus,
        Tensor::gelu,
        Tensor::gelu_tanh,
    ] {
        expect(&[-1e30, -200.0, 200.0, 1e30], op, &[0.0, 0.0, 1.0, 1.0]);
    }
}

#[test]
fn half_gradients_are_computed_in_f32_and_rounded_once() -> Result<()> {
    let x = variable(&floats(&[4.0]).cast(DType::BF16)?)?;
    // tanh(4) rounds to 1 in bf16, and a bf16 sum of ones stops at 256.
    let saturated = &grad(&x.tanh()?, &[&x])?[0];
    assert_eq!(saturated.dtype(), DType::BF16);
    assert_close(saturated, &floats(&[0.001341]), 1e-5);
    let loss = Tensor::cat(&vec![&x; 512], 0)?.sum_all()?;
    assert_eq!(values(&grad(&loss, &[&x])?[0]), [512.0]);
    Ok(())
}

#[test]
fn gradients_pass_through_a_frozen_weight_in_any_storage() -> Result<()> {
    let (weight, x) = (
        normal(&[3, 64], 1, DType::F32),
        variable(&normal(&[2, 64], 2, DType::F32))?,
    );
    let gradient = |y: Tensor| grad(&y.sin()?.sum_all()?, &[&x]).map(|mut all| all.remove(0));
    let narrow = weight.cast(DType::BF16)?;
    assert_close(
        &gradient(x.linear(&narrow, None)?)?,
        &gradient(x.linear(&narrow.cast(DType::F32)?, None)?)?,
        1e-4,
    );
    for format in [QuantFormat::Nf4, QuantFormat::Q8_0] {
        let packed = format.quantize(&weight, &cpu())?;
        let (unpacked, rows) = (packed.dequantize()?, x.narrow(1, 0, 3)?);
        assert_close(
            &gradient(x.linear(&packed, None)?)?,
            &gradient(x.linear(&unpacked, None)?)?,
            1e-4,
        );
        // The loss is linear, so that rounding the result to a half type changes no gradient.
        let (half, bias) = (x.cast(DType::BF16)?, x.select(0, 0)?.narrow(0, 0, 3)?);
        let weighted = |y: Tensor| {
            let weights = Tensor::arange(0, 3, 1, DType::F32, y.device())?;
            grad(&y.cast(DType::F32)?.mul(&weights)?.sum_all()?, &[&x])
        };
        assert_close(
            &weighted(half.linear(&packed, Some(&bias))?)?[0],
            &weighted(x.linear(&unpacked, Some(&bias))?)?[0],
            1e-4,
        );
        assert_close(
            &gradient(packed.left_multiply(&rows)?)?,
            &gradient(rows.matmul(&unpacked)?)?,
            1e-4,
        );
    }
    Ok(())
}
