//! The LSTM cell and its gradient, each in one pass.

use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::vector::{load_partial, splat};
use super::{math, rows_a_task};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel::{self, Disjoint};
use crate::simd::{array, dispatch};

pub(crate) fn lstm_cell(cpu: &Cpu, inputs: &[Operand], outputs: &[Spec]) -> Result<Vec<Buffer>> {
    each_row(cpu, inputs, outputs, |[gates, cell], hidden, next| {
        dispatch!(cpu.level, simd => for unit in units(simd, cell.len()) {
            let ([.., output], state) = advance(unit, gates, cell);
            unit.store(output * math::tanh(simd, state), hidden, 0);
            unit.store(state, next, 0);
        })
    })
}

/// The activations are computed again, which is quicker than keeping them.
pub(crate) fn lstm_cell_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    each_row(cpu, inputs, outputs, |row, by_gates, by_cell| {
        let [gates, cell, by_hidden, by_next] = row;
        dispatch!(cpu.level, simd => for unit in units(simd, cell.len()) {
            let ([input, forget, candidate, output], state) = advance(unit, gates, cell);
            let (one, squashed) = (splat(simd, 1.0), math::tanh(simd, state));
            let by_hidden = unit.load(by_hidden, 0);
            let by_next = unit.load(by_next, 0) + by_hidden * output * (one - squashed * squashed);
            unit.store(by_next * candidate * input * (one - input), by_gates, 0);
            unit.store(by_next * unit.load(cell, 0) * forget * (one - forget), by_gates, 1);
            unit.store(by_next * input * (one - candidate * candidate), by_gates, 2);
            unit.store(by_hidden * squashed * output * (one - output), by_gates, 3);
            unit.store(by_next * forget, by_cell, 0);
        })
    })
}

/// The activated gates, and the next cell state.
#[inline(always)]
fn advance<S: Simd>(units: Units<S>, gates: &[f32], cell: &[f32]) -> ([S::f32s; 4], S::f32s) {
    let simd = units.simd;
    let gates @ [input, forget, candidate, _] = array(
        #[inline(always)]
        |gate| match gate {
            2 => math::tanh(simd, units.load(gates, gate)),
            _ => math::times_sigmoid(simd, splat(simd, 1.0), units.load(gates, gate)),
        },
    );
    (gates, forget * units.load(cell, 0) + input * candidate)
}

/// Up to one vector of the `hidden` units of a row. A row of gates has four parts of that length.
#[derive(Clone, Copy)]
struct Units<S> {
    simd: S,
    first: usize,
    hidden: usize,
}

#[inline(always)]
fn units<S: Simd>(simd: S, hidden: usize) -> impl Iterator<Item = Units<S>> {
    (0..hidden).step_by(S::f32s::LEN).map(move |first| Units {
        simd,
        first,
        hidden,
    })
}

impl<S: Simd> Units<S> {
    #[inline(always)]
    fn load(self, row: &[f32], part: usize) -> S::f32s {
        let rest = &row[part * self.hidden..][self.first..self.hidden];
        match rest.get(..S::f32s::LEN) {
            Some(whole) => S::f32s::from_slice(self.simd, whole),
            None => load_partial(self.simd, rest, 0.0),
        }
    }

    #[inline(always)]
    fn store(self, values: S::f32s, row: &mut [f32], part: usize) {
        let rest = &mut row[part * self.hidden..][self.first..self.hidden];
        match rest.get_mut(..S::f32s::LEN) {
            Some(whole) => values.store_slice(whole),
            None => rest.copy_from_slice(&values.as_slice()[..rest.len()]),
        }
    }
}

/// Calls `work` with each row of the operands and of the two results.
fn each_row<const N: usize>(
    cpu: &Cpu,
    inputs: &[Operand],
    outputs: &[Spec],
    work: impl Fn([&[f32]; N], &mut [f32], &mut [f32]) + Sync,
) -> Result<Vec<Buffer>> {
    let inputs = inputs.iter().map(Input::new).collect::<Result<Vec<_>>>()?;
    let (width, hidden) = (outputs[0].shape()[1], outputs[1].shape()[1]);
    let mut results = Vec::new();
    let second = cpu.filled_as_f32(&outputs[1], |second| {
        let second = Disjoint::new(second);
        let rows = |scratch: &mut Vec<Scratch>, start: usize, chunk: &mut [f32]| {
            scratch.resize_with(N, Scratch::default);
            for (row, first) in (start / width..).zip(chunk.chunks_exact_mut(width)) {
                let mut values = [&[][..]; N];
                for ((values, x), scratch) in values.iter_mut().zip(&inputs).zip(&mut *scratch) {
                    *values = x.read(cpu.level, row * x.shape()[1], x.shape()[1], scratch);
                }
                // SAFETY: each row is in one chunk.
                work(values, first, unsafe { second.slice(row * hidden, hidden) });
            }
            Ok(())
        };
        let task = rows_a_task(8 * hidden) * width;
        results.push(cpu.filled_as_f32(&outputs[0], |out| parallel::chunks(out, task, rows))?);
        Ok(())
    })?;
    results.push(second);
    Ok(results)
}
