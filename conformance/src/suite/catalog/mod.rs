//! What the suite asks of each op: shapes, attributes and kinds of value.

mod backward;
mod elementwise;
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

use tensorjack::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U8, U32};

pub(crate) use self::form::Form;
use self::form::{Operand, Scope, form, sized, tiled, tiled_by};

// The first dtype of each list is the one that most sizes run in.
pub(crate) const ALL: &[DType] = &[F32, F16, BF16, F64, I32, U32, I64, U8, Bool];
const NUMBERS: &[DType] = &[F32, F16, BF16, F64, I32, U32, I64, U8];
pub(crate) const FLOATS: &[DType] = &[F32, F16, BF16, F64];
const INTEGERS: &[DType] = &[I32, U32, I64, U8];
const BITS: &[DType] = &[I32, U32, I64, U8, Bool];

/// More rows than a GPU dispatches along one axis.
const MANY: usize = 70_001;
/// Its square is more elements than 65,535 workgroups of 256 threads hold.
const GIANT: usize = 4099;

const NAN: &[f64] = &[f64::NAN];
const EITHER_NAN: &[f64] = &[f64::NAN, crate::number::NEGATIVE_NAN];
const INFINITIES: &[f64] = &[f64::INFINITY, f64::NEG_INFINITY];

/// An op with the dtypes that it takes and the forms that it is tried in.
pub(crate) struct Entry {
    pub op: &'static str,
    pub dtypes: &'static [DType],
    pub forms: Vec<Form>,
}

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

fn entry(
    op: &'static str,
    dtypes: &'static [DType],
    forms: impl IntoIterator<Item = Form>,
) -> Entry {
    Entry {
        op,
        dtypes,
        forms: forms.into_iter().collect(),
    }
}
