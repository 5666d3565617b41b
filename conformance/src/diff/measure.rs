//! Comparing the two values at one path.

use std::fmt;

use serde::Serialize;
use tensorjack::observation::{ObservationValue, TensorObservationData as Data};

use super::Diff;
use super::scale::typical_magnitudes;
use crate::array::{count, index_of};
use crate::number::Number;

/// How the two values at one path differ. It displays as a few lines of text.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    path: String,
    diverges: bool,
    /// Why the values cannot be compared element by element.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) mismatch: Option<String>,
    #[serde(flatten)]
    pub(super) measures: Option<Measures>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Measures {
    pub shape: Vec<usize>,
    pub elements: usize,
    /// How many are out of tolerance.
    pub wrong: usize,
    pub relative_error: Number,
    pub cosine: f64,
    /// `None` if the values are equal.
    pub worst: Option<Worst>,
}

/// The element whose error is the largest share of what is allowed.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Worst {
    index: Vec<usize>,
    expected: Number,
    actual: Number,
    allowed: f64,
}

impl Comparison {
    pub(super) fn new(
        path: &str,
        expected: &ObservationValue,
        actual: &ObservationValue,
        diff: &Diff,
    ) -> Self {
        let (measures, mismatch) = match measure(expected, actual, diff) {
            Ok(measures) => (measures, None),
            Err(mismatch) => (None, Some(mismatch)),
        };
        Self {
            path: path.into(),
            diverges: mismatch.is_some() || measures.as_ref().is_some_and(|found| found.wrong > 0),
            mismatch,
            measures,
        }
    }

    /// The path, after renaming.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether the shapes or kinds differ, or an element is out of tolerance.
    pub fn diverges(&self) -> bool {
        self.diverges
    }

    /// `‖actual − expected‖ / ‖expected‖` over the elements that are finite in both.
    ///
    /// `None` for text, and where shapes or kinds differ.
    pub fn relative_error(&self) -> Option<f64> {
        Some(self.measures.as_ref()?.relative_error.float())
    }

    /// The cosine of the angle between the values, over the same elements.
    pub fn cosine(&self) -> Option<f64> {
        Some(self.measures.as_ref()?.cosine)
    }

    /// The index of the element that is furthest off, for its tolerance. `None` if none differs.
    pub fn worst_index(&self) -> Option<&[usize]> {
        Some(&self.measures.as_ref()?.worst.as_ref()?.index)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path)?;
        if let Some(mismatch) = &self.mismatch {
            write!(f, "\n  {mismatch}")?;
        }
        let Some(found) = &self.measures else {
            return Ok(());
        };
        if let Some(worst) = &found.worst {
            write!(f, "\n  worst element   {worst}")?;
        }
        write!(
            f,
            "\n  relative error  {:.2e}",
            found.relative_error.float()
        )?;
        write!(f, "\n  cosine          {:.7}", found.cosine)?;
        let (wrong, elements, shape) = (found.wrong, found.elements, &found.shape);
        write!(f, "\n  wrong elements  {wrong} of {elements}, in {shape:?}")
    }
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (index, actual, expected) = (&self.index, self.actual, self.expected);
        write!(f, "{index:?} is {actual}, expected {expected}")?;
        if self.allowed > 0.0 {
            write!(f, " ± {:.1e}", self.allowed)?;
        }
        Ok(())
    }
}

/// The elements of a tensor, or a number as a tensor of rank 0.
#[derive(Clone, Copy)]
enum Elements<'a> {
    Single(&'a [f32]),
    Double(&'a [f64]),
    Signed(&'a [i64]),
    Unsigned(&'a [u64]),
    Flags(&'a [bool]),
}

impl<'a> Elements<'a> {
    fn of(value: &'a ObservationValue) -> Option<(Self, &'a [usize])> {
        use std::slice::from_ref;
        Some(match value {
            ObservationValue::Tensor(tensor) => {
                let elements = match tensor.data() {
                    Data::F32(values) => Self::Single(values),
                    Data::I64(values) => Self::Signed(values),
                    Data::U64(values) => Self::Unsigned(values),
                    Data::Bool(values) => Self::Flags(values),
                    _ => return None,
                };
                (elements, tensor.shape())
            }
            ObservationValue::Float(value) => (Self::Double(from_ref(value)), &[]),
            ObservationValue::Integer(value) => (Self::Signed(from_ref(value)), &[]),
            ObservationValue::Unsigned(value) => (Self::Unsigned(from_ref(value)), &[]),
            ObservationValue::Boolean(value) => (Self::Flags(from_ref(value)), &[]),
            _ => return None,
        })
    }

    /// Signed and unsigned integers are one kind, since frameworks differ on which an index is.
    fn kind(self) -> &'static str {
        match self {
            Self::Single(_) | Self::Double(_) => "float",
            Self::Signed(_) | Self::Unsigned(_) => "integer",
            Self::Flags(_) => "bool",
        }
    }

    #[inline]
    fn get(self, position: usize) -> Number {
        match self {
            Self::Single(values) => Number::Float(values[position].into()),
            Self::Double(values) => Number::Float(values[position]),
            Self::Signed(values) => Number::Int(values[position]),
            Self::Unsigned(values) => i64::try_from(values[position])
                .map_or(Number::Float(values[position] as f64), Number::Int),
            Self::Flags(values) => values[position].into(),
        }
    }

    /// Equality that loses no bit of a large `u64`, and holds between NaNs.
    #[inline]
    fn equals(self, other: Self, position: usize) -> bool {
        if let (Self::Unsigned(these), Self::Unsigned(those)) = (self, other) {
            return these[position] == those[position];
        }
        let (this, that) = (self.get(position), other.get(position));
        this == that || (this.is_nan() && that.is_nan())
    }
}

/// The index of the first NaN in `value`.
pub(super) fn first_nan(value: &ObservationValue) -> Option<Vec<usize>> {
    let (elements, shape) = Elements::of(value)?;
    let position = match elements {
        Elements::Single(values) => values.iter().position(|value| value.is_nan()),
        Elements::Double(values) => values.iter().position(|value| value.is_nan()),
        _ => None,
    };
    Some(index_of(position?, shape))
}

fn describe(value: &ObservationValue) -> String {
    match (value, Elements::of(value)) {
        (_, Some((elements, shape))) => format!("{} {shape:?}", elements.kind()),
        (ObservationValue::Text(text), _) => format!("{text:?}"),
        _ => "a value of an unknown kind".into(),
    }
}

fn measure(
    expected: &ObservationValue,
    actual: &ObservationValue,
    diff: &Diff,
) -> Result<Option<Measures>, String> {
    let mismatch = || format!("is {}, expected {}", describe(actual), describe(expected));
    let Some(((wanted, shape), (given, given_shape))) =
        Elements::of(expected).zip(Elements::of(actual))
    else {
        return (expected == actual).then_some(None).ok_or_else(mismatch);
    };
    if (wanted.kind(), shape) != (given.kind(), given_shape) {
        return Err(mismatch());
    }
    let pair = [wanted, given];
    Ok(Some(match wanted {
        Elements::Single(values) => accumulate(pair, shape, allowances(values, shape, diff)),
        Elements::Double(values) => accumulate(pair, shape, allowances(values, shape, diff)),
        _ => accumulate(pair, shape, (0..count(shape)).map(|_| 0.0)),
    }))
}

/// How far each actual element may be from the expected one.
fn allowances<T: Copy + Into<f64>>(
    expected: &[T],
    shape: &[usize],
    diff: &Diff,
) -> impl Iterator<Item = f64> {
    let typical = typical_magnitudes(expected, shape);
    expected.iter().zip(typical).map(|(&value, typical)| {
        let value: f64 = value.into();
        if value.is_finite() {
            diff.rtol * value.abs() + diff.atol.unwrap_or(diff.rtol * typical)
        } else {
            0.0
        }
    })
}

fn accumulate(
    [expected, actual]: [Elements<'_>; 2],
    shape: &[usize],
    allowances: impl Iterator<Item = f64>,
) -> Measures {
    // Sums of products of the expected value, the actual one and their difference.
    let (mut ee, mut aa, mut ea, mut dd) = (0.0, 0.0, 0.0, 0.0);
    let (mut elements, mut wrong) = (0, 0);
    let (mut worst, mut worst_rank) = (None, (0.0, 0.0));
    for (position, allowed) in allowances.enumerate() {
        elements += 1;
        let (e, a) = (expected.get(position).float(), actual.get(position).float());
        let mut error = f64::INFINITY;
        if e.is_finite() && a.is_finite() {
            error = (a - e).abs();
            (ee, aa, ea, dd) = (ee + e * e, aa + a * a, ea + e * a, dd + error * error);
        }
        if expected.equals(actual, position) {
            continue;
        }
        let share = if allowed > 0.0 {
            error / allowed
        } else {
            f64::INFINITY
        };
        wrong += usize::from(share > 1.0);
        // With no tolerance every share is infinite, and the error decides.
        if (share, error) > worst_rank {
            (worst, worst_rank) = (Some((position, allowed)), (share, error));
        }
    }
    let cosine = ea / (ee.sqrt() * aa.sqrt());
    Measures {
        shape: shape.into(),
        elements,
        wrong,
        relative_error: Number::Float(if dd == 0.0 { 0.0 } else { (dd / ee).sqrt() }),
        cosine: match cosine {
            _ if dd == 0.0 => 1.0,
            _ if cosine.is_nan() => 0.0,
            _ => cosine.clamp(-1.0, 1.0),
        },
        worst: worst.map(|(position, allowed)| Worst {
            index: index_of(position, shape),
            expected: expected.get(position),
            actual: actual.get(position),
            allowed,
        }),
    }
}
