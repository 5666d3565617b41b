//! Large products of half types, through cubek.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use cubecl::ir::{FloatKind, StorageType};
use cubecl::prelude::{Runtime, TensorBinding};
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::launch_tiling;
use cubek::matmul::routines::BlueprintStrategy;
use cubek::matmul::routines::simple::{SimpleAlgorithm, SimpleArgs};
use cubek::std::InputBinding;
use tensorjack::{CoreError, DType, Layout, Result};

use crate::device::{Array, Gpu, Guarded, Variant, lock};

/// Below this on any side, our own kernels are as fast and are already compiled.
const MIN_SIDE: usize = 64;

/// cubek's product, with the runtime type erased.
pub(crate) trait TensorCores: Send + Sync {
    /// Takes three arrays of rank 3. False means that cubek has no kernel for them.
    fn multiply(&self, gpu: &Gpu, a: &Array, b: &Array, result: &Array) -> Result<bool>;
}

/// The product of `[..., m, k]` and `[..., k, n]`, if tensor cores suit it.
pub(super) fn try_product(gpu: &Gpu, a: &Array, b: &Array, dtype: DType) -> Result<Option<Array>> {
    let Some(cores) = gpu
        .tensor_cores
        .as_ref()
        .filter(|_| a.dtype == b.dtype && a.dtype.size() == 2)
    else {
        return Ok(None);
    };
    let (Some(a), Some(b)) = (as_stack(a), as_stack(b)) else {
        return Ok(None);
    };
    if !b.shape()[2].is_multiple_of(8) || !gpu.trusts(Variant::TensorCores) {
        return Ok(None);
    }
    let result = gpu.empty(&[a.shape()[0], a.shape()[1], b.shape()[2]], dtype)?;
    Ok(cores.multiply(gpu, &a, &b, &result)?.then_some(result))
}

/// `x` with rank 3, if it is a dense stack of large matrices or of their transposes.
fn as_stack(x: &Array) -> Option<Array> {
    let dims: Vec<_> = x.layout.dims().collect();
    let (batch, &[rows, columns]) = dims.split_last_chunk()?;
    let is_dense = |matrix: [(usize, usize); 2]| {
        Layout::strided(batch.iter().copied().chain(matrix), x.layout.offset()).is_dense()
    };
    // Only the side that runs along memory is loaded in vectors.
    let fills_vectors = |[outer, inner]: [(usize, usize); 2]| {
        outer.0.min(inner.0) >= MIN_SIDE && inner.0.is_multiple_of(8) && is_dense([outer, inner])
    };
    let stack = (
        batch.iter().map(|&(size, _)| size).product(),
        rows.0 * columns.0,
    );
    (fills_vectors([rows, columns]) || fills_vectors([columns, rows]))
        .then(|| x.viewed(Layout::strided([stack, rows, columns], 0)))
}

pub(crate) struct Cubek<R: Runtime> {
    client: Arc<Guarded<R>>,
    /// The calls that have run. cubek may compile a kernel for any other.
    known: Mutex<HashSet<[(Layout, DType); 3]>>,
}

impl<R: Runtime> Cubek<R> {
    pub(crate) fn new(client: Arc<Guarded<R>>) -> Self {
        Self {
            client,
            known: Mutex::default(),
        }
    }

    fn launch(&self, arrays: [&Array; 3]) -> bool {
        let [lhs, rhs, out] = arrays.map(|array| {
            StorageType::from(match array.dtype {
                DType::F16 => FloatKind::F16,
                DType::BF16 => FloatKind::BF16,
                _ => FloatKind::F32,
            })
        });
        let [a, b, result] = arrays.map(|array| {
            let (strides, shape) = (array.layout.strides().into(), array.shape().into());
            // SAFETY: each layout starts at the start of its buffer, and lies within it.
            unsafe { TensorBinding::<R>::from_raw_parts(array.memory.handle(), strides, shape) }
        });
        let launched = launch_tiling::launch_ref::<R, SimpleAlgorithm>(
            self.client.inner(),
            InputBinding::new(a, lhs),
            InputBinding::new(b, rhs),
            result,
            &BlueprintStrategy::Inferred(SimpleArgs {
                multi_rows: true,
                ..SimpleArgs::default()
            }),
            &mut MatmulElems::from_globals(&MatmulGlobalElems { lhs, rhs, out }),
        );
        launched
            .inspect_err(|error| tracing::debug!("cubek has no kernel for a product: {error}"))
            .is_ok()
    }
}

impl<R: Runtime> TensorCores for Cubek<R> {
    fn multiply(&self, gpu: &Gpu, a: &Array, b: &Array, result: &Array) -> Result<bool> {
        let arrays = [a, b, result];
        let call = arrays.map(|array| (array.layout.clone(), array.dtype));
        let is_known = lock(&self.known).contains(&call);
        let launched = if is_known {
            self.launch(arrays)
        } else {
            let first = || {
                let launched = self.launch(arrays);
                self.client.inner().flush().map(|()| launched)
            };
            self.client.alone(first, |cause| {
                CoreError::kernel(format!(
                    "cubek's product did not compile or launch: {cause}"
                ))
            })?
        };
        if launched {
            gpu.meter.count_launch();
            if !is_known && lock(&self.known).insert(call) {
                gpu.meter.count_compilation();
            }
        }
        Ok(launched)
    }
}
