//! Convolution, its transpose and its weight's gradient, as products over a padded image.

use std::collections::BTreeMap;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::Window;
use tensorjack::{DType, Layout, Result, Spec};

use super::add_bias;
use super::epilogue::Epilogue;
use super::gathered::{Offsets, Product, grid, steps};
use super::planes::{Convolution, MAX_DEPTH};
use super::tile::Rows;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::kernels::copy::dense_f32;
use crate::kernels::phases::Phases;
use crate::kernels::rows_a_task;
use crate::memory::{Block, out_of_memory};
use crate::parallel;
use crate::simd::dispatch;
use crate::storage::Storage;

/// Filters are the lanes of a vector, so fewer than this in a group would waste most of it.
pub(crate) const LEAST_FILTERS: usize = 12;
/// Fewer windows than this do not repay packing the weight.
const LEAST_WINDOWS: usize = 60;
/// From this many windows in one image, they fill vectors well enough to be the lanes themselves.
const LARGE_PLANE: usize = 48;

/// A kernel's way along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub(crate) stride: usize,
    pub(crate) padding: usize,
    pub(crate) dilation: usize,
}

impl Slide {
    fn of(window: Window) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            stride: window.stride[axis],
            padding: window.padding[axis],
            dilation: window.dilation[axis],
        })
    }
}

/// A contiguous `f32` copy of `x` with zeros before and after each axis past the channels.
fn padded(cpu: &Cpu, x: &Operand, pads: &[[usize; 2]]) -> Result<Operand> {
    let x = dense_f32(cpu, x)?;
    if pads.as_flattened().iter().all(|&pad| pad == 0) {
        return Ok(x.into_owned());
    }
    let (input, mut shape) = (Input::new(&x)?, x.shape().to_vec());
    for (size, [before, after]) in shape[2..].iter_mut().zip(pads) {
        *size = size.saturating_add(*before).saturating_add(*after);
    }
    let bytes = shape
        .iter()
        .try_fold(size_of::<f32>(), |bytes, &size| bytes.checked_mul(size));
    let (bytes, layout) = (
        bytes.ok_or_else(|| out_of_memory(usize::MAX))?,
        Layout::dense(&shape),
    );
    let (strides, (&width, outer)) = (
        layout.strides(),
        x.shape()[2..].split_last().expect("an axis"),
    );
    let corner: usize = pads
        .iter()
        .zip(&strides[2..])
        .map(|(pad, stride)| pad[0] * stride)
        .sum();
    let lines = grid(
        outer
            .iter()
            .zip(&strides[2..])
            .map(|(&size, &stride)| steps(size, stride)),
    );
    let (from, plane) = (input.elements::<f32>(), strides[1]);
    let buffer = cpu.filled(bytes, |out| {
        let out = bytemuck::cast_slice_mut(out);
        parallel::chunks(
            out,
            rows_a_task(plane) * plane,
            |(), first, chunk: &mut [f32]| {
                let mut rows = from[first / plane * lines.len() * width..].chunks_exact(width);
                for out in chunk.chunks_exact_mut(plane) {
                    out.fill(0.0);
                    for (line, row) in lines.iter().zip(&mut rows) {
                        out[corner + line..][..width].copy_from_slice(row);
                    }
                }
                Ok(())
            },
        )
    })?;
    Ok(Operand::new(buffer, layout, DType::F32))
}

/// The image under `slides`, and where each window's elements lie in it, a row for each window.
fn windows(
    cpu: &Cpu,
    x: &Operand,
    slides: &[Slide],
    weight: &[usize],
    counts: &[usize],
) -> Result<(Operand, Offsets)> {
    let image = padded(
        cpu,
        x,
        &Vec::from_iter(slides.iter().map(|it| [it.padding; 2])),
    )?;
    let dense = Layout::dense(image.shape());
    let strides = dense.strides();
    let along = |sizes: &[usize], dim: usize, step: fn(&Slide) -> usize| {
        let axes = slides.iter().zip(&sizes[2..]).zip(&strides[2..]);
        let axes =
            axes.map(|((slide, &size), stride)| steps(size, step(slide).saturating_mul(*stride)));
        grid([steps(sizes[dim], strides[dim])].into_iter().chain(axes))
    };
    let offsets = Offsets {
        rows: along(counts, 0, |it| it.stride),
        columns: along(weight, 1, |it| it.dilation),
        group: weight[1] * strides[1],
    };
    Ok((image, offsets))
}

/// A dense `[batch, filters, ...]`, with a row for each position and a column for each of a group's filters.
fn responses(shape: &[usize], groups: usize) -> Offsets {
    let (plane, filters) = (shape[2..].iter().product::<usize>(), shape[1] / groups);
    Offsets {
        rows: grid([steps(shape[0], shape[1] * plane), steps(plane, 1)]),
        columns: steps(filters, plane),
        group: filters * plane,
    }
}

/// A dense weight, with a column for each of a group's filters.
fn filters(shape: &[usize], groups: usize) -> Offsets {
    responses(&[&[1], shape].concat(), groups)
}

fn add_any_bias(cpu: &Cpu, inputs: &[Operand], shape: &[usize], out: &mut [f32]) -> Result<()> {
    let plane = shape[2..].iter().product();
    inputs
        .get(2)
        .map_or(Ok(()), |bias| add_bias(cpu, bias, plane, out))
}

/// If it `rectifies`, a fourth operand is added first.
pub(crate) fn conv2d(
    cpu: &Cpu,
    inputs: &mut [Operand],
    window: Window,
    groups: usize,
    rectifies: bool,
    output: &Spec,
) -> Result<Buffer> {
    let (inputs, residual) = inputs.split_at_mut(inputs.len().min(3));
    let (x, shape) = (inputs[0].shape(), output.shape());
    let (plane, depth) = (
        shape[2] * shape[3],
        inputs[1].shape()[1..].iter().product::<usize>(),
    );
    let is_mostly_padding = (0..2).any(|axis| window.padding[axis] > 4 * x[2 + axis]);
    let has_small_planes = plane < LARGE_PLANE
        && shape[1] / groups >= LEAST_FILTERS
        && shape[0] * plane >= LEAST_WINDOWS
        && !is_mostly_padding;
    let by_planes = |epilogue: Epilogue<'_>, out: &mut [f32]| {
        by_planes(cpu, inputs, window, groups, epilogue, shape, out)
    };
    if let [residual] = residual
        && output.dtype() == DType::F32
        && depth <= MAX_DEPTH
        && !has_small_planes
        && let Some(out) = Storage::reusable(residual)
    {
        by_planes(Epilogue::InPlaceRelu, bytemuck::cast_slice_mut(out))?;
        return Ok(residual.buffer().clone());
    }
    let residual = residual.first().map(|it| dense_f32(cpu, it)).transpose()?;
    let residual = residual.as_deref().map(Input::new).transpose()?;
    let epilogue = match &residual {
        Some(residual) => Epilogue::ResidualRelu(residual.elements()),
        None if rectifies => Epilogue::Relu,
        None => Epilogue::None,
    };
    cpu.filled_as_f32(output, |out| {
        if !has_small_planes {
            return by_planes(epilogue, out);
        }
        gathered(cpu, inputs, &Slide::of(window), groups, shape, out)?;
        if !matches!(epilogue, Epilogue::None) {
            dispatch!(cpu.level, _ => for at in 0..out.len() {
                epilogue.store(out[at], at, out);
            });
        }
        Ok(())
    })
}

fn by_planes(
    cpu: &Cpu,
    inputs: &[Operand],
    window: Window,
    groups: usize,
    epilogue: Epilogue<'_>,
    shape: &[usize],
    out: &mut [f32],
) -> Result<()> {
    let (x, weight, counts) = (inputs[0].shape(), inputs[1].shape(), [shape[2], shape[3]]);
    let phases = Phases::new([x[2], x[3]], [weight[2], weight[3]], window, counts);
    let (depth, len, area) = (weight[1..].iter().product(), phases.len(), x[2] * x[3]);
    let (images, weight) = (dense_f32(cpu, &inputs[0])?, dense_f32(cpu, &inputs[1])?);
    let (images, weight, bias) = (
        Input::new(&images)?,
        Input::new(&weight)?,
        inputs.get(2).map(Input::new).transpose()?,
    );
    let scratch = &mut Scratch::default();
    let bias = bias
        .as_ref()
        .map(|bias| bias.read::<f32>(cpu.level, 0, shape[1], scratch));
    // A few images at a time, so that their planes are still in the cache when they are read.
    let (together, room) = if phases.is_the_image() {
        (x[0], 0)
    } else {
        let together = (parallel::threads() << 19).div_ceil(x[1] * len).min(x[0]);
        (together, together * x[1] * len)
    };
    let mut split = Block::of::<f32>(room)?;
    let parts = images.elements::<f32>().chunks(together * x[1] * area);
    let step = together * shape[1..].iter().product::<usize>();
    for (part, (mut planes, out)) in parts.zip(out.chunks_mut(step)).enumerate() {
        if !phases.is_the_image() {
            let room = &mut split.get_mut()[..planes.len() / area * len];
            parallel::chunks(room, rows_a_task(len) * len, |(), first, chunk| {
                dispatch!(cpu.level, simd => phases.split(simd, &planes[first / len * area..], 0.0, chunk));
                Ok(())
            })?;
            planes = room;
        }
        let convolution = Convolution {
            level: cpu.level,
            planes,
            phases: &phases,
            weight: Rows {
                values: weight.elements(),
                stride: depth,
            },
            bias,
            epilogue: epilogue.from(part * step),
            groups,
            filters: shape[1] / groups,
            counts,
        };
        convolution.write(out)?;
    }
    Ok(())
}

/// Over as many axes as there are `slides`.
pub(crate) fn convolve(
    cpu: &Cpu,
    inputs: &[Operand],
    slides: &[Slide],
    groups: usize,
    output: &Spec,
) -> Result<Buffer> {
    cpu.filled_as_f32(output, |out| {
        gathered(cpu, inputs, slides, groups, output.shape(), out)
    })
}

fn gathered(
    cpu: &Cpu,
    inputs: &[Operand],
    slides: &[Slide],
    groups: usize,
    shape: &[usize],
    out: &mut [f32],
) -> Result<()> {
    let weight = dense_f32(cpu, &inputs[1])?;
    let (image, offsets) = windows(cpu, &inputs[0], slides, weight.shape(), shape)?;
    let (image, weight) = (Input::new(&image)?, Input::new(&weight)?);
    let product = Product {
        level: cpu.level,
        groups,
        left: (image.elements(), offsets),
        right: (weight.elements(), filters(weight.shape(), groups)),
    };
    // SAFETY: the places are those of a dense tensor.
    unsafe { product.write(&responses(shape, groups), out) }?;
    add_any_bias(cpu, inputs, shape, out)
}

pub(crate) fn weight_gradient(
    cpu: &Cpu,
    inputs: &[Operand],
    window: Window,
    groups: usize,
    output: &Spec,
) -> Result<Buffer> {
    let grad = dense_f32(cpu, &inputs[1])?;
    let (image, mut offsets) = windows(
        cpu,
        &inputs[0],
        &Slide::of(window),
        output.shape(),
        grad.shape(),
    )?;
    std::mem::swap(&mut offsets.rows, &mut offsets.columns);
    let (image, grad) = (Input::new(&image)?, Input::new(&grad)?);
    let product = Product {
        level: cpu.level,
        groups,
        left: (image.elements(), offsets),
        right: (grad.elements(), responses(grad.shape(), groups)),
    };
    // SAFETY: the places are those of a dense tensor.
    cpu.filled_as_f32(output, |out| unsafe {
        product.write(&filters(output.shape(), groups), out)
    })
}

/// The results of a transposed convolution along one axis that lie at one offset from a multiple
/// of the stride. They all come from the same taps.
struct Phase {
    first: usize,
    count: usize,
    /// Each tap, and the position that it reads for the first result.
    taps: Vec<(usize, isize)>,
}

/// Those that have any taps.
fn phases(slide: Slide, kernel: usize, size: usize) -> Vec<Phase> {
    let (stride, mut phases) = (slide.stride as i64, BTreeMap::new());
    for tap in 0..kernel {
        let reach = tap as i64 * slide.dilation as i64 - slide.padding as i64;
        let taps: &mut Vec<_> = phases.entry(reach.rem_euclid(stride) as usize).or_default();
        taps.push((tap, -reach.div_euclid(stride) as isize));
    }
    let phase = |(first, taps): (usize, _)| Phase {
        first,
        count: (size - first).div_ceil(slide.stride),
        taps,
    };
    phases
        .into_iter()
        .filter(|(first, _)| *first < size)
        .map(phase)
        .collect()
}

/// One product for each pair of phases, so that no inserted zero is multiplied.
pub(crate) fn conv_transpose2d(
    cpu: &Cpu,
    inputs: &[Operand],
    window: Window,
    groups: usize,
    output: &Spec,
) -> Result<Buffer> {
    let (x, weight, shape) = (
        inputs[0].shape(),
        dense_f32(cpu, &inputs[1])?,
        output.shape(),
    );
    let (kernel, slides) = (&weight.shape()[2..], Slide::of(window));
    let phases = [0, 1].map(|axis| phases(slides[axis], kernel[axis], shape[2 + axis]));
    let pads = [0, 1].map(|axis| {
        let reads = phases[axis]
            .iter()
            .flat_map(|it| it.taps.iter().map(|tap| (tap.1, it.count)));
        reads
            .fold([0; 2], |[before, after], (first, count)| {
                let past = first + count as isize - x[2 + axis] as isize;
                [before.max(-first), after.max(past)]
            })
            .map(|pad| pad as usize)
    });
    let image = padded(cpu, &inputs[0], &pads)?;
    let (channels, filters) = (x[1] / groups, shape[1] / groups);
    let layouts = [image.shape(), weight.shape(), shape].map(Layout::dense);
    let [in_image, in_weight, in_result] = layouts.each_ref().map(Layout::strides);
    let (image, weight) = (Input::new(&image)?, Input::new(&weight)?);
    let write = |pair: [&Phase; 2], out: &mut [f32]| {
        let positions = |strides: &[usize], steps_by: [usize; 2]| {
            let axes = [0, 1].map(|axis| {
                steps(
                    pair[axis].count,
                    steps_by[axis].saturating_mul(strides[2 + axis]),
                )
            });
            grid([steps(x[0], strides[0])].into_iter().chain(axes))
        };
        let taps = |channel: usize, place: &dyn Fn(usize, (usize, isize)) -> usize| {
            let axes = [0, 1].map(|axis| {
                pair[axis]
                    .taps
                    .iter()
                    .map(|&tap| place(axis, tap))
                    .collect()
            });
            grid([steps(channels, channel)].into_iter().chain(axes))
        };
        let left = Offsets {
            rows: positions(in_image, [1; 2]),
            columns: taps(in_image[1], &|axis, (_, first)| {
                pads[axis][0].wrapping_add_signed(first) * in_image[2 + axis]
            }),
            group: channels * in_image[1],
        };
        let right = Offsets {
            rows: taps(in_weight[0], &|axis, (tap, _)| tap * in_weight[2 + axis]),
            columns: steps(filters, in_weight[1]),
            group: channels * in_weight[0],
        };
        let places = Offsets {
            rows: positions(in_result, window.stride),
            columns: steps(filters, in_result[1]),
            group: filters * in_result[1],
        };
        let product = Product {
            level: cpu.level,
            groups,
            left: (image.elements(), left),
            right: (weight.elements(), right),
        };
        // SAFETY: the places are those of a slice of a dense tensor.
        unsafe {
            product.write(
                &places,
                &mut out[pair[0].first * in_result[2] + pair[1].first..],
            )
        }
    };
    cpu.filled_as_f32(output, |out| {
        if (0..2).any(|axis| phases[axis].len() < window.stride[axis]) {
            out.fill(0.0);
        }
        phases[0].iter().try_for_each(|down| {
            phases[1]
                .iter()
                .try_for_each(|across| write([down, across], out))
        })?;
        add_any_bias(cpu, inputs, shape, out)
    })
}
