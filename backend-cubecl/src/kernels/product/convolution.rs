//! A convolution as the product of its filters and its windows, which are never copied out.

use tensorjack::op::Window;
use tensorjack::{Layout, Result};

use super::{Product, Right, Sides};
use crate::device::Gpu;
use crate::fusion::View;
use crate::kernels::Map;
use crate::kernels::patches::{Patches, PatchesKind};

/// Whether every coordinate in the padded or spread image fits 31 bits.
pub(crate) fn takes_convolution(image: &[usize], weight: &[usize], window: Window) -> bool {
    (0..2).all(|axis| {
        let spread = image[2 + axis].saturating_mul(window.stride[axis]);
        let span = weight[2 + axis].saturating_mul(window.dilation[axis]);
        spread.max(span).max(window.padding[axis]) < 1 << 28
    })
}

impl Product {
    /// `result` is the shape of the results: `[batch, filters, height, width]`.
    pub(crate) fn convolution(
        gpu: &Gpu,
        ([x, weight], bias): ([&View; 2], Option<&View>),
        (window, groups, is_transposed): (Window, usize, bool),
        result: &[usize],
    ) -> Result<Product> {
        let (image, kernel): (Vec<_>, Vec<_>) =
            (x.layout.dims().collect(), weight.layout.dims().collect());
        let (images, channels, filters) = (result[0], image[1].0 / groups, result[1] / groups);
        let patches = Patches {
            kind: PatchesKind {
                kernel: [kernel[2].0 as u32, kernel[3].0 as u32],
                spread: is_transposed.then(|| window.stride.map(|stride| stride as u32)),
            },
            window,
            image: [image[2], image[3]],
            result: [result[2], result[3]],
        };
        let (taps, pixels) = (patches.kind.taps(), patches.count());
        let sides = Sides {
            batch: images * groups,
            m: filters,
            n: pixels,
        };

        let (outer, inner) = (kernel[0].1, kernel[1].1);
        let by_filter = match is_transposed {
            false => [
                (groups, filters * outer),
                (filters, outer),
                (channels, inner),
            ],
            true => [
                (groups, channels * outer),
                (filters, inner),
                (channels, outer),
            ],
        };
        let dims = by_filter.into_iter().chain([kernel[2], kernel[3]]);
        let a = as_rows(
            gpu,
            weight.viewed(Layout::strided(dims, weight.layout.offset())),
        )?;
        let a = a.source(gpu, images * sides.reads(pixels))?;
        let repeated = Layout::strided(
            [(images, 0)].into_iter().chain(a.layout.dims()),
            a.layout.offset(),
        );

        let corners = [
            image[0],
            (groups, channels * image[1].1),
            (channels, image[1].1),
        ];
        let b = x.source(gpu, taps * sides.reads(filters))?;
        let for_each_pixel = |bias: &View| {
            let dims = [
                (images, 0),
                (result[1], bias.layout.strides()[0]),
                (pixels, 0),
            ];
            bias.viewed(Layout::strided(dims, bias.layout.offset()))
                .source(gpu, 1)
        };
        Ok(Product {
            a: a.viewed(repeated),
            b: b.viewed(Layout::strided(corners, x.layout.offset())),
            right: Right::Patches(patches),
            bias: bias.map(for_each_pixel).transpose()?,
            sides,
            rounding: None,
            call: None,
        })
    }
}

/// Merges the last three of five dims, in a copy if no stride goes through them.
fn as_rows(gpu: &Gpu, filters: View) -> Result<View> {
    let dims: Vec<_> = filters.layout.dims().collect();
    match Map::new(dims[2..].iter().copied(), 0).as_one_dim() {
        Some(row) => Ok(filters.viewed(Layout::strided(
            [dims[0], dims[1], row],
            filters.layout.offset(),
        ))),
        None => as_rows(gpu, filters.copied(gpu)?),
    }
}
