//! A whole recurrence as one op, since each of its steps is too small to repay its launches.

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::check::{Check, Specs, Takes};
use super::steps::widen;
use crate::error::require;
use crate::{Result, Spec, Tensor};

/// One direction of one layer of a recurrent net. These ops have no method: run them with
/// [`Tensor::apply`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RecurrentOp {
    /// `(x, weight, hidden, cell)`: the hidden states, the cell states and the activated gates.
    ///
    /// `x` is `[steps, batch, 4 * units]`, as the gates are: the input, forget, candidate and output
    /// gates in turn. Each step adds `linear(hidden, weight)` to its part of `x`. The states are given
    /// as `[batch, units]`, and come back as `[1 + steps, batch, units]`, the given one first.
    Lstm,
}

pub(super) fn name(op: RecurrentOp) -> &'static str {
    match op {
        RecurrentOp::Lstm => "lstm",
    }
}

/// The specs of an LSTM's gates, of all its states and of one state.
fn lstm_specs(check: Check<'_>) -> Result<[Spec; 3]> {
    let (x, weight) = (&check.inputs[0], &check.inputs[1]);
    let dtype = check.same_dtype(x, &check.inputs[1..], Takes::Floats)?;
    let [steps, batch, _] = check.ranked("the gates", x)?;
    let [_, units] = check.ranked("the weight", weight)?;
    require!(steps > 0, check.op, "expected at least one step");
    check.shaped("the weight", weight, &[units.saturating_mul(4), units])?;
    check.shaped("the gates", x, &[steps, batch, 4 * units])?;
    let states = Spec::new([steps.saturating_add(1), batch, units], dtype);
    Ok([x.spec(), states, Spec::new([batch, units], dtype)])
}

pub(super) fn infer(op: RecurrentOp, check: Check<'_>) -> Result<Specs> {
    let (RecurrentOp::Lstm, [_, _, hidden, cell]) = (op, check.operands()?);
    let [gates, states, state] = lstm_specs(check)?;
    check.shaped("the hidden state", hidden, state.shape())?;
    check.shaped("the cell state", cell, state.shape())?;
    Ok(Specs::More(vec![states.clone(), states, gates]))
}

pub(super) fn infer_lstm_gradients(check: Check<'_>) -> Result<Specs> {
    let [_, _, cells, by_hiddens, by_cells] = check.operands()?;
    let [gates, states, state] = lstm_specs(check)?;
    for each in [cells, by_hiddens, by_cells] {
        check.shaped("the states and their gradients", each, states.shape())?;
    }
    Ok(Specs::More(vec![gates, state.clone(), state]))
}

fn split(gates: &Tensor) -> Result<[Tensor; 4]> {
    let units = gates.size(-1)? / 4;
    let gate = |index: usize| gates.narrow(-1, index * units, units);
    Ok([gate(0)?, gate(1)?, gate(2)?, gate(3)?])
}

fn activate(sums: &Tensor) -> Result<[Tensor; 4]> {
    let [input, forget, candidate, output] = split(sums)?;
    let (input, forget) = (input.sigmoid()?, forget.sigmoid()?);
    Ok([input, forget, candidate.tanh()?, output.sigmoid()?])
}

pub(super) fn decompose(op: RecurrentOp, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (RecurrentOp::Lstm, x, weight) = (op, widen(&inputs[0])?, widen(&inputs[1])?);
    let (mut hiddens, mut cells) = (vec![widen(&inputs[2])?], vec![widen(&inputs[3])?]);
    let mut sums = Vec::new();
    for step in 0..x.size(0)? {
        sums.push(
            hiddens[step]
                .linear(&weight, None)?
                .add(&x.select(0, step)?)?,
        );
        let [input, forget, candidate, output] = activate(&sums[step])?;
        let cell = forget.mul(&cells[step])?.add(&input.mul(&candidate)?)?;
        hiddens.push(output.mul(&cell.tanh()?)?);
        cells.push(cell);
    }
    // Activating all the steps again takes fewer launches than joining each one's gates.
    let gates = Tensor::cat(&activate(&Tensor::stack(&sums, 0)?)?, 2)?;
    let (hiddens, cells) = (Tensor::stack(&hiddens, 0)?, Tensor::stack(&cells, 0)?);
    Ok(vec![hiddens, cells, gates])
}

pub(super) fn lstm_gradients(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let inputs = inputs.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let ([input, forget, candidate, output], steps) = (split(&inputs[0])?, inputs[0].size(0)?);
    let (weight, cells, given) = (&inputs[1], &inputs[2], &inputs[3..]);
    let sigmoid_slope = |y: &Tensor| y.neg()?.add(1)?.mul(y);
    let tanh_slope = |y: &Tensor| y.mul(y)?.neg()?.add(1);
    // The slopes of all the steps at once, which leaves the loop little to do.
    let squashed = cells.narrow(0, 1, steps)?.tanh()?;
    let hidden_by_cell = output.mul(&tanh_slope(&squashed)?)?;
    let slopes = [
        candidate.mul(&sigmoid_slope(&input)?)?,
        cells.narrow(0, 0, steps)?.mul(&sigmoid_slope(&forget)?)?,
        input.mul(&tanh_slope(&candidate)?)?,
        squashed.mul(&sigmoid_slope(&output)?)?,
    ];
    let (slopes, mut by_sums) = (Tensor::cat(&slopes, 2)?, Vec::new());
    let (mut by_hidden, mut by_cell) = (given[0].select(0, steps)?, given[1].select(0, steps)?);
    for step in (0..steps).rev() {
        let at = |all: &Tensor| all.select(0, step);
        by_cell = by_cell.add(&by_hidden.mul(&at(&hidden_by_cell)?)?)?;
        let by_sum = Tensor::cat(&[&by_cell, &by_cell, &by_cell, &by_hidden], 1)?;
        let by_sum = by_sum.mul(&at(&slopes)?)?;
        by_hidden = by_sum.matmul(weight)?.add(&at(&given[0])?)?;
        by_cell = by_cell.mul(&at(&forget)?)?.add(&at(&given[1])?)?;
        by_sums.push(by_sum);
    }
    by_sums.reverse();
    Ok(vec![Tensor::stack(&by_sums, 0)?, by_hidden, by_cell])
}
