//! Matrix products.

use tensorjack::DType;

use super::arguments::broadcast_shape;
use super::arguments::unknown;
use super::bound::{Estimate, Precision, Sum};
use crate::array::{Array, count, for_each_index};
use crate::case::call::product::Call;
use crate::number::{FloatFormat, Number, wrap};

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let optional = |place: usize| args.get(place).copied();
    let result: Estimate = match (call, args) {
        (Call::Matmul {}, [a, b]) => matmul(a, b),
        (Call::Linear {}, [x, weight, ..]) => linear(x, weight, optional(2)),
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

/// An array whose elements are built up as sums: wrapping for integers, bounded for floats.
pub struct Totals {
    dtype: DType,
    shape: Vec<usize>,
    sums: Vec<(i64, Sum)>,
}

impl Totals {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self {
            dtype,
            shape: shape.to_vec(),
            sums: vec![Default::default(); count(shape)],
        }
    }

    pub fn add(&mut self, position: usize, term: Number) {
        let (whole, real) = &mut self.sums[position];
        match term {
            Number::Int(term) => *whole = whole.wrapping_add(term),
            Number::Float(term) => real.add(term),
        }
    }

    pub fn add_product(&mut self, position: usize, a: Number, b: Number) {
        match (a, b) {
            (Number::Int(a), Number::Int(b)) => self.add(position, Number::Int(a.wrapping_mul(b))),
            _ => self.add(position, Number::Float(a.float() * b.float())),
        }
    }

    pub fn finish(self) -> Estimate {
        let Self { dtype, shape, sums } = self;
        if FloatFormat::of(dtype).is_none() {
            let values = sums.iter().map(|sum| Number::Int(wrap(sum.0, dtype)));
            return Array::new(dtype, &shape, values).into();
        }
        let pairs = sums
            .iter()
            .map(|sum| sum.1.estimate(Precision::of(dtype)))
            .collect();
        Estimate::new(dtype, &shape, pairs)
    }
}

pub fn matmul(a: &Array, b: &Array) -> Estimate {
    // A vector is a matrix with one row or column, which the result leaves out.
    let (a_batch, a_matrix) = a.shape.split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape.split_at(b.rank().saturating_sub(2));
    let (rows, columns) = (&a_matrix[..a_matrix.len() - 1], &b_matrix[1..]);
    let (m, k, n) = (count(rows), b_matrix[0], count(columns));
    let batch = broadcast_shape(a_batch, b_batch);
    let mut totals = Totals::new(a.dtype, &[&batch[..], rows, columns].concat());
    let mut position = 0;
    for_each_index(&batch, |index| {
        let start = |x: &Array| x.position(&[index, &[0, 0]].concat());
        let (a_start, b_start) = (start(a), start(b));
        for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
            for i in 0..k {
                let (a, b) = (
                    a.get(a_start + row * k + i),
                    b.get(b_start + i * n + column),
                );
                totals.add_product(position, a, b);
            }
            position += 1;
        }
    });
    totals.finish()
}

/// Each operand may lose all but 10 bits of its mantissa, by rounding or by truncation.
pub fn matmul_tf32(a: &Array, b: &Array) -> Estimate {
    let magnitudes = |x: &Array| {
        Array::new(
            x.dtype,
            &x.shape,
            x.iter().map(|v| Number::Float(v.float().abs())),
        )
    };
    let summed = matmul(&magnitudes(a), &magnitudes(b)).exact;
    matmul(a, b).widened(|position, _| summed.get(position).float() / 512.0)
}

pub fn linear(x: &Array, weight: &Array, bias: Option<&Array>) -> Estimate {
    let (outputs, k) = (weight.shape[0], weight.shape[1]);
    let shape = [&x.shape[..x.rank() - 1], &[outputs]].concat();
    let mut totals = Totals::new(x.dtype, &shape);
    for position in 0..count(&shape) {
        let (row, output) = (position / outputs, position % outputs);
        for i in 0..k {
            totals.add_product(position, x.get(row * k + i), weight.get(output * k + i));
        }
        if let Some(bias) = bias {
            totals.add(position, bias.get(output));
        }
    }
    totals.finish()
}
