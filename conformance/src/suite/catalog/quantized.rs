//! Ops on packed weights, in every format.

use tensorjack::DType::{BF16, F16, F32, I32, U8, U32};
use tensorjack::op::{Activations, QuantizedOp};
use tensorjack::quant::QuantFormat;

use super::Scope::{Floats, Grid, Once};
use super::constants::MANY;
use super::entry::{Entry, entry};
use super::{Form, form, sized};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    let typed_in_each_format = |op, dtypes, forms: fn(QuantFormat) -> Vec<Form>| {
        let labelled = |&format| {
            forms(format)
                .into_iter()
                .map(move |f| f.variant(f.scope, format!("{format}-{}", f.label)))
        };
        entry(op, dtypes, QuantFormat::ALL.iter().flat_map(labelled))
    };
    let in_each_format = |op, forms| typed_in_each_format(op, &[F32], forms);
    vec![
        in_each_format("quantize", quantize),
        in_each_format("dequantize", dequantize),
        in_each_format("packed_linear", |format| linear(format, Activations::Exact)),
        in_each_format("packed_linear_int8", |format| {
            linear(format, Activations::Int8)
        }),
        typed_in_each_format("packed_half_linear", &[BF16, F16], half_linear),
        in_each_format("packed_matmul", matmul),
        in_each_format("packed_embedding", embedding),
    ]
}

impl Form {
    /// Packs an operand that was given its unpacked shape.
    pub(super) fn packed(mut self, operand: usize, format: QuantFormat) -> Self {
        let columns = &mut self.operands[operand].shape[1];
        *columns = *columns / format.block_len() * format.block_bytes();
        self.typed(operand, U8).fill(operand, Fill::Blocks(format))
    }
}

fn quantize(format: QuantFormat) -> Vec<Form> {
    // Under each format's scale, some of these lie exactly between two codes.
    const HALFWAY: &[f64] = &[127.0, 0.5, -0.5, 1.5, -2.5, 7.9375, -23.8125, -127.0];
    let block = format.block_len();
    let values = |label, fill| form(Once, label, &[&[9, 2 * block]]).fill(0, fill);
    let forms = [
        form(Grid, "3-blocks", &[&[5, 3 * block]]),
        form(Once, "many-blocks", &[&[1031, block]]),
        form(Once, "empty", &[&[0, block]]),
        values("zeros", Fill::Cycle(&[0.0])),
        values("ties", Fill::Ties),
        values("halfway", Fill::Cycle(HALFWAY)),
        values("subnormal-scale", Fill::Between(-1e-4, 1e-4)),
    ];
    let forms = forms.into_iter().filter(|_| format.can_quantize());
    forms
        .map(|form| form.applying(QuantizedOp::Quantize { format }))
        .collect()
}

fn dequantize(format: QuantFormat) -> Vec<Form> {
    let sizes = [(Grid, 5, 3), (Once, 1, 1), (Once, 131, 2), (Once, 0, 1)];
    let forms = sizes.map(|(scope, rows, blocks)| {
        let shape = [rows, blocks * format.block_len()];
        form(scope, sized(&shape), &[&shape]).packed(0, format)
    });
    forms
        .map(|form| form.applying(QuantizedOp::Dequantize { format }))
        .into()
}

fn linear(format: QuantFormat, activations: Activations) -> Vec<Form> {
    let call = |scope, [m, blocks, n]: [usize; 3]| {
        let k = blocks * format.block_len();
        form(scope, sized(&[m, k, n]), &[&[m, k], &[n, k]])
    };
    let small = call(Once, [5, 2, 19]);
    let mut forms = vec![
        call(Grid, [3, 3, 7]),
        call(Once, [1, 1, 1]),
        call(Once, [1, 9, 67]),
        call(Once, [37, 2, 33]),
        call(Once, [16, 4, 64]),
        call(Once, [0, 1, 3]),
        form(
            Once,
            "batched",
            &[&[2, 3, format.block_len()], &[5, format.block_len()]],
        ),
        small.variant(Once, "zeros").fill(0, Fill::Cycle(&[0.0])),
        small
            .variant(Once, "outliers")
            .fill(0, Fill::Sprinkled(&[900.0, -700.0], 64)),
        small
            .variant(Once, "one-sign")
            .fill(0, Fill::Between(3.0, 4.0)),
        small.variant(Once, "huge").fill(0, Fill::Huge),
        small.variant(Once, "tiny").fill(0, Fill::Tiny),
        small.variant(Once, "nan").fill(
            0,
            Fill::Sprinkled(super::constants::NAN, 2 * format.block_len()),
        ),
    ];
    if format == QuantFormat::Q4_0 {
        forms.push(call(Once, [1, 1, MANY]));
    }
    forms
        .into_iter()
        .map(|form| {
            form.packed(1, format).applying(QuantizedOp::Linear {
                format,
                activations,
            })
        })
        .collect()
}

fn half_linear(format: QuantFormat) -> Vec<Form> {
    let call = |scope, [m, blocks, n]: [usize; 3], activations, has_bias| {
        let k = blocks * format.block_len();
        let label = format!("{activations:?}-{}", sized(&[m, k, n])).to_lowercase();
        let form = match has_bias {
            true => form(scope, label + "-bias", &[&[m, k], &[n, k], &[n]]).typed(2, F32),
            false => form(scope, label, &[&[m, k], &[n, k]]),
        };
        form.packed(1, format).applying(QuantizedOp::HalfLinear {
            format,
            activations,
        })
    };
    let mut forms = vec![
        call(Once, [37, 3, 67], Activations::Exact, false),
        call(Once, [37, 3, 67], Activations::Int8, false),
    ];
    if format == QuantFormat::Q4_0 {
        for activations in [Activations::Exact, Activations::Int8] {
            let tiles = call(Floats, [35, 5, 70], activations, true);
            let non_finite = tiles.non_finite(2003).into_iter();
            // Rounding a run that has an infinity to 8 bits leaves nothing of the rest.
            let kept = if activations == Activations::Exact {
                2
            } else {
                1
            };
            forms.extend(
                non_finite
                    .take(kept)
                    .map(|form| form.variant(Floats, format!("{}-{}", tiles.label, form.label))),
            );
            forms.extend([tiles, call(Floats, [1, 9, 67], activations, true)]);
        }
        forms.push(call(Grid, [3, 3, 7], Activations::Exact, false));
        forms.push(call(Once, [3, 0, 7], Activations::Exact, true));
    }
    forms
}

fn matmul(format: QuantFormat) -> Vec<Form> {
    let forms = [(Grid, [3, 7, 2]), (Once, [1, 67, 1]), (Once, [37, 33, 3])].map(
        |(scope, [m, k, blocks])| {
            let n = blocks * format.block_len();
            form(scope, sized(&[m, k, n]), &[&[m, k], &[k, n]]).packed(1, format)
        },
    );
    forms
        .map(|form| form.applying(QuantizedOp::Matmul { format }))
        .into()
}

fn embedding(format: QuantFormat) -> Vec<Form> {
    let main = form(Grid, "7-rows", &[&[7, 3 * format.block_len()], &[2, 5]]).packed(0, format);
    let main = main
        .typed(1, U32)
        .fill(1, Fill::below(7))
        .applying(QuantizedOp::Embedding { format });
    let signed = main.variant(Once, "i32-index").typed(1, I32);
    let past_end = main
        .variant(Once, "index-past-end")
        .fill(1, Fill::Cycle(&[0.0, 7.0]))
        .refused();
    vec![main, signed, past_end]
}
