//! What contracts are written with.

use tensorjack::CoreError;
use tensorjack::DType;
use tensorjack::Device;
use tensorjack::Result;
use tensorjack::Tensor;

use super::super::Layout;
use super::super::catalog;
use super::super::judge::judge_outputs;
use super::super::probe::Probe;
use crate::case::Script;
use crate::case::invariants::copy;
use crate::case::run::Stop;
use crate::case::run::read;

pub(crate) enum Breach {
    Broken(String),
    Error(CoreError),
    Unsupported(&'static str),
}

impl From<CoreError> for Breach {
    fn from(error: CoreError) -> Self {
        Self::Error(error)
    }
}

impl Breach {
    pub fn within(self, context: &str) -> Self {
        match self {
            Self::Broken(message) => Self::Broken(format!("{context}, {message}")),
            other => other,
        }
    }
}

pub(super) fn needs_threads() -> Result<(), Breach> {
    let lacking = Breach::Unsupported("this platform has no threads");
    crate::host::HAS_THREADS.then_some(()).ok_or(lacking)
}

/// The first case of each op, with values that `seed` decides.
pub(super) fn every_op(seed: &str) -> Vec<Script> {
    let entries = catalog::all_families().flat_map(|family| family.1);
    let case = |catalog::Entry { op, dtypes, forms }| {
        forms[0].case(&format!("{op} ({seed})"), op, dtypes[0], Layout::Contiguous)
    };
    entries.map(case).collect()
}

/// Has the oracle judge the outputs of a case, unless the device lacks one of its dtypes.
pub(super) fn expect_right(
    case: &Script,
    outputs: Result<Vec<Tensor>, Stop>,
    device: &Device,
) -> Result<(), Breach> {
    let judged = judge_outputs(case, outputs, None, &Probe::new(device));
    judged
        .map(drop)
        .map_err(|fault| Breach::Broken(format!("{}: {}", case.name, fault.message)))
}

/// A vector in a buffer that the backend made, since it may never write to an upload.
pub(super) fn vector(
    length: usize,
    element: impl Fn(usize) -> usize,
    device: &Device,
) -> Result<Tensor> {
    copy(&Tensor::from_vec(
        (0..length).map(|i| element(i) as f32).collect(),
        [length],
        device,
    )?)
}

pub(super) fn expect(
    what: &str,
    tensor: &Tensor,
    element: impl Fn(usize) -> usize,
) -> Result<(), Breach> {
    match read(tensor)?
        .iter()
        .enumerate()
        .find(|&(i, value)| value.float() != element(i) as f64)
    {
        Some((i, value)) => Err(Breach::Broken(format!(
            "{what}: element {i} is {value}, expected {}",
            element(i)
        ))),
        None => Ok(()),
    }
}

pub(super) type Work = fn(&Tensor) -> Result<Tensor>;

/// One op for each kind of kernel. Each turns a vector of ones into ones.
pub(super) const KERNELS: &[(&str, Work)] = &[
    ("full", |x| x.full_like(1)),
    ("contiguous", |x| {
        x.narrow(0, 0, 1)?.expand(x.shape())?.contiguous()
    }),
    ("abs", Tensor::abs),
    ("mul", |x| x.mul(x)),
    ("eq", |x| x.eq(x)),
    ("where", |x| x.eq(x)?.where_cond(x, &x.zeros_like()?)),
    ("cast", |x| x.cast(DType::I32)),
    ("sum", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [0, 2]], 0)?.sum([1], false)
    }),
    ("argmax", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [1, 1]], 0)?.argmax(1, false)
    }),
    ("cumsum", |x| {
        x.narrow(0, 0, 1)?.pad([[0, x.numel() - 1]], 0)?.cumsum(0)
    }),
    ("sort", |x| Ok(x.sort(0, false)?.0)),
    ("gather", |x| {
        x.gather(0, &x.zeros_like()?.cast(DType::U32)?)
    }),
    ("scatter_add", |x| {
        x.scatter_add(0, &x.zeros_like()?.cast(DType::U32)?, &x.zeros_like()?)
    }),
    ("slice_scatter", |x| {
        x.slice_scatter(&x.narrow(0, 0, 1)?, 0, -1)
    }),
    ("matmul", |x| {
        x.unsqueeze(1)?.matmul(&x.narrow(0, 0, 1)?.unsqueeze(0)?)
    }),
    ("linear", |x| {
        x.narrow(0, 0, 1)?.linear(&x.unsqueeze(1)?, None)
    }),
];

/// Tensors of one value, each read once so that a lazy backend has given it memory.
pub(super) fn resident(
    count: usize,
    length: usize,
    value: f32,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let tensors: Vec<_> = (0..count)
        .map(|_| Tensor::full([length], value, DType::F32, device))
        .collect::<Result<_>>()?;
    tensors
        .iter()
        .try_for_each(|tensor| tensor.to_bytes().map(drop))?;
    Ok(tensors)
}
