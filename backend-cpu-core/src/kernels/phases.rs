//! A padded image, dealt out so that what one tap of a kernel meets along a row of windows is contiguous.
//!
//! With a stride of 2 there is a plane for the even columns and one for the odd, and so for rows.

use std::ops::Range;

use fearless_simd::prelude::*;
use tensorjack::op::Window;

use super::vector::splat;
use crate::walk::copy_run;

pub(crate) struct Phases {
    window: Window,
    image: [usize; 2],
    /// For each axis, and each remainder by the stride that some tap has: the positions of its planes
    /// that lie within the image, and where the first does.
    within: [Vec<(Range<usize>, usize)>; 2],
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
        let undilated = Window {
            dilation: [1; 2],
            ..window
        };
        let within = [0, 1].map(|axis| {
            let within =
                |&remainder| within_image(undilated, axis, remainder, image[axis], size[axis]);
            remainders[axis].iter().map(within).collect()
        });
        Self {
            window,
            image,
            within,
            size,
            taps,
        }
    }

    /// The floats in all the planes of one image.
    pub(crate) fn len(&self) -> usize {
        self.within[0].len() * self.within[1].len() * self.size[0] * self.size[1]
    }

    /// Whether the one plane is the image as it lies.
    pub(crate) fn is_the_image(&self) -> bool {
        self.window.stride == [1, 1] && self.window.padding == [0, 0]
    }

    /// Writes the planes of each of `images`, with `fill` for the padding.
    ///
    /// Rows are short, so they go in whole vectors and in order: each write covers what the last ran over.
    #[inline(always)]
    pub(crate) fn split<S: Simd>(&self, simd: S, images: &[f32], fill: f32, out: &mut [f32]) {
        let ([height, width], [down, across]) = (self.size, self.window.stride);
        let (area, len) = (self.image[0] * self.image[1], self.len());
        let mut done = 0;
        for image in 0..(images.len() / area).min(out.len() / len) {
            let mut plane = image * len;
            for (rows, top) in &self.within[0] {
                for (columns, left) in &self.within[1] {
                    if !rows.is_empty() && !columns.is_empty() {
                        let start = plane + rows.start * width + columns.start;
                        out[done..start].fill(fill);
                        let from = &images[image * area + top * self.image[1] + left..];
                        let runs = Runs {
                            count: rows.len(),
                            len: columns.len(),
                            apart: [down.saturating_mul(self.image[1]), width],
                            fill,
                        };
                        let out = &mut out[start..];
                        let copied = match across {
                            1 => runs.copy_vectors::<S, 1>(simd, from, out),
                            2 => runs.copy_vectors::<S, 2>(simd, from, out),
                            _ => 0,
                        };
                        for row in copied..runs.count {
                            let (run, rest) = out[row * width..].split_at_mut(runs.len);
                            copy_run(&from[row * runs.apart[0]..], across, run);
                            if row + 1 < runs.count {
                                rest[..width - runs.len].fill(fill);
                            }
                        }
                        done = start + (runs.count - 1) * width + runs.len;
                    }
                    plane += height * width;
                }
            }
        }
        out[done..].fill(fill);
    }
}

/// The rows of one plane that lie within the image.
struct Runs {
    count: usize,
    len: usize,
    /// In the image, and in the plane.
    apart: [usize; 2],
    fill: f32,
}

impl Runs {
    /// Copies the first runs, each with the padding after it, and gives their count. It writes up
    /// to a vector too much, and so stops short of the end of either slice.
    #[inline(always)]
    fn copy_vectors<S: Simd, const STRIDE: usize>(
        &self,
        simd: S,
        from: &[f32],
        out: &mut [f32],
    ) -> usize {
        let (lanes, [source, target]) = (S::f32s::LEN, self.apart);
        let fitting = |len: usize, reach: usize, apart: usize| {
            len.checked_sub(reach).map_or(0, |room| room / apart + 1)
        };
        let reach = STRIDE * self.len.next_multiple_of(lanes);
        let count =
            fitting(from.len(), reach, source).min(fitting(out.len(), self.len + lanes, target));
        let count = if target - self.len <= lanes {
            count.min(self.count)
        } else {
            0
        };
        for row in 0..count {
            let mut at = 0;
            // SAFETY: `count` leaves `reach` to read from the start of each run, and `len + lanes` to write.
            unsafe {
                let (from, out) = (
                    from.get_unchecked(row * source..),
                    out.get_unchecked_mut(row * target..),
                );
                while at < self.len {
                    let mut part = S::f32s::from_slice(
                        simd,
                        from.get_unchecked(STRIDE * at..).get_unchecked(..lanes),
                    );
                    if STRIDE == 2 {
                        part = part.unzip_low(S::f32s::from_slice(
                            simd,
                            from.get_unchecked(2 * at + lanes..).get_unchecked(..lanes),
                        ));
                    }
                    part.store_slice(out.get_unchecked_mut(at..).get_unchecked_mut(..lanes));
                    at += lanes;
                }
                splat(simd, self.fill)
                    .store_slice(out.get_unchecked_mut(self.len..).get_unchecked_mut(..lanes));
            }
        }
        count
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
