//! Two products with a softmax between them.

use tensorjack::Result;
use tensorjack::op::BinaryOp::Add;
use tensorjack::op::{ElementwiseOp, Op, Primitive, TransformerOp};

use super::Rewriter;
use super::term::Term;
use crate::graph::Id;

pub struct Attention {
    q: Id,
    /// With a column for each key.
    k: Id,
    v: Id,
    mask: Option<Mask>,
    scale: f64,
    /// The dims before the queries, as the mask broadcasts to them.
    batch: Vec<usize>,
    result: Vec<usize>,
}

enum Mask {
    /// It is added, or is true for what is seen.
    AsItIs(Id),
    /// It is true for what is hidden.
    Inverse(Id),
}

fn split(shape: &[usize]) -> (&[usize], &[usize]) {
    shape.split_at(shape.len().saturating_sub(2))
}

/// What `term` is, before any regrouping of its batch dims. No other op may need the scores.
fn regrouped(term: Term<'_>) -> Option<Term<'_>> {
    match term.unshared()?.reshaped() {
        Some(inner) if split(inner.shape()).1 == split(term.shape()).1 => inner.unshared(),
        _ => Some(term),
    }
}

/// The softmax that gives `weights`, which may have had its NaNs zeroed, as attention does.
fn softmax(weights: Term<'_>) -> Option<Term<'_>> {
    let weights = regrouped(weights)?;
    let weights = match weights.of(Primitive::Select) {
        Some([is_nan, zero, inner])
            if zero.fill() == Some(0.0) && is_nan.of(ElementwiseOp::IsNan)? == [inner] =>
        {
            inner
        }
        _ => weights,
    };
    let [scores] = weights.of(TransformerOp::Softmax {
        dim: weights.shape().len().checked_sub(1)?,
    })?;
    regrouped(scores)
}

/// The queries, the keys and the scale.
fn scaled_product(scores: Term<'_>) -> Option<([Term<'_>; 2], f64)> {
    let (product, outer) = regrouped(scores)?.unscaled();
    let [(q, first), (k, second)] = regrouped(product)?.matmul()?.map(Term::unscaled);
    Some(([q, k], outer * first * second))
}

pub fn find(last: Term<'_>) -> Option<Attention> {
    let [weights, v] = last.matmul()?;
    let scores = softmax(weights)?;
    let product = |term: Term<'_>| term.shape() == scores.shape();
    let is_hidden = |term: Term<'_>| term.fill() == Some(f64::NEG_INFINITY);
    let (([q, k], scale), mask) = match scores.of(Primitive::Select) {
        Some([mask, a, b]) if is_hidden(a) && product(b) => {
            (scaled_product(b)?, Some(Mask::Inverse(mask.id)))
        }
        Some([mask, a, b]) if is_hidden(b) && product(a) => {
            (scaled_product(a)?, Some(Mask::AsItIs(mask.id)))
        }
        _ => scaled_product(scores).map(|it| (it, None)).or_else(|| {
            scores.either(Add, |a, mask| {
                Some((
                    scaled_product(a).filter(|_| product(a))?,
                    Some(Mask::AsItIs(mask.id)),
                ))
            })
        })?,
    };
    let batch = split(scores.shape()).0;
    let heads = batch.iter().product::<usize>();
    let has_every_head = |it: &Term<'_>| {
        split(it.shape()).0.iter().product::<usize>() == heads && !it.shape().contains(&0)
    };
    let is_plain =
        batch.len() <= 2 && scale.is_normal() && [q, k, v, last].iter().all(has_every_head);
    is_plain.then(|| Attention {
        q: q.id,
        k: k.id,
        v: v.id,
        mask,
        scale,
        batch: batch.into(),
        result: last.shape().into(),
    })
}

impl Attention {
    pub fn build(self, new: &mut Rewriter<'_>) -> Result<Id> {
        let mut inputs = Vec::new();
        for id in [self.q, new.transpose(self.k)?, self.v] {
            let shape = [
                &[1, 1][self.batch.len()..],
                &self.batch,
                split(new.term(id).shape()).1,
            ]
            .concat();
            inputs.push(new.reshape(id, shape)?);
        }
        inputs.extend(match self.mask {
            Some(Mask::AsItIs(mask)) => Some(mask),
            Some(Mask::Inverse(mask)) => Some(new.one(ElementwiseOp::BitwiseNot, [mask])?),
            None => None,
        });
        let op = Op::from(TransformerOp::Attention {
            causal: false,
            scale: self.scale,
        });
        let result = new.one(op, inputs)?;
        new.reshape(result, self.result)
    }
}
