//! An LSTM over a whole sequence, and its gradient.
//!
//! The weight is packed once. In each step a task takes a block of units, their columns of the
//! product and then their cells, so that a thread's part of the weight stays in its cache.

use std::ops::Range;

use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::copy::dense_f32;
use super::math;
use super::product::tile::{self, Panels, Region, Rows};
use super::product::{Matrices, blocked};
use super::vector::{load_partial, splat};
use crate::cpu::Cpu;
use crate::input::Input;
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::{Level, array, dispatch};

/// Over all the steps. Fewer rows do not repay the packing.
pub(crate) const LEAST_ROWS: usize = 16;

pub(crate) fn lstm(cpu: &Cpu, inputs: &[Operand], outputs: &[Spec]) -> Result<Vec<Buffer>> {
    let weight = Weight::pack(cpu, Matrices::new(cpu, &inputs[1])?.transposed(), 4, inputs)?;
    let state = weight.batch * weight.units;
    with_dense(cpu, inputs, [0, 2, 3], outputs, |operands, results| {
        let ([x, hidden, cell], [hiddens, cells, gates]) = (operands, results);
        hiddens[..state].copy_from_slice(hidden);
        cells[..state].copy_from_slice(cell);
        let steps = x.chunks(4 * state).zip(gates.chunks_mut(4 * state));
        for (step, (x, gates)) in steps.enumerate() {
            let (hidden, hiddens) = hiddens[step * state..].split_at_mut(state);
            let (cell, cells) = cells[step * state..].split_at_mut(state);
            advance(&weight, [x, hidden, cell], [hiddens, cells, gates])?;
        }
        Ok(())
    })
}

/// Writes one step's hidden state, cell state and gates.
fn advance(
    weight: &Weight,
    [x, hidden, cell]: [&[f32]; 3],
    results: [&mut [f32]; 3],
) -> Result<()> {
    let (len, results) = (weight.units, results.map(Disjoint::new));
    weight.each_row(Some(hidden), |row, units, sums| {
        // SAFETY: these units of this row are given out once.
        let own = |result: usize, line| unsafe { part_mut(results[result], line * len, &units) };
        let (hidden, next) = (own(0, row), own(1, row));
        let mut gates = [0, 1, 2, 3].map(|gate| own(2, 4 * row + gate));
        let x: [_; 4] = array(|gate| &x[(4 * row + gate) * len..][units.clone()]);
        let cell = &cell[row * len..][units];
        dispatch!(weight.level, simd => for at in (0..cell.len()).step_by(lanes(simd)) {
            let activated @ [input, forget, candidate, output] = array(#[inline(always)] |gate| {
                let sum = load(simd, x[gate], at) + load(simd, &sums[gate * weight.block..], at);
                match gate {
                    2 => math::tanh(simd, sum),
                    _ => math::times_sigmoid(simd, splat(simd, 1.0), sum),
                }
            });
            for (values, out) in activated.into_iter().zip(&mut gates) {
                store(simd, values, out, at);
            }
            let cell = forget * load(simd, cell, at) + input * candidate;
            store(simd, cell, next, at);
            store(simd, output * math::tanh(simd, cell), hidden, at);
        });
    })
}

pub(crate) fn lstm_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    let weight = Weight::pack(cpu, Matrices::new(cpu, &inputs[1])?, 1, inputs)?;
    let (len, batch, state) = (weight.units, weight.batch, weight.batch * weight.units);
    with_dense(cpu, inputs, [0, 2, 3, 4], outputs, |operands, results| {
        let ([gates, cells, by_hiddens, by_cells], [by_x, by_first, carried]) = (operands, results);
        let steps = gates.len() / (4 * state);
        carried.copy_from_slice(&by_cells[steps * state..]);
        for step in (0..steps).rev() {
            let (by_x, later) = by_x[step * 4 * state..].split_at_mut(4 * state);
            let (by_x, carried) = (Disjoint::new(by_x), Disjoint::new(carried));
            weight.each_row(later.get(..4 * state), |row, units, sums| {
                // SAFETY: these units of this row are given out once.
                let (carried, by_x) = unsafe {
                    let own = |all, line| part_mut(all, line * len, &units);
                    (own(carried, row), [0, 1, 2, 3].map(|gate| own(by_x, 4 * row + gate)))
                };
                let (before, after) = (step * batch + row, (step + 1) * batch + row);
                let gates: [_; 4] = array(|gate| &gates[(4 * before + gate) * len..][units.clone()]);
                let [cell, next, by_hidden, by_cell] =
                    [(cells, before), (cells, after), (by_hiddens, after), (by_cells, before)]
                        .map(|(all, line)| &all[line * len..][units.clone()]);
                dispatch!(cpu.level, simd => for at in (0..cell.len()).step_by(lanes(simd)) {
                    let [input, forget, candidate, output] = array(#[inline(always)] |gate| load(simd, gates[gate], at));
                    let (one, squashed) = (splat(simd, 1.0), math::tanh(simd, load(simd, next, at)));
                    let by_hidden = load(simd, by_hidden, at) + load(simd, sums, at);
                    let by_next = load(simd, carried, at) + by_hidden * output * (one - squashed * squashed);
                    store(simd, by_next * candidate * input * (one - input), by_x[0], at);
                    store(simd, by_next * load(simd, cell, at) * forget * (one - forget), by_x[1], at);
                    store(simd, by_next * input * (one - candidate * candidate), by_x[2], at);
                    store(simd, by_hidden * squashed * output * (one - output), by_x[3], at);
                    store(simd, by_next * forget + load(simd, by_cell, at), carried, at);
                });
            })?;
        }
        let by_first = Disjoint::new(by_first);
        weight.each_row(Some(&by_x[..4 * state]), |row, units, sums| {
            // SAFETY: these units of this row are given out once.
            let out = unsafe { part_mut(by_first, row * len, &units) };
            let terms = by_hiddens[row * len..][units].iter().zip(sums);
            out.iter_mut()
                .zip(terms)
                .for_each(|(out, (given, sum))| *out = given + sum);
        })
    })
}

/// The right matrix of each step's product. Its columns are one part, or four, of `units` each.
struct Weight {
    level: Level,
    /// For each block of units, the panels of each part.
    panels: Block,
    depth: usize,
    parts: usize,
    /// The units in a block.
    block: usize,
    units: usize,
    batch: usize,
}

impl Weight {
    fn pack(cpu: &Cpu, right: Matrices<'_>, parts: usize, inputs: &[Operand]) -> Result<Self> {
        let (level, batch, units) = (cpu.level, inputs[0].shape()[1], inputs[1].shape()[1]);
        // A tile takes two panels at once.
        let (block, depth) = (
            2_usize.div_ceil(parts) * tile::panel_width(level),
            4 * units / parts,
        );
        let mut panels = Block::of::<f32>(units.next_multiple_of(block) * parts * depth)?;
        parallel::chunks(panels.get_mut(), block * depth, |scratch, start, out| {
            let index = start / (block * depth);
            let first = index / parts * block;
            let columns = [index % parts * units + first, block.min(units - first)];
            if columns[1] < block {
                // Stale values could be subnormal, which is slow.
                out.fill(0.0);
            }
            blocked::pack(level, &right, 0, [0, depth], columns, out, scratch);
            Ok(())
        })?;
        Ok(Self {
            level,
            panels,
            depth,
            parts,
            block,
            units,
            batch,
        })
    }

    /// Calls `work(row, units, sums)` once for each block of each row of the product with `left`,
    /// which is zero if there is none. `sums` has a whole block for each part.
    fn each_row(
        &self,
        left: Option<&[f32]>,
        work: impl Fn(usize, Range<usize>, &[f32]) + Sync,
    ) -> Result<()> {
        let (width, depth) = (self.parts * self.block, self.depth);
        parallel::run(self.units.div_ceil(self.block), &|tasks| {
            let mut sums = Block::of::<f32>(self.batch * width)?;
            for (task, first) in tasks.map(|task| (task, task * self.block)) {
                let sums = sums.get_mut();
                if let Some(values) = left {
                    let panels = Panels {
                        values: &self.panels.get()[task * width * depth..],
                        stride: tile::panel_width(self.level) * depth,
                        depth,
                    };
                    let left = Rows {
                        values,
                        stride: depth,
                    };
                    tile::multiply(
                        self.level,
                        left,
                        panels,
                        &mut Region::of(sums, width, width),
                        false,
                    );
                } else {
                    sums.fill(0.0);
                }
                for (row, sums) in sums.chunks(width).enumerate() {
                    work(row, first..self.units.min(first + self.block), sums);
                }
            }
            Ok(())
        })
    }
}

/// Has `work` fill three results from the operands at `places`, all as dense `f32`.
fn with_dense<const N: usize>(
    cpu: &Cpu,
    inputs: &[Operand],
    places: [usize; N],
    outputs: &[Spec],
    work: impl FnOnce([&[f32]; N], [&mut [f32]; 3]) -> Result<()>,
) -> Result<Vec<Buffer>> {
    let dense = places.iter().map(|&place| dense_f32(cpu, &inputs[place]));
    let dense = dense.collect::<Result<Vec<_>>>()?;
    let dense = dense.iter().map(|x| Input::new(x));
    let (dense, mut results) = (dense.collect::<Result<Vec<_>>>()?, Vec::new());
    let third = cpu.filled_as_f32(&outputs[2], |third| {
        let second = cpu.filled_as_f32(&outputs[1], |second| {
            let fill =
                |first: &mut [f32]| work(array(|at| dense[at].elements()), [first, second, third]);
            cpu.filled_as_f32(&outputs[0], fill)
                .map(|first| results.push(first))
        });
        second.map(|second| results.push(second))
    })?;
    results.push(third);
    Ok(results)
}

/// # Safety
/// Nothing else may be using `units` of the row at `start`.
#[inline(always)]
unsafe fn part_mut<'a>(
    all: Disjoint<'a, f32>,
    start: usize,
    units: &Range<usize>,
) -> &'a mut [f32] {
    // SAFETY: the caller vouches for it.
    unsafe { all.slice(start + units.start, units.len()) }
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

/// A vector from `at`, or what is left.
#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> S::f32s {
    match values[at..].get(..S::f32s::LEN) {
        Some(whole) => S::f32s::from_slice(simd, whole),
        None => load_partial(simd, &values[at..], 0.0),
    }
}

#[inline(always)]
fn store<S: Simd>(_: S, values: S::f32s, out: &mut [f32], at: usize) {
    let rest = &mut out[at..];
    match rest.get_mut(..S::f32s::LEN) {
        Some(whole) => values.store_slice(whole),
        None => rest.copy_from_slice(&values.as_slice()[..rest.len()]),
    }
}
