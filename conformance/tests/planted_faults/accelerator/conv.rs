//! Convolution, as a product with patches that are gathered a tile at a time.

use std::borrow::Cow;
use std::collections::HashMap;

use tensorjack::op::Window;

use super::bug::Bug;
use super::elementwise::map;
use super::gemm::gemm;
use super::kernel::{Context, Input};
use super::queue::lock;

/// The output pixels whose patches are gathered at once.
const TILE: usize = 256;
const MAX_PLANS: usize = 1024;

/// For each problem, where each tap lies from the corner of its window.
pub type Plans = HashMap<Vec<usize>, Vec<[isize; 2]>>;

fn plan(context: &Context, inputs: &[Input], window: Window, shape: &[usize]) -> Vec<[isize; 2]> {
    let mut key = [inputs[0].shape(), inputs[1].shape(), shape, &window.stride].concat();
    if !context.has(Bug::ConvPlanKey) {
        key.extend(window.padding.into_iter().chain(window.dilation));
    }
    let mut plans = lock(&context.conv_plans);
    if plans.len() >= MAX_PLANS {
        plans.clear();
    }
    let build = || {
        context.meter.count_compilation();
        let [_, _, rows, columns] = inputs[1].sizes();
        let offset = |axis: usize, tap: usize| {
            (tap * window.dilation[axis]) as isize - window.padding[axis] as isize
        };
        (0..rows * columns)
            .map(|tap| [offset(0, tap / columns), offset(1, tap % columns)])
            .collect()
    };
    plans.entry(key).or_insert_with(build).clone()
}

/// Rounds to 10 bits of mantissa.
fn to_tf32(x: f32) -> f32 {
    if x.is_finite() {
        f32::from_bits((x.to_bits() + 0x1000) & !0x1FFF)
    } else {
        x
    }
}

pub fn conv2d(
    context: &Context,
    inputs: &[Input],
    window: Window,
    groups: usize,
    out: &mut [f32],
    shape: &[usize],
) {
    let taps = plan(context, inputs, window, shape);
    let [_, _, height, width] = inputs[0].sizes();
    let (channels, filters) = (inputs[1].shape()[1], shape[1] / groups);
    let (depth, pixels) = (channels * taps.len(), shape[2] * shape[3]);
    let [mut x, mut weight] = [0, 1].map(|operand| Cow::from(inputs[operand].data::<f32>()));
    let bias = inputs.get(2).map(Input::data::<f32>);
    let suits_tensor_cores =
        channels >= 64 && channels.is_multiple_of(8) && filters.is_multiple_of(8);
    if suits_tensor_cores && context.has(Bug::ConvUsesTf32) {
        x.to_mut()
            .iter_mut()
            .chain(weight.to_mut())
            .for_each(|x| *x = to_tf32(*x));
    }

    let field = if context.has(Bug::ConvCornerIn16Bits) {
        u16::MAX.into()
    } else {
        usize::MAX
    };
    let corner = |pixel: usize| {
        [
            pixel / shape[3] * window.stride[0],
            pixel % shape[3] * window.stride[1],
        ]
        .map(|position| position & field)
    };
    let corners: Vec<_> = (0..pixels).map(corner).collect();
    let mut patches = vec![0.0; depth * TILE.min(pixels)];
    let images = x
        .chunks_exact(channels * height * width)
        .zip(out.chunks_exact_mut(filters * pixels));
    for ((image, out), group) in images.zip((0..groups).cycle()) {
        let weight = &weight[group * filters * depth..][..filters * depth];
        for (tile, corners) in corners.chunks(TILE).enumerate() {
            let patches = &mut patches[..depth * corners.len()];
            for (line, patch) in patches.chunks_exact_mut(corners.len()).enumerate() {
                let plane = &image[line / taps.len() * height * width..];
                let [down, right] = taps[line % taps.len()];
                map(corners, patch, |[top, left]| {
                    // A position before the image wraps to one past it.
                    let (row, column) = (
                        top.wrapping_add_signed(down),
                        left.wrapping_add_signed(right),
                    );
                    if row < height && column < width {
                        plane[row * width + column]
                    } else {
                        0.0
                    }
                });
            }
            gemm(
                weight,
                patches,
                [depth, corners.len()],
                |filter, left, sums| {
                    let bias = bias.map_or(0.0, |bias| bias[group * filters + filter].into());
                    map(
                        sums,
                        &mut out[filter * pixels + tile * TILE + left..],
                        |sum| (sum + bias) as f32,
                    );
                },
            );
        }
    }
}
