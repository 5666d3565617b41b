//! A padded image, dealt out so that what one tap of a kernel meets along a row of windows is contiguous.
//!
//! With a stride of 2 there is a plane for the even columns and one for the odd, and so for rows.

use std::ops::Range;

use tensorjack::op::Window;

use crate::walk::copy_run;

pub(crate) struct Phases {
    window: Window,
    image: [usize; 2],
    /// For each axis, the remainders by the stride that some tap has.
    remainders: [Vec<usize>; 2],
    /// The height and the width of one plane.
    pub(crate) size: [usize; 2],
    /// Where each tap lies for the first window, in row-major order.
    pub(crate) taps: Vec<usize>,
}

impl Phases {
    /// Whether the planes would be out of all proportion, as a vast dilation makes them.
    pub(crate) fn is_wasteful(image: [usize; 2], kernel: [usize; 2], window: Window) -> bool {
        (0..2).any(|axis| {
            (kernel[axis] - 1) * window.dilation[axis] > 8 * image[axis].max(kernel[axis])
        })
    }

    /// `counts` are those of the windows, down and across.
    pub(crate) fn new(
        image: [usize; 2],
        kernel: [usize; 2],
        window: Window,
        counts: [usize; 2],
    ) -> Self {
        let reaches = |axis: usize| (0..kernel[axis]).map(move |tap| tap * window.dilation[axis]);
        let remainders = [0, 1].map(|axis| {
            let mut all = Vec::from_iter(reaches(axis).map(|reach| reach % window.stride[axis]));
            all.sort_unstable();
            all.dedup();
            all
        });
        let size = [0, 1].map(|axis| {
            counts[axis] + (kernel[axis] - 1) * window.dilation[axis] / window.stride[axis]
        });
        let [down, across] = [0, 1].map(|axis| {
            let (stride, between) = (
                window.stride[axis],
                [remainders[1].len(), 1][axis] * size[0] * size[1],
            );
            let plane = |reach: usize| remainders[axis].partition_point(|&it| it < reach % stride);
            Vec::from_iter(
                reaches(axis)
                    .map(|reach| plane(reach) * between + reach / stride * [size[1], 1][axis]),
            )
        });
        let taps = down
            .iter()
            .flat_map(|down| across.iter().map(move |across| down + across))
            .collect();
        Self {
            window,
            image,
            remainders,
            size,
            taps,
        }
    }

    /// The floats in all the planes of one image.
    pub(crate) fn len(&self) -> usize {
        self.remainders[0].len() * self.remainders[1].len() * self.size[0] * self.size[1]
    }

    /// Whether the one plane is the image as it lies.
    pub(crate) fn is_the_image(&self) -> bool {
        self.window.stride == [1, 1] && self.window.padding == [0, 0]
    }

    /// The positions of a plane that lie within the image along `axis`, and where the first does.
    #[inline(always)]
    fn within(&self, axis: usize, remainder: usize) -> (Range<usize>, usize) {
        let window = Window {
            dilation: [1; 2],
            ..self.window
        };
        within_image(window, axis, remainder, self.image[axis], self.size[axis])
    }

    /// Writes the planes of each of `images`, with `fill` for the padding.
    #[inline(always)]
    pub(crate) fn split(&self, images: &[f32], fill: f32, out: &mut [f32]) {
        let ([height, width], [down, across]) = (self.size, self.window.stride);
        let (area, len) = (self.image[0] * self.image[1], self.len());
        out.fill(fill);
        let pairs = self.remainders[0]
            .iter()
            .flat_map(|&row| self.remainders[1].iter().map(move |&column| [row, column]));
        for (plane, [row, column]) in pairs.enumerate() {
            let ((rows, top), (columns, left)) = (self.within(0, row), self.within(1, column));
            for (image, out) in images
                .chunks_exact(area)
                .zip(out.chunks_exact_mut(len))
                .filter(|_| !columns.is_empty())
            {
                for (step, row) in rows.clone().enumerate() {
                    let from = &image[(top + step * down) * self.image[1] + left..];
                    copy_run(
                        from,
                        across,
                        &mut out[(plane * height + row) * width..][columns.clone()],
                    );
                }
            }
        }
    }
}

/// Of `count` windows along `axis`, those whose `tap`-th element lies in an image of `size`, and
/// where that element lies for the first of them.
pub(crate) fn within_image(
    window: Window,
    axis: usize,
    tap: usize,
    size: usize,
    count: usize,
) -> (Range<usize>, usize) {
    let (stride, padding, reach) = (
        window.stride[axis],
        window.padding[axis],
        tap * window.dilation[axis],
    );
    let first = padding.saturating_sub(reach).div_ceil(stride);
    let end = (size + padding)
        .saturating_sub(reach)
        .div_ceil(stride)
        .min(count);
    (first.min(end)..end, first * stride + reach - padding)
}
