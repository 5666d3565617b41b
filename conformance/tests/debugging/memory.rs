use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tempfile::TempDir;
use tensorjack_conformance::{Diff, ObservationFile};

use crate::{floats, set};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    HELD.with(|held| held.update(|(now, peak)| (now + bytes, peak.max(now + bytes))));
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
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
