//! Integers that are carried in another dtype: wrapping the narrow ones, and `u64` in `i64`.

use tensorjack::{DType, Result, Tensor};

use crate::ElementType::{self, U64};
use crate::value::Array;

/// Brings the result of arithmetic in the carrier back into the range of `kind`.
pub fn wrapped(kind: ElementType, x: Tensor) -> Result<Tensor> {
    let spare = (8 * x.dtype().size()).saturating_sub(kind.bits());
    match kind.is_signed() {
        _ if kind.is_float() || spare == 0 => Ok(x),
        true => x.bitwise_left_shift(spare)?.bitwise_right_shift(spare),
        false => x.bitwise_and(kind.range()[1]),
    }
}

/// Values whose order in the carrier is that of `kind`. It is its own inverse.
pub fn ordered(kind: ElementType, x: Tensor) -> Result<Tensor> {
    if kind == U64 {
        x.bitwise_xor(i64::MIN)
    } else {
        Ok(x)
    }
}

fn halved(x: &Tensor) -> Result<Tensor> {
    x.bitwise_right_shift(1)?.bitwise_and(i64::MAX)
}

pub fn unsigned_shift_right(x: &Tensor, count: &Tensor) -> Result<Tensor> {
    count
        .eq(0)?
        .where_cond(x, &halved(x)?.bitwise_right_shift(&count.sub(1)?)?)
}

/// Half of `a` fits a signed division, and twice that quotient is short by 1 at most.
pub fn unsigned_quotient(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let rough = halved(a)?.div(b)?.mul(2)?.masked_fill(&b.lt(0)?, 0)?;
    let rest = a.sub(&rough.mul(b)?)?;
    let is_short = ordered(U64, rest)?
        .ge(&ordered(U64, b.clone())?)?
        .logical_and(&b.ne(0)?)?;
    rough.add(&is_short.cast(DType::I64)?)
}

pub fn cast(x: &Array, to: ElementType) -> Result<Tensor> {
    const TOP: f64 = -(i64::MIN as f64);
    let (from, x, dtype) = (x.kind, &x.tensor, to.carrier(x.tensor.device()));
    match (from, to) {
        _ if from == to => Ok(x.clone()),
        (U64, _) if to.is_float() => {
            // Keeping the lowest bit makes the half round as the whole would.
            let large = halved(x)?
                .bitwise_or(&x.bitwise_and(1)?)?
                .cast(dtype.accumulator())?
                .mul(2.0)?;
            x.lt(0)?
                .where_cond(&large, &x.cast(dtype.accumulator())?)?
                .cast(dtype)
        }
        (_, U64) if from.is_float() => {
            let x = super::wide(x)?;
            x.ge(TOP)?
                .where_cond(&ordered(U64, x.sub(TOP)?.cast(dtype)?)?, &x.cast(dtype)?)
        }
        _ => wrapped(to, x.cast(dtype)?),
    }
}
