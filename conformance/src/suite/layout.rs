//! The ways in which the inputs of a case lie in their buffers.

use crate::array::{Array, with};
use crate::case::{CaseTensor, row_major_strides};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    Contiguous,
    Transposed,
    Offset,
    Stepped,
    Broadcast,
    /// Only the first operand is strided, for fast paths that look at one operand alone.
    FirstStrided,
    /// All but the first operand are strided.
    RestStrided,
    /// Each operand has the strides that its form gives it.
    Strided,
}

impl Layout {
    /// The layouts that apply to all operands alike.
    pub const UNIFORM: [Self; 5] = [
        Self::Contiguous,
        Self::Transposed,
        Self::Offset,
        Self::Stepped,
        Self::Broadcast,
    ];

    /// The layouts that make views of operands.
    pub const VIEWS: [Self; 6] = [
        Self::Transposed,
        Self::Offset,
        Self::Stepped,
        Self::Broadcast,
        Self::FirstStrided,
        Self::RestStrided,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Contiguous => "contiguous",
            Self::Transposed => "transposed",
            Self::Offset => "offset",
            Self::Stepped => "stepped",
            Self::Broadcast => "broadcast",
            Self::FirstStrided => "first-strided",
            Self::RestStrided => "rest-strided",
            Self::Strided => "strided",
        }
    }

    /// Lays out the operand at `place` in the argument list. Offsets and gaps differ by place,
    /// so that using one operand's layout for another shows.
    pub fn apply(self, array: Array, place: usize) -> CaseTensor {
        let (shape, rank) = (array.shape.clone(), array.rank());
        match self {
            Self::FirstStrided if place == 0 => Self::Stepped.apply(array, place),
            Self::RestStrided if place > 0 => Self::Stepped.apply(array, place),
            Self::Transposed if rank >= 2 => {
                let mut swapped = shape;
                swapped.swap(rank - 2, rank - 1);
                let mut strides = row_major_strides(&swapped);
                strides.swap(rank - 2, rank - 1);
                CaseTensor::strided(array, strides, 0)
            }
            Self::Offset => CaseTensor::strided(array, row_major_strides(&shape), 3 + 2 * place),
            Self::Stepped | Self::Transposed if rank >= 1 => {
                let step = 2 + place % 2;
                let mut strides =
                    row_major_strides(&with(&shape, rank - 1, shape[rank - 1] * step + 1));
                strides[rank - 1] = step;
                CaseTensor::strided(array, strides, place)
            }
            Self::Broadcast if rank >= 1 => {
                // The first operand repeats its rows, and the second its columns.
                let dim = (2 * rank - 2 + place) % rank;
                let strides = with(&row_major_strides(&with(&shape, dim, 1)), dim, 0);
                let repeated = Array::from_fn(array.dtype, &shape, |i| array.at(&with(i, dim, 0)));
                CaseTensor::strided(repeated, strides, 0)
            }
            _ => CaseTensor::contiguous(array),
        }
    }
}
