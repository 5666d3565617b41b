//! Convolution whose vectors run along the image.
//!
//! The weight is read where it lies, and results are written where they belong. Only the windows
//! are packed, a block at a time, and that takes nothing but whole vectors from the image's [`Phases`].

use std::ops::Range;

use tensorjack::Result;

use super::batched::totals_of_four;
use super::blocked::even_parts;
use super::epilogue::Epilogue;
use super::strips::Strips;
use super::tile::{ROWS, Region, Rows};
use crate::kernels::phases::Phases;
use crate::kernels::vector::{MAX_LANES, prefetch, prefetch_far};
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::{Isa, Level, Vector, array, with_vectors};

/// Keeps a tile's filters in the first cache.
pub(super) const MAX_DEPTH: usize = 1152;
/// Keeps the packed windows in the second.
const BLOCK: usize = 128 << 10;
/// How far ahead of the packing its sources are asked for.
const PREFETCH_FLOATS: usize = 1024;
/// Multiplications that are worth handing to another thread.
const TASK_WORK: usize = 128 << 10;

pub(super) struct Convolution<'a> {
    pub(super) level: Level,
    /// The planes of each channel of each image.
    pub(super) planes: &'a [f32],
    pub(super) phases: &'a Phases,
    /// A row for each filter.
    pub(super) weight: Rows<'a>,
    pub(super) bias: Option<&'a [f32]>,
    /// It is in place only up to [`MAX_DEPTH`], since deeper sums are kept in the result.
    pub(super) epilogue: Epilogue<'a>,
    pub(super) groups: usize,
    /// In one group.
    pub(super) filters: usize,
    /// The windows, down and across.
    pub(super) counts: [usize; 2],
}

/// Some windows of one group of one image, and some of its filters.
struct Task<'a> {
    matrix: usize,
    first_filter: usize,
    /// Those that go in vectors.
    windows: Range<usize>,
    /// It has up to a few more columns, which would leave a vector nearly empty.
    out: Region<'a>,
}

/// One block of the depth.
#[derive(Clone, Copy)]
struct Packed<'a> {
    strips: &'a [f32],
    /// From one panel's strips to the next's, if each has its own.
    piece: Option<usize>,
    /// Where each step starts in them.
    places: &'a [usize],
    /// Each window that is in no vector, along the depth.
    odd: &'a [f32],
}

impl Convolution<'_> {
    pub(super) fn write(&self, out: &mut [f32]) -> Result<()> {
        let (lanes, area, depth) = (
            self.level.lanes(),
            self.counts[0] * self.counts[1],
            self.weight.stride,
        );
        let (matrices, channels) = (
            out.len() / (self.filters * area),
            depth / self.phases.taps.len(),
        );
        let strips = Strips::new(self.phases, self.counts, channels, MAX_DEPTH, area.min(256));
        let step = strips.steps.len();
        let in_vectors = if area % lanes <= lanes / 4 && depth >= lanes {
            area / lanes * lanes
        } else {
            area
        };
        let vectors = in_vectors.div_ceil(lanes).max(1);
        // Splitting the filters repeats the packing, so it comes second.
        let wanted = parallel::threads()
            .div_ceil(matrices)
            .min((self.filters * area * depth).div_ceil(TASK_WORK));
        let most =
            ((BLOCK / strips.in_block).saturating_sub(strips.halo) / lanes / 4 * 4).clamp(4, 32);
        let across = Some(vectors.div_ceil(most).next_multiple_of(wanted))
            .filter(|&it| 8 * it <= vectors)
            .unwrap_or(vectors.div_ceil(most));
        let height = even_parts(
            self.filters,
            self.filters,
            ROWS,
            if across.is_multiple_of(wanted) || across >= 8 * wanted {
                1
            } else {
                wanted
            },
        );
        let (down, out) = (self.filters.div_ceil(height), Disjoint::new(out));
        let (count, width) = (matrices * across * down, vectors.div_ceil(across) * lanes);
        let together = (TASK_WORK / (height.min(self.filters) * width * depth)).max(1);
        // With no halo each panel has strips of its own, which are then read in one stream. Otherwise an
        // odd count of cache lines keeps the strips out of one another's sets.
        let (pitch, pieces) = if strips.halo == 0 {
            let widest = with_vectors!(self.level, isa => widest_panel(isa));
            (widest.min(width), width.div_ceil(widest))
        } else {
            (((width + strips.halo + lanes).div_ceil(16) | 1) * 16, 1)
        };
        let places = Vec::from_iter(
            strips
                .steps
                .iter()
                .map(|[strip, shift]| strip * pitch + shift),
        );
        let (piece, odd_start) = (
            strips.in_block * pitch,
            pieces * strips.in_block * pitch + lanes,
        );
        parallel::run(count.div_ceil(together), &|tasks| {
            let (mut packed, mut moves) =
                (Block::of::<f32>(odd_start + lanes / 4 * step)?, Vec::new());
            for index in tasks.flat_map(|task| task * together..count.min((task + 1) * together)) {
                let (matrix, part, first_filter) = (
                    index / (across * down),
                    index / down % across,
                    index % down * height,
                );
                let windows = part * vectors / across * lanes
                    ..in_vectors.min((part + 1) * vectors / across * lanes);
                let size = [
                    height.min(self.filters - first_filter),
                    if part + 1 == across {
                        area
                    } else {
                        windows.end
                    } - windows.start,
                ];
                // SAFETY: each index is claimed once, and the rectangles of two indices do not overlap.
                let out = unsafe {
                    Region::shared(
                        out,
                        (matrix * self.filters + first_filter) * area + windows.start,
                        area,
                        size,
                    )
                };
                let mut task = Task {
                    matrix,
                    first_filter,
                    windows,
                    out,
                };
                let blocks = strips
                    .sources
                    .chunks(strips.in_block)
                    .zip((0..depth).step_by(step));
                with_vectors!(self.level, isa => for (sources, start) in blocks {
                    let (packed, odd) = packed.get_mut().split_at_mut(odd_start);
                    let places = &places[..step.min(depth - start)];
                    let (planes, Range { start: first, end }) = (self.planes_of(task.matrix), task.windows.clone());
                    if strips.halo > 0 {
                        self.pack(isa, (planes, sources), first..end + strips.halo, (packed, pitch), &mut moves);
                    } else {
                        for (panel, (first, vectors)) in panels(isa, first..end).enumerate() {
                            let windows = first..end.min(first + vectors * lanes);
                            self.pack(isa, (planes, sources), windows, (&mut packed[panel * piece..], pitch), &mut moves);
                        }
                    }
                    for (window, out) in (end..first + task.out.columns).zip(odd.chunks_exact_mut(places.len())) {
                        let from = &planes[self.place(window)..];
                        out.iter_mut().zip(&strips.offsets[start..]).for_each(|(out, &offset)| *out = from[offset]);
                    }
                    let piece = (strips.halo == 0).then_some(piece);
                    self.multiply(isa, &mut task, start, Packed { strips: packed, piece, places, odd });
                });
            }
            Ok(())
        })
    }

    /// Where the first tap of a window lies.
    #[inline(always)]
    fn place(&self, window: usize) -> usize {
        window / self.counts[1] * self.phases.size[1] + window % self.counts[1]
    }

    #[inline(always)]
    fn planes_of(&self, matrix: usize) -> &[f32] {
        let channels = self.weight.stride / self.phases.taps.len();
        &self.planes[matrix * channels * self.phases.len()..]
    }

    /// Writes a strip of `windows` for each of `sources`, `pitch` apart, and up to a vector more.
    #[inline(always)]
    fn pack<I: Isa>(
        &self,
        isa: I,
        (planes, sources): (&[f32], &[usize]),
        windows: Range<usize>,
        (packed, pitch): (&mut [f32], usize),
        moves: &mut Vec<[usize; 2]>,
    ) {
        if windows.is_empty() {
            return;
        }
        // A vector may run past the end of a row of windows. The next one covers that up.
        let (lanes, first, end, mut window) =
            (isa.lanes(), windows.start, windows.end, windows.start);
        moves.clear();
        while window < end {
            moves.push([self.place(window), window - first]);
            let left = if self.counts[1] == self.phases.size[1] {
                lanes
            } else {
                self.counts[1] - window % self.counts[1]
            };
            window += lanes.min(left);
        }
        let reach = self.place(end - 1) + lanes;
        let distance = PREFETCH_FLOATS.div_ceil(pitch);
        for (strip, &source) in sources.iter().enumerate() {
            let (from, out) = (
                &planes[source..],
                &mut packed[strip * pitch..][..windows.len() + lanes],
            );
            if from.len() < reach {
                (first..end)
                    .zip(out)
                    .for_each(|(window, out)| *out = from[self.place(window)]);
                continue;
            }
            let ahead = planes
                .as_ptr()
                .wrapping_add(sources[(strip + distance).min(sources.len() - 1)]);
            for &[source, target] in &*moves {
                prefetch(ahead.wrapping_add(source));
                // SAFETY: no source is past that of the last window, and no target past the strip.
                unsafe {
                    isa.load(from.get_unchecked(source..source + lanes))
                        .store(out.get_unchecked_mut(target..target + lanes))
                };
            }
        }
    }

    #[inline(always)]
    fn multiply<I: Isa>(&self, isa: I, task: &mut Task<'_>, start: usize, packed: Packed<'_>) {
        let depth = start..start + packed.places.len();
        let reach = *packed.places.iter().max().expect("a step");
        for row in (0..task.out.rows).step_by(ROWS) {
            match task.out.rows - row {
                1 => self.band::<I, 1>(isa, task, row, depth.clone(), packed, reach),
                2..=4 => self.band::<I, 4>(isa, task, row, depth.clone(), packed, reach),
                _ => self.band::<I, ROWS>(isa, task, row, depth.clone(), packed, reach),
            }
        }
    }

    /// Past the last filter a band repeats it, and drops those sums.
    #[inline(always)]
    fn band<I: Isa, const R: usize>(
        &self,
        isa: I,
        task: &mut Task<'_>,
        row: usize,
        depth: Range<usize>,
        packed: Packed<'_>,
        reach: usize,
    ) {
        let (first, rows) = (
            task.matrix % self.groups * self.filters + task.first_filter + row,
            R.min(task.out.rows - row),
        );
        let filters: [_; R] = array(
            #[inline(always)]
            |line| {
                self.weight
                    .from(first + line.min(rows - 1), depth.start)
                    .row(0, depth.len())
            },
        );
        let starts = (depth.start == 0).then(
            #[inline(always)]
            || {
                array(
                    #[inline(always)]
                    |line| {
                        self.bias
                            .map_or(0.0, |bias| bias[first + line.min(rows - 1)])
                    },
                )
            },
        );
        let area = self.counts[0] * self.counts[1];
        let epilogue = if depth.end == self.weight.stride {
            let filter = task.matrix * self.filters + task.first_filter + row;
            self.epilogue.from(filter * area + task.windows.start)
        } else {
            Epilogue::None
        };
        let mut ahead = ROWS * self.weight.stride;
        for (panel, (window, vectors)) in panels(isa, task.windows.clone()).enumerate() {
            let start = packed
                .piece
                .map_or(window - task.windows.start, |piece| panel * piece);
            let panel = (
                &packed.strips[start..][..reach + vectors * isa.lanes()],
                packed.places,
            );
            let tile = Tile {
                filters,
                starts,
                epilogue: epilogue.from(window - task.windows.start),
                area,
                ahead,
                row,
                columns: window - task.windows.start..task.windows.len(),
            };
            // SAFETY: the panel has its vectors from the furthest of the places.
            unsafe {
                match vectors {
                    1 => tile.add::<I, 1>(isa, panel, &mut task.out),
                    3 if I::MANY_REGISTERS => tile.add::<I, 3>(isa, panel, &mut task.out),
                    4 if I::MANY_REGISTERS => tile.add::<I, 4>(isa, panel, &mut task.out),
                    _ => tile.add::<I, 2>(isa, panel, &mut task.out),
                }
            }
            ahead = 0;
        }
        for (column, window) in
            (task.windows.len()..task.out.columns).zip(packed.odd.chunks_exact(depth.len()))
        {
            for (line, sum) in dots(isa, filters, window)
                .into_iter()
                .enumerate()
                .take(rows)
            {
                let out = task.out.row(row + line);
                let sum = starts.map_or(out[column], |starts: [f32; R]| starts[line]) + sum;
                epilogue.from(line * area).store(sum, column, out);
            }
        }
    }
}

fn widest_panel<I: Isa>(isa: I) -> usize {
    isa.lanes() * if I::MANY_REGISTERS { 4 } else { 2 }
}

/// The first window of each panel, and its count of vectors. They are as even as can be.
#[inline(always)]
fn panels<I: Isa>(_: I, windows: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let (mut left, mut next) = (windows.len().div_ceil(I::Vector::LANES), windows.start);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let vectors = match left {
                0 => return None,
                5 | 6 if I::MANY_REGISTERS => 3,
                _ => left.min(if I::MANY_REGISTERS { 4 } else { 2 }),
            };
            (left, next) = (left - vectors, next + vectors * I::Vector::LANES);
            Some((next - vectors * I::Vector::LANES, vectors))
        },
    )
}

struct Tile<'a, const R: usize> {
    filters: [&'a [f32]; R],
    /// What the sums start from, unless that is what the result has so far.
    starts: Option<[f32; R]>,
    /// From its first result on.
    epilogue: Epilogue<'a>,
    /// From the results of one filter to those of the next.
    area: usize,
    /// From each filter to the one to fetch meanwhile, or 0.
    ahead: usize,
    row: usize,
    /// From its first to the end of what goes in vectors.
    columns: Range<usize>,
}

impl<const R: usize> Tile<'_, R> {
    /// # Safety
    /// `panel` must have `N` vectors from each of `places`.
    #[inline(always)]
    unsafe fn add<I: Isa, const N: usize>(
        &self,
        isa: I,
        (panel, places): (&[f32], &[usize]),
        out: &mut Region<'_>,
    ) {
        let (lanes, depth) = (isa.lanes(), self.filters[0].len());
        assert!(self.filters.iter().all(|it| it.len() == depth) && places.len() == depth);
        (0..N * lanes).step_by(16).for_each(
            #[inline(always)]
            |column| out.prefetch([self.row, self.columns.start + column], R),
        );
        if let Epilogue::ResidualRelu(residual) = self.epilogue {
            for line in 0..R {
                for column in (0..N * lanes).step_by(16) {
                    prefetch(residual.as_ptr().wrapping_add(line * self.area + column));
                }
            }
        }
        let mut sums = [[isa.splat(0); N]; R];
        for first in (0..depth).step_by(16) {
            if self.ahead > 0 {
                self.filters.iter().for_each(
                    #[inline(always)]
                    |it| prefetch_far(it.as_ptr().wrapping_add(self.ahead + first)),
                );
            }
            #[expect(
                clippy::needless_range_loop,
                reason = "constant indices keep the sums in registers"
            )]
            for step in first..depth.min(first + 16) {
                let place = places[step];
                let windows: [_; N] = array(
                    #[inline(always)]
                    |vector| {
                        let at = place + vector * lanes;
                        // SAFETY: the caller vouches for the places.
                        isa.load(unsafe { panel.get_unchecked(at..at + lanes) })
                    },
                );
                for line in 0..R {
                    // SAFETY: `step` is below `depth`, and each filter was checked to have that many.
                    let weight = unsafe { *self.filters[line].get_unchecked(step) };
                    let weight = isa.splat_float(weight);
                    for vector in 0..N {
                        sums[line][vector] = weight.mul_add(windows[vector], sums[line][vector]);
                    }
                }
            }
        }
        for (line, sums) in sums.into_iter().enumerate().take(out.rows - self.row) {
            let (out, start) = (
                &mut out.row(self.row + line)[self.columns.clone()],
                self.starts.map(|it| it[line]),
            );
            let epilogue = self.epilogue.from(line * self.area);
            if let Some(out) = out.get_mut(..N * lanes) {
                let sums: [_; N] = array(
                    #[inline(always)]
                    |vector| {
                        sums[vector].add(if let Some(start) = start {
                            isa.splat_float(start)
                        } else {
                            isa.load(&out[vector * lanes..])
                        })
                    },
                );
                epilogue.store_vectors(isa, sums, out);
            } else {
                let mut spilled = [0.0; 4 * MAX_LANES];
                spilled.chunks_exact_mut(lanes).zip(sums).for_each(
                    #[inline(always)]
                    |(out, sum)| sum.store(out),
                );
                for (at, sum) in spilled.into_iter().enumerate().take(out.len()) {
                    epilogue.store(start.unwrap_or(out[at]) + sum, at, out);
                }
            }
        }
    }
}

#[inline(always)]
fn dots<I: Isa, const R: usize>(isa: I, filters: [&[f32]; R], window: &[f32]) -> [f32; R] {
    let (lanes, mut sums) = (isa.lanes(), [isa.splat(0); 8]);
    let whole = window.len() / lanes * lanes;
    for at in (0..whole).step_by(lanes) {
        let window = isa.load(&window[at..]);
        for line in 0..R {
            sums[line] = isa.load(&filters[line][at..]).mul_add(window, sums[line]);
        }
    }
    let [a, b, c, d, e, f, g, h] = sums;
    let totals = [totals_of_four([a, b, c, d]), totals_of_four([e, f, g, h])];
    array(
        #[inline(always)]
        |line| {
            let rest = filters[line][whole..].iter().zip(&window[whole..]);
            rest.fold(totals[line / 4][line % 4], |sum, (a, b)| sum + a * b)
        },
    )
}
