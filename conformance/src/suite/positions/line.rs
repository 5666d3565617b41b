//! A long vector with a few marks, and checks of what is computed from it.

use std::collections::BTreeSet;

use tensorjack::{DType, Device, HostBytes, Result, Tensor};

use crate::Tolerance;
use crate::array::Array;
use crate::case::run::read;
use crate::host;
use crate::number::Number;
use crate::suite::contracts::Breach;

/// A result up to this long is checked whole. A longer one is checked in windows.
const WHOLE: usize = 1 << 17;
const WINDOW: usize = 2048;

pub(super) struct Line {
    pub length: usize,
    pub dtype: DType,
    /// The ascending positions of the values 1, 2, 3 and so on. The rest are zero.
    pub marks: Vec<usize>,
}

impl Line {
    /// A line that passes 2 to the power `bits`, or stops at `most`. `None` if the host cannot
    /// count so far.
    pub fn new(bits: u32, dtype: DType, most: u64) -> Option<Self> {
        let limit = 1_u64 << bits;
        let length = usize::try_from((limit + limit / 16 + 3).min(most)).ok()?;
        let limit = usize::try_from(limit).ok()?.min(length - 4);
        // Odd positions, since a float with too few bits holds only the even ones.
        let marks = vec![0, limit / 2 + 1, limit - 1, limit + 1, length - 1];
        Some(Self {
            length,
            dtype,
            marks,
        })
    }

    pub fn at(&self, position: usize) -> f64 {
        let mark = self.marks.binary_search(&position);
        mark.map_or(0.0, |mark| mark as f64 + 1.0)
    }

    fn sum_of(&self, term: fn(f64) -> f64) -> f64 {
        self.marks.iter().map(|&mark| term(self.at(mark))).sum()
    }

    pub fn total(&self) -> f64 {
        self.sum_of(|value| value)
    }

    pub fn squares(&self) -> f64 {
        self.sum_of(|value| value * value)
    }

    pub fn variance(&self) -> f64 {
        let length = self.length as f64;
        self.squares() / length - (self.total() / length).powi(2)
    }

    pub fn exponentials(&self) -> f64 {
        self.length as f64 + self.sum_of(f64::exp_m1)
    }

    pub fn marked(&self, device: &Device) -> Result<Tensor> {
        self.scaled(1.0, device)
    }

    /// The line on a device, with each mark times `factor`.
    pub fn scaled(&self, factor: f64, device: &Device) -> Result<Tensor> {
        let size = self.dtype.size();
        let mut bytes = host::zeros(self.length.saturating_mul(size))?;
        for &mark in &self.marks {
            let value = Array::new(self.dtype, &[], [Number::Float(factor * self.at(mark))]);
            bytes[mark * size..][..size].copy_from_slice(&value.to_bytes());
        }
        Tensor::from_bytes(HostBytes::new(bytes), [self.length], self.dtype, device)
    }

    pub fn ones(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        Tensor::ones([self.length], dtype, device)
    }

    /// The positions of the marks, in the narrowest dtype that holds them.
    pub fn index(&self, device: &Device) -> Result<Tensor> {
        let dtype = u32::try_from(self.length).map_or(DType::I64, |_| DType::U32);
        self.vector(dtype, |mark| mark as f64, device)
    }

    /// The values of the marks.
    pub fn values(&self, device: &Device) -> Result<Tensor> {
        self.vector(self.dtype, |mark| self.at(mark), device)
    }

    fn vector(&self, dtype: DType, of: impl Fn(usize) -> f64, device: &Device) -> Result<Tensor> {
        let shape = [self.marks.len()];
        let values = self.marks.iter().map(|&mark| Number::Float(of(mark)));
        Tensor::from_bytes(
            Array::new(dtype, &shape, values).to_bytes(),
            shape,
            dtype,
            device,
        )
    }

    /// Checks that `y` has the positions of the marks.
    pub fn is_places(&self, y: &Tensor) -> Result<(), Breach> {
        let (found, count) = (y.numel(), self.marks.len());
        if found != count {
            let message = format!("the result has {found} positions, expected {count}");
            return Err(Breach::Broken(message));
        }
        self.samples(y, |i| self.marks[i] as f64)
    }

    /// Checks that `y` is the line less its mean, over its standard deviation.
    pub fn is_normalized(&self, y: &Tensor) -> Result<(), Breach> {
        let (mean, root) = (self.total() / self.length as f64, self.variance().sqrt());
        self.near_samples(y, |i| (self.at(i) - mean) / root)
    }

    /// Checks that `y` has the values of the marks.
    pub fn is_marks(&self, y: &Tensor) -> Result<(), Breach> {
        self.samples(y, |i| i as f64 + 1.0)
    }

    /// Checks the start, or all, of a stable sort of the line from the greatest down.
    pub fn is_descending(&self, values: &Tensor, positions: &Tensor) -> Result<(), Breach> {
        let count = self.marks.len();
        self.samples(values, |i| count.saturating_sub(i) as f64)?;
        self.samples(positions, |i| match i.checked_sub(count) {
            None => self.marks[count - 1 - i] as f64,
            Some(zero) => {
                let step_over = |at: usize, &mark: &usize| at + usize::from(mark <= at);
                self.marks.iter().fold(zero, step_over) as f64
            }
        })
    }

    /// Checks that `write` puts the marks into zeros.
    pub fn writes(
        &self,
        write: fn(&Tensor, usize, &Tensor, &Tensor) -> Result<Tensor>,
        device: &Device,
    ) -> Result<(), Breach> {
        let zeros = Tensor::zeros([self.length], self.dtype, device)?;
        let y = write(&zeros, 0, &self.index(device)?, &self.values(device)?)?;
        self.sparse(&y, |i| self.at(i))
    }

    /// Checks a result that is zero but for the values of the marks.
    pub fn sparse(&self, y: &Tensor, expected: impl Fn(usize) -> f64) -> Result<(), Breach> {
        self.samples(y, expected)?;
        is(&y.sum_all()?, self.total()).map_err(|breach| breach.within("the result's checksum"))
    }

    pub fn samples(&self, y: &Tensor, expected: impl Fn(usize) -> f64) -> Result<(), Breach> {
        self.windows(y, expected, Tolerance::default())
    }

    pub fn near_samples(&self, y: &Tensor, expected: impl Fn(usize) -> f64) -> Result<(), Breach> {
        self.windows(y, expected, self.tolerance())
    }

    /// The bounds of these ops come to a few times that of a sum along the line.
    fn tolerance(&self) -> Tolerance {
        let rtol = 4.0 * (8.0 + (self.length as f64).sqrt()) * f64::from(f32::EPSILON);
        Tolerance::new(rtol, 0.0)
    }

    /// Looks at both ends, at the marks, where a narrow position would put them, and in between.
    pub fn windows(
        &self,
        y: &Tensor,
        expected: impl Fn(usize) -> f64,
        tolerance: Tolerance,
    ) -> Result<(), Breach> {
        let (length, y) = (y.numel(), y.reshape([y.numel()])?);
        if length <= WHOLE {
            return check(&y, 0, expected, tolerance);
        }
        let wrapped = |&mark: &usize| [15, 16, 24, 31].map(|bits| mark % (1 << bits));
        let centres = (self.marks.iter().flat_map(wrapped))
            .chain(self.marks.iter().copied())
            .chain((0..=7).map(|i| length / 7 * i));
        let start = |centre: usize| centre.saturating_sub(WINDOW / 2).min(length - WINDOW);
        let starts: BTreeSet<_> = centres.map(start).collect();
        (starts.into_iter())
            .try_for_each(|start| check(&y.narrow(0, start, WINDOW)?, start, &expected, tolerance))
    }
}

pub(super) fn is(y: &Tensor, expected: f64) -> Result<(), Breach> {
    check(y, 0, |_| expected, Tolerance::default())
}

pub(super) fn is_near(y: &Tensor, expected: f64, line: &Line) -> Result<(), Breach> {
    check(y, 0, |_| expected, line.tolerance())
}

/// Checks the part of a result that begins at `start`.
fn check(
    part: &Tensor,
    start: usize,
    expected: impl Fn(usize) -> f64,
    tolerance: Tolerance,
) -> Result<(), Breach> {
    for (i, value) in (start..).zip(read(part)?.iter()) {
        let expected = expected(i);
        if tolerance.share(Number::Float(value.float()), Number::Float(expected), 0.0) > 1.0 {
            let message = format!("the result: element {i} is {value}, expected {expected}");
            return Err(Breach::Broken(message));
        }
    }
    Ok(())
}
