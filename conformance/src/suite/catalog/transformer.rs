//! Softmax, the norms, rotary embedding, attention and the loss.

use tensorjack::DType::{Bool, F32, I32, I64, U32};
use tensorjack::op::BackwardOp;

use super::Scope::{self, Floats, Grid, Layouts, Once, Only, Widths};
use super::constants::{FLOATS, MANY, NAN};
use super::entry::{Entry, entry};
use super::reduce::{along, extreme_logits, lanes, large_mean, long_positive, unusual};
use super::{Form, backward, form, sized};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    const LOWEST: &[f64] = &[f32::MIN as f64];
    let mut softmax = [
        lanes(),
        unusual(),
        long_positive().into(),
        extreme_logits().into(),
    ]
    .concat();
    softmax.extend([
        along(Once, "empty-lane", &[3, 0], 1),
        along(Only(F32), "lowest-float", &[2, 37], 1).fill(0, Fill::Cycle(LOWEST)),
        along(Floats, "steep", &[5, 300], 1).fill(0, Fill::Between(-60.0, 60.0)),
    ]);
    vec![
        entry("softmax", FLOATS, softmax.clone()),
        entry("log_softmax", FLOATS, softmax),
        entry("layer_norm", FLOATS, norm(2)),
        entry("rms_norm", FLOATS, norm(1)),
        entry("rope", FLOATS, rope()),
        entry("attention", FLOATS, attention()),
        entry("cross_entropy", FLOATS, cross_entropy()),
        entry("attention_backward", FLOATS, backward::attention()),
        entry(
            "layer_norm_backward",
            FLOATS,
            backward::of_norm(norm(1), |eps| BackwardOp::LayerNorm { eps }),
        ),
        entry(
            "rms_norm_backward",
            FLOATS,
            backward::of_norm(norm(1), |eps| BackwardOp::RmsNorm { eps }),
        ),
        entry(
            "cross_entropy_backward",
            FLOATS,
            backward::of_cross_entropy(cross_entropy()),
        ),
    ]
}

fn norm(parameters: usize) -> Vec<Form> {
    let call = |scope, label: &str, shape: &[usize], parameters| {
        let mut shapes = vec![shape];
        shapes.extend(vec![&shape[shape.len() - 1..]; parameters]);
        form(scope, label, &shapes).set("eps", 1e-5)
    };
    let sizes: [(Scope, &[usize]); 9] = [
        (Grid, &[3, 5, 16]),
        (Once, &[5, 1]),
        (Widths, &[7]),
        (Widths, &[3, 63]),
        (Once, &[3, 256]),
        (Widths, &[2, 1025]),
        (Floats, &[2, 5000]),
        (Once, &[MANY, 3]),
        (Once, &[0, 5]),
    ];
    let mut forms: Vec<_> = sizes
        .map(|(scope, shape)| call(scope, &sized(shape), shape, parameters))
        .into();
    forms.extend(
        (0..parameters).map(|given| call(Floats, &format!("{given}-parameters"), &[5, 37], given)),
    );
    let rows = call(Floats, "", &[40, 37], parameters);
    forms.extend(rows.unusual(37));
    forms.extend([
        large_mean().variant(Floats, "large-mean").set("eps", 1e-5),
        rows.variant(Floats, "zeros").fill(0, Fill::Cycle(&[0.0])),
        rows.variant(Floats, "large-eps").set("eps", 2.5),
    ]);
    // The variance is of the size of the usual values of `eps`, so each gives its own result.
    forms.extend([1e-5, 1e-6, 1e-12].map(|eps: f64| {
        let faint = Fill::Between(-eps.sqrt(), eps.sqrt());
        rows.variant(Once, format!("eps-{eps:e}"))
            .fill(0, faint)
            .set("eps", eps)
    }));
    forms
        .iter_mut()
        .for_each(|form| drop(form.attributes.remove("dim")));
    forms
}

fn rope() -> Vec<Form> {
    let call = |scope, label: &str, x: &[usize], angles: &[usize]| {
        form(scope, label, &[x, angles, angles])
            .fill(1, Fill::Between(-1.0, 1.0))
            .fill(2, Fill::Between(-1.0, 1.0))
    };
    let halves = [
        call(Grid, "2x3x5x16", &[2, 3, 5, 16], &[5, 8]),
        call(Widths, "one-position", &[1, 9, 1, 64], &[1, 32]),
        call(Widths, "odd-half", &[1, 2, 67, 6], &[67, 3]),
        call(Once, "angles-by-batch", &[2, 3, 5, 8], &[2, 1, 5, 4]),
        call(Once, "many-positions", &[1, 1, MANY, 2], &[MANY, 1]),
        call(Once, "empty", &[1, 2, 0, 8], &[0, 4]),
    ];
    let interleaved = halves.iter().map(|f| {
        f.variant(f.scope, format!("interleaved-{}", f.label))
            .set("interleaved", true)
    });
    interleaved
        .chain(halves.clone())
        .chain(halves[0].unusual(16))
        .collect()
}

fn attention() -> Vec<Form> {
    let call = |scope,
                label: &str,
                [batch, heads, key_heads, queries, keys, width]: [usize; 6],
                mask: Option<&[usize]>| {
        let (q, kv) = (
            [batch, heads, queries, width],
            [batch, key_heads, keys, width],
        );
        let shapes: Vec<&[usize]> = [&q[..], &kv, &kv].into_iter().chain(mask).collect();
        form(scope, label, &shapes).fill_all(Fill::Between(-1.5, 1.5))
    };
    let causal = |scope, label, sizes| call(scope, label, sizes, None).set("causal", true);
    let small = [2, 4, 2, 5, 7, 16];
    let narrow = [2, 2, 2, 19, 2, 8];
    const HIDDEN: &[f64] = &[f64::NEG_INFINITY];
    const LATE: [f64; 150] = {
        let mut mask = [f64::NEG_INFINITY; 150];
        (mask[140], mask[149]) = (0.0, 0.5);
        mask
    };
    // A kernel that skips hidden tiles must find them for each sequence, head and band of queries.
    let patchy = [
        ("sequence", 70, 330, [3, 1, 1]),
        ("head", 130, 330, [3, 2, 130]),
        ("decode", 1, 1100, [3, 2, 1]),
    ]
    .into_iter()
    .flat_map(|(by, queries, keys, [batch, heads, rows])| {
        let sizes = [3, 2, 1, queries, keys, 16];
        let added = call(
            Once,
            &format!("patchy-{by}-mask"),
            sizes,
            Some(&[batch, heads, rows, keys]),
        )
        .fill(3, Fill::Patches([rows, keys]));
        [
            added
                .variant(Once, format!("bool-{}", added.label))
                .typed(3, Bool),
            added,
        ]
    });
    let mut forms = vec![
        call(Grid, "grouped", small, None),
        causal(Layouts, "causal", [2, 2, 2, 9, 9, 8]),
        causal(Floats, "causal-after-cache", small),
        causal(Floats, "causal-blind-queries", [1, 2, 1, 7, 3, 8]),
        causal(Layouts, "decode", [1, 9, 3, 1, 67, 64]),
        causal(Widths, "decode-long", [1, 2, 1, 1, 2500, 16]),
        causal(Widths, "tiles", [1, 2, 1, 67, 131, 33]),
        causal(Floats, "tiles-after-long-cache", [1, 2, 1, 5, 1300, 16]),
        causal(Floats, "tiles-of-128", [1, 4, 2, 70, 70, 128]),
        // A kernel that splits each weight into parts must not multiply an infinity by a zero one.
        call(Floats, "infinite-values", small, None)
            .fill(2, Fill::Sprinkled(super::constants::INFINITIES, 50)),
        call(Once, "wide-heads", [1, 1, 1, 33, 65, 272], None),
        call(Once, "one-key", [1, 1, 1, 1, 1, 1], None),
        call(Once, "many-queries", [1, 1, 1, MANY, 2, 2], None),
        call(Once, "no-queries", [1, 2, 2, 0, 3, 4], None),
        call(Once, "no-keys", [1, 2, 2, 3, 0, 4], None),
        call(Floats, "scale", small, None).set("scale", 0.7),
        call(Floats, "steep", [1, 2, 2, 9, 150, 16], None).set("scale", 12.0),
        form(
            Floats,
            "value-width",
            &[&[2, 2, 5, 8], &[2, 2, 7, 8], &[2, 2, 7, 13]],
        ),
        call(Layouts, "additive-mask", small, Some(&[2, 4, 5, 7])),
        call(Layouts, "bool-mask", small, Some(&[5, 7])).typed(3, Bool),
        call(Once, "padding-mask-causal", small, Some(&[2, 1, 1, 7]))
            .typed(3, Bool)
            .set("causal", true),
        call(Floats, "bool-mask-blind", narrow, Some(&[19, 2])).typed(3, Bool),
        call(Floats, "additive-mask-blind", narrow, Some(&[19, 2]))
            .fill(3, Fill::Sprinkled(HIDDEN, 2)),
        call(
            Floats,
            "first-tiles-masked",
            [1, 1, 1, 9, 150, 8],
            Some(&[1, 150]),
        )
        .fill(3, Fill::Cycle(&LATE)),
        // Models also mask with a large finite number, and a query that has it for every key sees them all.
        call(Floats, "finite-mask", small, Some(&[5, 7])).fill(3, Fill::Sprinkled(&[-1e4], 2)),
        call(Floats, "finite-mask-blind", small, Some(&[5, 1])).fill(3, Fill::Cycle(&[0.0, -1e4])),
        call(Only(F32), "lowest-mask", small, Some(&[5, 7]))
            .fill(3, Fill::Sprinkled(&[f32::MIN as f64], 2)),
        call(Once, "steep-mask", small, Some(&[4, 5, 7])).fill(3, Fill::Between(-120.0, 120.0)),
        // Whole parts of a split over the keys are hidden, at both ends.
        call(
            Widths,
            "sliding-window",
            [1, 2, 1, 1, 4300, 16],
            Some(&[4300]),
        )
        .fill(3, Fill::Showing(2100, 2170)),
        call(
            Once,
            "bool-sliding-window",
            [1, 2, 1, 9, 4300, 16],
            Some(&[4300]),
        )
        .fill(3, Fill::Showing(2100, 2170))
        .typed(3, Bool),
        call(Floats, "nan", small, None).fill(0, Fill::Sprinkled(NAN, 50)),
    ];
    forms.extend(patchy);
    forms
}

fn cross_entropy() -> Vec<Form> {
    let call = |scope, label: &str, [rows, classes]: [usize; 2]| {
        form(scope, label, &[&[rows, classes], &[rows]])
            .typed(1, U32)
            .fill(1, Fill::below(classes))
            .set("ignore_index", -100)
    };
    let targets = |label, dtype, values| {
        call(Once, label, [9, 7])
            .typed(1, dtype)
            .fill(1, Fill::Cycle(values))
    };
    vec![
        call(Grid, "9x16", [9, 16]),
        call(Once, "1x1", [1, 1]),
        call(Floats, "3x5000", [3, 5000]),
        call(Floats, "5000x3", [5000, 3]),
        call(Once, "many-rows", [MANY, 2]),
        call(Once, "large-vocabulary", [2, 151_937]),
        call(Floats, "far-above-zero", [9, 37]).fill(0, Fill::Between(990.0, 1000.0)),
        call(Floats, "steep", [9, 37]).fill(0, Fill::Between(-300.0, 300.0)),
        targets("masked-classes", U32, &[0.0, 2.0]).fill(
            0,
            Fill::Cycle(&[1.0, f64::NEG_INFINITY, -2.0, 0.5, 0.0, 3.0, -1.0]),
        ),
        targets("ignored", I32, &[3.0, -100.0, 6.0]),
        targets("ignored-class", I64, &[3.0, 0.0, 6.0]).set("ignore_index", 3),
        targets("ignored-wide", I64, &[3.0, -100.0, 6.0]),
        targets("wraps-to-ignored", U32, &[0.0, 4294967196.0]).refused(),
        targets("all-ignored", I32, &[-100.0]),
        targets("target-past-end", U32, &[0.0, 7.0]).refused(),
        targets("negative-target", I32, &[0.0, -1.0]).refused(),
    ]
}
