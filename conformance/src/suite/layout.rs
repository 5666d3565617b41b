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
    /// Cut from wider rows, with the start and the pitch aligned, as a fused projection's parts are.
    Pitched,
    /// The transpose of that.
    PitchedTransposed,
    /// The two dims before the last swapped in memory, as heads and positions are.
    Permuted,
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
    pub const VIEWS: [Self; 9] = [
        Self::Transposed,
        Self::Offset,
        Self::Stepped,
        Self::Broadcast,
        Self::Pitched,
        Self::PitchedTransposed,
        Self::Permuted,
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
            Self::Pitched => "pitched",
            Self::PitchedTransposed => "pitched-transposed",
            Self::Permuted => "permuted",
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
            Self::Transposed if rank >= 2 => swapped(array, [rank - 2, rank - 1], 0),
            Self::PitchedTransposed if rank >= 2 => {
                swapped(array, [rank - 2, rank - 1], 16 * (place + 1))
            }
            Self::Pitched | Self::PitchedTransposed if rank >= 1 => {
                swapped(array, [0, 0], 16 * (place + 1))
            }
            Self::Permuted if rank >= 3 => swapped(array, [rank - 3, rank - 2], 0),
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

/// Row-major but for two swapped dims, with a `gap` before each row in memory.
fn swapped(array: Array, [a, b]: [usize; 2], gap: usize) -> CaseTensor {
    let mut stored = array.shape.clone();
    stored.swap(a, b);
    stored[array.rank() - 1] += gap;
    let mut strides = row_major_strides(&stored);
    strides.swap(a, b);
    CaseTensor::strided(array, strides, gap)
}
