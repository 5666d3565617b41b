//! Gradients of recurrent layers.

use std::sync::Arc;

use tensorjack::Tensor;
use tensorjack::op::BackwardOp;

use super::call::Call;
use super::product::as_rows;
use super::{Backward, decomposed};
use crate::graph::Graph;
use crate::sums::Gradient;

pub(super) fn lstm(call: &Call<'_>) -> Option<Backward> {
    let [hiddens, cells, gates] = [0, 1, 2].map(|output| call.results[output].clone());
    // Half results have lost too much for the slopes.
    if gates.dtype().is_half() {
        return None;
    }
    let (general, weight) = (decomposed::rule(call), call.inputs[1].clone());
    Some(Arc::new(move |arriving, wanted, at| {
        if arriving[2].is_some() || at.graph() == Graph::Extend {
            return general(arriving, wanted, at);
        }
        let of = |output: usize| {
            arriving[output]
                .clone()
                .map_or_else(|| cells.zeros_like(), Ok)
        };
        let operands = [&gates, &weight, &cells, &of(0)?, &of(1)?];
        let found = Tensor::apply(&BackwardOp::Lstm.into(), &operands, gates.device())?;
        let earlier = hiddens.narrow(0, 0, gates.size(0)?)?;
        let by_weight = Gradient::Product([as_rows(&found[0])?, as_rows(&earlier)?]);
        let mut gradients = Vec::from_iter(found.into_iter().map(Gradient::Whole).map(Some));
        gradients.insert(1, Some(by_weight));
        Ok(gradients)
    }))
}
