//! The host's threads and memory. A system may grant more than it has, and end the process that uses it.

use sysinfo::System;
use tensorjack::{CoreError, Result};

pub(crate) const HAS_THREADS: bool = cfg!(not(target_family = "wasm"));
/// Less than this is taken for granted.
pub(crate) const LARGE_BYTES: usize = 1 << 28;

/// The memory that is free, where the system tells.
pub(crate) fn free_bytes() -> Option<u64> {
    let mut system = sysinfo::IS_SUPPORTED_SYSTEM.then(System::new)?;
    system.refresh_memory();
    let in_container = system.cgroup_limits();
    let in_container = in_container.map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    Some(system.available_memory().min(in_container))
}

/// Fails as out of memory unless the host has room for `bytes`, and as much again for a backend's
/// staging or scratch.
pub(crate) fn check_room(bytes: usize) -> Result<()> {
    if cfg!(target_family = "wasm") && bytes >= LARGE_BYTES {
        let message = format!(
            "a tensor of {} MiB is too large to be safe in WebAssembly",
            bytes >> 20
        );
        return Err(CoreError::oom(message));
    }
    let Some(free) = (bytes >= LARGE_BYTES).then(free_bytes).flatten() else {
        return Ok(());
    };
    let needed = 2 * bytes as u64 + 4 * LARGE_BYTES as u64;
    match needed <= free {
        true => Ok(()),
        false => Err(CoreError::oom(format!(
            "a tensor of {} MiB needs {} MiB of the host's memory to be safe, and {} are free",
            bytes >> 20,
            needed >> 20,
            free >> 20
        ))),
    }
}

/// Zeros for a large input, which cost nothing until they are written.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn zeros(bytes: usize) -> Result<memmap2::MmapMut> {
    check_room(bytes)?;
    let memory = memmap2::MmapMut::map_anon(bytes).map_err(|error| {
        CoreError::oom(format!("the host refused {bytes} bytes")).with_source(error)
    })?;
    // Faulting small pages in takes longer than the case does. It is only advice.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

#[cfg(target_family = "wasm")]
pub(crate) fn zeros(bytes: usize) -> Result<Vec<u8>> {
    check_room(bytes).map(|()| vec![0; bytes])
}
