//! Einstein's notation, square matrices, Fourier transforms, and attention with dropout.

use crate::suite::catalog::Scope::{DistinctRows, Floats, Grid, Once};
use crate::suite::catalog::constants::NUMBERS;
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{FLOATS, Form, form, sized};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    let einsum = |scope, label, equation: &str, shapes: &[&[usize]]| {
        form(scope, label, shapes).set("equation", equation)
    };
    let sums = [
        einsum(Grid, "heads", "bhqd,hkd->bqk", &[&[2, 3, 4, 5], &[3, 2, 5]]),
        einsum(Once, "implicit", "...ja,Kj", &[&[2, 3, 4, 5], &[6, 4]]),
        einsum(Once, "diagonal", "ibi->bi", &[&[4, 3, 4]]),
        einsum(Once, "trace", "ii", &[&[5, 5]]),
        einsum(Once, "outer", "i,j->ji", &[&[4], &[5]]),
        einsum(
            Once,
            "three",
            "bi,oij,bj->bo",
            &[&[2, 3], &[4, 3, 5], &[2, 5]],
        ),
        einsum(Once, "broadcast", "...i,...i->...", &[&[3, 1, 4], &[5, 4]]),
        einsum(Once, "empty", "ij,jk", &[&[3, 0], &[0, 2]]),
    ];
    // A shift makes every pivot need a swap.
    let square = |scope, shapes: &[&[usize]], shift| {
        let label = shapes
            .iter()
            .map(|it| sized(it))
            .collect::<Vec<_>>()
            .join("-");
        form(scope, label, shapes).fill(0, Fill::Dominant(shapes[0][shapes[0].len() - 1], shift))
    };
    let matrices = |shift| -> Vec<Form> {
        let shapes: [(_, &[usize]); 4] = [
            (DistinctRows, &[2, 4, 4]),
            (Grid, &[3, 1, 1]),
            (Once, &[17, 17]),
            (Once, &[0, 3, 3]),
        ];
        shapes
            .map(|(scope, shape)| square(scope, &[shape], shift))
            .into()
    };
    let singular = |shapes: &[&[usize]]| {
        form(Once, "singular", shapes).fill(0, Fill::Cycle(&[1.0, 2.0, 2.0, 4.0]))
    };
    let and = |mut forms: Vec<Form>, last| {
        forms.push(last);
        forms
    };
    let solve = [
        square(DistinctRows, &[&[2, 4, 4], &[2, 4, 3]], 1),
        square(Grid, &[&[3, 1, 1], &[3, 1, 2]], 0),
        square(Once, &[&[17, 17], &[17]], 5),
        square(Once, &[&[2, 3, 3], &[2, 3]], 1),
        square(Once, &[&[2, 1, 3, 3], &[4, 3, 2]], 2),
        singular(&[&[2, 2], &[2]]).refused(),
    ];
    let indefinite =
        form(Once, "indefinite", &[&[2, 2]]).fill(0, Fill::Cycle(&[1.0, 2.0, 2.0, 1.0]));
    // Lengths of one product, of several, and with a large prime factor.
    let transforms = |shape: &[usize]| {
        let of_length = |n: usize| form(Once, n, &[shape]).set("n", n);
        [form(Grid, "whole", &[shape])]
            .into_iter()
            .chain([1, 2, 7, 32, 37, 400, 1024, 2 * 3 * 67].map(of_length))
            .collect()
    };
    let long = |shape: &[usize]| form(Floats, "long", &[shape]);
    let dropped = form(
        Floats,
        "dropout",
        &[&[2, 4, 5, 8], &[2, 2, 7, 8], &[2, 2, 7, 3]],
    )
    .set("dropout", 0.3)
    .set("seed", 5);
    vec![
        entry("einsum", NUMBERS, sums),
        entry("cholesky", FLOATS, and(matrices(0), indefinite.refused())),
        entry(
            "inv",
            FLOATS,
            and(matrices(1), singular(&[&[2, 2]]).refused()),
        ),
        entry("det", FLOATS, and(matrices(1), singular(&[&[2, 2]]))),
        entry("solve", FLOATS, solve),
        entry(
            "rfft",
            FLOATS,
            and(transforms(&[2, 3, 12]), long(&[1, 1110])),
        ),
        entry(
            "irfft",
            FLOATS,
            and(transforms(&[2, 3, 7, 2]), long(&[556, 2])),
        ),
        entry(
            "attention",
            FLOATS,
            [
                dropped.variant(Once, "causal-dropout").set("causal", true),
                dropped,
            ],
        ),
    ]
}
