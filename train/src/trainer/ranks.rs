//! What data parallelism adds to a run.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand};
use tensorjack::op::Primitive;
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Spec, Tensor};
use tensorjack_collective::Communicator;
use tensorjack_nn::{Gradients, Module, Optimizer, Parameter};

/// Each rank's value, in order.
pub(super) fn gather<T: Serialize + DeserializeOwned>(
    ranks: &Communicator,
    own: &T,
) -> Result<Vec<T>> {
    let failed =
        |error: serde_json::Error| CoreError::io(format!("a message between ranks: {error}"));
    let all = ranks.all_gather_bytes(&serde_json::to_vec(own).map_err(failed)?)?;
    all.iter()
        .map(|it| serde_json::from_slice(it).map_err(failed))
        .collect()
}

/// Gives each parameter that has an `owner` the value on that rank.
pub(super) fn broadcast(
    ranks: &Communicator,
    model: &mut dyn Module,
    owner: impl Fn(&Parameter) -> Option<usize>,
) -> Result<()> {
    for parameter in model
        .parameters_mut()
        .into_iter()
        .filter(|_| ranks.size() > 1)
    {
        if let Some(owner) = owner(parameter) {
            parameter.assign(ranks.broadcast(parameter.tensor()?, owner)?)?;
        }
    }
    Ok(())
}

/// Steps each parameter on one rank, which alone keeps its state, and sends the result to the others.
pub(super) struct Sharded<O> {
    inner: O,
    ranks: Communicator,
    owners: BTreeMap<String, usize>,
    device: Device,
}

impl<O> Sharded<O> {
    pub fn new(inner: O, ranks: &Communicator, model: &dyn Module, device: &Device) -> Self {
        let trained = model.parameters().into_iter().filter(|it| !it.is_frozen());
        let mut sizes = Vec::from_iter(
            trained.map(|it| (it.value().shape().iter().product::<usize>(), it.name())),
        );
        sizes.sort_unstable();
        let mut loads = vec![0; ranks.size()];
        let owners = sizes.into_iter().rev().map(|(size, name)| {
            let rank = (0..loads.len())
                .min_by_key(|&rank| loads[rank])
                .unwrap_or(0);
            loads[rank] += size;
            (name.into(), rank)
        });
        Self {
            inner,
            ranks: ranks.clone(),
            owners: owners.collect(),
            device: device.clone(),
        }
    }

    /// State that is not named `[GROUP:]PARAMETER.ROLE` is every rank's.
    fn owner_of_state(&self, key: &str) -> Option<usize> {
        let name = key.rsplit_once('.')?.0;
        let mut names = [name]
            .into_iter()
            .chain(name.match_indices(':').map(|(at, _)| &name[at + 1..]));
        names.find_map(|name| self.owners.get(name).copied())
    }
}

impl<O: Optimizer> Optimizer for Sharded<O> {
    fn step(&mut self, model: &mut dyn Module, gradients: &Gradients, rate: f64) -> Result<()> {
        let mut own = Gradients::new();
        for (name, gradient) in gradients
            .iter()
            .filter(|it| self.owners.get(it.0) == Some(&self.ranks.rank()))
        {
            own.insert(name, gradient.clone());
        }
        self.inner.step(model, &own, rate)?;
        broadcast(&self.ranks, model, |it| self.owners.get(it.name()).copied())
    }

    /// Rank 0 gets it all, on the host, since its device may have no room.
    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        let (mut state, host) = (self.inner.state()?, host());
        let listed = Vec::from_iter(
            state
                .iter()
                .map(|(key, it)| (key.clone(), it.shape().to_vec(), it.dtype())),
        );
        for (rank, listed) in gather(&self.ranks, &listed)?
            .into_iter()
            .enumerate()
            .skip(1)
        {
            for (key, shape, dtype) in listed {
                if self.ranks.rank() == rank {
                    self.ranks.send(&state[&key].to_device(&self.device)?, 0)?;
                } else if self.ranks.rank() == 0 {
                    let part = self
                        .ranks
                        .receive(&Tensor::zeros(shape, dtype, &self.device)?, rank)?;
                    state.entry(key).or_insert(part.to_device(&host)?);
                }
            }
        }
        Ok(state)
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        let own = state.into_iter().filter(|it| {
            self.owner_of_state(&it.0)
                .is_none_or(|it| it == self.ranks.rank())
        });
        let own = own.map(|(key, tensor)| Ok((key, tensor.to_device(&self.device)?)));
        let own = own.collect::<Result<_>>()?;
        self.inner.load_state(own)
    }
}

/// A device that only holds bytes, on their way to or from a file.
pub(super) fn host() -> Device {
    Device::new(Arc::new(Host))
}

struct Host;

impl Backend for Host {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("host", 0, DeviceKind::Cpu)
    }

    fn supports_dtype(&self, _: DType) -> bool {
        true
    }

    fn upload(&self, bytes: HostBytes, _: DType) -> Result<Buffer> {
        Ok(Buffer::new(bytes))
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        Ok(operand.buffer().get::<HostBytes>()?.to_vec())
    }

    fn run_primitive(&self, _: &Primitive, _: &mut [Operand], _: &[Spec]) -> Result<Vec<Buffer>> {
        Err(CoreError::not_implemented(
            "computing on bytes that are only held",
        ))
    }
}
