//! What the suite asks of each op: shapes, attributes and kinds of value.

mod backward;
mod constants;
mod elementwise;
mod entry;
pub(super) mod extended;
mod form;
pub(super) mod grown;
mod index;
pub(super) mod limits;
pub(super) mod models;
mod movement;
mod product;
mod quantized;
mod reduce;
mod transformer;
pub(super) mod variation;
mod vision;

pub(crate) use self::constants::ALL;
pub(crate) use self::constants::FLOATS;
pub(crate) use self::entry::{Entry, has};
pub(crate) use self::form::Form;
use self::form::{Operand, Scope, form, sized, tiled, tiled_by};

/// Each family of ops, with its entries.
pub(crate) fn families() -> [(&'static str, Vec<Entry>); 8] {
    [
        ("movement", movement::entries()),
        ("elementwise", elementwise::entries()),
        ("reduction", reduce::entries()),
        ("indexing", index::entries()),
        ("product", product::entries()),
        ("transformer", transformer::entries()),
        ("vision", vision::entries()),
        ("quantized", quantized::entries()),
    ]
}

/// The same, and then the further ops that a backend can take itself.
pub(crate) fn all_families() -> impl Iterator<Item = (&'static str, Vec<Entry>)> {
    families().into_iter().chain(extended::families())
}
