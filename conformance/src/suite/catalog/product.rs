//! Matrix products.

use tensorjack::DType::{BF16, F16, F32};
use tensorjack::op::{Precision, Primitive};

use super::Scope::{self, Dtypes, Floats, Grid, Layouts, Once, Only, Widths};
use super::constants::{MANY, NUMBERS};
use super::entry::{Entry, entry};
use super::{form, sized};
use crate::suite::values::Fill;

/// Rows, inner length and columns, on either side of the usual tile and vector widths.
const SIZES: [(Scope, [usize; 3]); 15] = [
    (Once, [1, 1, 1]),
    (Layouts, [1, 67, 33]),
    (Widths, [1, 1024, 129]),
    (Layouts, [33, 67, 1]),
    (Widths, [3, 257, 31]),
    (Widths, [17, 1, 19]),
    (Layouts, [64, 64, 64]),
    (Layouts, [65, 33, 47]),
    (Floats, [128, 96, 128]),
    (Once, [131, 521, 67]),
    (Once, [MANY, 2, 3]),
    (Once, [2, 3, MANY]),
    (Dtypes, [3, 0, 5]),
    (Once, [0, 3, 5]),
    (Once, [3, 5, 0]),
];

pub fn entries() -> Vec<Entry> {
    let one_sign = Fill::Between(0.5, 1.5);
    let mut matmul = vec![form(Grid, "batched", &[&[3, 5, 16], &[3, 16, 7]])];
    matmul.extend(
        SIZES.map(|(scope, [m, k, n])| form(scope, sized(&[m, k, n]), &[&[m, k], &[k, n]])),
    );
    // Large and lopsided, for backends that pick a tile to suit the sides.
    for [m, k, n] in [
        [13, 203, 811],
        [811, 203, 13],
        [59, 37, 1013],
        [1013, 37, 59],
        [250, 40, 251],
    ] {
        matmul.push(form(Only(F32), sized(&[m, k, n]), &[&[m, k], &[k, n]]));
    }
    matmul.extend(form(Once, "", &[&[40, 19], &[19, 9]]).unusual(19));
    matmul.extend([
        form(Layouts, "broadcast-batches", &[&[2, 1, 5, 9], &[3, 9, 4]]),
        form(Layouts, "shared-right", &[&[2, 3, 5, 9], &[9, 4]]),
        form(Widths, "vector-matrix", &[&[37], &[2, 37, 5]]),
        form(Widths, "few-rows", &[&[2, 3, 517], &[2, 517, 36]]),
        form(Widths, "matrix-vector", &[&[2, 5, 37], &[37]]),
        form(Widths, "dot", &[&[1031], &[1031]]),
        form(Once, "many-batches", &[&[MANY, 1, 2], &[MANY, 2, 2]]),
        form(Floats, "long-inner", &[&[2, 5000], &[5000, 3]]).fill_all(one_sign),
        form(Only(F32), "tf32-allowed", &[&[65, 64], &[64, 48]]).applying(Primitive::Matmul {
            precision: Precision::Tf32,
        }),
        form(
            Only(F32),
            "tf32-allowed-ragged",
            &[&[2, 35, 21], &[2, 21, 19]],
        )
        .applying(Primitive::Matmul {
            precision: Precision::Tf32,
        }),
        // Half types have kernels of their own on tensor cores.
        form(Layouts, "broadcast-tiles", &[&[2, 1, 24, 40], &[3, 40, 16]]),
        form(Widths, "shared-right-tiles", &[&[13, 3, 41], &[41, 23]]),
        form(Floats, "long-inner-tiles", &[&[17, 1100], &[1100, 24]]),
        form(Only(BF16), "large-tiles", &[&[250, 40], &[40, 251]]),
        form(Floats, "zero-times-infinity", &[&[9, 5], &[5, 9]])
            .fill(0, Fill::Ties)
            .fill(1, Fill::Sprinkled(super::constants::INFINITIES, 5)),
    ]);

    let mut linear = vec![form(Grid, "bias", &[&[3, 5, 16], &[7, 16], &[7]])];
    linear.extend(
        SIZES.map(|(scope, [m, k, n])| form(scope, sized(&[m, k, n]), &[&[m, k], &[n, k]])),
    );
    linear.extend(form(Once, "", &[&[40, 19], &[9, 19], &[9]]).unusual(19));
    linear.extend([
        form(Floats, "vector", &[&[37], &[67, 37], &[67]]),
        form(Floats, "tiles-bias", &[&[35, 40], &[67, 40], &[67]]),
        form(Layouts, "some-rows", &[&[29, 70], &[131, 70], &[131]]),
        form(Once, "some-long-rows", &[&[47, 1100], &[190, 1100]]),
        form(Once, "bias-alone", &[&[3, 0], &[5, 0], &[5]]),
        form(Floats, "long-inner", &[&[2, 5000], &[3, 5000]]).fill_all(one_sign),
    ]);
    for weight in [F16, BF16] {
        for [m, k, n] in [[1, 67, 33], [1, 576, 192], [5, 64, 17], [37, 97, 67]] {
            let label = format!("{weight}-weight-{}", sized(&[m, k, n]));
            linear.push(form(Only(F32), label, &[&[m, k], &[n, k], &[n]]).typed(1, weight));
        }
    }
    vec![
        entry("matmul", NUMBERS, matmul),
        entry("linear", NUMBERS, linear),
    ]
}
