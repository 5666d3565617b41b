//! Recurrent cells.

use tensorjack::DType::{BF16, F32};
use tensorjack::op::{BackwardOp, Op, RecurrentOp};

use crate::suite::catalog::Scope::{Floats, Grid, Once, Only, Widths};
use crate::suite::catalog::constants::NAN;
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{FLOATS, Form, form};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    let mut backward = lstm_cell(BackwardOp::LstmCell.into(), 3);
    let half = backward[0].variant(Only(BF16), "wide-gradient");
    let wide = half.clone().typed(2, F32).typed(3, F32);
    let mixed = half.variant(Only(BF16), "mixed-gradients").typed(3, F32);
    backward.extend([wide, mixed.refused()]);
    vec![
        entry(
            "lstm_cell",
            FLOATS,
            lstm_cell(RecurrentOp::LstmCell.into(), 1),
        ),
        entry("lstm_cell_backward", FLOATS, backward),
    ]
}

/// Calls of `op` on gates, and on this many operands of a state's shape.
fn lstm_cell(op: Op, states: usize) -> Vec<Form> {
    let call = |scope, label, [batch, gates, hidden]: [usize; 3]| {
        let shapes = [&[batch, gates][..], &[batch, hidden]];
        let shapes = Vec::from_iter((0..=states).map(|place| shapes[place.min(1)]));
        form(scope, label, &shapes).applying(op.clone())
    };
    let main = call(Grid, "3x19", [3, 76, 19]);
    let mut forms = vec![
        main.clone(),
        call(Widths, "wide", [5, 4 * 1031, 1031]),
        call(Once, "many-rows", [1500, 12, 3]),
        call(Once, "empty", [0, 8, 2]),
        call(Once, "no-units", [2, 0, 0]),
        call(Once, "three-gates", [2, 12, 4]).refused(),
        main.variant(Floats, "saturated")
            .fill(0, Fill::Between(-120.0, 120.0)),
        main.variant(Once, "nan-state")
            .fill(states, Fill::Sprinkled(NAN, 9)),
    ];
    forms.extend(main.non_finite(20));
    forms
}
