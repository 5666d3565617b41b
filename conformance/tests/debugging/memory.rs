use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tempfile::TempDir;
use tensorjack::CoreError;
use tensorjack_conformance::{CaseFile, Diff, Error, ObservationFile};

use crate::{floats, safetensors, set};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
    /// The largest allocation that this thread is granted.
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    HELD.with(|held| held.update(|(now, peak)| (now + bytes, peak.max(now + bytes))));
}

// SAFETY: every call fails or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LIMIT.get() {
            return std::ptr::null_mut();
        }
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn diff_holds_a_few_tensors_and_not_the_files() {
    const ELEMENTS: usize = 1 << 14;
    const TENSOR_BYTES: isize = 4 * ELEMENTS as isize;
    let folder = TempDir::new().unwrap();
    let values: Vec<_> = (0..ELEMENTS).map(|i| (i as f32).sin()).collect();
    let paths: Vec<_> = (0..50).map(|layer| format!("layers.{layer}")).collect();
    let layers = set(paths
        .iter()
        .map(|path| (path.as_str(), floats(&[ELEMENTS], &values))));
    for name in ["big.json", "big.safetensors"] {
        let path = folder.path().join(name);
        ObservationFile::save(&layers, &path).unwrap();
        HELD.set((0, 0));
        let [mut expected, mut actual] = [0; 2].map(|_| ObservationFile::open(&path).unwrap());
        let report = Diff::new()
            .compare_files(&mut expected, &mut actual)
            .unwrap();
        assert_eq!(report.comparisons().len(), 50);
        let tensors_held = HELD.get().1 / TENSOR_BYTES;
        assert!((2..8).contains(&tensors_held), "{name}: {tensors_held}");
    }
}

fn within_a_megabyte<T>(work: impl FnOnce() -> T) -> T {
    LIMIT.set(1 << 20);
    let result = work();
    LIMIT.set(usize::MAX);
    result
}

#[test]
fn a_case_that_outgrows_memory_ends_in_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let device = tensorjack_cpu::device().unwrap();
    let large_result =
        r#""steps":[{"op":"full","out":["y"],"shape":[500000],"value":1,"dtype":"u8"}]"#;
    let far_offset =
        r#""steps":[],"inputs":{"y":{"dtype":"f32","shape":[1],"offset":999994,"values":[1]}}"#;
    for body in [large_result, far_offset] {
        let line = format!(r#"{{"version":1,"name":"large","outputs":["y"],{body}}}"#);
        std::fs::write(&file, line).unwrap();
        let case = CaseFile::open(&file)
            .unwrap()
            .cases()
            .next()
            .unwrap()
            .unwrap();
        let result = within_a_megabyte(|| case.replay(&device, None));
        let refusal = CoreError::oom("the host refused 4000000 bytes").to_string();
        assert_eq!(result.error(), Some(&*refusal));
    }
}

#[test]
fn a_tensor_that_outgrows_memory_is_not_called_malformed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = r#"{"x":{"dtype":"U8","shape":[500000],"data_offsets":[0,500000]}}"#;
    std::fs::write(&file, safetensors(header, &vec![0; 500_000])).unwrap();
    let mut file = ObservationFile::open(&file).unwrap();
    let error = within_a_megabyte(|| file.read("x")).unwrap_err();
    assert!(
        matches!(error, Error::Core(CoreError::OutOfMemory { .. })),
        "{error}"
    );
}
