//! The ops that a backend seldom takes itself.

mod algebra;
mod images;
mod lanes;
mod math;
mod recurrent;

use super::entry::{Entry, has};

/// These reach a backend only as other ops, so larger cases of them would show nothing new.
const COMPOSED: &str = "nan_to_num prelu masked_fill mse_loss huber_loss binary_cross_entropy_with_logits kl_div \
    std vector_norm one_hot nonzero masked_select roll diagonal repeat_interleave pixel_shuffle pad \
    conv_transpose1d max_pool1d avg_pool1d einsum inv attention";

pub fn entries() -> Vec<Entry> {
    parts().into_iter().flat_map(|part| part.1).collect()
}

/// The entries that the large families are derived from.
pub fn families() -> [(&'static str, Vec<Entry>); 2] {
    parts().map(|(family, mut entries)| {
        entries.retain(|entry| !has(COMPOSED, entry.op));
        (family, entries)
    })
}

fn parts() -> [(&'static str, Vec<Entry>); 2] {
    let others = [
        lanes::entries(),
        images::entries(),
        algebra::entries(),
        recurrent::entries(),
    ];
    [
        ("elementwise", math::entries()),
        ("extended", others.into_iter().flatten().collect()),
    ]
}
