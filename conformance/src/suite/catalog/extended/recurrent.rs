//! Recurrent layers. Bounds loosen with each step, so sequences are short and weights small.

use tensorjack::op::{BackwardOp, RecurrentOp};

use crate::suite::catalog::Scope::{self, Floats, Grid, Once};
use crate::suite::catalog::constants::NAN;
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{FLOATS, Form, form};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    let mut forward = forms(|scope, label, [steps, batch, units]| {
        let state = &[batch, units];
        let shapes: [&[usize]; 4] = [
            &[steps, batch, 4 * units],
            &[4 * units, units],
            state,
            state,
        ];
        form(scope, label, &shapes).applying(RecurrentOp::Lstm)
    });
    let saturated = forward[0].variant(Floats, "saturated");
    forward.extend(forward[0].non_finite(150));
    forward.push(saturated.fill(0, Fill::Between(-120.0, 120.0)));
    let backward = forms(|scope, label, [steps, batch, units]| {
        let (gates, states) = (&[steps, batch, 4 * units], &[1 + steps, batch, units]);
        form(
            scope,
            label,
            &[gates, &[4 * units, units], states, states, states],
        )
        .fill(0, Fill::Between(0.0, 1.0))
        .applying(BackwardOp::Lstm)
    });
    vec![
        entry("lstm", FLOATS, forward),
        entry("lstm_backward", FLOATS, backward),
    ]
}

/// `call` takes the steps, the batch and the units.
fn forms(call: fn(Scope, &str, [usize; 3]) -> Form) -> Vec<Form> {
    let call = |scope, label, sizes: [usize; 3]| {
        let reach = 1.0 / (sizes[2].max(1) as f64).sqrt();
        call(scope, label, sizes).fill(1, Fill::Between(-reach, reach))
    };
    let main = call(Grid, "4x7x5", [4, 7, 5]);
    let mut misshapen = main.variant(Once, "misshapen").refused();
    misshapen.operands[3].shape[0] += 1;
    vec![
        main.clone(),
        call(Once, "wide", [2, 9, 147]),
        call(Once, "one-row", [17, 1, 3]),
        call(Once, "one-step", [1, 2, 19]),
        call(Once, "many-rows", [2, 301, 3]),
        call(Once, "empty", [2, 0, 3]),
        call(Once, "no-units", [2, 3, 0]),
        call(Once, "no-steps", [0, 2, 3]).refused(),
        main.variant(Once, "nan-state")
            .fill(3, Fill::Sprinkled(NAN, 30)),
        misshapen,
    ]
}
