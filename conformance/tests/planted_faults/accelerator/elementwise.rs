//! Kernels that compute each element from the same position in their operands.

use std::any::TypeId;
use std::f32::consts::TAU;

use bytemuck::{cast_slice, cast_slice_mut};
use tensorjack::DType;
use tensorjack::op::{CompareOp, UnaryOp};

use super::bug::Bug;
use super::element::Element;
use super::kernel::{Context, Input};

/// Below this, the launch costs more than the arithmetic.
const MIN_FAST_TRIG: usize = 64 << 10;

pub fn map<T: Copy, U>(x: &[T], out: &mut [U], f: impl Fn(T) -> U) {
    out.iter_mut().zip(x).for_each(|(y, &x)| *y = f(x));
}

pub fn update<T: Copy, U: Copy>(a: &mut [T], b: &[U], f: impl Fn(T, U) -> T) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = f(*a, b));
}

pub fn takes_fast_trig(context: &Context, op: UnaryOp, x: &Input) -> bool {
    matches!(op, UnaryOp::Sin | UnaryOp::Cos)
        && x.layout.numel() >= MIN_FAST_TRIG
        && context.has(Bug::FastTrigWhenLarge)
}

/// The special function unit, which takes angles within half a turn of zero.
pub fn fast_trig(op: UnaryOp, x: &[f32], out: &mut [f32]) {
    let wave = if op == UnaryOp::Sin {
        f32::sin
    } else {
        f32::cos
    };
    map(x, out, |x| wave((-TAU).mul_add((x / TAU).round(), x)));
}

pub fn cast<T: Element>(x: &[T], dtype: DType, out: &mut [u8]) {
    fn convert<T: Element, U: Element>(x: &[T], out: &mut [u8]) {
        map(x, cast_slice_mut(out), |x| U::from_f64(x.to_f64()));
    }
    let is_word = [TypeId::of::<i32>(), TypeId::of::<u32>()].contains(&TypeId::of::<T>());
    match dtype {
        // Integers wrap, where a conversion by value would saturate.
        DType::I32 | DType::U32 if is_word => out.copy_from_slice(cast_slice(x)),
        DType::I32 => convert::<T, i32>(x, out),
        DType::U32 => convert::<T, u32>(x, out),
        DType::F32 => convert::<T, f32>(x, out),
        _ => convert::<T, u8>(x, out),
    }
}

pub fn compare<T: Element>(op: CompareOp, a: &[T], b: &[T], out: &mut [u8]) {
    fn test<T>(a: &[T], b: &[T], out: &mut [u8], holds: impl Fn(&T, &T) -> bool) {
        for (y, (a, b)) in out.iter_mut().zip(a.iter().zip(b)) {
            *y = holds(a, b).into();
        }
    }
    match op {
        CompareOp::Eq => test(a, b, out, T::eq),
        CompareOp::Ne => test(a, b, out, T::ne),
        CompareOp::Lt => test(a, b, out, T::lt),
        CompareOp::Le => test(a, b, out, T::le),
        CompareOp::Gt => test(a, b, out, T::gt),
        CompareOp::Ge => test(a, b, out, T::ge),
    }
}

pub fn select<T: Element>(inputs: &[Input], out: &mut [T]) {
    let choices = inputs[1].data::<T>().iter().zip(inputs[2].data());
    for ((y, &condition), (&a, &b)) in out.iter_mut().zip(inputs[0].bytes).zip(choices) {
        *y = if condition != 0 { a } else { b };
    }
}
