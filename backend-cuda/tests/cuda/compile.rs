//! Compiles the backend's kernels to machine code with NVRTC, which needs no GPU.
//! `scripts/compile-kernels` installs NVRTC and runs these tests.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{CStr, CString};

use cubecl::prelude::*;
use cudarc::nvrtc::{result as nvrtc, sys};
use tensorjack::backend::Operand;
use tensorjack::{DType, Spec, Tensor};
use tensorjack_conformance::Suite;
use tensorjack_cubecl::cubecl;
use tensorjack_cubecl::custom::{self, Definition, GpuKernel};

use crate::simulated::{self, Recorded, Source};

const ARCHITECTURES: [&str; 2] = ["sm_80", "sm_90"];

/// Gives NVRTC's log if `source` does not compile.
fn compile(source: &Source, architecture: &str) -> Result<(), String> {
    let include = cubecl_cuda::install::include_path();
    let options = [
        format!("--gpu-architecture={architecture}"),
        format!("--include-path={}", include.display()),
        format!("--include-path={}", include.join("cccl").display()),
    ];
    let code = CString::new(source.code.as_str()).unwrap();
    let program = nvrtc::create_program(&code, None).unwrap();
    let mut machine_code_bytes = 0;
    // SAFETY: `program` is live until the last call, and NVRTC ends its log with a zero.
    let log = unsafe {
        if nvrtc::compile_program(program, &options).is_ok() {
            sys::nvrtcGetCUBINSize(program, &mut machine_code_bytes)
                .result()
                .unwrap();
        }
        let log = CStr::from_ptr(nvrtc::get_program_log(program).unwrap().as_ptr())
            .to_string_lossy()
            .into_owned();
        nvrtc::destroy_program(program).unwrap();
        log
    };
    if machine_code_bytes > 0 {
        Ok(())
    } else {
        Err(format!("{} for {architecture}:\n{log}", source.name))
    }
}

fn failures(sources: &[Source]) -> Vec<String> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |first| {
        let mine = sources.iter().skip(first).step_by(threads);
        mine.flat_map(|source| {
            ARCHITECTURES.map(|architecture| compile(source, architecture).err())
        })
        .flatten()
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

/// Every kernel that the suite's cases launch on a device with an A100's features.
fn launched_by_the_suite(index: usize) -> Vec<Source> {
    let (device, Recorded { sources, .. }) = simulated::device(index).unwrap();
    let failures = Suite::new().launch(&device);
    assert!(failures.is_empty(), "{failures:#?}");
    // The suite's products may all be too small for tensor cores.
    for dtype in [DType::F16, DType::BF16] {
        let x = Tensor::ones([256, 256], dtype, &device).unwrap();
        x.matmul(&x)
            .unwrap()
            .linear(&x, None)
            .unwrap()
            .linear(&x, Some(&x.narrow(0, 0, 1).unwrap().squeeze(0).unwrap()))
            .unwrap();
    }
    let sources = sources.lock().unwrap().clone();
    for variant in ["mma_sync", "__shfl_xor_sync", "__half", "tanh("] {
        assert!(
            sources.iter().any(|source| source.code.contains(variant)),
            "no kernel has {variant}"
        );
    }
    sources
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

fn assert_all_compile(sources: &[Source]) {
    let mut counts = BTreeMap::<_, usize>::new();
    sources
        .iter()
        .for_each(|source| *counts.entry(&source.name).or_default() += 1);
    let failures = failures(sources);
    assert!(
        failures.is_empty(),
        "{} failures, among them\n{}",
        failures.len(),
        failures[..failures.len().min(5)].join("\n")
    );
    println!(
        "{} kernels compile for {ARCHITECTURES:?}: {counts:#?}",
        sources.len()
    );
}

/// A kernel's name is one of its lines, so each kernel is compiled at least once.
#[test]
#[ignore = "needs NVRTC"]
fn each_form_of_statement_compiles() {
    let mut seen = HashSet::new();
    let mut sources = launched_by_the_suite(100);
    sources.retain(|source| {
        source
            .code
            .lines()
            .filter(|line| seen.insert(form(line)))
            .count()
            > 0
    });
    assert_all_compile(&sources);
}

#[test]
#[ignore = "needs NVRTC, and takes long"]
fn every_launched_kernel_compiles() {
    assert_all_compile(&launched_by_the_suite(101));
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
    let (device, Recorded { sources, .. }) = simulated::device(102).unwrap();
    let no_inputs: [Operand; 0] = [];
    custom::launch(
        &**device.backend(),
        Planted,
        8,
        &no_inputs,
        &[],
        &[Spec::new([8], DType::F32)],
    )
    .unwrap();
    let failures = failures(&sources.lock().unwrap());
    assert_eq!(failures.len(), ARCHITECTURES.len());
    assert!(failures[0].contains("integral"), "{}", failures[0]);
}
