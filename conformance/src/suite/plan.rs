//! Every case of the suite, by name and in order.

use std::ops::ControlFlow;

use tensorjack::DType;

use super::contracts::{self, Contract};
use super::{Layout, catalog, chains};
use crate::case::Script;

/// A case before its values are made, which is most of its cost.
pub(super) struct Plan<'a> {
    pub name: String,
    pub op: &'static str,
    /// A contract has none.
    pub dtype: Option<DType>,
    pub kind: Kind<'a>,
}

pub(super) enum Kind<'a> {
    Case(&'a dyn Fn(&str) -> Script),
    Contract(Contract),
}

pub(super) fn plan_all(visit: &mut dyn FnMut(Plan<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
    let mut case =
        |family: &str, op, dtype, layout: Layout, detail: &str, build: &dyn Fn(&str) -> Script| {
            let name = format!("{family}/{op}/{dtype}/{}/{detail}", layout.name());
            visit(Plan {
                name,
                op,
                dtype: Some(dtype),
                kind: Kind::Case(build),
            })
        };
    for (family, entries) in catalog::families() {
        for catalog::Entry { op, dtypes, forms } in entries {
            for (&dtype, form) in dtypes
                .iter()
                .flat_map(|dtype| forms.iter().map(move |form| (dtype, form)))
            {
                for layout in form.layouts(dtype, dtypes) {
                    case(family, op, dtype, layout, &form.label, &|name| {
                        form.case(name, op, dtype, layout)
                    })?;
                }
            }
        }
    }
    for &dtype in catalog::FLOATS {
        for (layout, seed) in Layout::UNIFORM
            .iter()
            .flat_map(|&layout| (0..chains::PER_LAYOUT).map(move |seed| (layout, seed)))
        {
            case(
                "fusion",
                "chain",
                dtype,
                layout,
                &seed.to_string(),
                &|name| chains::chain(name, dtype, layout),
            )?;
        }
    }
    for &(op, contract) in contracts::ALL {
        visit(Plan {
            name: format!("contracts/{op}"),
            op,
            dtype: None,
            kind: Kind::Contract(contract),
        })?;
    }
    ControlFlow::Continue(())
}
