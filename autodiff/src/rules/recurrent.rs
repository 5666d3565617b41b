//! Gradients of recurrent cells.

use std::sync::Arc;

use tensorjack::Tensor;
use tensorjack::op::BackwardOp;

use super::Backward;
use super::call::{Call, zeros};
use crate::sums::Gradient;

pub(super) fn lstm_cell(call: &Call<'_>) -> Backward {
    let (gates, cell) = (call.operand(0), call.operand(1));
    Arc::new(move |arriving, wanted, at| {
        let Some(known) = arriving.iter().flatten().next() else {
            return Ok(vec![None; wanted.len()]);
        };
        // The last step's cell state is seldom used.
        let of = |result: usize| {
            let given = arriving[result].clone();
            given.map_or_else(|| zeros(known.shape(), known), Ok)
        };
        let operands = [&gates.as_held(at), &cell.as_held(at), &of(0)?, &of(1)?];
        let gradients = Tensor::apply(&BackwardOp::LstmCell.into(), &operands, known.device())?;
        Ok(Vec::from_iter(
            gradients.into_iter().map(Gradient::Whole).map(Some),
        ))
    })
}
