//! An op's place in the catalog.

use tensorjack::DType;

use super::form::Form;

/// An op with the dtypes that it takes and the forms that it is tried in.
pub(crate) struct Entry {
    pub op: &'static str,
    pub dtypes: &'static [DType],
    pub forms: Vec<Form>,
}

pub(super) fn entry(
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

/// Whether `op` is one of the words of `list`.
pub(crate) fn has(list: &str, op: &str) -> bool {
    list.split_whitespace().any(|listed| listed == op)
}
