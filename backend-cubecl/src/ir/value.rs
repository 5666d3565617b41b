//! Immutable values in a kernel, and the instructions on them.

use cubecl::ir::{
    Arithmetic, BinaryOperator, Bitwise, Comparison, ConstantValue, ElemType, FloatKind,
    FmaOperator, IntKind, Operation, Operator, Plane, Select, UIntKind, UnaryOperator, Variable,
};

use super::{compute, recording};

pub(crate) type Ty = ElemType;
pub(crate) const BOOL: Ty = Ty::Bool;
pub(crate) const U32: Ty = Ty::UInt(UIntKind::U32);
pub(crate) const U64: Ty = Ty::UInt(UIntKind::U64);
pub(crate) const I32: Ty = Ty::Int(IntKind::I32);
pub(crate) const I64: Ty = Ty::Int(IntKind::I64);
pub(crate) const F32: Ty = Ty::Float(FloatKind::F32);
pub(crate) const F64: Ty = Ty::Float(FloatKind::F64);

/// A value that each thread holds when the kernel runs.
#[derive(Clone, Copy)]
pub(crate) struct Value(pub(super) Variable);

pub(crate) fn uint(value: u32) -> Value {
    value.typed(U32)
}

pub(crate) fn float(value: f64) -> Value {
    value.typed(F32)
}

/// A value, or a literal that takes the type of the value beside it.
pub(crate) trait Term: Copy {
    fn typed(self, ty: Ty) -> Value;
}

impl Term for Value {
    fn typed(self, ty: Ty) -> Value {
        debug_assert_eq!(self.ty(), ty, "operands of two types");
        self
    }
}

impl Term for u32 {
    fn typed(self, ty: Ty) -> Value {
        Value::constant(ty, self.into())
    }
}

impl Term for f64 {
    fn typed(self, ty: Ty) -> Value {
        Value(ty.constant(ConstantValue::Float(self)))
    }
}

macro_rules! unary {
    ($($name:ident => $op:path),* $(,)?) => {$(
        pub(crate) fn $name(self) -> Value {
            compute(self.ty(), $op(self.alone()))
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident => $op:ident),* $(,)?) => {$(
        pub(crate) fn $name(self, other: impl Term) -> Value {
            compute(BOOL, Comparison::$op(self.with(other)))
        }
    )*};
}

impl Value {
    pub(crate) fn constant(ty: Ty, value: u64) -> Value {
        Value(ty.constant(ConstantValue::UInt(value)))
    }

    pub(crate) fn ty(self) -> Ty {
        self.0.elem_type()
    }

    /// The size of the type in bits.
    pub(crate) fn width(self) -> u32 {
        self.ty().size_bits() as u32
    }

    /// `term` in this value's type.
    pub(crate) fn like(self, term: impl Term) -> Value {
        term.typed(self.ty())
    }

    /// Gives a literal a name: WGSL rejects literal expressions that wrap, and C++ cannot
    /// reinterpret a literal.
    fn named(self) -> Variable {
        match self.0.as_const() {
            Some(_) => compute(self.ty(), Operation::Copy(self.0)).0,
            None => self.0,
        }
    }

    fn alone(self) -> UnaryOperator {
        UnaryOperator {
            input: self.named(),
        }
    }

    fn with(self, other: impl Term) -> BinaryOperator {
        BinaryOperator {
            lhs: self.named(),
            rhs: self.like(other).0,
        }
    }

    unary! {
        floor => Arithmetic::Floor,
        ceil => Arithmetic::Ceil,
        round => Arithmetic::Round,
        trunc => Arithmetic::Trunc,
        leading_zeros => Bitwise::LeadingZeros,
        device_sqrt => Arithmetic::Sqrt,
        device_exp => Arithmetic::Exp,
        device_log => Arithmetic::Log,
        device_log1p => Arithmetic::Log1p,
        device_sin => Arithmetic::Sin,
        device_cos => Arithmetic::Cos,
        device_tanh => Arithmetic::Tanh,
        device_erf => Arithmetic::Erf,
    }

    comparisons! {
        eq => Equal,
        ne => NotEqual,
        lt => Lower,
        le => LowerEqual,
        gt => Greater,
        ge => GreaterEqual,
    }

    pub(crate) fn device_pow(self, exponent: Value) -> Value {
        compute(self.ty(), Arithmetic::Powf(self.with(exponent)))
    }

    /// The smaller value. It may drop a NaN.
    pub(crate) fn min(self, other: impl Term) -> Value {
        compute(self.ty(), Arithmetic::Min(self.with(other)))
    }

    /// The larger value. It may drop a NaN.
    pub(crate) fn max(self, other: impl Term) -> Value {
        compute(self.ty(), Arithmetic::Max(self.with(other)))
    }

    /// `self * factor + addend`, which a driver may round once or twice.
    pub(crate) fn mul_add(self, factor: impl Term, addend: impl Term) -> Value {
        if !self.ty().is_float() {
            return self * factor + addend;
        }
        let (a, b, c) = (self.named(), self.like(factor).0, self.like(addend).0);
        compute(self.ty(), Arithmetic::Fma(FmaOperator { a, b, c }))
    }

    pub(crate) fn div_ceil(self, divisor: impl Term) -> Value {
        (self + divisor - 1) / divisor
    }

    /// `then` where this condition holds, and `otherwise` elsewhere. Both are evaluated.
    pub(crate) fn select(self, then: Value, otherwise: impl Term) -> Value {
        let select = Select {
            cond: self.0,
            then: then.0,
            or_else: then.like(otherwise).0,
        };
        compute(then.ty(), Operator::Select(select))
    }

    /// Converts the number. A float must be in range of an integer `ty`.
    pub(crate) fn to(self, ty: Ty) -> Value {
        if ty == self.ty() {
            self
        } else {
            compute(ty, Operator::Cast(self.alone()))
        }
    }

    /// Keeps the bits and changes the type.
    pub(crate) fn reinterpret(self, ty: Ty) -> Value {
        if ty == self.ty() {
            self
        } else {
            compute(ty, Operator::Reinterpret(self.alone()))
        }
    }

    pub(crate) fn bits(self) -> Value {
        self.reinterpret(if self.width() == 64 { U64 } else { U32 })
    }

    pub(crate) fn signed(self) -> Value {
        self.reinterpret(if self.width() == 64 { I64 } else { I32 })
    }

    pub(crate) fn as_float(self) -> Value {
        self.reinterpret(if self.width() == 64 { F64 } else { F32 })
    }

    /// The same value, of which the compiler knows nothing. Compilers otherwise fuse a product
    /// into a sum, regroup sums, and assume that nothing is NaN.
    pub(crate) fn opaque(self) -> Value {
        let zero = recording(|r| r.zero).expect("set by `record`");
        let bits = self.bits();
        (bits + zero.to(bits.ty())).reinterpret(self.ty())
    }

    /// The value held by the thread whose position in the plane is ours XOR `mask`.
    pub(crate) fn shuffle_xor(self, mask: u32) -> Value {
        let shuffle = |word: Value| compute(U32, Plane::ShuffleXor(word.with(mask)));
        let bits = self.bits();
        let moved = if bits.ty() == U64 {
            (shuffle((bits >> 32).to(U32)).to(U64) << 32) | shuffle(bits.to(U32)).to(U64)
        } else {
            shuffle(bits)
        };
        moved.reinterpret(self.ty())
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident => $number:path $(, on bool $logic:path)?;)*) => {$(
        impl<T: Term> std::ops::$trait<T> for Value {
            type Output = Value;

            fn $name(self, other: T) -> Value {
                $(if self.ty() == BOOL {
                    return compute(BOOL, $logic(self.with(other)));
                })?
                compute(self.ty(), $number(self.with(other)))
            }
        }
    )*};
}

operators! {
    Add add => Arithmetic::Add;
    Sub sub => Arithmetic::Sub;
    Mul mul => Arithmetic::Mul;
    Div div => Arithmetic::Div;
    Rem rem => Arithmetic::Modulo;
    BitAnd bitand => Bitwise::BitwiseAnd, on bool Operator::And;
    BitOr bitor => Bitwise::BitwiseOr, on bool Operator::Or;
    BitXor bitxor => Bitwise::BitwiseXor, on bool Comparison::NotEqual;
}

macro_rules! shifts {
    ($($trait:ident $name:ident => $op:path;)*) => {$(
        /// The count is a `u32`, and must be less than the width.
        impl<T: Term> std::ops::$trait<T> for Value {
            type Output = Value;

            fn $name(self, count: T) -> Value {
                compute(self.ty(), $op(BinaryOperator { lhs: self.named(), rhs: count.typed(U32).0 }))
            }
        }
    )*};
}

shifts! {
    Shl shl => Bitwise::ShiftLeft;
    Shr shr => Bitwise::ShiftRight;
}

impl std::ops::Not for Value {
    type Output = Value;

    fn not(self) -> Value {
        match self.ty() {
            BOOL => compute(BOOL, Operator::Not(self.alone())),
            ty => compute(ty, Bitwise::BitwiseNot(self.alone())),
        }
    }
}

impl std::ops::Neg for Value {
    type Output = Value;

    fn neg(self) -> Value {
        if self.ty().is_unsigned_int() {
            self.like(0) - self
        } else {
            compute(self.ty(), Arithmetic::Neg(self.alone()))
        }
    }
}
