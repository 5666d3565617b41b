//! What each elementwise primitive does to one element.

use tensorjack::DType;
use tensorjack::op::{BinaryOp, CompareOp, UnaryOp};

use crate::ir::{U32, U64, Value, Var, uint, when, while_true};
use crate::numeric::{self, decode, encode, is_nan, magnitude, ordered, sign_bit};

/// A function from the bits of elements to the bits of an element, so that a chain rounds after
/// each op exactly as separate kernels would.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Function {
    /// The constant.
    Fill {
        is_wide: bool,
    },
    /// The position.
    Iota,
    /// The random word at the position, with the constant as the seed.
    Random,
    Copy,
    Cast {
        from: DType,
        to: DType,
    },
    Unary(UnaryOp, DType),
    Binary(BinaryOp, DType),
    /// Of floats that compute in `f32`.
    Remainder(DType),
    Compare(CompareOp, DType),
    Select,
    /// `(x, cos, sin)`. It is planned as two of [`Function::Turn`], and only as a kernel's last op.
    Rope {
        interleaved: bool,
    },
    /// `(a, b, cos, sin)`: one element of a rotated pair.
    Turn {
        dtype: DType,
        is_second: bool,
    },
}

impl Function {
    pub(crate) fn cast(from: DType, to: DType) -> Function {
        if from == to {
            Function::Copy
        } else {
            Function::Cast { from, to }
        }
    }

    /// Whether each result comes from the operands' elements at its own position.
    pub(super) fn is_elementwise(self) -> bool {
        !matches!(self, Function::Rope { .. })
    }

    /// Whether it takes a 64-bit constant, as two words after its operands.
    pub(super) fn has_constant(self) -> bool {
        matches!(self, Function::Fill { .. } | Function::Random)
    }

    pub(super) fn apply(self, operands: &[Value]) -> Value {
        let first = operands[0];
        // Opaque operands keep the compiler from merging this op with those before it.
        let number = |dtype: DType, bits: Value| decode(dtype, bits).opaque();
        match self {
            Function::Fill { is_wide: true } => first.to(U64) | (operands[1].to(U64) << 32),
            Function::Fill { .. } | Function::Iota | Function::Copy => first,
            Function::Random => {
                let words = philox(first / 4, [operands[1], operands[2]]);
                (1..4).fold(words[0], |word, lane| {
                    (first % 4).eq(lane).select(words[lane as usize], word)
                })
            }
            Function::Cast { from, to } => numeric::cast(from, to, first.opaque()),
            Function::Unary(op, dtype) if dtype.is_float() => {
                encode(dtype, float_unary(op, number(dtype, first)))
            }
            Function::Unary(UnaryOp::Abs, dtype) => split_sign(dtype, first).1,
            Function::Unary(_, dtype) => encode(dtype, -first),
            Function::Binary(op @ (BinaryOp::Maximum | BinaryOp::Minimum), dtype) => {
                let (a, b) = (ordered(dtype, first), ordered(dtype, operands[1]));
                let first_wins = if op == BinaryOp::Maximum {
                    a.key.ge(b.key)
                } else {
                    a.key.le(b.key)
                };
                (a.is_nan | (first_wins & !b.is_nan)).select(first, operands[1])
            }
            // Twice opaque, or `x - x` would become 0 even for an infinite `x`.
            Function::Binary(op, dtype) if dtype.is_float() => encode(
                dtype,
                float_binary(
                    op,
                    number(dtype, first),
                    number(dtype, operands[1]).opaque(),
                ),
            ),
            Function::Binary(op, dtype) => {
                encode(dtype, integer_binary(op, dtype, first, operands[1]))
            }
            Function::Remainder(dtype) => encode(
                dtype,
                numeric::remainder(number(dtype, first), number(dtype, operands[1])),
            ),
            Function::Compare(op, dtype) => {
                compare(op, dtype, first, operands[1]).select(uint(1), 0)
            }
            Function::Select => first.ne(0).select(operands[1], operands[2]),
            Function::Turn { dtype, is_second } => {
                let [a, b, cos, sin] = [0, 1, 2, 3].map(|i| number(dtype, operands[i]));
                let [of_a, of_b] = if is_second { [sin, cos] } else { [cos, -sin] };
                encode(dtype, a.mul_add(of_a, (b * of_b).opaque()))
            }
            Function::Rope { .. } => unreachable!("planned as two turns"),
        }
    }
}

/// The four words of Philox4x32-10 for the counter `[block, 0, 0, 0]`.
pub(super) fn philox(block: Value, mut key: [Value; 2]) -> [Value; 4] {
    const MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
    const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];
    let mut words = [block, uint(0), uint(0), uint(0)];
    for _ in 0..10 {
        let high = |i: usize| numeric::multiply_high(words[2 * i], uint(MULTIPLIERS[i]));
        let low = |i: usize| words[2 * i] * MULTIPLIERS[i];
        words = [
            high(1) ^ words[1] ^ key[0],
            low(1),
            high(0) ^ words[3] ^ key[1],
            low(0),
        ];
        key = [key[0] + KEY_STEPS[0], key[1] + KEY_STEPS[1]];
    }
    words
}

fn float_unary(op: UnaryOp, x: Value) -> Value {
    // A driver may read a subnormal as zero, and drop the sign of a zero result.
    let to_integer = |round: fn(Value) -> Value| {
        let is_tiny = magnitude(x).ne(0) & magnitude(x).lt(magnitude(x.like(0.25)));
        let stand_in = numeric::unless(is_tiny, x.like(0.25).bits() | sign_bit(x), x);
        numeric::unless(
            is_nan(x),
            x.bits(),
            (round(stand_in).bits() | sign_bit(x)).as_float(),
        )
    };
    match op {
        UnaryOp::Neg => (magnitude(x) | sign_bit(!x.bits())).as_float(),
        UnaryOp::Abs => magnitude(x).as_float(),
        UnaryOp::Sqrt => numeric::sqrt(x),
        UnaryOp::Exp => numeric::exp(x),
        UnaryOp::Expm1 => numeric::expm1(x),
        UnaryOp::Log => numeric::log(x),
        UnaryOp::Log1p => numeric::log1p(x),
        UnaryOp::Sin => numeric::sin(x),
        UnaryOp::Cos => numeric::cos(x),
        UnaryOp::Tanh => numeric::tanh(x),
        UnaryOp::Erf => numeric::erf(x),
        UnaryOp::Floor => to_integer(Value::floor),
        UnaryOp::Ceil => to_integer(Value::ceil),
        UnaryOp::Round => to_integer(Value::round),
        UnaryOp::Trunc => to_integer(Value::trunc),
    }
}

fn float_binary(op: BinaryOp, a: Value, b: Value) -> Value {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => numeric::divide(a, b),
        BinaryOp::Fmod => numeric::fmod(a, b),
        BinaryOp::Pow => numeric::pow(a, b),
        _ => unreachable!("the interface refuses {op:?} on floats"),
    }
}

/// Whether an integer is negative, and its absolute value.
fn split_sign(dtype: DType, x: Value) -> (Value, Value) {
    let is_negative = if dtype.is_signed() {
        x.signed().lt(0)
    } else {
        x.ne(x)
    };
    (is_negative, is_negative.select(-x, x))
}

/// All in unsigned arithmetic, where nothing overflows or traps.
fn integer_binary(op: BinaryOp, dtype: DType, a: Value, b: Value) -> Value {
    let (zero, width) = (a.like(0), 8 * numeric::size(dtype));
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Div | BinaryOp::Fmod => {
            let ((a_is_negative, a_size), (b_is_negative, b_size)) =
                (split_sign(dtype, a), split_sign(dtype, b));
            let (is_negative, size) = match op {
                BinaryOp::Div => (a_is_negative ^ b_is_negative, a_size / b_size.max(1)),
                _ => (a_is_negative, a_size % b_size.max(1)),
            };
            b.eq(0).select(zero, is_negative.select(-size, size))
        }
        BinaryOp::Pow => integer_pow(dtype, a, b),
        BinaryOp::ShiftLeft => b.lt(width).select(a << (b.to(U32) % width), zero),
        BinaryOp::ShiftRight if dtype.is_signed() => {
            (a.signed() >> b.min(width - 1).to(U32)).bits()
        }
        BinaryOp::ShiftRight => b.lt(width).select(a >> (b.to(U32) % width), zero),
        BinaryOp::Maximum | BinaryOp::Minimum => unreachable!("handled for every dtype at once"),
    }
}

fn integer_pow(dtype: DType, base: Value, exponent: Value) -> Value {
    let (is_negative, size) = split_sign(dtype, exponent);
    let (result, square, rest) = (Var::new(base.like(1)), Var::new(base), Var::new(size));
    while_true(
        || rest.get().ne(0),
        || {
            when((rest.get() & 1).eq(1), || {
                result.set(result.get() * square.get())
            });
            square.set(square.get() * square.get());
            rest.set(rest.get() >> 1);
        },
    );
    (is_negative & split_sign(dtype, base).1.ne(1)).select(base.like(0), result.get())
}

fn compare(op: CompareOp, dtype: DType, a: Value, b: Value) -> Value {
    let (a, b) = (ordered(dtype, a), ordered(dtype, b));
    let has_nan = a.is_nan | b.is_nan;
    match op {
        CompareOp::Ne => a.key.ne(b.key) | has_nan,
        CompareOp::Eq => a.key.eq(b.key) & !has_nan,
        CompareOp::Lt => a.key.lt(b.key) & !has_nan,
        CompareOp::Le => a.key.le(b.key) & !has_nan,
        CompareOp::Gt => a.key.gt(b.key) & !has_nan,
        CompareOp::Ge => a.key.ge(b.key) & !has_nan,
    }
}
