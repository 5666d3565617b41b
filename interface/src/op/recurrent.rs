//! A step of a recurrent net, whose many small ops would each cost more to launch than to compute.

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::check::{Check, Specs, Takes};
use super::steps::widen;
use crate::{Result, Tensor};

/// What a recurrent cell does after its products. These ops have no method: run them with
/// [`Tensor::apply`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RecurrentOp {
    /// `(gates, cell)`: the next hidden state and cell state, each `[batch, hidden]` as `cell` is.
    /// A row of `gates` has the input, forget, candidate and output gates in turn, before their activations.
    LstmCell,
}

pub(super) fn name(op: RecurrentOp) -> &'static str {
    match op {
        RecurrentOp::LstmCell => "lstm_cell",
    }
}

pub(super) fn infer(op: RecurrentOp, check: Check<'_>) -> Result<Specs> {
    let RecurrentOp::LstmCell = op;
    let [gates, cell] = check.operands()?;
    check.same_dtype(gates, [cell], Takes::Floats)?;
    let [batch, hidden] = check.ranked("the cell state", cell)?;
    check.shaped("the gates", gates, &[batch, hidden.saturating_mul(4)])?;
    Ok(Specs::More(vec![cell.spec(), cell.spec()]))
}

pub(super) fn decompose(op: RecurrentOp, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let RecurrentOp::LstmCell = op;
    let ([.., output], next) = advance(&inputs[0], &widen(&inputs[1])?)?;
    Ok(vec![output.mul(&next.tanh()?)?, next])
}

/// The activated gates, and the next cell state.
fn advance(gates: &Tensor, cell: &Tensor) -> Result<([Tensor; 4], Tensor)> {
    let (gates, hidden) = (widen(gates)?, cell.size(1)?);
    let gate = |index: usize| gates.narrow(1, index * hidden, hidden);
    let (input, forget) = (gate(0)?.sigmoid()?, gate(1)?.sigmoid()?);
    let (candidate, output) = (gate(2)?.tanh()?, gate(3)?.sigmoid()?);
    let next = forget.mul(cell)?.add(&input.mul(&candidate)?)?;
    Ok(([input, forget, candidate, output], next))
}

pub(super) fn lstm_gradients(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (cell, by_hidden) = (widen(&inputs[1])?, widen(&inputs[2])?);
    let ([input, forget, candidate, output], next) = advance(&inputs[0], &cell)?;
    let sigmoid_slope = |y: &Tensor| y.neg()?.add(1)?.mul(y);
    let tanh_slope = |y: &Tensor| y.mul(y)?.neg()?.add(1);
    let squashed = next.tanh()?;
    let through_hidden = by_hidden.mul(&output)?.mul(&tanh_slope(&squashed)?)?;
    let by_next = through_hidden.add(&widen(&inputs[3])?)?;
    let by_gates = [
        by_next.mul(&candidate)?.mul(&sigmoid_slope(&input)?)?,
        by_next.mul(&cell)?.mul(&sigmoid_slope(&forget)?)?,
        by_next.mul(&input)?.mul(&tanh_slope(&candidate)?)?,
        by_hidden.mul(&squashed)?.mul(&sigmoid_slope(&output)?)?,
    ];
    Ok(vec![Tensor::cat(&by_gates, 1)?, by_next.mul(&forget)?])
}
