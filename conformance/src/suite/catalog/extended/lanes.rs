//! Ops along dims: norms, running products, searches and rearrangements.

use tensorjack::DType::{Bool, I32, I64, U32};

use crate::suite::catalog::Scope::{Dtypes, Floats, Grid, Once, Widths};
use crate::suite::catalog::constants::{MANY, NAN, NUMBERS};
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{ALL, FLOATS, Form, form};
use crate::suite::values::Fill;

const MAIN: &[usize] = &[3, 5, 4];
const NEAR_ONE: Fill = Fill::Between(0.9, 1.1);

pub fn entries() -> Vec<Entry> {
    let mut entries = reductions();
    entries.extend(indexing());
    entries.extend(rearrangements());
    entries
}

fn reductions() -> Vec<Entry> {
    let main = form(Grid, "middle", &[MAIN]).set("dims", [1]);
    let std = [
        main.clone(),
        form(Floats, "offset-mean", &[&[3, 900]])
            .set("dims", [-1])
            .fill(0, Fill::Between(99.0, 101.0)),
        main.variant(Floats, "constant")
            .fill(0, Fill::Cycle(&[2.5])),
        main.variant(Once, "uncorrected")
            .set("correction", 0)
            .set("keepdim", true),
    ];
    let orders = [0.0, 1.0, 3.0, 0.5, -1.0]
        .map(|ord| main.variant(Floats, format!("order-{ord}")).set("ord", ord));
    let limits = ["Infinity", "-Infinity"].map(|ord| main.variant(Floats, ord).set("ord", ord));
    let zeros = [2, 3, -2].map(|ord| {
        main.variant(Once, format!("zeros-{ord}"))
            .set("ord", ord)
            .fill(0, Fill::Ties)
    });
    let norm = [
        &[main.clone(), form(Floats, "all", &[&[70, 71]])][..],
        &orders,
        &limits,
        &zeros,
        &main.non_finite(9),
    ];
    let cumprod = [
        form(Grid, "middle", &[MAIN]).set("dim", 1),
        form(Floats, "long", &[&[2, 1025]])
            .set("dim", -1)
            .fill(0, NEAR_ONE),
        form(Dtypes, "zeros", &[&[9, 7]])
            .set("dim", 0)
            .fill(0, Fill::Ties),
        form(Once, "empty", &[&[3, 0]]).set("dim", 1),
    ];
    vec![
        entry("std", FLOATS, std),
        entry("vector_norm", FLOATS, norm.concat()),
        entry("cumprod", NUMBERS, cumprod),
    ]
}

fn indexing() -> Vec<Entry> {
    let scatter = |scope, label: &str, from: &[usize], source: &[usize], reduce: &str| {
        form(scope, label, &[from, source, source])
            .set("dim", 1)
            .set("reduce", reduce)
            .typed(1, U32)
            .fill(1, Fill::below(from[1]))
    };
    let mut reduced = Vec::new();
    for reduce in ["amax", "amin", "prod"] {
        let main = scatter(Grid, reduce, MAIN, &[3, 6, 3], reduce);
        let label = |detail| format!("{reduce}-{detail}");
        reduced.extend([
            main.clone(),
            scatter(Once, &label("crowded"), &[2, 3], &[2, 700], reduce).fill(2, NEAR_ONE),
            main.variant(Floats, label("nan"))
                .fill(2, Fill::Sprinkled(NAN, 9)),
            main.variant(Once, label("index-past-end"))
                .fill(1, Fill::Cycle(&[0.0, 5.0]))
                .refused(),
        ]);
    }
    let search = |scope, label, sorted: &[usize], values: &[usize]| {
        let len = sorted[sorted.len() - 1];
        let values = form(scope, label, &[sorted, values])
            .fill(1, Fill::Between(-1.0, (len / 2 + 4) as f64));
        values.fill(0, Fill::Ascending(len.max(1)))
    };
    let rows = search(Grid, "rows", &[3, 11], &[3, 9]);
    let ties = rows
        .variant(Dtypes, "ties")
        .fill(1, Fill::Cycle(&[0.0, 1.0, 2.0, 4.0, 5.0, 7.0, 9.0]));
    let searches = [
        rows.clone(),
        ties.variant(Dtypes, "ties-right").set("right", true),
        ties,
        rows.variant(Floats, "nan").fill(1, Fill::Sprinkled(NAN, 4)),
        search(Once, "long", &[MANY], &[5, 67]),
        search(Once, "power-of-two", &[16], &[67]),
        search(Once, "empty", &[0], &[5]),
    ];
    let classes = form(Grid, "3x5", &[&[3, 5]])
        .fill(0, Fill::below(7))
        .set("num_classes", 7)
        .set("dtype", "f32");
    let one_hot = [
        classes.clone(),
        classes.variant(Once, "bool").set("dtype", "bool"),
        classes
            .variant(Once, "index-past-end")
            .fill(0, Fill::Cycle(&[0.0, 7.0]))
            .refused(),
    ];
    let sparse = |scope, label, shape: &[usize]| form(scope, label, &[shape]).fill(0, Fill::Ties);
    let nonzero = [
        sparse(Grid, "3x5x4", MAIN),
        sparse(Once, "many", &[3, MANY]),
        sparse(Once, "rank-0", &[]),
        sparse(Once, "empty", &[3, 0]),
        form(Once, "none", &[MAIN]).fill(0, Fill::Cycle(&[0.0])),
        form(Dtypes, "special", &[MAIN]).fill(0, Fill::Special),
    ];
    let select = |scope, label, shapes: &[&[usize]]| form(scope, label, shapes).typed(1, Bool);
    let selected = [
        select(Grid, "3x5x4", &[MAIN, MAIN]),
        select(Once, "broadcast", &[&[5, 1], &[3, 1, 4]]),
        select(Once, "none", &[MAIN, MAIN]).fill(1, Fill::Cycle(&[0.0])),
    ];
    vec![
        entry("scatter_reduce", NUMBERS, reduced),
        entry("searchsorted", NUMBERS, searches),
        entry("one_hot", &[U32, I32, I64], one_hot),
        entry("nonzero", ALL, nonzero),
        entry("masked_select", ALL, selected),
    ]
}

fn rearrangements() -> Vec<Entry> {
    let main = |label| form(Grid, label, &[MAIN]);
    let roll = [
        main("two-dims").set("shifts", [-7, 1]).set("dims", [1, 0]),
        form(Once, "flat", &[MAIN]).set("shifts", [13]),
        form(Once, "empty", &[&[3, 0]])
            .set("shifts", [2])
            .set("dims", [1]),
    ];
    let diagonals = main("above").set("offset", 1).set("dim1", 2).set("dim2", 1);
    let offsets =
        [-2, 4, 9, -9].map(|offset| diagonals.variant(Once, offset).set("offset", offset));
    let repeated = main("middle").set("repeats", 3).set("dim", 1);
    let never = repeated.variant(Once, "never").set("repeats", 0);
    let shuffle = |scope, shape: &[usize], factor: usize| {
        form(scope, factor, &[shape]).set("upscale_factor", factor)
    };
    let padded = |mode: &str| -> Form {
        let pads = serde_json::json!([[0, 2], [4, 0], [1, 3]]);
        form(Widths, mode, &[MAIN])
            .set("pads", pads)
            .set("mode", mode)
    };
    vec![
        entry("roll", ALL, roll),
        entry("diagonal", ALL, [diagonals].into_iter().chain(offsets)),
        entry("repeat_interleave", ALL, [repeated, never]),
        entry(
            "pixel_shuffle",
            ALL,
            [
                shuffle(Grid, &[2, 8, 3, 2], 2),
                shuffle(Once, &[18, 2, 5], 3),
            ],
        ),
        entry("pad", ALL, ["reflect", "replicate", "circular"].map(padded)),
    ]
}
