use std::f64::consts::{FRAC_2_PI, SQRT_2};

use tensorjack::{ConvOptions, DType, Result, Tensor};
use tensorjack_graph::Graph;

use crate::{assert_close, cpu, names, normal};

/// The plan must have these ops, and give what the function gives on other inputs than the recorded ones.
#[track_caller]
fn check(shapes: &[&[usize]], expected: &str, function: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let inputs = |first: u64| {
        Vec::from_iter(
            shapes
                .iter()
                .zip(first..)
                .map(|(shape, seed)| normal(shape, seed)),
        )
    };
    let graph = Graph::record(&Vec::from_iter(&inputs(0)), |x| Ok(vec![function(x)?])).unwrap();
    let (plan, inputs) = (graph.plan(&cpu()).unwrap(), inputs(50));
    assert_eq!(names(plan.graph()).join(" "), expected);
    assert_close(
        &plan.run(&Vec::from_iter(&inputs)).unwrap()[0],
        &function(&inputs).unwrap(),
    );
}

fn centred(x: &Tensor, dim: i32) -> Result<Tensor> {
    x.sub(&x.mean([dim], true)?)
}

fn spread(x: &Tensor, dim: i32) -> Result<Tensor> {
    x.pow(2)?.mean([dim], true)?.add(0.3)
}

#[test]
fn norms() {
    let shapes: &[&[usize]] = &[&[4, 4], &[4], &[4]];
    check(shapes, "layer_norm", |x| {
        let it = centred(&x[0], -1)?;
        x[2].add(&it.div(&spread(&it, -1)?.sqrt()?)?.mul(&x[1])?)
    });
    check(shapes, "layer_norm", |x| {
        centred(&x[0], 1)?
            .mul(&x[0].var([1], true, 0)?.add(0.3)?.rsqrt()?)?
            .add(&x[2])
    });
    check(shapes, "rms_norm add", |x| {
        x[1].mul(&spread(&x[0], -1)?.sqrt()?.reciprocal()?.mul(&x[0])?)?
            .add(&x[2])
    });

    check(shapes, "layer_norm mul", |x| {
        x[0].layer_norm(None, Some(&x[2]), 0.1)?.mul(&x[1])
    });
    check(shapes, "rms_norm mul", |x| {
        x[0].rms_norm(None, 0.1)?.mul(&x[1].unsqueeze(1)?)
    });
    check(shapes, "mul mean add sqrt div", |x| {
        x[0].div(&spread(&x[0], 0)?.sqrt()?)
    });
    check(shapes, "mean sub mul mean add sqrt div", |x| {
        centred(&x[0], 1)?.div(&spread(&x[0], 1)?.sqrt()?)
    });
    check(shapes, "mean sub var add rsqrt mul", |x| {
        centred(&x[0], 1)?.mul(&x[0].var([1], true, 1)?.add(0.3)?.rsqrt()?)
    });
}

#[test]
fn activations() {
    let gate = |x: &Tensor| x.div(SQRT_2)?.erf()?.add(1);
    check(&[&[9]], "gelu", |x| x[0].mul(&gate(&x[0])?)?.mul(0.5));
    check(&[&[9]], "gelu", |x| gate(&x[0])?.mul(&x[0].div(2)?));
    check(&[&[9]], "mul gelu", |x| {
        x[0].mul(3).and_then(|x| x.mul(&gate(&x)?.mul(0.5)?))
    });
    check(&[&[9]], "gelu", |x| {
        let inner = x[0]
            .add(&x[0].pow(3)?.mul(0.044715)?)?
            .mul(FRAC_2_PI.sqrt())?;
        x[0].mul(0.5)?.mul(&inner.tanh()?.add(1)?)
    });
    check(&[&[9]], "silu", |x| x[0].sigmoid()?.mul(&x[0]));

    check(&[&[9]], "div erf add mul mul", |x| {
        x[0].mul(&gate(&x[0])?)?.mul(0.501)
    });
    check(&[&[9], &[9]], "div erf add mul mul", |x| {
        x[1].mul(&gate(&x[0])?)?.mul(0.5)
    });
    check(&[&[9], &[9]], "sigmoid mul", |x| x[0].sigmoid()?.mul(&x[1]));
}

#[test]
fn attention() {
    let shapes: &[&[usize]] = &[&[2, 3, 5, 4], &[2, 3, 5, 4], &[2, 3, 5, 6], &[2, 1, 1, 5]];
    let scores = |x: &[Tensor]| {
        x[0].mul(0.7)?
            .matmul(&x[1].transpose(2, 3)?.mul(0.9)?)?
            .div(2)
    };
    let seen = || Tensor::ones([5, 5], DType::Bool, &cpu())?.tril(0);
    check(shapes, "attention", |x| {
        scores(x)?.softmax(-1)?.matmul(&x[2])
    });
    check(shapes, "attention", |x| {
        x[3].add(&scores(x)?)?.softmax(-1)?.matmul(&x[2])
    });
    check(shapes, "attention", |x| {
        scores(x)?
            .masked_fill(&seen()?.logical_not()?, f64::NEG_INFINITY)?
            .softmax(-1)?
            .matmul(&x[2])
    });
    check(shapes, "attention", |x| {
        let scores = x[0]
            .flatten(0, 1)?
            .matmul(&x[1].flatten(0, 1)?.transpose(1, 2)?)?;
        let weights = scores
            .reshape([2, 3, 5, 5])?
            .add(&x[3])?
            .flatten(0, 1)?
            .softmax(-1)?;
        weights
            .masked_fill(&weights.isnan()?, 0)?
            .matmul(&x[2].flatten(0, 1)?)
    });
    check(&[&[5, 4], &[4, 7], &[7, 2]], "attention", |x| {
        x[0].matmul(&x[1])?.softmax(1)?.matmul(&x[2])
    });

    let plain = "mul mul matmul div softmax matmul";
    check(shapes, plain, |x| scores(x)?.softmax(2)?.matmul(&x[2]));
    check(shapes, plain, |x| {
        scores(x)?.softmax(3)?.matmul(&x[2].select(0, 0)?)
    });
    check(shapes, &format!("{plain} sum add"), |x| {
        let weights = scores(x)?.softmax(3)?;
        weights.matmul(&x[2])?.add(&weights.sum_all()?)
    });
    check(
        &[&[2, 1, 3, 4], &[1, 2, 4, 3], &[2, 2, 3, 4]],
        "matmul softmax matmul",
        |x| x[0].matmul(&x[1])?.softmax(3)?.matmul(&x[2]),
    );
}

#[test]
fn what_follows_a_product() {
    check(&[&[2, 3, 4], &[4, 3], &[3]], "linear", |x| {
        x[2].add(&x[0].matmul(&x[1])?)
    });
    check(&[&[3, 4], &[4, 3], &[3, 1]], "matmul add", |x| {
        x[0].matmul(&x[1])?.add(&x[2])
    });
    let (filters, vectors) = (
        normal(&[4, 1, 3, 3], 7),
        [1, 2, 3, 4, 5].map(|seed| normal(&[4], seed).exp().unwrap()),
    );
    let norm = |x: &Tensor| x.batch_norm(&vectors[0], &vectors[1], &vectors[2], &vectors[3], 0.2);
    for bias in [None, Some(&vectors[4])] {
        let convolve = |x: &Tensor| {
            x.conv2d(
                &filters,
                bias,
                ConvOptions::new().with_groups(2).with_padding([1, 0]),
            )
        };
        check(&[&[2, 2, 5, 5]], "conv2d", |x| norm(&convolve(&x[0])?));
        check(&[&[2, 2, 5, 5]], "conv2d_relu", |x| {
            norm(&convolve(&x[0])?)?.relu()
        });
        for (residual, ops) in [
            ([2, 4, 5, 3], "conv2d_relu"),
            ([1, 4, 5, 3], "conv2d add relu"),
        ] {
            check(&[&[2, 2, 5, 5], &residual], ops, |x| {
                x[1].add(&norm(&convolve(&x[0])?)?)?.relu()
            });
        }
        check(&[&[2, 2, 5, 5]], "conv2d batch_norm add", |x| {
            convolve(&x[0]).and_then(|y| norm(&y)?.add(&y))
        });
    }
}
