//! Recordings of slice writes, since a decoder repeats the same one for every token.

use super::bug::Bug;

/// The launches after which a recording pays for itself.
const WARM_UP: usize = 64;

/// The last slice write into a buffer.
#[derive(Default)]
pub struct Recording {
    /// The dim and the shapes. The start is an argument, which a replay patches.
    key: Vec<usize>,
    runs: usize,
    start: usize,
}

impl Recording {
    /// Notes a launch, and gives the start that it runs with.
    pub fn launch(&mut self, bug: Option<Bug>, key: Vec<usize>, start: usize) -> usize {
        if self.key != key {
            (self.key, self.runs) = (key, 0);
        }
        self.runs += 1;
        if self.runs <= WARM_UP || bug != Some(Bug::ReplayKeepsStart) {
            self.start = start;
        }
        self.start
    }
}
