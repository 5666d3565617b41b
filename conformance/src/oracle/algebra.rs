//! Square matrices, whose bounds grow with their condition, and Fourier transforms.

use std::f64::consts::TAU;

use super::arguments::{broadcast_shape, unknown};
use super::bound::{Estimate, Precision, Sum};
use super::einsum::einsum;
use crate::array::{Array, for_each_index};
use crate::case::call::algebra::Call;

type Matrix = Vec<Vec<f64>>;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Estimate, String> {
    Ok(match (call, args) {
        (Call::Einsum { equation }, _) => einsum(equation, args),
        (Call::Cholesky {}, [a]) => by_matrix(a, &a.shape, 2, |a, _| cholesky(a)),
        (Call::Inv {}, [a]) => by_matrix(a, &a.shape, 2, |a, _| {
            let (inverse, _) = invert(&a);
            spread(&inverse, condition(&a, &inverse))
        }),
        (Call::Det {}, [a]) => by_matrix(a, &a.shape[..a.rank() - 2], 0, |a, _| {
            let (inverse, det) = invert(&a);
            let hadamard: f64 = a.iter().map(|row| magnitude(row)).product();
            vec![(det, hadamard.min(condition(&a, &inverse) * det.abs()))]
        }),
        (Call::Solve {}, &[a, b]) if b.rank() == 1 || b.shape == a.shape[..a.rank() - 1] => {
            let mut x = solve(a, &b.clone().reshaped(&[&b.shape[..], &[1]].concat()));
            x.exact.shape.pop();
            x
        }
        (Call::Solve {}, [a, b]) => solve(a, b),
        (&Call::Rfft { n }, [x]) => rfft(x, n),
        (&Call::Irfft { n }, [x]) => irfft(x, n),
        _ => return Err(unknown(call, args)),
    })
}

/// A result of `shape`, whose last `own_dims` come from each matrix. `each` also gets the batch index,
/// and gives values with the scales of their errors.
fn by_matrix(
    a: &Array,
    shape: &[usize],
    own_dims: usize,
    each: impl Fn(Matrix, &[usize]) -> Vec<(f64, f64)>,
) -> Estimate {
    let relative = 4.0 * Precision::of(a.dtype).gamma(a.shape[a.rank() - 1]);
    let mut pairs = Vec::new();
    for_each_index(&shape[..shape.len() - own_dims], |batch| {
        pairs.extend(
            each(matrix(a, batch), batch)
                .iter()
                .map(|&(y, scale)| (y, relative * scale)),
        );
    });
    Estimate::new(a.dtype, shape, pairs)
}

fn matrix(x: &Array, batch: &[usize]) -> Matrix {
    let (rows, columns) = (x.shape[x.rank() - 2], x.shape[x.rank() - 1]);
    let start = x.position(&[batch, &[0, 0]].concat());
    let row = |row| {
        (0..columns)
            .map(|column| x.get(start + row * columns + column).float())
            .collect()
    };
    (0..rows).map(row).collect()
}

fn magnitude(row: &[f64]) -> f64 {
    row.iter().map(|it| it.abs()).sum()
}

fn condition(a: &Matrix, inverse: &Matrix) -> f64 {
    let norm = |m: &Matrix| m.iter().map(|row| magnitude(row)).fold(0.0, f64::max);
    norm(a) * norm(inverse)
}

/// Each element, with the condition number times the largest of them.
fn spread(result: &Matrix, condition: f64) -> Vec<(f64, f64)> {
    let largest = result
        .iter()
        .flatten()
        .fold(0.0, |most, it| it.abs().max(most));
    result
        .iter()
        .flatten()
        .map(|&y| (y, condition * largest))
        .collect()
}

/// The inverse and the determinant, by Gauss and Jordan's method.
fn invert(a: &Matrix) -> (Matrix, f64) {
    let n = a.len();
    let widened = |(i, row): (usize, &Vec<f64>)| {
        row.iter()
            .copied()
            .chain((0..n).map(|j| f64::from(u8::from(i == j))))
            .collect()
    };
    let (mut rows, mut det): (Matrix, _) = (a.iter().enumerate().map(widened).collect(), 1.0);
    for k in 0..n {
        let best = (k..n)
            .max_by(|&i, &j| rows[i][k].abs().total_cmp(&rows[j][k].abs()))
            .unwrap_or(k);
        rows.swap(k, best);
        let pivot = rows[k][k];
        if pivot == 0.0 {
            return (vec![vec![f64::INFINITY; n]; n], 0.0);
        }
        det *= if best == k { pivot } else { -pivot };
        let unit: Vec<_> = rows[k].iter().map(|it| it / pivot).collect();
        for row in &mut rows {
            let factor = row[k];
            row.iter_mut()
                .zip(&unit)
                .for_each(|(it, unit)| *it -= factor * unit);
        }
        rows[k] = unit;
    }
    (rows.iter().map(|row| row[n..].to_vec()).collect(), det)
}

fn cholesky(lower: Matrix) -> Vec<(f64, f64)> {
    let n = lower.len();
    let a: Matrix = (0..n)
        .map(|i| (0..n).map(|j| lower[i.max(j)][i.min(j)]).collect())
        .collect();
    let mut factor = vec![vec![0.0; n]; n];
    for (i, j) in (0..n).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = a[i][j] - Sum::of((0..j).map(|k| factor[i][k] * factor[j][k])).value();
        factor[i][j] = if i == j {
            rest.sqrt()
        } else {
            rest / factor[j][j]
        };
    }
    spread(&factor, condition(&a, &invert(&a).0))
}

fn solve(a: &Array, b: &Array) -> Estimate {
    let (own, sides) = b.shape.split_at(b.rank() - 2);
    let shape = [&broadcast_shape(&a.shape[..a.rank() - 2], own), sides].concat();
    by_matrix(a, &shape, 2, |a, batch| {
        let (inverse, b) = (invert(&a).0, matrix(b, batch));
        let element = |row: &[f64], column: usize| {
            Sum::of(row.iter().zip(&b).map(|(it, b)| it * b[column])).value()
        };
        let x = inverse
            .iter()
            .map(|row| (0..sides[1]).map(|column| element(row, column)).collect());
        spread(&x.collect(), condition(&a, &inverse))
    })
}

/// The cosine and the sine of each `n`th of a turn.
fn circle(n: usize) -> Vec<[f64; 2]> {
    let point =
        |i: usize| libm::sincos(TAU * (i as f64 / n as f64 - (i as f64 / n as f64).round()));
    (0..n).map(point).map(|(sin, cos)| [cos, sin]).collect()
}

/// The error of a transform of length `n`, for each unit of the magnitudes that go in.
fn transform_error(x: &Array, n: usize) -> f64 {
    (4.0 + (n as f64).log2()) * Precision::of(x.dtype).epsilon()
}

fn rfft(x: &Array, n: Option<usize>) -> Estimate {
    let (batch, len) = (&x.shape[..x.rank() - 1], x.shape[x.rank() - 1]);
    let n = n.unwrap_or(len);
    let circle = circle(n);
    Estimate::from_fn(x.dtype, &[batch, &[n / 2 + 1, 2]].concat(), |at| {
        let (start, bin, part) = (
            x.position(&[&at[..batch.len()], &[0]].concat()),
            at[batch.len()],
            at[batch.len() + 1],
        );
        let signal = || (0..len.min(n)).map(|i| x.get(start + i).float());
        let terms = signal()
            .enumerate()
            .map(|(i, value)| value * circle[i * bin % n][part]);
        let read: f64 = signal().map(f64::abs).sum();
        (
            Sum::of(terms).value() * [1.0, -1.0][part],
            transform_error(x, n) * read,
        )
    })
}

fn irfft(x: &Array, n: Option<usize>) -> Estimate {
    let (batch, bins) = (&x.shape[..x.rank() - 2], x.shape[x.rank() - 2]);
    let n = n.unwrap_or(2 * (bins - 1));
    let circle = circle(n);
    Estimate::from_fn(x.dtype, &[batch, &[n]].concat(), |at| {
        let start = x.position(&[&at[..batch.len()], &[0, 0]].concat());
        let (mut sum, mut read) = (Sum::default(), 0.0);
        for bin in (0..n).filter(|&bin| bin.min(n - bin) < bins) {
            // The upper half of a real signal's spectrum is the conjugate of the lower.
            let [re, im] = [0, 1].map(|part| x.get(start + 2 * bin.min(n - bin) + part).float());
            let im = if bin == 0 || 2 * bin == n {
                0.0
            } else if 2 * bin > n {
                -im
            } else {
                im
            };
            let [cos, sin] = circle[at[batch.len()] * bin % n];
            sum.add(re * cos - im * sin);
            read += re.abs() + im.abs();
        }
        (
            sum.value() / n as f64,
            transform_error(x, n) * read / n as f64,
        )
    })
}
