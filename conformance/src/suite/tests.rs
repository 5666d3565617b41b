use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Tensor};
use tensorjack_autodiff::GradientCheck;
use web_time::Instant;

use super::{Layout, Suite, catalog};
use crate::case::Script;
use crate::case::call::{
    algebra, create, elementwise, index, math, movement, product, rearrange, reduce, resample,
    statistics, transformer, vision,
};
use crate::case::run::{Stop, attempt};

/// The first case of each op, which has ordinary values and a modest size.
pub(crate) fn one_case_of_each_op() -> Vec<Script> {
    let (mut seen, device) = (BTreeSet::new(), tensorjack_cpu::device().unwrap());
    let firsts = super::plan::all()
        .into_iter()
        .filter(|plan| seen.insert(plan.op));
    firsts.filter_map(|plan| plan.script(&device)).collect()
}

/// The names of an enum's variants, as serde lists them when it meets an unknown one.
fn variants<T: DeserializeOwned>() -> Vec<String> {
    let error = T::deserialize(json!("?")).err().unwrap().to_string();
    error
        .split('`')
        .skip(3)
        .step_by(2)
        .map(String::from)
        .collect()
}

/// Every op that a step can name, but for those that stand for others.
fn all_ops() -> Vec<String> {
    [
        variants::<create::Call>(),
        variants::<movement::Call>(),
        variants::<elementwise::Call>(),
        variants::<reduce::Call>(),
        variants::<index::Call>(),
        variants::<product::Call>(),
        variants::<transformer::Call>(),
        variants::<vision::Call>(),
        variants::<math::Call>(),
        variants::<rearrange::Call>(),
        variants::<statistics::Call>(),
        variants::<resample::Call>(),
        variants::<algebra::Call>(),
        variants::<math::Function>(),
        variants::<elementwise::Unary>(),
        variants::<elementwise::Binary>(),
        variants::<reduce::Reduction>(),
    ]
    .concat()
}

fn entries() -> impl Iterator<Item = catalog::Entry> {
    let plain = catalog::families()
        .into_iter()
        .flat_map(|(_, entries)| entries);
    plain.chain(catalog::extended::entries())
}

#[test]
fn every_op_has_cases_in_every_dtype_that_it_takes_and_every_layout() {
    let (names, device) = (Suite::new().names(), tensorjack_cpu::device().unwrap());
    let cells: BTreeSet<_> = names
        .iter()
        .map(|name| {
            name.split('/')
                .skip(1)
                .take(3)
                .collect::<Vec<_>>()
                .join("/")
        })
        .collect();
    let entries: Vec<_> = entries().collect();
    assert!(all_ops().len() > 100);
    let mut missing = Vec::new();
    for op in all_ops() {
        let entry = entries
            .iter()
            .find(|entry| entry.op == op)
            .unwrap_or_else(|| panic!("{op} has no cases"));
        for &dtype in DType::ALL {
            // The interface, and not the catalog, has the last word on what an op takes.
            let case = entry.forms[0].case("", &op, dtype, Layout::Contiguous);
            let run = attempt(|| case.run(&case.upload(&device)?, &device, None));
            if !matches!(run, Err(Stop::Error(CoreError::InvalidArgument { .. }))) {
                let layouts = &Layout::UNIFORM[..if case.inputs.is_empty() { 1 } else { 5 }];
                missing.extend(
                    layouts
                        .iter()
                        .map(|layout| format!("{op}/{dtype}/{}", layout.name()))
                        .filter(|cell| !cells.contains(cell)),
                );
            }
        }
    }
    assert_eq!(missing, [""; 0]);
}

#[test]
fn every_further_op_that_a_backend_can_take_has_large_cases_and_a_history() {
    let names = Suite::new().with_thorough(true).names();
    let has = |family: &str, op: &str, detail: &str| {
        let start = format!("{family}/{op}/");
        (names.iter()).any(|name| name.starts_with(&start) && name.contains(detail))
    };
    for (family, entries) in catalog::extended::families() {
        let widths = [16, 24, 30, 32].into_iter();
        let widths = widths.filter(|&bits| bits < 30 || family != "elementwise");
        for catalog::Entry { op, .. } in entries {
            assert!(has("history", op, "new-contents"), "{op}");
            for bits in widths.clone().filter(|&bits| bits < usize::BITS) {
                let detail = format!("address-of-{bits}-bits");
                assert!(has("limits", op, &detail), "{op}: {detail}");
            }
        }
    }
}

/// So a new op's gradient is checked with no test of its own.
#[test]
fn every_op_on_floats_has_the_gradient_of_finite_differences() {
    let device = tensorjack_cpu::device().unwrap();
    let (ops, mut checked) = (all_ops(), 0);
    for entry in entries() {
        if !ops.iter().any(|op| op == entry.op) || !entry.dtypes.contains(&DType::F64) {
            continue;
        }
        let case = entry.forms[0].case("", entry.op, DType::F64, Layout::Contiguous);
        let inputs = case.views(&case.upload(&device).unwrap()).unwrap();
        let is_float = |x: &&Tensor| x.dtype().is_float();
        let run = |floats: &[Tensor]| {
            let mut floats = floats.iter();
            let all = inputs.iter().map(|x| {
                if is_float(&x) {
                    floats.next().unwrap()
                } else {
                    x
                }
            });
            Ok(case
                .apply(all.cloned().collect(), &device, None)?
                .swap_remove(0))
        };
        // The catalog's values sit on kinks and ties on purpose.
        let nudged = inputs.iter().filter(is_float).zip(1..).map(|(x, seed)| {
            x.add(&Tensor::rand(x.shape(), seed, DType::F64, &device)?.mul(0.01)?)
        });
        let floats: Vec<_> = nudged.collect::<Result<_, _>>().unwrap();
        let gives_floats = is_float(&&run(&floats).unwrap());
        // The gradient of `cholesky` is that among symmetric matrices, and has a test of its own.
        let is_exempt = ["detach", "bitcast", "cholesky"].contains(&entry.op);
        if gives_floats && !floats.is_empty() && !is_exempt {
            let check = GradientCheck::new().run(&Vec::from_iter(&floats), run);
            check.unwrap_or_else(|error| panic!("{}: {error}", entry.op));
            checked += 1;
        }
    }
    assert!(checked > 70, "{checked}");
}

#[test]
fn every_quantized_format_has_cases() {
    for format in QuantFormat::ALL {
        for op in [
            "dequantize",
            "packed_linear",
            "packed_linear_int8",
            "packed_matmul",
            "packed_embedding",
        ] {
            assert!(
                !Suite::new()
                    .with_filter(format!("/{op}/f32/offset/{format}-"))
                    .names()
                    .is_empty()
            );
        }
    }
}

#[test]
fn names_are_unique_and_each_is_in_one_test_of_the_macro() {
    let names = Suite::new().with_thorough(true).names();
    let mut seen = BTreeSet::new();
    assert_eq!(
        names
            .iter()
            .filter(|name| !seen.insert(*name))
            .collect::<Vec<_>>(),
        [""; 0]
    );
    let families: BTreeSet<_> = names
        .iter()
        .filter_map(|name| name.split('/').next())
        .collect();
    for family in families {
        let listed = include_str!("../harness.rs")
            .lines()
            .find(|line| line.contains("movement elementwise"))
            .unwrap();
        assert!(
            listed.split_whitespace().any(|word| word == family),
            "{family}"
        );
        let filter = format!("{family}/");
        assert!(
            names
                .iter()
                .all(|name| name.contains(&filter) == name.starts_with(&filter)),
            "{family}"
        );
    }
}

#[test]
fn a_name_always_means_the_same_values() {
    let case = one_case_of_each_op()
        .into_iter()
        .find(|case| case.steps[0].op == "neg")
        .unwrap();
    let first = Vec::<f32>::deserialize(&json!(case.inputs["x0"])["values"]).unwrap();
    assert_eq!(
        (case.name.as_str(), &first[..2]),
        (
            "elementwise/neg/f32/contiguous/3x5x16",
            &[-2.310395, -3.9565501][..]
        )
    );
}

#[test]
fn the_manual_has_every_op() {
    let manual = include_str!("../../../docs/ops.md");
    let documented = |op: &String| {
        [format!("`{op}`"), format!("`{op}(")]
            .iter()
            .any(|mention| manual.contains(mention))
    };
    assert_eq!(
        all_ops()
            .iter()
            .filter(|op| !documented(op))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

#[test]
fn no_shrinking_starts_after_its_time() {
    let probe = super::Probe::new(&tensorjack_cpu::device().unwrap());
    let fault = super::judge::Fault {
        kind: super::judge::FaultKind::Value,
        message: String::new(),
    };
    let case = one_case_of_each_op().pop().unwrap();
    let shrink = |seconds| {
        let end = Instant::now() + Duration::from_secs(seconds) - Duration::from_millis(1);
        super::shrink::shrink(case.clone(), fault.clone(), &probe, end);
        probe.kernels()
    };
    assert!(shrink(0).is_empty());
    assert!(!shrink(600).is_empty());
}
