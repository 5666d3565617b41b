//! Second derivatives, and products with the Jacobian.

use tensorjack::op::RecurrentOp;
use tensorjack::{AttentionOptions, ConvOptions, DType, PoolOptions, Result, Tensor};
use tensorjack_autodiff::{GradientCheck, Graph, grad, is_tracked, tracked_grad, variable, vjp};

use crate::{assert_fails, cpu, floats, normal, tracked, values};

/// The gradient of `function`, as a function, against finite differences.
#[track_caller]
fn check(shapes: &[&[usize]], function: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let inputs = (1..)
        .zip(shapes)
        .map(|(seed, shape)| normal(shape, seed, DType::F64));
    let inputs: Vec<_> = inputs.collect();
    let gradient = |x: &[Tensor]| {
        let x = x.iter().map(|x| {
            if is_tracked(x) {
                Ok(x.clone())
            } else {
                variable(x)
            }
        });
        let x = x.collect::<Result<Vec<_>>>()?;
        let parts = tracked_grad(&function(&x)?.sin()?.sum_all()?, &Vec::from_iter(&x))?;
        Tensor::cat(
            &parts
                .iter()
                .map(|it| it.reshape([-1]))
                .collect::<Result<Vec<_>>>()?,
            0,
        )
    };
    GradientCheck::new()
        .run(&Vec::from_iter(&inputs), gradient)
        .unwrap();
}

#[test]
fn of_each_way_that_a_rule_keeps_what_it_needs() {
    check(&[&[3, 2, 2], &[2], &[2]], |x| {
        x[0].batch_norm_training(&x[1], &x[2], 0.1)?[0].tanh()
    });
    check(&[&[2, 1, 8], &[8, 2], &[1, 2], &[1, 2]], |x| {
        let op = RecurrentOp::Lstm.into();
        Ok(Tensor::apply(&op, &Vec::from_iter(x), x[0].device())?.swap_remove(0))
    });
    use Tensor as T;
    for op in [
        T::tanh,
        T::sigmoid,
        T::gelu,
        T::silu,
        T::relu,
        T::mish,
        T::asinh,
        T::logsigmoid,
    ] {
        check(&[&[4]], |x| op(&x[0]));
    }
    check(&[&[3], &[2, 1]], |x| {
        x[0].exp()?.pow(&x[1])?.div(&x[1].cosh()?)?.atan2(&x[0])
    });
    check(&[&[3]], |x| x[0].mul(&x[0])?.lerp(&x[0], &x[0]));
    check(&[&[2, 3]], |x| {
        x[0].prod([1], true)? + x[0].cumprod(1)?.amax([0], true)?
    });
    check(&[&[2, 3], &[4, 3], &[4]], |x| {
        x[0].linear(&x[1], Some(&x[2]))?.softmax(1)?.matmul(&x[1])
    });
    check(&[&[2, 4], &[4], &[4]], |x| {
        x[0].layer_norm(Some(&x[1]), Some(&x[2]), 0.1)?
            .rms_norm(Some(&x[1]), 0.1)
    });
    let causal = AttentionOptions::new().with_causal(true);
    check(&[&[1, 2, 3, 2], &[1, 1, 3, 2]], |x| {
        x[0].attention(&x[1], &x[1], causal)
    });
    let ids = Tensor::from_vec(vec![2_u32, 0], [2], &cpu()).unwrap();
    check(&[&[3, 3]], |x| {
        x[0].index_select(0, &ids)?.cross_entropy(&ids, None)
    });
    let (strided, pool) = (
        ConvOptions::new().with_stride([2, 1]),
        PoolOptions::new([2, 2]).with_stride([1, 1]),
    );
    check(&[&[1, 2, 6, 4], &[2, 2, 2, 2]], |x| {
        x[0].conv2d(&x[1], None, strided)?
            .max_pool2d(pool)?
            .avg_pool2d(pool)
    });
    check(&[&[2, 4, 2], &[4]], |x| {
        x[0].group_norm(2, Some(&x[1]), None, 0.1)?.rfft(None)
    });
    check(&[&[3, 3], &[3]], |x| {
        positive_definite(&x[0])?.cholesky()?.solve(&x[1])? + x[0].det()?
    });
}

#[test]
fn of_a_product_with_a_zero() -> Result<()> {
    let x = tracked(&[2.0, 0.0, 3.0]);
    let slopes = &tracked_grad(&x.prod([0], false)?, &[&x])?[0];
    assert_eq!(values(slopes), [0.0, 6.0, 0.0]);
    assert_eq!(
        values(&grad(&slopes.sum_all()?, &[&x])?[0]),
        [3.0, 5.0, 2.0]
    );
    Ok(())
}

fn positive_definite(x: &Tensor) -> Result<Tensor> {
    x.matmul(&x.transpose(0, 1)?)? + Tensor::eye(3, x.dtype(), &cpu())?
}

#[test]
fn a_cholesky_factor_has_the_gradient_of_a_symmetric_matrix() -> Result<()> {
    let x = normal(&[3, 3], 0, DType::F64);
    GradientCheck::new().run(&[&x], |x| positive_definite(&x[0])?.cholesky())?;
    let a = variable(&positive_definite(&x)?)?;
    let gradient = &grad(&a.cholesky()?.sin()?.sum_all()?, &[&a])?[0];
    crate::assert_close(gradient, &gradient.transpose(0, 1)?, 1e-6);
    Ok(())
}

#[test]
fn a_vector_jacobian_product_sums_over_its_pairs_and_passes_over_what_is_unused() -> Result<()> {
    let (x, unused) = (tracked(&[1.0, 2.0]), tracked(&[0.0]));
    let (square, total, weights) = (x.mul(&x)?, x.sum([0], true)?, floats(&[10.0, 100.0]));
    let pairs = [(&square, &weights), (&total, &floats(&[5.0]))];
    let found = vjp(&pairs, &[&x, &unused], Graph::Free)?;
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| it.as_ref().map(values))),
        [Some(vec![25.0, 405.0]), None]
    );
    assert_fails(vjp(&pairs, &[&x], Graph::Keep), "was freed");
    assert_fails(
        vjp(&[(&total, &weights)], &[&x], Graph::Keep),
        "of one shape",
    );
    Ok(())
}
