//! Every case of the suite, by name and in order.

use std::sync::Arc;

use tensorjack::{DType, Device};

use super::catalog::{self, Entry, Form};
use super::contracts::{self, Breach};
use super::history::{self, History};
use super::judge::Prepared;
use super::probe::Probe;
use super::{Layout, chains, positions};
use crate::case::Script;
use crate::report::{Failure, Verdict};

/// A case before its values are made, which is most of its cost.
pub(super) struct Plan {
    pub name: String,
    pub op: &'static str,
    /// A contract has none.
    pub dtype: Option<DType>,
    /// Whether only a thorough run has it.
    pub thorough: bool,
    /// Whether it may need more memory than a device must have.
    pub vast: bool,
    pub kind: Kind,
}

/// Makes a case from its name, for a device.
pub(super) type Build = Box<dyn Fn(&str, &Device) -> Script + Send>;
/// A check that no case file can hold.
pub(super) type Program = Arc<dyn Fn(&Device) -> Result<(), Breach> + Send + Sync>;
/// The part of a case that needs the device. It takes the case's name.
pub(super) type Trial = Box<dyn FnOnce(&str, &Probe) -> Result<Verdict, Box<Failure>> + Send>;

pub(super) enum Kind {
    Case(Build),
    History(Arc<History>),
    Program(Program),
}

impl Plan {
    pub fn new(
        family: &str,
        op: &'static str,
        dtype: DType,
        layout: Layout,
        detail: &str,
        kind: Kind,
    ) -> Self {
        Self {
            name: format!("{family}/{op}/{dtype}/{}/{detail}", layout.name()),
            op,
            dtype: Some(dtype),
            thorough: false,
            vast: false,
            kind,
        }
    }

    /// The case, if it is one that a file can hold.
    pub fn script(&self, device: &Device) -> Option<Script> {
        match &self.kind {
            Kind::Case(build) => Some(build(&self.name, device)),
            _ => None,
        }
    }

    /// Makes the values and the answers, which any thread can do, and gives the rest.
    pub fn prepare(&self, device: &Device) -> Trial {
        match &self.kind {
            Kind::Case(build) => {
                let case = Prepared::new(build(&self.name, device), device);
                Box::new(|name, probe| {
                    let judged = case.judge(probe);
                    judged.map_err(|fault| Box::new(Failure::new(name, &fault.message)))
                })
            }
            Kind::History(history) => history.clone().prepare(&self.name),
            Kind::Program(program) => {
                // The longest lines are indexed in `i64`.
                let dtypes = Vec::from_iter(self.dtype.into_iter().flat_map(|it| [it, DType::I64]));
                let program = program.clone();
                Box::new(move |name, probe| contracts::judge(name, &*program, &dtypes, probe))
            }
        }
    }

    /// Whether it watches counters, errors or addresses, or needs much of the device's memory.
    pub fn runs_alone(&self) -> bool {
        self.vast || self.dtype.is_none() || matches!(self.kind, Kind::History(_))
    }
}

pub(super) fn all() -> Vec<Plan> {
    let mut plans = Vec::new();
    for (family, entries) in catalog::families() {
        add_family(&mut plans, family, entries);
    }
    for &dtype in catalog::FLOATS {
        for layout in Layout::UNIFORM {
            plans.extend((0..chains::PER_LAYOUT).map(|seed| {
                let build =
                    move |name: &str, device: &Device| chains::chain(name, dtype, layout, device);
                let kind = Kind::Case(Box::new(build));
                Plan::new("fusion", "chain", dtype, layout, &seed.to_string(), kind)
            }));
        }
    }
    add_family(&mut plans, "extended", catalog::extended::entries());
    add_family(&mut plans, "grown", catalog::grown::entries());
    add_family(&mut plans, "models", catalog::models::entries());
    add_family(&mut plans, "limits", catalog::limits::entries());
    plans.extend(positions::plans());
    plans.extend(history::plans());
    plans.extend(contracts::ALL.iter().map(|&(op, contract)| Plan {
        name: format!("contracts/{op}"),
        op,
        dtype: None,
        thorough: false,
        vast: op == contracts::VAST,
        kind: Kind::Program(Arc::new(contract)),
    }));
    plans
}

fn add_family(plans: &mut Vec<Plan>, family: &str, entries: Vec<Entry>) {
    for Entry { op, dtypes, forms } in entries {
        let forms: Vec<Arc<Form>> = forms.into_iter().map(Arc::new).collect();
        for &dtype in dtypes {
            for form in &forms {
                plans.extend(form.layouts(dtype, dtypes).into_iter().map(|layout| {
                    let owned = form.clone();
                    let build = move |name: &str, _: &Device| owned.case(name, op, dtype, layout);
                    let kind = Kind::Case(Box::new(build));
                    Plan {
                        thorough: form.thorough,
                        vast: form.thorough || form.is_vast(op, dtype),
                        ..Plan::new(family, op, dtype, layout, &form.label, kind)
                    }
                }));
            }
        }
    }
}
