//! A kernel's way over an image, as convolutions and pools describe it.

use tensorjack::Result;

use crate::call::Call;

#[derive(Clone, Copy)]
pub struct Axis {
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub enum AutoPad {
    Given,
    Valid,
    /// The odd pixel goes after.
    Upper,
    Lower,
}

impl AutoPad {
    pub fn of(n: &Call<'_>) -> Result<Self> {
        n.choice(
            "auto_pad",
            &[
                ("NOTSET", Self::Given),
                ("VALID", Self::Valid),
                ("SAME_UPPER", Self::Upper),
                ("SAME_LOWER", Self::Lower),
            ],
        )
    }

    pub fn is_same(self) -> bool {
        matches!(self, Self::Upper | Self::Lower)
    }
}

impl Axis {
    /// With the pads as the node lists them.
    pub fn listed(n: &Call<'_>, sizes: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let len = sizes.len();
        ensure!(
            kernel.len() == len && !kernel.contains(&0),
            "a kernel of {kernel:?} does not suit an image of {sizes:?}"
        );
        ensure!(
            sizes
                .iter()
                .chain(kernel)
                .all(|&it| it <= i32::MAX as usize),
            "an image of {sizes:?} or a kernel of {kernel:?} is too large"
        );
        let (strides, dilations, pads) = (
            n.counts("strides", len, 1)?,
            n.counts("dilations", len, 1)?,
            n.counts("pads", 2 * len, 0)?,
        );
        let axis = |at: usize| Self {
            size: sizes[at],
            kernel: kernel[at],
            stride: strides[at],
            dilation: dilations[at],
            pads: [pads[at], pads[len + at]],
        };
        Ok((0..len).map(axis).collect())
    }

    /// With the pads that `auto_pad` asks for, if it does.
    pub fn padded(n: &Call<'_>, sizes: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let (mut axes, auto) = (Self::listed(n, sizes, kernel)?, AutoPad::of(n)?);
        for axis in &mut axes {
            let reach =
                axis.size.div_ceil(axis.stride).saturating_sub(1) * axis.stride + axis.span();
            let total = reach.saturating_sub(axis.size);
            axis.pads = match auto {
                AutoPad::Given => axis.pads,
                AutoPad::Valid => [0; 2],
                AutoPad::Upper => [total / 2, total - total / 2],
                AutoPad::Lower => [total - total / 2, total / 2],
            };
            ensure!(
                axis.span() < axis.padded_size() + axis.stride,
                "a kernel of {kernel:?} does not fit an image of {sizes:?}"
            );
        }
        Ok(axes)
    }

    pub fn span(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    pub fn padded_size(self) -> usize {
        self.size + self.pads[0] + self.pads[1]
    }

    /// How many windows there are. With `ceil`, the last may hang over, but not start in the padding.
    pub fn windows(self, ceil: bool) -> usize {
        let room = self.padded_size() + if ceil { self.stride - 1 } else { 0 };
        let count = room
            .checked_sub(self.span())
            .map_or(0, |room| room / self.stride + 1);
        if ceil {
            count.min((self.size + self.pads[0]).div_ceil(self.stride))
        } else {
            count
        }
    }
}

/// One number of each of the first `N` axes.
pub fn each<const N: usize>(axes: &[Axis], number: impl Fn(Axis) -> usize) -> [usize; N] {
    std::array::from_fn(|at| number(axes[at]))
}

/// Pads for a whole tensor, from those of its image.
pub fn image_pads<T: Default + Copy>(pads: impl IntoIterator<Item = [T; 2]>) -> Vec<[T; 2]> {
    [[T::default(); 2]; 2].into_iter().chain(pads).collect()
}
