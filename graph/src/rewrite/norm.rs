//! Layer norm and RMS norm.

use tensorjack::op::BinaryOp::{Add, Div, Mul, Sub};
use tensorjack::op::{
    ElementwiseOp, Op, Primitive, Reduction, ReductionOp, TransformerOp, UnaryOp,
};

use super::Joined;
use super::term::Term;

/// `x`, if `term` reduces its last dim.
fn reduced(term: Term<'_>, kind: Reduction) -> Option<Term<'_>> {
    let dims = vec![term.shape().len().checked_sub(1)?];
    term.of(ReductionOp::Over { kind, dims }).map(|[x]| x)
}

/// `x`, if `term` is `x` less its mean.
fn centred(term: Term<'_>) -> Option<Term<'_>> {
    let [x, mean] = term.binary(Sub)?;
    (reduced(mean, Reduction::Mean)? == x).then_some(x)
}

fn under_root(term: Term<'_>) -> Option<Term<'_>> {
    term.of(Primitive::Unary(UnaryOp::Sqrt)).map(|[x]| x)
}

/// `x`, if `term` is 1 / √`x`.
fn under_inverse_root(term: Term<'_>) -> Option<Term<'_>> {
    match term.unary()? {
        (Op::Elementwise(ElementwiseOp::Rsqrt), x) => Some(x),
        (Op::Elementwise(ElementwiseOp::Reciprocal), root) => under_root(root),
        (
            &Op::Elementwise(ElementwiseOp::WithScalar {
                op: Div,
                value,
                reversed: true,
            }),
            root,
        ) if value.to_f64() == 1.0 => under_root(root),
        _ => None,
    }
}

/// A norm with no weight or bias.
pub fn normalized(last: Term<'_>) -> Option<Joined> {
    let divided = last
        .binary(Div)
        .and_then(|[x, root]| Some((x, under_root(root)?)));
    let (x, spread) =
        divided.or_else(|| last.either(Mul, |x, factor| Some((x, under_inverse_root(factor)?))))?;
    let (spread, eps) = spread
        .with_number(Add)
        .filter(|(_, eps)| eps.is_finite() && *eps >= 0.0)?;
    let squared = reduced(spread, Reduction::Mean)
        .and_then(|it| it.binary(Mul))
        .filter(|[a, b]| a == b);
    let squared = squared.map(|[it, _]| it);
    // Some models subtract the mean twice, once for the variance.
    let varied = squared
        .and_then(centred)
        .or(reduced(spread, Reduction::Var { correction: 0 }));
    match centred(x) {
        Some(x) if varied == Some(x) => Some((
            TransformerOp::LayerNorm {
                eps,
                weight: false,
                bias: false,
            }
            .into(),
            vec![x.id],
        )),
        _ => (squared == Some(x)).then(|| (TransformerOp::RmsNorm { eps }.into(), vec![x.id])),
    }
}

/// A norm, and then its weight or its bias.
pub fn affine(last: Term<'_>) -> Option<Joined> {
    [Mul, Add].into_iter().find_map(|op| {
        last.either(op, |norm, vector| {
            let (Op::Transformer(kind), operands) =
                norm.unshared().filter(|&it| vector.spans(it))?.call()?
            else {
                return None;
            };
            let joined = match (op, kind) {
                (Mul, TransformerOp::RmsNorm { .. }) if operands.len() == 1 => kind.clone(),
                (Mul, &TransformerOp::LayerNorm { eps, .. }) if operands.len() == 1 => {
                    TransformerOp::LayerNorm {
                        eps,
                        weight: true,
                        bias: false,
                    }
                }
                (
                    Add,
                    &TransformerOp::LayerNorm {
                        eps,
                        weight,
                        bias: false,
                    },
                ) => TransformerOp::LayerNorm {
                    eps,
                    weight,
                    bias: true,
                },
                _ => return None,
            };
            Some((
                joined.into(),
                operands.iter().chain([&vector]).map(|it| it.id).collect(),
            ))
        })
    })
}
