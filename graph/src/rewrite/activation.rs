//! GELU and SiLU.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tensorjack::op::BinaryOp::{Add, Mul, Pow};
use tensorjack::op::{ElementwiseOp, Primitive, UnaryOp};

use super::Joined;
use super::term::{Term, is_near};

/// `x`, if `term` is `x` times `factor`.
fn times(term: Term<'_>, factor: f64) -> Option<Term<'_>> {
    term.scaled()
        .filter(|it| is_near(it.1, factor))
        .map(|it| it.0)
}

/// `x`, if `term` is `x` + 0.044715 `x`³.
fn cubic(term: Term<'_>) -> Option<Term<'_>> {
    term.either(Add, |x, rest| {
        let cube = times(rest, 0.044715)?;
        let is_product = cube.either(Mul, |a, square| {
            (a == x && square.binary(Mul)? == [x, x]).then_some(())
        });
        (is_product.is_some() || cube.with_number(Pow) == Some((x, 3.0))).then_some(x)
    })
}

/// `x` and its GELU, if `term` is twice the share of `x` that this lets through.
fn gate(term: Term<'_>) -> Option<(Term<'_>, ElementwiseOp)> {
    let (curve, _) = term.with_number(Add).filter(|it| it.1 == 1.0)?;
    if let Some([inner]) = curve.of(Primitive::Unary(UnaryOp::Erf)) {
        return Some((times(inner, FRAC_1_SQRT_2)?, ElementwiseOp::Gelu));
    }
    let [inner] = curve.of(Primitive::Unary(UnaryOp::Tanh))?;
    Some((
        cubic(times(inner, FRAC_2_PI.sqrt())?)?,
        ElementwiseOp::GeluTanh,
    ))
}

/// The half may go with `x`, with the gate, or with their product.
pub fn gelu(last: Term<'_>) -> Option<Joined> {
    let (product, outer) = last.unscaled();
    product.either(Mul, |value, share| {
        let (share, inner) = share.unscaled();
        let (x, op) = gate(share)?;
        let own = if value == x {
            1.0
        } else {
            value.scaled().filter(|it| it.0 == x)?.1
        };
        is_near(outer * inner * own, 0.5).then(|| (op.into(), vec![x.id]))
    })
}

pub fn silu(last: Term<'_>) -> Option<Joined> {
    last.either(Mul, |x, share| {
        (share.of(ElementwiseOp::Sigmoid)? == [x]).then(|| (ElementwiseOp::Silu.into(), vec![x.id]))
    })
}
