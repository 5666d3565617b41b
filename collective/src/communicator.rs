//! What is the same over every transport: checking calls, agreeing on them, and counting bytes.

use std::fmt;
use std::sync::{Arc, Mutex};

use tensorjack::backend::{Collective, Link};
use tensorjack::op::Primitive;
use tensorjack::{CoreError, DType, Device, Result, Spec, Tensor};

use crate::Group;
use crate::group::lock;

/// Those of every rank in this process, so that one that fails can release the others.
pub(crate) type Links = Arc<Mutex<Vec<Arc<dyn Link>>>>;

/// A rank's handle to its group. Cloning is cheap, and the default is a rank alone.
///
/// Every rank must make the same calls in the same order, one at a time. Each call first compares
/// its op, shape and dtype with the others', and a difference is an error on every rank that sees it.
#[derive(Clone, Default)]
pub struct Communicator {
    group: Option<Arc<dyn Group>>,
    link: Option<(Device, Arc<dyn Link>)>,
    links: Links,
}

impl Communicator {
    /// On a transport of your own.
    pub fn new(group: impl Group + 'static) -> Self {
        Self::sharing(group, Links::default())
    }

    pub(crate) fn sharing(group: impl Group + 'static, links: Links) -> Self {
        Self {
            group: Some(Arc::new(group)),
            links,
            ..Self::default()
        }
    }

    /// The same group, which moves tensors of `device` by its backend's own means: NCCL, for CUDA.
    ///
    /// Every rank must call this. If their backends differ or have no such means, nothing changes.
    /// If the means fail to start on any rank, each warns and goes on through the host.
    pub fn on_device(&self, device: &Device) -> Result<Self> {
        self.agree("on_device")?;
        let (interconnect, name) = (device.backend().interconnect(), device.info().backend());
        let offer = if interconnect.is_some() { name } else { "" };
        let offers = self.all_gather_bytes(offer.as_bytes())?;
        let Some(interconnect) = interconnect
            .filter(|_| self.size() > 1 && offers.iter().all(|it| it == offer.as_bytes()))
        else {
            return Ok(self.clone());
        };
        let start = interconnect.and_then(|it| {
            let id = if self.rank() == 0 {
                it.new_id()?
            } else {
                Vec::new()
            };
            Ok((it, id))
        });
        let Some((interconnect, id)) = self.if_all_succeed(start, name)? else {
            return Ok(self.clone());
        };
        let joined = interconnect.join(&self.all_gather_bytes(&id)?[0], self.rank(), self.size());
        let link = self.if_all_succeed(joined, name)?.map(Arc::from);
        lock(&self.links).extend(link.clone());
        Ok(Self {
            link: link.map(|it| (device.without_interceptors(), it)),
            ..self.clone()
        })
    }

    fn if_all_succeed<T>(&self, own: Result<T>, backend: &str) -> Result<Option<T>> {
        let problem = own
            .as_ref()
            .err()
            .map(ToString::to_string)
            .unwrap_or_default();
        let problems = self.all_gather_bytes(problem.as_bytes())?;
        let Some(rank) = problems.iter().position(|it| !it.is_empty()) else {
            return Ok(own.ok());
        };
        let problem = String::from_utf8_lossy(&problems[rank]);
        tracing::warn!(
            "{backend} tensors go between ranks through the host, which is slow; rank {rank}: {problem}"
        );
        Ok(None)
    }

    /// From 0 to one less than the size.
    pub fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |it| it.rank())
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.group.as_ref().map_or(1, |it| it.size())
    }

    /// Waits for every rank.
    pub fn barrier(&self) -> Result<()> {
        self.agree("barrier")
    }

    /// Waits for every rank, and fails unless all have this `text`.
    pub fn agree(&self, text: &str) -> Result<()> {
        self.compare(text, text, &self.others())
    }

    /// The bytes of each rank, in order. Lengths may differ.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.agree("all_gather_bytes")?;
        let mut all = self.exchange(bytes, &self.others())?;
        all.insert(self.rank(), bytes.into());
        Ok(all)
    }

    fn others(&self) -> Vec<usize> {
        (0..self.size()).filter(|&it| it != self.rank()).collect()
    }

    fn exchange(&self, message: &[u8], peers: &[usize]) -> Result<Vec<Vec<u8>>> {
        self.group
            .as_ref()
            .map_or(Ok(Vec::new()), |it| it.exchange(message, peers))
    }

    fn compare(&self, own: &str, expected: &str, peers: &[usize]) -> Result<()> {
        let mut theirs = peers.iter().zip(self.exchange(own.as_bytes(), peers)?);
        let Some((peer, theirs)) = theirs.find(|(_, it)| it != expected.as_bytes()) else {
            return Ok(());
        };
        let (rank, theirs) = (self.rank(), String::from_utf8_lossy(&theirs));
        Err(CoreError::invalid_argument(
            "the ranks disagree",
            format!("rank {rank} is at `{own}`, and rank {peer} at `{theirs}`"),
        ))
    }

    /// With no gradient. The result has the interceptors of the device of `x`.
    pub(crate) fn run(&self, collective: Collective, x: &Tensor) -> Result<Tensor> {
        use Collective::*;
        let (rank, size) = (self.rank(), self.size());
        let link = self
            .link
            .as_ref()
            .filter(|it| it.0 == *x.device())
            .map(|it| &it.1);
        let route = if link.is_some() { " on the device" } else { "" };
        let describe = |it| format!("{} of {} {:?}{route}", name(it), x.dtype(), x.shape());
        let (peers, expected) = match collective {
            Send(peer) | Receive(peer) if peer == rank || peer >= size => {
                return Err(CoreError::invalid_argument(
                    name(collective),
                    format!("rank {rank} of {size} has no such peer"),
                ));
            }
            Send(to) => (vec![to], Receive(rank)),
            Receive(from) => (vec![from], Send(rank)),
            _ => (self.others(), collective),
        };
        self.compare(&describe(collective), &describe(expected), &peers)?;

        let shape = self.result_shape(collective, x)?;
        let mut input = x.without_interceptors();
        let result = match &self.group {
            Some(group) if size > 1 && x.numel() > 0 => {
                if matches!(collective, AllReduce | ReduceScatter) && x.dtype().is_half() {
                    input = input.cast(DType::F32)?;
                }
                let output = Spec::new(shape, input.dtype());
                match link {
                    Some(link) => run_on_device(&**link, collective, input, &output)?,
                    None => group.run(collective, &input, &output)?,
                }
            }
            _ => input.reshape(shape)?,
        };
        result.cast(x.dtype())?.to_device(x.device())
    }

    fn result_shape(&self, collective: Collective, x: &Tensor) -> Result<Vec<usize>> {
        use Collective::*;
        let (size, shape) = (self.size(), x.shape());
        let problem = match collective {
            AllReduce | ReduceScatter if x.dtype() == DType::Bool => {
                "expected numbers, got bool".into()
            }
            ReduceScatter if shape.first() != Some(&size) => {
                format!("expected a row for each of {size} ranks, got shape {shape:?}")
            }
            Broadcast(root) if root >= size => format!("there are {size} ranks"),
            ReduceScatter => return Ok(shape[1..].into()),
            AllGather => return Ok([&[size], shape].concat()),
            _ => return Ok(shape.into()),
        };
        Err(CoreError::invalid_argument(name(collective), problem))
    }
}

fn run_on_device(
    link: &dyn Link,
    collective: Collective,
    mut x: Tensor,
    output: &Spec,
) -> Result<Tensor> {
    if !x.layout().is_dense() {
        x = Tensor::apply(&Primitive::Copy.into(), &[&x], x.device())?.swap_remove(0);
    }
    Tensor::from_buffer(
        link.run(collective, x.operand(), output)?,
        output,
        x.device(),
    )
}

pub(crate) fn name(collective: Collective) -> String {
    match collective {
        Collective::AllReduce => "all_reduce".into(),
        Collective::AllGather => "all_gather".into(),
        Collective::ReduceScatter => "reduce_scatter".into(),
        Collective::Broadcast(root) => format!("broadcast from rank {root}"),
        Collective::Send(to) => format!("send to rank {to}"),
        Collective::Receive(from) => format!("receive from rank {from}"),
        later => format!("{later:?}"),
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
