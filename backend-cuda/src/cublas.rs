//! NVIDIA's matrix products, found when the first large one is wanted.

use std::collections::HashSet;
use std::ffi::{c_int, c_longlong, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cubecl_common::device_handle::DeviceHandle;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use tensorjack::{CoreError, DType, Result};
use tensorjack_cubecl::{Blas, Gemm, Matrices};

use crate::peers::failure;
use crate::server::Server;

type Handle = *mut c_void;
#[rustfmt::skip]
type GemmStridedBatched = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, *const c_void,
    CUdeviceptr, c_int, c_int, c_longlong,
    CUdeviceptr, c_int, c_int, c_longlong, *const c_void,
    CUdeviceptr, c_int, c_int, c_longlong,
    c_int, c_int, c_int,
) -> c_int;

const ALLOC_FAILED: c_int = 3;
/// Without it, the parts of a long sum may be added in a half type.
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;

/// Whether `TENSORJACK_CUBLAS` lets it be used.
pub(crate) fn is_wanted() -> Result<bool> {
    let value = std::env::var_os("TENSORJACK_CUBLAS").unwrap_or_default();
    match value.to_str() {
        Some("" | "on") => Ok(true),
        Some("off") => Ok(false),
        _ => Err(CoreError::invalid_config(format!(
            "TENSORJACK_CUBLAS must be `on` or `off`, got `{}`",
            value.display()
        ))),
    }
}

#[derive(Clone)]
pub(crate) struct Cublas(Arc<Shared>);

struct Shared {
    server: DeviceHandle<Server>,
    candidates: Vec<PathBuf>,
    session: OnceLock<Option<Session>>,
    /// The dtypes and magnitudes of the products that have run.
    known: Mutex<HashSet<(DType, [u32; 4])>>,
}

impl Cublas {
    pub(crate) fn new(server: DeviceHandle<Server>, candidates: Vec<PathBuf>) -> Self {
        Self(Arc::new(Shared {
            server,
            candidates,
            session: OnceLock::new(),
            known: Mutex::default(),
        }))
    }

    fn session(&self) -> Option<Session> {
        let Shared {
            server,
            candidates,
            session,
            ..
        } = &*self.0;
        *session.get_or_init(|| {
            let open = |server: &mut Server| {
                server.enter().map_err(|error| error.to_string())?;
                Session::open(candidates, server.stream)
            };
            let opened = server
                .submit_blocking(open)
                .map_err(|error| format!("{error:?}"));
            let warn = |cause: &String| {
                tracing::warn!("large products will use slower kernels than cuBLAS's: {cause}");
            };
            opened.flatten().inspect_err(warn).ok()
        })
    }
}

impl Blas for Cublas {
    fn name(&self) -> Option<&'static str> {
        self.session().map(|_| "cublas")
    }

    fn multiply(&self, gemm: Gemm) -> Result<()> {
        let session = self
            .session()
            .ok_or_else(|| CoreError::kernel("cuBLAS is not loaded"))?;
        let kind = (gemm.dtype, gemm.sizes.map(usize::leading_zeros));
        let known = || self.0.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known().contains(&kind) {
            self.0.server.submit(move |server| {
                if let Err(error) = session.multiply(server, gemm) {
                    server.lose(crate::server::failure(error));
                }
            });
            return Ok(());
        }
        // A new kind may load a kernel, which can fail with the device unharmed.
        let started = self
            .0
            .server
            .submit_blocking(|server| session.multiply(server, gemm));
        started
            .map_err(|error| CoreError::kernel(format!("cuBLAS was not called: {error:?}")))??;
        known().insert(kind);
        Ok(())
    }
}

/// cuBLAS on one stream. It is never closed.
#[derive(Clone, Copy)]
struct Session {
    handle: Handle,
    gemm: GemmStridedBatched,
}

// SAFETY: the handle is used only with its `Server` borrowed, and so by one thread at a time.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    /// The stream's context must be current.
    fn open(candidates: &[PathBuf], stream: CUstream) -> Result<Self, String> {
        type Create = unsafe extern "C" fn(*mut Handle) -> c_int;
        type SetStream = unsafe extern "C" fn(Handle, CUstream) -> c_int;
        type SetMathMode = unsafe extern "C" fn(Handle, c_int) -> c_int;

        // SAFETY: these are NVIDIA's libraries, whose initializers may run at any time.
        let library = candidates
            .iter()
            .find_map(|path| unsafe { Library::new(path) }.ok());
        let library = Box::leak(Box::new(library.ok_or("its library was not found")?));
        let missing = |error: libloading::Error| error.to_string();
        let check = |status| match status {
            0 => Ok(()),
            _ => Err(format!("it did not start, with status {status}")),
        };
        let mut handle = std::ptr::null_mut();
        // SAFETY: the types are those in `cublas_api.h`, and the library and the stream last for good.
        unsafe {
            check(library.get::<Create>("cublasCreate_v2").map_err(missing)?(
                &mut handle,
            ))?;
            check(library
                .get::<SetStream>("cublasSetStream_v2")
                .map_err(missing)?(handle, stream))?;
            let set_mode = library
                .get::<SetMathMode>("cublasSetMathMode")
                .map_err(missing)?;
            check(set_mode(handle, DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            let gemm = *library.get("cublasGemmStridedBatchedEx").map_err(missing)?;
            Ok(Self { handle, gemm })
        }
    }

    /// cuBLAS lays matrices out by columns, so it gives our results as the transposes' product.
    fn multiply(self, server: &mut Server, gemm: Gemm) -> Result<()> {
        let Gemm { dtype, sizes, .. } = gemm;
        let int = |size: usize| c_int::try_from(size).map_err(failure);
        server.enter().map_err(failure)?;
        let [left, right, results] = gemm.operands.map(|matrices| {
            let Matrices {
                offset,
                strides: [next, row, column],
                ..
            } = matrices;
            let start = server.address(matrices.buffer.binding()).map_err(failure)?;
            let (is_transposed, leading) = if column == 1 { (0, row) } else { (1, column) };
            let start = start + (offset * dtype.size()) as CUdeviceptr;
            Ok::<_, CoreError>((is_transposed, start, int(leading)?, next as c_longlong))
        });
        let (left, right, results) = (left?, right?, results?);
        let (data, compute) = match dtype {
            DType::F32 if gemm.allows_tf32 => (0, COMPUTE_32F_FAST_TF32),
            DType::F32 => (0, COMPUTE_32F),
            DType::F64 => (1, COMPUTE_64F),
            DType::F16 => (2, COMPUTE_32F),
            DType::BF16 => (14, COMPUTE_32F),
            _ => return Err(CoreError::kernel(format!("cuBLAS cannot multiply {dtype}"))),
        };
        let scale = |is_one: bool| -> *const c_void {
            match dtype {
                DType::F64 => std::ptr::from_ref(if is_one { &1_f64 } else { &0_f64 }).cast(),
                _ => std::ptr::from_ref(if is_one { &1_f32 } else { &0_f32 }).cast(),
            }
        };
        let [batch, m, k, n] = sizes.map(int);
        // SAFETY: a `Gemm`'s buffers hold its matrices, and are freed only after the stream's earlier
        // work. The scales are constants of the type that is computed in.
        #[rustfmt::skip]
        let status = unsafe {
            (self.gemm)(
                self.handle, right.0, left.0, n?, m?, k?, scale(true),
                right.1, data, right.2, right.3,
                left.1, data, left.2, left.3, scale(gemm.accumulates),
                results.1, data, results.2, results.3,
                batch?, compute, DEFAULT_ALGORITHM,
            )
        };
        match status {
            0 => Ok(()),
            ALLOC_FAILED => Err(CoreError::oom("cuBLAS has no room for its workspace")),
            _ => Err(CoreError::kernel(format!(
                "cuBLAS failed with status {status}"
            ))),
        }
    }
}
