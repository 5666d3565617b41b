//! Guard memory around a kernel's outputs.
//!
//! A backend allocates its own outputs. So three buffers of an output's size are made just before
//! the launch, and the middle one is freed. An allocator that reuses memory puts the output there,
//! on values that show if they are kept, and between two guards.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorjack::backend::{Backend, Buffer, Operand};
use tensorjack::{DType, Layout, Result, Spec};

use super::tensor::poison;
use super::wrapper::{Hook, Launch};

/// Enough for a kernel with two outputs and the copies of its operands.
const MOST_OUTPUTS: usize = 4;

#[derive(Default)]
pub(super) struct Guards(Mutex<Vec<Pair>>);

struct Pair {
    kernel: String,
    /// Made before the output's place, and after it.
    guards: [Operand; 2],
}

/// Unlike poison, which a kernel that overruns may be copying.
fn pattern(dtype: DType, length: usize) -> Vec<u8> {
    let byte = |i| match dtype {
        DType::Bool => u8::from(i % 3 == 1),
        _ => 0x3c,
    };
    (0..length * dtype.size()).map(byte).collect()
}

impl Guards {
    fn pairs(&self) -> MutexGuard<'_, Vec<Pair>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Words on a guard that has changed, if one has.
    pub fn damage(&self, backend: &dyn Backend) -> Result<Option<String>> {
        for Pair { kernel, guards } in self.pairs().iter() {
            let expected = pattern(guards[0].dtype(), guards[0].layout().numel());
            for guard in guards {
                let found = backend.download(guard)?;
                if let Some(at) = found.iter().zip(&expected).position(|(a, b)| a != b) {
                    return Ok(Some(format!(
                        "{kernel} wrote outside its output: a guard of {} bytes changed from byte {at}",
                        expected.len()
                    )));
                }
            }
        }
        Ok(None)
    }
}

impl Hook for Guards {
    fn launch(&self, launch: &Launch<'_>, inputs: &mut [Operand]) -> Result<Vec<Buffer>> {
        let backend = launch.backend;
        let guard = |output: &Spec| {
            let (dtype, length) = (output.dtype(), output.numel());
            let buffer = backend.upload(pattern(dtype, length).into(), dtype);
            buffer.map(|buffer| Operand::new(buffer, Layout::dense(&[length]), dtype))
        };
        let (mut pairs, mut places) = (self.pairs(), Vec::new());
        for output in launch.outputs.iter().take(MOST_OUTPUTS - pairs.len()) {
            let (before, dtype) = (guard(output)?, output.dtype());
            places.push(backend.upload(vec![poison(dtype); output.byte_len()].into(), dtype)?);
            pairs.push(Pair {
                kernel: launch.op.name().into(),
                guards: [before, guard(output)?],
            });
        }
        if !places.is_empty() {
            drop(places);
            // A backend may free memory only once its queue has passed it. An error here is that
            // of a case on another thread, whose own read will meet it too.
            let _ = backend.synchronize();
        }
        launch.run(inputs)
    }
}
