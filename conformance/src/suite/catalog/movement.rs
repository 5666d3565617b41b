//! Creation, views and copies.

use serde_json::json;
use tensorjack::DType::{F32, I32, I64, U32};

use super::Scope::{Dtypes, Floats, Grid, Integers, Layouts, Once, Only, Widths};
use super::constants::{ALL, FLOATS, GIANT, MANY, NUMBERS};
use super::entry::{Entry, entry};
use super::{Form, form, sized};
use crate::suite::values::{Fill, SPECIALS};

const MAIN: &[usize] = &[3, 5, 7];

pub fn entries() -> Vec<Entry> {
    let mut entries = creation();
    entries.extend(views());
    entries.extend(copies());
    entries
}

fn creation() -> Vec<Entry> {
    let shaped = |scope, shape: &[usize]| form(scope, sized(shape), &[]).set("shape", shape);
    let sizes = [
        shaped(Grid, MAIN),
        shaped(Once, &[]),
        shaped(Once, &[0, 3]),
        shaped(Widths, &[1]),
        shaped(Widths, &[1025]),
        shaped(Once, &[MANY]),
    ];
    let value = |scope, label| sizes[0].variant(scope, label);
    let full = [
        value(Dtypes, "zero").set("value", 0),
        value(Floats, "fraction").set("value", -0.1),
        value(Floats, "nan").set("value", "NaN"),
        value(Floats, "infinite").set("value", "-Infinity"),
        value(Only(I32), "least").set("value", i32::MIN),
        value(Only(U32), "greatest").set("value", u32::MAX),
        value(Only(I64), "wide").set("value", -(1i64 << 53) - 1),
    ];
    let range = |scope, label, [start, end, step]: [i64; 3]| {
        form(scope, label, &[])
            .set("start", start)
            .set("end", end)
            .set("step", step)
    };
    let arange = [
        range(Grid, "stepped", [2, 203, 3]),
        range(Dtypes, "descending", [100, 3, -7]),
        range(Once, "empty", [5, 5, 1]),
        range(Floats, "long", [0, 5000, 1]),
        form(Floats, "fractions", &[])
            .set("start", -1.5)
            .set("end", 400.05)
            .set("step", 0.1),
        range(Only(I32), "past-f32", [2_000_000_001, 2_000_000_100, 1]),
        range(Only(I64), "wide", [(1 << 53) + 1, 1 << 58, (1 << 52) + 1]),
        range(Only(I32), "giant", [0, (GIANT * GIANT) as i64, 1]),
    ];
    let eye = [(Grid, 5), (Once, 0), (Once, 1), (Widths, 300)]
        .map(|(scope, n)| form(scope, n, &[]).set("n", n));
    let mut random = sizes.clone().map(|form| form.set("seed", 7)).to_vec();
    random.push(value(Once, "wide-seed").set("seed", 0x9e37_79b9_7f4a_7c15u64));
    vec![
        entry(
            "full",
            ALL,
            sizes
                .clone()
                .map(|form| form.set("value", 1))
                .into_iter()
                .chain(full),
        ),
        entry("arange", NUMBERS, arange),
        entry("eye", ALL, eye),
        entry("rand", FLOATS, random.clone()),
        entry("randn", FLOATS, random),
    ]
}

fn main() -> Form {
    form(Grid, sized(MAIN), &[MAIN])
}

fn on(scope: super::Scope, label: &str, shape: &[usize]) -> Form {
    form(scope, label, &[shape])
}

fn views() -> Vec<Entry> {
    let narrow = |form: Form, [dim, start, length]: [i64; 3]| {
        form.set("dim", dim)
            .set("start", start)
            .set("length", length)
    };
    vec![
        entry(
            "reshape",
            ALL,
            [
                main().set("shape", [15, -1]),
                on(Layouts, "split", &[6, 10]).set("shape", [2, 3, 5, 2]),
                on(Once, "to-rank-0", &[1, 1]).set("shape", json!([])),
                on(Once, "empty", &[0, 6]).set("shape", [2, 0, 3]),
            ],
        ),
        entry(
            "permute",
            ALL,
            [
                main().set("dims", [2, 0, 1]),
                on(Widths, "odd-extents", &[27, 31, 33]).set("dims", [1, -1, 0]),
                on(Once, "rank-8", &[2, 3, 2, 2, 3, 2, 2, 3]).set("dims", [7, 5, 3, 1, 6, 4, 2, 0]),
            ],
        ),
        entry("transpose", ALL, [main().set("dim0", 0).set("dim1", -1)]),
        entry(
            "squeeze",
            ALL,
            [on(Grid, "3x1x7", &[3, 1, 7]).set("dim", 1)],
        ),
        entry(
            "unsqueeze",
            ALL,
            [main().set("dim", 1), on(Once, "rank-0", &[]).set("dim", -1)],
        ),
        entry(
            "expand",
            ALL,
            [
                on(Grid, "3x1x7", &[3, 1, 7]).set("shape", [2, 3, 5, 7]),
                on(Widths, "rank-0", &[]).set("shape", [67]),
                on(Once, "to-empty", &[1, 3]).set("shape", [0, 3]),
            ],
        ),
        entry(
            "narrow",
            ALL,
            [
                narrow(main(), [1, 1, 3]),
                narrow(on(Dtypes, "tail", &[67]), [0, 61, 6]),
                narrow(on(Once, "empty-at-end", &[3, 5]), [0, 3, 0]),
            ],
        ),
        entry(
            "slice",
            ALL,
            [
                main().set("dim", -1).set("start", 1).set("step", 2),
                on(Widths, "from-end", &[67, 3])
                    .set("dim", 0)
                    .set("start", -40)
                    .set("end", 99)
                    .set("step", 7),
                on(Once, "empty", &[5])
                    .set("dim", 0)
                    .set("start", 4)
                    .set("end", 2),
            ],
        ),
        entry(
            "unfold",
            ALL,
            [main().set("dim", -1).set("size", 3).set("step", 2)],
        ),
        entry("detach", ALL, [main()]),
    ]
}

fn copies() -> Vec<Entry> {
    let special = on(Dtypes, "special", &[SPECIALS, 3]).fill(0, Fill::Special);
    let joined =
        |scope, label, dim: i64, shapes: &[&[usize]]| form(scope, label, shapes).set("dim", dim);
    let triangle = [
        main().set("diagonal", 0),
        special.clone().set("diagonal", -7),
        on(Widths, "above", &[33, 67]).set("diagonal", 2),
        on(Once, "far-above", &[3, 4]).set("diagonal", 9),
        on(Once, "far-below", &[3, 4]).set("diagonal", -9),
        on(Once, "empty", &[0, 4]).set("diagonal", 0),
    ];
    let write = |scope, label, dim: i64, start: i64, shapes: &[&[usize]]| {
        joined(scope, label, dim, shapes).set("start", start)
    };
    vec![
        entry(
            "contiguous",
            ALL,
            [
                main(),
                on(Layouts, "tiles", &[2, 65, 129]),
                on(Layouts, "many-rows", &[MANY, 2]),
                on(Once, "rank-0", &[]),
                on(Once, "empty", &[3, 0]),
            ],
        ),
        entry(
            "to_device",
            ALL,
            [main(), special.clone(), on(Once, "empty", &[0])],
        ),
        entry("bitcast", NUMBERS, bitcast()),
        entry(
            "flip",
            ALL,
            [
                main().set("dims", [0, -1]),
                special.clone().set("dims", [0]),
                on(Widths, "1025", &[1025]).set("dims", [0]),
                on(Once, "empty", &[0, 3]).set("dims", [0, 1]),
            ],
        ),
        entry(
            "repeat",
            ALL,
            [
                main().set("repeats", [2, 1, 3]),
                on(Widths, "new-dim", &[5]).set("repeats", [3, 7]),
                on(Once, "never", &[2, 3]).set("repeats", [0, 2]),
                on(Once, "giant", &[GIANT]).set("repeats", [GIANT]),
            ],
        ),
        entry(
            "cat",
            ALL,
            [
                joined(Grid, "middle", 1, &[MAIN, &[3, 2, 7], &[3, 1, 7]]),
                joined(Dtypes, "odd-joins", -1, &[&[3, 1], &[3, 33], &[3, 5]])
                    .fill_all(Fill::Special),
                joined(Widths, "first", 0, &[&[67, 3], &[257, 3]]),
                joined(Once, "empty-part", 0, &[&[0, 3], &[2, 3], &[0, 3]]),
                joined(Once, "one-part", 0, &[&[5]]),
                joined(Once, "forty-parts", 1, &[&[2usize, 3] as &[usize]; 40]),
            ],
        ),
        entry(
            "stack",
            ALL,
            [
                joined(Grid, "middle", 1, &[MAIN, MAIN]),
                joined(Widths, "last", -1, &[&[33], &[33], &[33]]),
                joined(Once, "rank-0", 0, &[&[], &[]]),
            ],
        ),
        entry(
            "pad",
            ALL,
            [
                main()
                    .set("pads", json!([[0, 1], [2, 0], [1, 3]]))
                    .set("value", 1),
                special.clone().set("pads", json!([[1, 1], [0, 2]])),
                on(Widths, "crop", &[6, 67]).set("pads", json!([[-1, 2], [3, -4]])),
                on(Floats, "infinite", &[5])
                    .set("pads", json!([[2, 1]]))
                    .set("value", "-Infinity"),
                on(Once, "empty", &[0, 2])
                    .set("pads", json!([[1, 1], [0, 0]]))
                    .set("value", 3),
            ],
        ),
        entry("tril", ALL, triangle.clone()),
        entry("triu", ALL, triangle),
        entry(
            "slice_scatter",
            ALL,
            [
                write(Grid, "middle", 1, 2, &[MAIN, &[3, 2, 7]]),
                write(Dtypes, "odd-edges", -1, 1, &[&[5, 67], &[5, 33]]).fill_all(Fill::Special),
                write(Widths, "one-element", 0, 5, &[&[9], &[1]]),
                write(Once, "whole", 0, 0, &[&[4, 3], &[4, 3]]),
                write(Once, "empty", 0, 4, &[&[4, 3], &[0, 3]]),
                write(Only(F32), "many-rows", 1, 1, &[&[MANY, 3], &[MANY, 1]]),
            ],
        ),
    ]
}

fn bitcast() -> Vec<Form> {
    let mut forms = vec![on(Grid, "3x5x8", &[3, 5, 8]).set("dtype", "u32")];
    for &to in NUMBERS {
        let bits = |scope, label| {
            on(scope, &format!("{label}-{to}"), &[3, 3 * to.size()]).set("dtype", to.to_string())
        };
        forms.extend([
            bits(Integers, "bits-to").fill(0, Fill::Huge),
            bits(Floats, "to"),
        ]);
    }
    forms
}
