//! Asking how a value was made.

use tensorjack::DType;
use tensorjack::op::{BinaryOp, ElementwiseOp, Op, Primitive, ViewOp};

use super::Rewriter;
use crate::graph::Id;

/// A value of the graph that is being written.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub(super) within: &'a Rewriter<'a>,
    pub id: Id,
}

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// Whether a number is `exact` as a model would write it in `f32`.
pub fn is_near(number: f64, exact: f64) -> bool {
    (number - exact).abs() <= 1e-6 * exact.abs()
}

impl<'a> Term<'a> {
    pub fn shape(self) -> &'a [usize] {
        self.within.graph.spec(self.id).shape()
    }

    pub fn dtype(self) -> DType {
        self.within.graph.spec(self.id).dtype()
    }

    /// This, unless another op reads it too. A pattern must not repeat costly work that stays.
    pub fn unshared(self) -> Option<Self> {
        (self.within.uses.get(&self.id) <= Some(&1)).then_some(self)
    }

    pub fn call(self) -> Option<(&'a Op, Vec<Self>)> {
        let node = self.within.graph.node_of(self.id)?;
        Some((
            &node.op,
            node.inputs.iter().map(|&id| Self { id, ..self }).collect(),
        ))
    }

    fn call_of<const N: usize>(self) -> Option<(&'a Op, [Self; N])> {
        let node = self.within.graph.node_of(self.id)?;
        let ids: [Id; N] = (*node.inputs).try_into().ok()?;
        Some((&node.op, ids.map(|id| Self { id, ..self })))
    }

    pub fn unary(self) -> Option<(&'a Op, Self)> {
        self.call_of().map(|(op, [x])| (op, x))
    }

    /// The operands, if `op` made this.
    pub fn of<const N: usize>(self, op: impl Into<Op>) -> Option<[Self; N]> {
        self.call_of()
            .filter(|call| *call.0 == op.into())
            .map(|call| call.1)
    }

    pub fn binary(self, op: BinaryOp) -> Option<[Self; 2]> {
        self.of(Primitive::Binary(op))
    }

    pub fn matmul(self) -> Option<[Self; 2]> {
        self.of(Primitive::Matmul {
            precision: Default::default(),
        })
    }

    /// Tries `pattern` on the operands of a sum or a product, both ways round.
    pub fn either<T>(self, op: BinaryOp, pattern: impl Fn(Self, Self) -> Option<T>) -> Option<T> {
        let [a, b] = self.binary(op)?;
        pattern(a, b).or_else(|| pattern(b, a))
    }

    /// `x` and the number, if this is `x op number`.
    pub fn with_number(self, wanted: BinaryOp) -> Option<(Self, f64)> {
        match self.unary()? {
            (
                &Op::Elementwise(ElementwiseOp::WithScalar {
                    op,
                    value,
                    reversed,
                }),
                x,
            ) if op == wanted && (!reversed || matches!(op, BinaryOp::Add | BinaryOp::Mul)) => {
                Some((x, value.to_f64()))
            }
            _ => None,
        }
    }

    /// `x` and a factor, if this is `x` times or over a number.
    pub fn scaled(self) -> Option<(Self, f64)> {
        let divided = || {
            self.with_number(BinaryOp::Div)
                .map(|(x, divisor)| (x, divisor.recip()))
        };
        self.with_number(BinaryOp::Mul)
            .or_else(divided)
            .filter(|(_, factor)| factor.is_normal())
    }

    /// As [`scaled`](Self::scaled), or else this and 1.
    pub fn unscaled(self) -> (Self, f64) {
        self.scaled().unwrap_or((self, 1.0))
    }

    pub fn reshaped(self) -> Option<Self> {
        self.unary()
            .filter(|call| matches!(call.0, Op::View(ViewOp::Reshape { .. })))
            .map(|call| call.1)
    }

    pub fn fill(self) -> Option<f64> {
        self.within.fills.get(&self.id).copied()
    }

    /// Whether this is a vector that lies along the last dim of `other`.
    pub fn spans(self, other: Self) -> bool {
        self.shape().len() == 1 && self.shape().last() == other.shape().last()
    }
}
