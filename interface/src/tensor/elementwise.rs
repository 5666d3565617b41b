//! Ops that compute each element from the same position in their operands.

use super::Tensor;
use crate::error::require;
use crate::op::{BinaryOp, CompareOp, ElementwiseOp, Op, Primitive, UnaryOp};
use crate::shape::broadcasts_to;
use crate::{DType, Result, Scalar, dispatch};

/// The second operand of an elementwise op: a `&Tensor` or a number, through `Into`.
///
/// A number takes the dtype of the first operand. An integer dtype must hold it exactly.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// A tensor, which broadcasts.
    Tensor(&'a Tensor),
    /// One number for every position.
    Scalar(Scalar),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<T: Into<Scalar>> From<T> for Argument<'_> {
    fn from(value: T) -> Self {
        Self::Scalar(value.into())
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])+ $name:ident => $op:expr;)*) => {$(
        $(#[$doc])+
        pub fn $name(&self) -> Result<Self> {
            self.run($op, &[])
        }
    )*};
}

pub(crate) use unary;

macro_rules! rounding {
    ($($(#[$doc:meta])+ $name:ident => $op:ident;)*) => {$(
        $(#[$doc])+
        pub fn $name(&self) -> Result<Self> {
            if self.dtype().is_integer() { Ok(self.clone()) } else { self.run(Primitive::Unary(UnaryOp::$op), &[]) }
        }
    )*};
}

macro_rules! binary {
    ($via:ident -> $output:ty, $this:ty: $($(#[$doc:meta])+ $name:ident => $op:expr;)*) => {$(
        $(#[$doc])+
        pub fn $name<'a>(self: $this, other: impl Into<$crate::Argument<'a>>) -> Result<$output> {
            self.$via($op, other.into())
        }
    )*};
}

pub(crate) use binary;

/// Functions of one element.
impl Tensor {
    unary! {
        /// `-x`.
        neg => Primitive::Unary(UnaryOp::Neg);
        /// The magnitude.
        abs => Primitive::Unary(UnaryOp::Abs);
        /// The square root.
        sqrt => Primitive::Unary(UnaryOp::Sqrt);
        /// `e` to the power `x`.
        exp => Primitive::Unary(UnaryOp::Exp);
        /// `exp(x) - 1`, accurate near 0.
        expm1 => Primitive::Unary(UnaryOp::Expm1);
        /// The natural logarithm.
        log => Primitive::Unary(UnaryOp::Log);
        /// `log(1 + x)`, accurate near 0.
        log1p => Primitive::Unary(UnaryOp::Log1p);
        /// The sine of an angle in radians.
        sin => Primitive::Unary(UnaryOp::Sin);
        /// The cosine of an angle in radians.
        cos => Primitive::Unary(UnaryOp::Cos);
        /// The hyperbolic tangent.
        tanh => Primitive::Unary(UnaryOp::Tanh);
        /// The error function.
        erf => Primitive::Unary(UnaryOp::Erf);
    }

    rounding! {
        /// Rounds down.
        floor => Floor;
        /// Rounds up.
        ceil => Ceil;
        /// Rounds to the nearest whole number, ties to even.
        round => Round;
        /// Rounds toward zero.
        trunc => Trunc;
    }

    /// Whether each element is zero.
    pub fn logical_not(&self) -> Result<Self> {
        self.cast(DType::Bool)?.bitwise_not()
    }
}

/// Functions of two elements. The second [`Argument`] is a tensor or a number.
impl Tensor {
    binary! { binary -> Self, &Self:
        /// `a + b`.
        add => BinaryOp::Add;
        /// `a - b`.
        sub => BinaryOp::Sub;
        /// `a * b`.
        mul => BinaryOp::Mul;
        /// `a / b`. Integers truncate, and give 0 for a zero divisor.
        div => BinaryOp::Div;
        /// The remainder with the sign of `a`. Integers give 0 for a zero divisor.
        fmod => BinaryOp::Fmod;
        /// `a` to the power `b`.
        pow => BinaryOp::Pow;
        /// The larger, or NaN if either is NaN.
        maximum => BinaryOp::Maximum;
        /// The smaller, or NaN if either is NaN.
        minimum => BinaryOp::Minimum;
        /// `a & b`.
        bitwise_and => BinaryOp::And;
        /// `a | b`.
        bitwise_or => BinaryOp::Or;
        /// `a ^ b`.
        bitwise_xor => BinaryOp::Xor;
        /// `a << b`. A count outside the width gives 0.
        bitwise_left_shift => BinaryOp::ShiftLeft;
        /// `a >> b`, filling with the sign. A count outside the width shifts every bit out.
        bitwise_right_shift => BinaryOp::ShiftRight;
    }

    binary! { with_tensor -> Self, &Self:
        /// `a == b`, as bool.
        eq => Primitive::Compare(CompareOp::Eq);
        /// `a != b`, as bool.
        ne => Primitive::Compare(CompareOp::Ne);
        /// `a < b`, as bool.
        lt => Primitive::Compare(CompareOp::Lt);
        /// `a <= b`, as bool.
        le => Primitive::Compare(CompareOp::Le);
        /// `a > b`, as bool.
        gt => Primitive::Compare(CompareOp::Gt);
        /// `a >= b`, as bool.
        ge => Primitive::Compare(CompareOp::Ge);
    }

    binary! { binary_in_place -> (), &mut Self:
        /// `a += b`, in the same buffer unless another handle shares it.
        add_assign => BinaryOp::Add;
        /// `a -= b`, in the same buffer unless another handle shares it.
        sub_assign => BinaryOp::Sub;
        /// `a *= b`, in the same buffer unless another handle shares it.
        mul_assign => BinaryOp::Mul;
        /// `a /= b`, in the same buffer unless another handle shares it.
        div_assign => BinaryOp::Div;
    }

    /// Whether both are not zero.
    pub fn logical_and(&self, other: &Self) -> Result<Self> {
        self.logical("logical_and", BinaryOp::And, other)
    }

    /// Whether either is not zero.
    pub fn logical_or(&self, other: &Self) -> Result<Self> {
        self.logical("logical_or", BinaryOp::Or, other)
    }

    /// Whether exactly one is not zero.
    pub fn logical_xor(&self, other: &Self) -> Result<Self> {
        self.logical("logical_xor", BinaryOp::Xor, other)
    }

    /// PyTorch's `where`: `a` where this bool tensor is true, otherwise `b`.
    #[doc(alias = "where")]
    pub fn where_cond(&self, a: &Self, b: &Self) -> Result<Self> {
        self.run(Primitive::Select, &[a, b])
    }

    /// This tensor with `value` where the bool `mask` is true.
    pub fn masked_fill(&self, mask: &Self, value: impl Into<Scalar>) -> Result<Self> {
        self.check_covers("masked_fill", mask)?;
        let filled = self
            .constant(value)
            .and_then(|value| mask.where_cond(&value, self));
        filled.map_err(|error| error.within("masked_fill"))
    }

    pub(super) fn binary(&self, op: BinaryOp, other: Argument<'_>) -> Result<Self> {
        match other {
            Argument::Tensor(other) => dispatch::run_binary(op, self, other),
            Argument::Scalar(value) => self.run(
                ElementwiseOp::WithScalar {
                    op,
                    value,
                    reversed: false,
                },
                &[],
            ),
        }
    }

    fn binary_in_place(&mut self, op: BinaryOp, other: Argument<'_>) -> Result<()> {
        match other {
            Argument::Tensor(other) => {
                self.check_covers(op.name(), other)?;
                self.update(Primitive::Binary(op), &[other])
            }
            Argument::Scalar(value) => self.update(
                ElementwiseOp::WithScalar {
                    op,
                    value,
                    reversed: false,
                },
                &[],
            ),
        }
    }

    /// Runs an op that has no form for a number.
    pub(crate) fn with_tensor(&self, op: impl Into<Op>, other: Argument<'_>) -> Result<Self> {
        let op = op.into();
        match other {
            Argument::Tensor(other) => self.run(op, &[other]),
            Argument::Scalar(value) => {
                let constant = self
                    .constant(value)
                    .map_err(|error| error.within(op.name()))?;
                self.run(op, &[&constant])
            }
        }
    }

    fn logical(&self, name: &str, op: BinaryOp, other: &Self) -> Result<Self> {
        let (dtype, other_dtype) = (self.dtype(), other.dtype());
        require!(
            dtype == other_dtype,
            name,
            "dtypes {dtype} and {other_dtype} differ; cast one of them"
        );
        let (a, b) = (self.cast(DType::Bool)?, other.cast(DType::Bool)?);
        a.run(Primitive::Binary(op), &[&b])
            .map_err(|error| error.within(name))
    }

    /// Checks that broadcasting with `other` leaves this shape as it is.
    fn check_covers(&self, op: &str, other: &Self) -> Result<()> {
        let (shape, other) = (self.shape(), other.shape());
        require!(
            broadcasts_to(other, shape),
            op,
            "shape {other:?} does not broadcast to {shape:?}"
        );
        Ok(())
    }
}
