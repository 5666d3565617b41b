//! Unary and binary ops, `where` and casts.

use tensorjack::op::{BinaryOp, ElementwiseOp};
use tensorjack::{DType, Scalar};

use super::Scope::{Dtypes, Floats, Grid, Integers, Layouts, Once, Only, Widths};
use super::constants::{ALL, BITS, FLOATS, GIANT, INTEGERS, MANY, NUMBERS};
use super::entry::{Entry, entry};
use super::{Form, form, sized};
use crate::suite::values::{Fill, SPECIALS};

const POSITIVE: Fill = Fill::Between(0.01, 8.0);
/// Its rows can be vectorized, so a view's odd offset is what must stop that.
const MAIN: &[usize] = &[3, 5, 16];

pub fn entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut add = |ops: &'static str, dtypes, forms: Vec<Form>| {
        entries.extend(ops.split(' ').map(|op| entry(op, dtypes, forms.clone())));
    };
    let ordinary = unary(Fill::Ordinary);
    add(
        "neg abs sign floor ceil round trunc relu",
        NUMBERS,
        ordinary.clone(),
    );
    add(
        "reciprocal exp expm1 tanh erf sigmoid silu softplus",
        FLOATS,
        ordinary.clone(),
    );
    add("sqrt rsqrt log", FLOATS, unary(POSITIVE));
    add("log1p", FLOATS, unary(Fill::Between(-0.99, 4.0)));
    let angles = form(Floats, "long-angles", &[&[1000]]).fill(0, Fill::Between(-6e4, 6e4));
    add("sin cos", FLOATS, [ordinary.clone(), vec![angles]].concat());
    add(
        "isnan isinf",
        ALL,
        unary(Fill::Sprinkled(
            &[f64::NAN, f64::INFINITY, f64::NEG_INFINITY],
            2,
        )),
    );
    add("logical_not", ALL, unary(Fill::Ties));
    add("bitwise_not", BITS, ordinary.clone());
    let tanh = ordinary
        .iter()
        .filter(|form| matches!(form.scope, Floats | Dtypes));
    let tanh = tanh.map(|f| {
        f.variant(f.scope, format!("tanh-{}", f.label))
            .set("approximate", "tanh")
    });
    add(
        "gelu",
        FLOATS,
        ordinary.iter().cloned().chain(tanh).collect(),
    );
    let sloped = |(label, slope)| form(Floats, label, &[&[67]]).set("negative_slope", slope);
    let slopes = [("steep", 2.5), ("falling", -0.3)].map(sloped);
    add("leaky_relu", FLOATS, [&ordinary[..], &slopes].concat());
    add("clamp", NUMBERS, clamp());
    add("cast", ALL, cast());

    let ordinary = binary(Fill::Ordinary, Fill::Ordinary);
    let structure = [
        form(Layouts, "odd", &[&[5, 3, 7], &[5, 3, 7]]),
        form(
            Layouts,
            "rank-8",
            &[&[2, 1, 3, 1, 2, 2, 1, 3], &[1, 2, 3, 2, 1, 2, 2, 3]],
        ),
        form(Once, "giant", &[&[GIANT, 1], &[GIANT]]),
    ];
    add("add", NUMBERS, [&ordinary[..], &structure].concat());
    add(
        "sub mul div floor_divide remainder fmod",
        NUMBERS,
        ordinary.clone(),
    );
    let whole_exponent = form(Dtypes, "whole-exponent", &[&[60, 1], &[8]])
        .fill(1, Fill::Cycle(&[0.0, 1.0, 2.0, 3.0, 4.0, 7.0, -1.0, -2.0]));
    add(
        "pow",
        NUMBERS,
        [
            binary(POSITIVE, Fill::Between(-3.0, 5.0)),
            vec![whole_exponent],
        ]
        .concat(),
    );
    let either_nan = form(Floats, "either-nan", &[&[67], &[67]])
        .fill_all(Fill::Sprinkled(super::constants::EITHER_NAN, 3));
    add(
        "maximum minimum",
        ALL,
        [&ordinary[..], &[either_nan]].concat(),
    );
    add("eq ne lt le gt ge", ALL, binary(Fill::Ties, Fill::Ties));
    add(
        "logical_and logical_or logical_xor",
        ALL,
        binary(Fill::Ties, Fill::Ties),
    );
    add("bitwise_and bitwise_or bitwise_xor", BITS, ordinary);
    add(
        "bitwise_left_shift bitwise_right_shift",
        INTEGERS,
        binary(Fill::Huge, Fill::below(8)),
    );
    add("where", ALL, select());
    use BinaryOp::*;
    for op in [
        Add, Sub, Mul, Div, Fmod, Pow, Maximum, Minimum, And, Or, Xor, ShiftLeft, ShiftRight,
    ] {
        let of_op = entries.iter_mut().filter(|entry| entry.op == op.name());
        of_op.for_each(|entry| entry.forms.extend(with_scalar(op)));
    }
    entries
}

/// Operands of one shape, at each size where a kernel's loop or dispatch changes.
fn sizes(operands: usize) -> Vec<Form> {
    let sizes: [(_, &[usize]); 8] = [
        (Grid, MAIN),
        (Once, &[]),
        (Once, &[3, 0]),
        (Widths, &[1]),
        (Widths, &[63]),
        (Once, &[256]),
        (Widths, &[1025]),
        (Once, &[MANY]),
    ];
    sizes
        .map(|(scope, shape)| form(scope, sized(shape), &vec![shape; operands]))
        .into()
}

fn unary(domain: Fill) -> Vec<Form> {
    let values = |scope, label, length, fill| form(scope, label, &[&[length]]).fill(0, fill);
    let mut forms: Vec<_> = sizes(1)
        .into_iter()
        .map(|form| form.fill(0, domain))
        .collect();
    forms.extend([
        // Twice, so that each special value meets both a vector loop and its tail.
        values(Dtypes, "special", 2 * SPECIALS + 1, Fill::Special),
        values(Dtypes, "wide", 1000, Fill::Wide),
        values(Floats, "near-zero", 1000, Fill::Between(-0.01, 0.01)),
        values(Floats, "to-overflow", 1000, Fill::Between(-110.0, 110.0)),
        values(Floats, "ties", 64, Fill::Ties),
    ]);
    forms
}

fn binary(left: Fill, right: Fill) -> Vec<Form> {
    let mut forms = sizes(2);
    forms.extend([
        form(Widths, "row", &[&[3, 5, 17], &[17]]),
        form(Widths, "column-by-row", &[&[7, 1], &[2, 1, 33]]),
        form(Once, "scalar-right", &[&[67], &[]]),
        form(Once, "scalar-left", &[&[], &[67]]),
        form(Once, "empty-by-one", &[&[0, 3], &[1, 3]]),
    ]);
    forms = forms
        .into_iter()
        .map(|form| form.fill(0, left).fill(1, right))
        .collect();
    forms.extend([
        form(Dtypes, "special", &[&[SPECIALS, 1], &[SPECIALS]]).fill_all(Fill::Special),
        form(Dtypes, "wide", &[&[500], &[500]]).fill_all(Fill::Wide),
    ]);
    forms
}

/// A number in place of either operand, which is an op of its own.
fn with_scalar(op: BinaryOp) -> Vec<Form> {
    let call = |scope, label: &str, shape, value: Scalar, reversed| {
        let label = format!("{label}-{}", if reversed { "left" } else { "right" });
        form(scope, label, &[shape]).applying(ElementwiseOp::WithScalar {
            op,
            value,
            reversed,
        })
    };
    let mut forms = vec![call(
        if op == BinaryOp::Mul { Layouts } else { Widths },
        "number",
        MAIN,
        3.into(),
        false,
    )];
    for reversed in [false, true] {
        forms.extend([
            call(Integers, "number-special", &[SPECIALS], 3.into(), reversed)
                .fill(0, Fill::Special),
            call(Floats, "fraction", &[67], 0.7.into(), reversed),
            call(Floats, "number-special", &[SPECIALS], 2.into(), reversed).fill(0, Fill::Special),
        ]);
    }
    forms.push(call(Floats, "half-special", &[SPECIALS], 0.5.into(), false).fill(0, Fill::Special));
    forms
}

fn clamp() -> Vec<Form> {
    let mut forms: Vec<_> = unary(Fill::Ordinary)
        .into_iter()
        .map(|f| f.set("min", 1).set("max", 3))
        .collect();
    let special = |scope, label| form(scope, label, &[&[SPECIALS]]).fill(0, Fill::Special);
    forms.extend([
        special(Dtypes, "min-only").set("min", 2),
        special(Dtypes, "max-only").set("max", 2),
        special(Floats, "fractions")
            .set("min", -0.3)
            .set("max", 2.7),
        special(Once, "min-above-max").set("min", 3).set("max", 1),
        special(Only(DType::I64), "wide-limit").set("max", (1i64 << 53) + 1),
    ]);
    forms
}

fn cast() -> Vec<Form> {
    // Halfway between neighbours in f16 and bf16, a little to either side, and at f16's end.
    const HALFWAY: &[f64] = &[
        2049.0,
        2051.0,
        2049.25,
        2050.75,
        -2049.0,
        257.0,
        259.0,
        257.25,
        258.75,
        -259.0,
        65519.0,
        65520.0,
        2.9802322387695312e-8,
        8.940696716308594e-8,
        255.9,
        256.0,
        -0.9,
        2147483648.0,
        4294967296.0,
    ];
    let mut forms: Vec<_> = sizes(1)
        .into_iter()
        .map(|form| form.set("dtype", "i32"))
        .collect();
    for to in ALL {
        let values = |scope, label, length, fill| {
            form(scope, format!("to-{to}-{label}"), &[&[length]])
                .fill(0, fill)
                .set("dtype", to.to_string())
        };
        forms.extend([
            values(Dtypes, "ordinary", 67, Fill::Between(-300.0, 300.0)),
            values(Dtypes, "special", SPECIALS, Fill::Special),
            values(Integers, "wide", 200, Fill::Wide),
            values(Floats, "halfway", HALFWAY.len(), Fill::Cycle(HALFWAY)),
            values(
                Floats,
                "either-nan",
                37,
                Fill::Sprinkled(super::constants::EITHER_NAN, 2),
            ),
            values(Dtypes, "boundaries", 3 * 508, Fill::Boundaries(*to)),
        ]);
        if to.accumulator() == DType::F32 {
            let every = |from| values(Only(from), "every-value", 1 << 16, Fill::Every);
            forms.extend([DType::F16, DType::BF16].map(every));
        }
    }
    forms
}

fn select() -> Vec<Form> {
    let mut forms = sizes(3);
    forms.extend([
        form(Widths, "three-shapes", &[&[4, 1, 1], &[5, 1], &[7]]),
        form(Once, "scalar-branches", &[&[67], &[], &[]]),
        form(
            Dtypes,
            "special",
            &[&[4, SPECIALS, 1], &[SPECIALS, 1], &[SPECIALS]],
        )
        .fill_all(Fill::Special),
    ]);
    forms
        .into_iter()
        .map(|form| form.typed(0, DType::Bool))
        .collect()
}
