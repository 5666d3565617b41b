//! The less common elementwise functions, and the losses.

use tensorjack::DType::Bool;

use crate::suite::catalog::Scope::{Dtypes, Floats, Grid, Once};
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{ALL, FLOATS, Form, form};
use crate::suite::values::{Fill, SPECIALS};

const MAIN: &[usize] = &[3, 5, 4];
const SHARES: Fill = Fill::Between(0.02, 0.98);

pub fn entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    let domains = [
        (
            "tan atan sinh cosh asinh exp2 hardswish hardsigmoid mish logsigmoid",
            Fill::Ordinary,
        ),
        ("asin acos atanh", Fill::Between(-0.98, 0.98)),
        ("acosh", Fill::Between(1.01, 8.0)),
        ("log2 log10", Fill::Between(0.01, 8.0)),
    ];
    for (ops, fill) in domains {
        entries.extend(ops.split(' ').map(|op| entry(op, FLOATS, unary(fill))));
    }
    let ordinary = unary(Fill::Ordinary);
    let scaled = form(Floats, "scaled", &[&[67]]).set("alpha", 1.7);
    let replaced = form(Floats, "replaced", &[&[SPECIALS]])
        .fill(0, Fill::Special)
        .set("nan", 0.5)
        .set("posinf", 9)
        .set("neginf", -7);
    let points = form(Grid, "3x5x4", &[MAIN, MAIN]);
    let atan2 = [
        points.clone(),
        form(Floats, "special", &[&[SPECIALS, 1], &[SPECIALS]]).fill_all(Fill::Special),
        form(Floats, "wide", &[&[500], &[500]]).fill_all(Fill::Wide),
    ];
    let lerp = [
        form(Grid, "3x5x4", &[MAIN, &[5, 4], &[3, 1, 4]]).fill(2, Fill::Between(-0.5, 1.5)),
        form(Floats, "ends", &[&[66], &[66], &[66]]).fill(2, Fill::Cycle(&[0.0, 1.0])),
    ];
    let prelu = [
        form(Grid, "channels", &[MAIN, &[5]]),
        form(Floats, "shared", &[&[67], &[1]]),
    ];
    let filled = form(Grid, "3x5x4", &[MAIN, &[5, 4]])
        .typed(1, Bool)
        .set("value", 1);
    let hidden = filled.variant(Floats, "infinity").set("value", "-Infinity");
    let special = filled.variant(Dtypes, "special").fill(0, Fill::Special);
    let loss = |targets: Fill, last: Form| {
        let main = points.clone().fill(1, targets);
        let reduced =
            ["none", "sum", "batchmean"].map(|it| main.variant(Floats, it).set("reduction", it));
        let long = form(Floats, "long", &[&[5000], &[5000]]).fill(1, targets);
        [main, long, last.set("reduction", "none")]
            .into_iter()
            .chain(reduced)
    };
    let certain = points
        .variant(Floats, "certain")
        .fill(1, Fill::Cycle(&[0.0, 1.0, 1.0]));
    entries.extend([
        entry("elu", FLOATS, [&ordinary[..], &[scaled]].concat()),
        entry("nan_to_num", ALL, [&ordinary[..], &[replaced]].concat()),
        entry("atan2", FLOATS, atan2),
        entry("lerp", FLOATS, lerp),
        entry("prelu", FLOATS, prelu),
        entry("masked_fill", ALL, [filled, hidden, special]),
        entry(
            "mse_loss",
            FLOATS,
            loss(Fill::Ordinary, form(Once, "broadcast", &[MAIN, &[4]])),
        ),
        entry(
            "huber_loss",
            FLOATS,
            loss(
                Fill::Ordinary,
                points.variant(Floats, "delta").set("delta", 2.7),
            ),
        ),
        entry(
            "binary_cross_entropy_with_logits",
            FLOATS,
            loss(
                SHARES,
                certain.clone().fill(0, Fill::Between(-200.0, 200.0)),
            ),
        ),
        entry("kl_div", FLOATS, loss(SHARES, certain)),
    ]);
    entries
}

fn unary(domain: Fill) -> Vec<Form> {
    let line = |label, len, fill| form(Floats, label, &[&[len]]).fill(0, fill);
    vec![
        form(Grid, "3x5x4", &[MAIN]).fill(0, domain),
        form(Once, "empty", &[&[3, 0]]),
        line("many", 2000, domain),
        line("special", SPECIALS, Fill::Special),
        line("wide", 1000, Fill::Wide),
        line("near-one", 200, Fill::Between(0.999, 1.001)),
        line("near-overflow", 1000, Fill::Between(-130.0, 130.0)),
    ]
}
