//! Compiles the backend's kernels to machine code with NVRTC, which needs no GPU.
//! `scripts/compile-kernels` installs NVRTC and runs these tests.

#[allow(dead_code, reason = "only its compiler is wanted")]
#[path = "../../../src/nvrtc.rs"]
mod nvrtc;

use std::collections::{BTreeMap, HashSet};

use cubecl::prelude::*;
use tensorjack::{DType, Tensor};
use tensorjack_conformance::Suite;
use tensorjack_cubecl::cubecl;
use tensorjack_cubecl::custom::{Definition, GpuKernel};

use super::{emulated, launch, open};
use nvrtc::Nvrtc;

const CAPABILITIES: [u32; 4] = [75, 80, 89, 90];

/// A kernel as NVRTC would get it.
struct Source {
    name: String,
    code: String,
    capability: u32,
}

/// The kernels that `body` launches on a device of this compute capability. `None` in that device's process.
fn recorded(capability: u32, body: impl FnOnce()) -> Option<Vec<Source>> {
    let folder = tempfile::tempdir().unwrap();
    let settings = [
        ("EMULATOR_SM", &*capability.to_string()),
        ("TENSORJACK_CUBLAS", "off"),
        ("EMULATOR_RECORD", folder.path().to_str().unwrap()),
    ];
    if !emulated(&settings, body) {
        return None;
    }
    let files = folder
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut sources: Vec<_> = files
        .map(|path| Source {
            name: path
                .file_name()
                .unwrap()
                .to_string_lossy()
                .split('-')
                .next()
                .unwrap()
                .into(),
            code: std::fs::read_to_string(path).unwrap(),
            capability,
        })
        .collect();
    // Short ones first, so that a sample is quick to compile.
    sources.sort_by(|a, b| (a.code.len(), &a.name).cmp(&(b.code.len(), &b.name)));
    Some(sources)
}

/// NVRTC's messages for each of `sources` that does not compile.
fn failures(sources: &[Source]) -> Vec<String> {
    let nvrtc = Nvrtc::find().unwrap();
    let compile = |Source {
                       name,
                       code,
                       capability,
                   }: &Source| {
        match nvrtc.compile(code, &nvrtc.options(*capability)) {
            Ok(machine_code) if machine_code.starts_with(b"\x7fELF") => None,
            Ok(_) => Some(format!("{name} for sm_{capability} gave no machine code")),
            Err(log) => Some(format!("{name} for sm_{capability}:\n{log}")),
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |first| {
        sources
            .iter()
            .skip(first)
            .step_by(threads)
            .filter_map(compile)
            .collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|first| scope.spawn(move || share(first)))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    })
}

fn launch_the_suite() {
    let device = open().unwrap();
    // These run the kernels of the rest again, in other chains or at other sizes.
    let suite = ["extended/", "grown/", "models/", "limits/"]
        .into_iter()
        .fold(Suite::new(), Suite::with_skip);
    let failures = suite.launch(&device);
    assert!(failures.is_empty(), "{failures:#?}");
    // The suite's products may all be too small for tensor cores.
    for dtype in [DType::F16, DType::BF16] {
        let x = Tensor::ones([256, 256], dtype, &device).unwrap();
        let bias = x.narrow(0, 0, 1).unwrap().squeeze(0).unwrap();
        let product = x.matmul(&x).unwrap().linear(&x, None).unwrap();
        product.linear(&x, Some(&bias)).unwrap().to_bytes().unwrap();
    }
}

/// A line without the numbers that only tell variables and constants apart. Those in type names stay.
fn form(line: &str) -> String {
    let mut form = String::new();
    let mut in_name = false;
    for c in line.chars() {
        in_name = c.is_ascii_alphabetic() || (in_name && c.is_ascii_digit());
        form.extend((in_name || !c.is_ascii_digit()).then_some(c));
    }
    form
}

/// Compiles what `choose` keeps of each architecture's kernels.
fn assert_all_compile(mut choose: impl FnMut(&Source) -> bool) {
    let mut chosen = Vec::new();
    for capability in CAPABILITIES {
        let Some(sources) = recorded(capability, launch_the_suite) else {
            return;
        };
        let has = |text| sources.iter().any(|source| source.code.contains(text));
        for variant in ["mma_sync", "__shfl_xor_sync", "__half", "tanh("] {
            assert!(has(variant), "no kernel for sm_{capability} has {variant}");
        }
        assert_eq!(has("__nv_bfloat16, nvcuda::wmma::"), capability >= 80);
        chosen.extend(sources.into_iter().filter(&mut choose));
    }
    let failures = failures(&chosen);
    assert!(
        failures.is_empty(),
        "{} failures, among them\n{}",
        failures.len(),
        failures[..failures.len().min(5)].join("\n")
    );
    let mut counts = BTreeMap::<_, usize>::new();
    for source in &chosen {
        *counts.entry(source.capability).or_default() += 1;
    }
    let version = Nvrtc::find().unwrap().version().unwrap();
    println!("kernels that NVRTC {version} compiled, by compute capability: {counts:?}");
}

/// A kernel's name is one of its lines, so each kernel is compiled at least once for each architecture.
#[test]
#[ignore = "needs NVRTC"]
fn each_form_of_statement_compiles() {
    let mut seen = HashSet::new();
    assert_all_compile(|source| {
        // What compiles for the oldest architecture does for all, but each has its own tensor cores.
        let is_specific = |line: &str| line.contains("__global__") || line.contains("wmma");
        let keys = source
            .code
            .lines()
            .map(|line| (is_specific(line).then_some(source.capability), form(line)));
        keys.filter(|key| seen.insert(key.clone())).count() > 0
    });
}

#[test]
#[ignore = "needs NVRTC, and takes long"]
fn every_launched_kernel_compiles() {
    assert_all_compile(|_| true);
}

/// Valid WGSL, but C++ has no `%` for floats.
#[cube]
fn float_remainder(result: &mut Array<f32>) {
    result[ABSOLUTE_POS] = f32::cast_from(ABSOLUTE_POS) % 1.5;
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Planted;

impl GpuKernel for Planted {
    fn define(&self, kernel: &mut Definition) {
        let result = kernel.output();
        float_remainder::expand(kernel.scope(), result);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_planted_cuda_error_is_caught() {
    let launch_it = || drop(launch(Planted, 8, 8, &open().unwrap()).unwrap());
    let Some(sources) = recorded(80, launch_it) else {
        return;
    };
    let failures = failures(&sources);
    assert_eq!(failures.len(), 1);
    assert!(failures[0].contains("integral"), "{}", failures[0]);
}
