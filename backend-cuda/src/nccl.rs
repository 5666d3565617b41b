//! NVIDIA's collectives, found when the program runs.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{CUdeviceptr as Address, CUstream};
use libloading::Library;
use tensorjack::backend::Collective;
use tensorjack::{CoreError, DType, Result, Spec};
use tensorjack_cubecl::Channel;
use tensorjack_cubecl::cubecl::server::Handle;

use crate::peers::Stream;

const SUM: c_int = 0;
const BYTE: c_int = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u8; 128]);

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Comm(*mut c_void);

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Comm {}

pub(crate) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: it is NVIDIA's library, whose initializers may run at any time.
    let open = |name| unsafe { Library::new(name) }.ok();
    let found = LIBRARY.get_or_init(|| ["libnccl.so.2", "libnccl.so"].into_iter().find_map(open));
    found.as_ref().ok_or_else(|| {
        CoreError::device_not_available(
            "libnccl.so.2 was not found: install NCCL, and put it on the search path",
        )
    })
}

/// # Safety
///
/// `F` must be the type of the function `name`.
unsafe fn call<F: Copy>(name: &str, call: impl FnOnce(F) -> c_int) -> Result<()> {
    type Explain = unsafe extern "C" fn(c_int) -> *const c_char;
    let missing = |_| CoreError::device_not_available(format!("NCCL has no {name}: it is too old"));
    // SAFETY: the caller gives the right type, and the library is never closed.
    let status = call(*unsafe { library()?.get::<F>(name) }.map_err(missing)?);
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the type is that in `nccl.h`, and the result is a constant string.
    let cause = unsafe {
        CStr::from_ptr(library()?
            .get::<Explain>("ncclGetErrorString")
            .map_err(missing)?(status))
    };
    Err(CoreError::kernel(format!(
        "{name}: {}",
        cause.to_string_lossy()
    )))
}

pub(crate) fn new_id() -> Result<Vec<u8>> {
    type Make = unsafe extern "C" fn(*mut Id) -> c_int;
    let mut id = Id([0; _]);
    // SAFETY: the type is that in `nccl.h`, and the pointer is live.
    unsafe { call("ncclGetUniqueId", |f: Make| f(&mut id)) }?;
    Ok(id.0.into())
}

pub(crate) struct Member {
    stream: Stream,
    size: usize,
    /// `None` once it has been aborted.
    comm: Mutex<Option<Comm>>,
}

impl Member {
    pub(crate) fn join(stream: Stream, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        type Init = unsafe extern "C" fn(*mut Comm, c_int, Id, c_int) -> c_int;
        let id = Id(id
            .try_into()
            .map_err(|_| CoreError::invalid_config("that is not an NCCL id"))?);
        let mut comm = Comm(std::ptr::null_mut());
        stream.enter()?;
        // SAFETY: the type is that in `nccl.h`, and the pointer is live.
        unsafe {
            call("ncclCommInitRank", |f: Init| {
                f(&mut comm, size as c_int, id, rank as c_int)
            })
        }?;
        Ok(Self {
            stream,
            size,
            comm: Mutex::new(Some(comm)),
        })
    }

    fn end(&self, comm: Option<Comm>, how: &str) {
        type End = unsafe extern "C" fn(Comm) -> c_int;
        if let (Some(comm), Ok(())) = (comm, self.stream.enter()) {
            // SAFETY: both ways to end have this type, and nothing else holds `comm`. A failure only leaks it.
            let _ = unsafe { call(how, |f: End| f(comm)) };
        }
    }
}

fn type_code(dtype: DType) -> Result<c_int> {
    Ok(match dtype {
        DType::U8 => BYTE,
        DType::I32 => 2,
        DType::U32 => 3,
        DType::I64 => 4,
        DType::F32 => 7,
        DType::F64 => 8,
        _ => return Err(CoreError::unsupported("a sum", dtype, "NCCL")),
    })
}

impl Channel for Member {
    fn run(
        &self,
        collective: Collective,
        spec: &Spec,
        input: Handle,
        output: Handle,
    ) -> Result<()> {
        /// The second number is the reduction, or else the root.
        type Many =
            unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Comm, CUstream) -> c_int;
        type Gather = unsafe extern "C" fn(Address, Address, usize, c_int, Comm, CUstream) -> c_int;
        type Pair = unsafe extern "C" fn(Address, usize, c_int, c_int, Comm, CUstream) -> c_int;

        let (from, to) = (self.stream.pointer(&input)?, self.stream.pointer(&output)?);
        let held = self.comm.lock().unwrap_or_else(PoisonError::into_inner);
        let comm = held.ok_or_else(|| CoreError::io("another rank has failed"))?;
        let (count, bytes, stream) = (spec.numel(), spec.byte_len(), self.stream.raw);
        self.stream.enter()?;
        // SAFETY: the types are those in `nccl.h`. The backend sized both buffers for this call, and
        // reuses or frees them only in the order of this stream.
        unsafe {
            let sum = |name, count| {
                let code = type_code(spec.dtype())?;
                call(name, |f: Many| f(from, to, count, code, SUM, comm, stream))
            };
            let pair = |name, buffer, peer: usize| {
                call(name, |f: Pair| {
                    f(buffer, bytes, BYTE, peer as c_int, comm, stream)
                })
            };
            match collective {
                Collective::AllReduce => sum("ncclAllReduce", count),
                Collective::ReduceScatter => sum("ncclReduceScatter", count / self.size),
                Collective::AllGather => call("ncclAllGather", |f: Gather| {
                    f(from, to, bytes, BYTE, comm, stream)
                }),
                Collective::Broadcast(root) => call("ncclBroadcast", |f: Many| {
                    f(from, to, bytes, BYTE, root as c_int, comm, stream)
                }),
                Collective::Send(peer) => pair("ncclSend", from, peer),
                Collective::Receive(peer) => pair("ncclRecv", to, peer),
                later => Err(CoreError::not_implemented(format!("{later:?} on NCCL"))),
            }
        }
    }

    fn abort(&self) {
        // Freeing a communicator that is in a call would be unsound.
        if let Ok(mut comm) = self.comm.try_lock() {
            self.end(comm.take(), "ncclCommAbort");
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let comm = self
            .comm
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        self.end(comm, "ncclCommDestroy");
    }
}
