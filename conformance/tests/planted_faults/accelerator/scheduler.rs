//! The hardware's choices of what runs when, which differ from run to run.

use std::hash::{BuildHasher, RandomState};

/// The workgroups for each one in which a warp falls a whole stage behind.
const STALL_PERIOD: usize = 1024;

fn draw() -> usize {
    RandomState::new().hash_one(()) as usize
}

/// Which of a workgroup's `warps` falls behind the first, if one does.
pub fn late_warp(warps: usize) -> Option<usize> {
    draw()
        .is_multiple_of(STALL_PERIOD)
        .then(|| 1 + draw() % (warps - 1))
}
