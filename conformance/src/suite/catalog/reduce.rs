//! Reductions, scans and sorts.

use serde_json::json;
use tensorjack::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U8, U32};

use super::Scope::{self, Dtypes, Floats, Grid, Integers, Layouts, Once, Only, Widths};
use super::constants::{ALL, FLOATS, MANY, NUMBERS};
use super::entry::{Entry, entry};
use super::{Form, form, sized};
use crate::suite::values::{Fill, SPECIALS};

/// Enough lanes that a sprinkled value lands first in some, last in some, and misses others.
const LANES: &[usize] = &[150, 37];

/// Every dtype, with the usual one for `any` and `all` first.
const TRUTH: &[DType] = &[Bool, F32, F16, BF16, F64, I32, U32, I64, U8];

/// The lengths and placings of a lane at which kernels change their method.
pub fn lanes() -> Vec<Form> {
    let lanes: [(Scope, &[usize], i64); 15] = [
        (Grid, &[3, 5, 16], -1),
        (Layouts, &[3, 37, 5], 1),
        (Widths, &[67, 33], 0),
        (Widths, &[5, 1], 1),
        (Once, &[1], 0),
        (Widths, &[3, 63], 1),
        (Once, &[3, 256], 1),
        (Widths, &[2, 257], 1),
        (Once, &[2, 1025], 1),
        (Once, &[1031, 3], 0),
        (Widths, &[2, 523, 36], 1),
        (Widths, &[MANY], 0),
        (Once, &[MANY, 3], 1),
        (Once, &[2, MANY], 0),
        (Once, &[0, 5], 1),
    ];
    lanes
        .map(|(scope, shape, dim)| along(scope, &format!("{}-dim{dim}", sized(shape)), shape, dim))
        .into()
}

pub fn along(scope: Scope, label: &str, shape: &[usize], dim: i64) -> Form {
    form(scope, label, &[shape]).set("dim", dim)
}

/// Lanes of NaN, infinite, huge and tiny values.
pub fn unusual() -> Vec<Form> {
    along(Once, "", LANES, 1).unusual(37).into()
}

/// Long lanes of one sign, on which a narrow accumulator stalls.
pub fn long_positive() -> [Form; 2] {
    [("long-rows", [2, 5000], 1), ("long-columns", [5000, 2], 0)].map(|(label, shape, dim)| {
        along(Floats, label, &shape, dim).fill(0, Fill::Between(0.5, 1.5))
    })
}

fn empty_lane() -> Form {
    along(Dtypes, "empty-lane", &[3, 0], 1)
}

/// Lanes where order matters: ties near and far, and nothing but the dtype's extremes.
fn ordered() -> Vec<Form> {
    const LOWEST: &[f64] = &[f64::NEG_INFINITY];
    let mut forms = [lanes(), unusual()].concat();
    forms.extend([
        along(Dtypes, "ties", LANES, 1).fill(0, Fill::Ties),
        along(Widths, "distant-ties", &[2, 5000], 1).fill(0, Fill::Ties),
        along(Widths, "column-ties", &[300, 17], 0).fill(0, Fill::Ties),
        along(Dtypes, "special", &[SPECIALS, 2], 1).fill(0, Fill::Special),
        along(Dtypes, "negative", &[3, 37], 1).fill(0, Fill::Between(-90.0, -1.0)),
        along(Dtypes, "positive", &[3, 37], 1).fill(0, Fill::Between(1.0, 90.0)),
        along(Floats, "all-minus-infinity", &[2, 37], 1).fill(0, Fill::Cycle(LOWEST)),
        along(Floats, "all-infinity", &[2, 37], 1).fill(0, Fill::Cycle(&[f64::INFINITY])),
        along(Floats, "either-nan", LANES, 1)
            .fill(0, Fill::Sprinkled(super::constants::EITHER_NAN, 37)),
        along(Once, "either-zero", &[9, 37], 1).fill(0, Fill::Cycle(&[-0.0, 0.0, -0.0, -0.0, 0.0])),
        along(Dtypes, "whole-range", &[9, 37], 1).fill(0, Fill::Wide),
        along(Once, "distant-nan", &[8, 3000], 1)
            .fill(0, Fill::Sprinkled(super::constants::NAN, 1500)),
        along(Once, "column-nan", &[37, 150], 0)
            .fill(0, Fill::Sprinkled(super::constants::NAN, 37)),
    ]);
    forms
}

/// Restates forms along one `dim` for an op that takes `dims`, and adds those only it can take.
fn over_dims(forms: Vec<Form>) -> Vec<Form> {
    let restate = |mut form: Form| {
        let dim = form.attributes.remove("dim");
        form.set("dims", json!([dim]))
    };
    let over = |scope, label, shape: &[usize], dims| {
        form(scope, label, &[shape])
            .set("dims", dims)
            .fill(0, forms[0].operands[0].fill)
    };
    let several = [
        over(Layouts, "dims-apart", &[3, 5, 7], json!([0, 2])).set("keepdim", true),
        over(Widths, "dims-adjacent", &[3, 5, 7, 2], json!([2, 1])),
        over(Layouts, "all-dims", &[5, 9], json!([])),
        over(Once, "rank-0", &[], json!([])),
    ];
    forms.into_iter().map(restate).chain(several).collect()
}

pub fn entries() -> Vec<Entry> {
    let summed = [
        lanes(),
        unusual(),
        long_positive().into(),
        vec![empty_lane()],
    ]
    .concat();
    // Equal terms round the same way every time, so one running f32 sum drifts by percents.
    let millions = along(Only(F32), "millions", &[3_000_017], 0).fill(0, Fill::Cycle(&[0.1]));
    let sum = over_dims([summed.clone(), vec![millions]].concat());

    let mut prod: Vec<_> = lanes()
        .into_iter()
        .map(|f| f.fill(0, Fill::Between(0.97, 1.03)))
        .collect();
    prod.extend(along(Once, "", &[40, 9], 1).non_finite(9));
    prod.extend([
        along(Dtypes, "signs-and-zeros", &[40, 5], 1).fill(0, Fill::Ties),
        along(Integers, "wrapping", &[40, 7], 1).fill(0, Fill::Huge),
        empty_lane(),
    ]);

    let mut var: Vec<_> = over_dims([summed.clone(), vec![large_mean()]].concat());
    var = var
        .into_iter()
        .map(|form| form.set("correction", 1))
        .collect();
    var.push(var[0].variant(Floats, "uncorrected").set("correction", 0));

    let mut logsumexp = summed.clone();
    logsumexp.extend(extreme_logits());

    let mostly = |usual: &'static [f64], rare: &'static [f64]| {
        let mut forms = lanes();
        forms.extend([
            along(Once, "uniform", &[3, 1025], 1).fill(0, Fill::Cycle(usual)),
            along(Dtypes, "rare-in-rows", LANES, 1).fill(0, Fill::Cycle(rare)),
            along(Once, "rare-in-columns", &[37, 150], 0).fill(0, Fill::Cycle(rare)),
            empty_lane(),
        ]);
        // A kernel that counts, sums or multiplies in place of testing wraps, cancels or underflows.
        let fills: [(_, _, &[f64]); 4] = [
            (Bool, "zeros", &[0.0]),
            (Bool, "ones", &[1.0]),
            (F32, "cancelling", &[1.0, 1.0, -1.0, -1.0]),
            (F32, "tiny", &[1e-30]),
        ];
        for (dtype, label, values) in fills {
            for (shape, dim) in [([2, 256], 1), ([256, 2], 0), ([2, 1 << 16], 1)] {
                let label = format!("{label}-{}", sized(&shape));
                forms.push(along(Only(dtype), &label, &shape, dim).fill(0, Fill::Cycle(values)));
            }
        }
        over_dims(forms)
    };
    const ONE_TRUE: [f64; 53] = one_among(1.0, 0.0);
    const ONE_FALSE: [f64; 53] = one_among(0.0, 1.0);

    let mut arg = ordered();
    arg.push(arg[0].variant(Once, "keepdim").set("keepdim", true));
    let mut sort = ordered();
    let descending = sort.iter().filter(|form| {
        matches!(
            form.label.as_str(),
            "ties" | "nan" | "special" | "distant-ties"
        )
    });
    let descending: Vec<_> = descending
        .map(|f| {
            f.variant(f.scope, format!("descending-{}", f.label))
                .set("descending", true)
        })
        .collect();
    sort.extend(descending.into_iter().chain([empty_lane()]));

    vec![
        entry("sum", NUMBERS, sum.clone()),
        entry("mean", FLOATS, sum),
        entry("prod", NUMBERS, over_dims(prod)),
        entry("amax", ALL, over_dims(ordered())),
        entry("amin", ALL, over_dims(ordered())),
        entry("any", TRUTH, mostly(&[0.0], &ONE_TRUE)),
        entry("all", TRUTH, mostly(&[1.0], &ONE_FALSE)),
        entry("logsumexp", FLOATS, over_dims(logsumexp)),
        entry("var", FLOATS, var),
        entry("argmax", ALL, arg.clone()),
        entry("argmin", ALL, arg),
        entry("cumsum", NUMBERS, summed),
        entry("sort", ALL, sort),
        entry("topk", ALL, topk()),
    ]
}

const fn one_among(one: f64, rest: f64) -> [f64; 53] {
    let mut values = [rest; 53];
    values[0] = one;
    values
}

/// A spread far smaller than the mean, which the mean of squares cannot resolve.
pub fn large_mean() -> Form {
    along(Floats, "large-mean", &[5, 37], 1).fill(0, Fill::Between(9990.0, 10010.0))
}

/// Lanes whose exponentials overflow, underflow or vanish unless the peak is taken out first.
pub fn extreme_logits() -> [Form; 4] {
    let logits = |label, fill| along(Floats, label, &[5, 37], 1).fill(0, fill);
    [
        logits("far-above-zero", Fill::Between(990.0, 1000.0)),
        logits("far-below-zero", Fill::Between(-1000.0, -990.0)),
        logits("all-minus-infinity", Fill::Cycle(&[f64::NEG_INFINITY])),
        along(Floats, "mostly-masked", &[8, 300], 1).fill(0, Fill::Cycle(&MOSTLY_MASKED)),
    ]
}

const MOSTLY_MASKED: [f64; 53] = one_among(0.5, f64::NEG_INFINITY);

fn topk() -> Vec<Form> {
    let take = |form: Form| {
        let (shape, dim) = (
            &form.operands[0].shape,
            form.attributes["dim"].as_i64().unwrap_or(0),
        );
        let k = shape[dim.rem_euclid(shape.len() as i64) as usize].min(5);
        form.set("k", k)
    };
    let mut forms: Vec<_> = ordered().into_iter().map(take).collect();
    let ties = along(Dtypes, "smallest", LANES, 1)
        .fill(0, Fill::Ties)
        .set("k", 9)
        .set("largest", false);
    forms.extend([
        ties.variant(Floats, "smallest-nan")
            .fill(0, Fill::Sprinkled(super::constants::NAN, 2))
            .set("k", 20),
        ties.variant(Once, "none").set("k", 0),
        ties.variant(Once, "all").set("k", 37),
        ties,
    ]);
    forms
}
