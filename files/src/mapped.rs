//! Parts of memory-mapped files.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use tensorjack::{HostBytes, Result};

use crate::errors::{failed, malformed, open, refuse_lfs_pointer};

/// Bytes of a mapped file, whose pages leave resident memory when it is dropped.
///
/// A weight that is converted, repacked or sent to a GPU is thus held once, not twice.
#[derive(Clone)]
pub struct Region {
    whole: Whole,
    range: Range<usize>,
}

#[derive(Clone)]
enum Whole {
    Mapped(Arc<Mmap>),
    InMemory(HostBytes),
}

impl Region {
    /// The whole of a file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = open(path)?;
        // SAFETY: the mapping is read-only. Nothing can stop another process from writing to the
        // file; callers state that it must not, and this crate replaces files by renaming.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| failed("map", path, error))?;
        let range = 0..map.len();
        Self {
            range,
            whole: Whole::Mapped(Arc::new(map)),
        }
        .checked(path)
    }

    /// The contents of a file that is in memory. Errors call it `name`.
    pub fn in_memory(name: &Path, bytes: HostBytes) -> Result<Self> {
        let range = 0..bytes.len();
        Self {
            range,
            whole: Whole::InMemory(bytes),
        }
        .checked(name)
    }

    fn checked(self, path: &Path) -> Result<Self> {
        if self.range.is_empty() {
            return Err(malformed(
                path,
                "the file is empty; its download may have been cut off",
            ));
        }
        refuse_lfs_pointer(self.as_ref()).map_err(|problem| malformed(path, problem))?;
        Ok(self)
    }

    /// `len` bytes from `start`, or `None` if they are not all there.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        start
            .checked_add(len)
            .filter(|&end| end <= self.range.len())?;
        let start = self.range.start + start;
        Some(Self {
            whole: self.whole.clone(),
            range: start..start + len,
        })
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        match &self.whole {
            Whole::Mapped(map) => &map[self.range.clone()],
            Whole::InMemory(bytes) => &bytes[self.range.clone()],
        }
    }
}

#[cfg(unix)]
impl Drop for Region {
    fn drop(&mut self) {
        /// Reading one byte may map a run of pages this long, neighbours' bytes included.
        const RUN: usize = 2 << 20;
        let Whole::Mapped(map) = &self.whole else {
            return;
        };
        let (start, end) = (
            self.range.start / RUN * RUN,
            self.range.end.next_multiple_of(RUN).min(map.len()),
        );
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is of a file and was never written to, so a page that another region
        // still reads comes back from the file with the same bytes. A failure only costs memory.
        let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
    }
}
