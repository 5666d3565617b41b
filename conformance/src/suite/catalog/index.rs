//! Ops that read or write through an index tensor.

use tensorjack::DType::{BF16, F16, F32, I32, I64, U32};

use super::Scope::{self, Dtypes, Floats, Grid, Once, Only, Widths};
use super::constants::{ALL, GIANT, MANY, NUMBERS};
use super::entry::{Entry, entry};
use super::{Form, form};
use crate::suite::values::Fill;

/// A call whose second operand holds valid indices into `dim` of the first.
fn indexed(scope: Scope, label: &str, dim: usize, shapes: &[&[usize]]) -> Form {
    form(scope, label, shapes)
        .set("dim", dim)
        .typed(1, U32)
        .fill(1, Fill::below(shapes[0][dim]))
}

/// The first form with the other index dtypes, unusual values, and indices that are refused.
/// Its indexed dim must have size 7.
fn with_index_variants(forms: impl IntoIterator<Item = Form>) -> Vec<Form> {
    let mut forms: Vec<_> = forms.into_iter().collect();
    let main = forms[0].clone();
    let bad = |label, dtype, values| {
        main.variant(Once, label)
            .typed(1, dtype)
            .fill(1, Fill::Cycle(values))
            .refused()
    };
    forms.extend([
        main.variant(Once, "i32-index").typed(1, I32),
        main.variant(Once, "i64-index").typed(1, I64),
        main.variant(Dtypes, "special").fill(0, Fill::Special),
        bad("index-past-end", U32, &[0.0, 1.0, 7.0]),
        bad("index-far-past-end", U32, &[0.0, 4e9]),
        bad("negative-index", I32, &[2.0, -1.0]),
        bad("index-past-32-bits", I64, &[0.0, 4294967297.0]),
    ]);
    forms
}

pub fn entries() -> Vec<Entry> {
    let lookup = |scope, label, shapes: &[&[usize]]| {
        let mut form = indexed(scope, label, 0, shapes);
        form.attributes.clear();
        form
    };
    let embedding = [
        lookup(Grid, "7x16", &[&[7, 16], &[3, 5]]),
        lookup(Widths, "odd-width", &[&[300, 67], &[9]]),
        lookup(Once, "rank-0", &[&[7, 5], &[]]),
        lookup(Once, "empty", &[&[7, 5], &[0]]),
        lookup(Once, "many-ids", &[&[7, 2], &[MANY]]),
        lookup(Only(F16), "widened", &[&[7, 33], &[5]]).set("dtype", F32.to_string()),
        lookup(Only(BF16), "widened", &[&[7, 33], &[5]]).set("dtype", F32.to_string()),
    ];
    let index_select = [
        indexed(Grid, "middle", 1, &[&[3, 7, 5], &[9]]),
        indexed(Widths, "rows", 0, &[&[300, 67], &[33]]),
        indexed(Widths, "last", 1, &[&[3, MANY], &[257]]),
        indexed(Once, "empty", 0, &[&[7, 5], &[0]]),
        indexed(Once, "giant", 0, &[&[3, GIANT], &[GIANT]]),
    ];
    let gather = [
        indexed(Grid, "middle", 1, &[&[3, 7, 5], &[3, 4, 5]]),
        indexed(Widths, "smaller-index", 2, &[&[4, 5, 300], &[3, 2, 33]]),
        indexed(Widths, "first", 0, &[&[5, 67], &[9, 67]]),
        indexed(Once, "many", 0, &[&[MANY], &[MANY]]),
        indexed(Once, "empty", 1, &[&[3, 7], &[3, 0]]),
    ];
    let scatter = [
        indexed(Grid, "middle", 1, &[&[3, 7, 5], &[3, 4, 5], &[3, 4, 5]]),
        indexed(
            Widths,
            "smaller-index",
            2,
            &[&[4, 5, 67], &[3, 2, 33], &[3, 2, 33]],
        ),
        indexed(Widths, "first", 0, &[&[5, 67], &[9, 67], &[9, 67]]),
        indexed(Dtypes, "crowded", 0, &[&[3], &[5000], &[5000]]).fill(2, Fill::Between(0.5, 3.5)),
        indexed(Once, "many-rows", 1, &[&[MANY, 3], &[MANY, 2], &[MANY, 2]]),
        indexed(Once, "empty", 1, &[&[3, 7], &[3, 0], &[3, 0]]),
    ];
    let index_add = [
        indexed(Grid, "middle", 1, &[&[3, 7, 5], &[9], &[3, 9, 5]]),
        indexed(Widths, "rows", 0, &[&[30, 67], &[33], &[33, 67]]),
        indexed(Floats, "crowded", 0, &[&[3, 2], &[5000], &[5000, 2]])
            .fill(2, Fill::Between(0.5, 3.5)),
        indexed(Once, "empty", 0, &[&[7, 5], &[0], &[0, 5]]),
    ];
    vec![
        entry("embedding", ALL, with_index_variants(embedding)),
        entry("index_select", ALL, with_index_variants(index_select)),
        entry("gather", ALL, with_index_variants(gather)),
        entry("scatter", ALL, with_index_variants(scatter.clone())),
        entry("scatter_add", NUMBERS, with_index_variants(scatter)),
        entry("index_add", NUMBERS, with_index_variants(index_add)),
    ]
}
