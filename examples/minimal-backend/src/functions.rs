//! What the elementwise primitives do to single values.

use tensorjack::op::{BinaryOp, CompareOp, UnaryOp};

use crate::elements::Value::{self, Float, Int};

pub fn unary(op: UnaryOp, value: Value) -> Value {
    let x = value.float();
    Float(match (op, value) {
        (UnaryOp::Neg, Int(x)) => return Int(x.wrapping_neg()),
        (UnaryOp::Abs, Int(x)) => return Int(x.wrapping_abs()),
        (UnaryOp::Neg, _) => -x,
        (UnaryOp::Abs, _) => x.abs(),
        (UnaryOp::Sqrt, _) => x.sqrt(),
        (UnaryOp::Exp, _) => x.exp(),
        (UnaryOp::Expm1, _) => x.exp_m1(),
        (UnaryOp::Log, _) => x.ln(),
        (UnaryOp::Log1p, _) => x.ln_1p(),
        (UnaryOp::Sin, _) => x.sin(),
        (UnaryOp::Cos, _) => x.cos(),
        (UnaryOp::Tanh, _) => x.tanh(),
        (UnaryOp::Erf, _) => libm::erf(x),
        (UnaryOp::Floor, _) => x.floor(),
        (UnaryOp::Ceil, _) => x.ceil(),
        (UnaryOp::Round, _) => x.round_ties_even(),
        (UnaryOp::Trunc, _) => x.trunc(),
    })
}

pub fn binary(op: BinaryOp, left: Value, right: Value) -> Value {
    let either = |float: fn(f64, f64) -> f64, int: fn(i64, i64) -> i64| match (left, right) {
        (Int(a), Int(b)) => Int(int(a, b)),
        _ => Float(float(left.float(), right.float())),
    };
    let (a, b) = (left.int(), right.int());
    // Values are 64 bits wide here, so a count past a narrower dtype's width needs no care.
    let count = u32::try_from(b).unwrap_or(u32::MAX);
    match op {
        BinaryOp::Add => either(|a, b| a + b, i64::wrapping_add),
        BinaryOp::Sub => either(|a, b| a - b, i64::wrapping_sub),
        BinaryOp::Mul => either(|a, b| a * b, i64::wrapping_mul),
        BinaryOp::Div => either(
            |a, b| a / b,
            |a, b| if b == 0 { 0 } else { a.wrapping_div(b) },
        ),
        BinaryOp::Fmod => either(|a, b| a % b, |a, b| a.checked_rem(b).unwrap_or(0)),
        BinaryOp::Pow => either(f64::powf, integer_power),
        BinaryOp::Maximum if right > left || right.is_nan() => right,
        BinaryOp::Minimum if right < left || right.is_nan() => right,
        BinaryOp::Maximum | BinaryOp::Minimum => left,
        BinaryOp::And => Int(a & b),
        BinaryOp::Or => Int(a | b),
        BinaryOp::Xor => Int(a ^ b),
        BinaryOp::ShiftLeft => Int(a.unbounded_shl(count)),
        BinaryOp::ShiftRight => Int(a.unbounded_shr(count)),
    }
}

fn integer_power(base: i64, exponent: i64) -> i64 {
    match (base, exponent) {
        (_, 0) => 1,
        (1 | -1, ..0) => integer_power(base, exponent & 1),
        (_, ..0) => 0,
        _ => integer_power(base.wrapping_mul(base), exponent / 2)
            .wrapping_mul(if exponent % 2 == 1 { base } else { 1 }),
    }
}

pub fn compare(op: CompareOp, a: Value, b: Value) -> bool {
    match op {
        CompareOp::Eq => a == b,
        CompareOp::Ne => a != b,
        CompareOp::Lt => a < b,
        CompareOp::Le => a <= b,
        CompareOp::Gt => a > b,
        CompareOp::Ge => a >= b,
    }
}

/// Word `i` of the Philox4x32-10 stream for `seed`.
pub fn random_word(seed: u64, i: u64) -> u32 {
    let halves = |wide: u64| [wide as u32, (wide >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d], [key0, key1]) = (halves(i / 4), [0, 0], halves(seed));
    for round in 0..10_u32 {
        let [low_a, high_a] = halves(u64::from(a) * 0xd251_1f53);
        let [low_c, high_c] = halves(u64::from(c) * 0xcd9e_8d57);
        a = high_c ^ b ^ key0.wrapping_add(round.wrapping_mul(0x9e37_79b9));
        c = high_a ^ d ^ key1.wrapping_add(round.wrapping_mul(0xbb67_ae85));
        (b, d) = (low_c, low_a);
    }
    [a, b, c, d][i as usize % 4]
}
