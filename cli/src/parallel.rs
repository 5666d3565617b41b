//! The flags that spread a language model, or its training, over devices and ranks.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use tensorjack::Device;
use tensorjack_collective::{Communicator, run_threads};
use tensorjack_nn::Placement;

use crate::backend::{self, BackendArg};
use crate::outcome::Outcome;
use crate::output;

/// With a process's rank, by launcher: Open MPI, MPICH and Slurm's PMI-2, and PMIx.
const LAUNCHED: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Weights stay in the file, and visit the device a layer at a time
    Layerwise,
    /// Layers are split over the devices, in proportion to their memory
    Pipeline,
    /// Heads and hidden units are split over the devices
    Tensor,
    /// For finetune: each device takes its share of the examples of each batch
    Data,
}

#[derive(clap::Args)]
pub struct ParallelArgs {
    /// How to run a model that outgrows one device. It is split over the ranks of mpirun, or else over --devices
    #[arg(long, value_name = "MODE")]
    pub parallel: Option<Mode>,
    /// The devices of one process, as in cuda:0,cuda:1, wgpu,cpu or cpu,cpu. The ranks of mpirun take them in turn
    #[arg(
        long,
        value_name = "B,B,...",
        value_delimiter = ',',
        requires = "parallel",
        conflicts_with = "name"
    )]
    devices: Vec<String>,
    /// The most memory that tensors may take on each device, as in 900MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,
    /// End the job when a rank has waited this long for another
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    rank_timeout: NonZeroU64,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text
        .parse::<ByteSize>()
        .ok()
        .and_then(|it| usize::try_from(it.0).ok());
    bytes
        .filter(|&it| it > 0)
        .ok_or("expected a size such as 900MB or 8GiB")
}

/// Where one run of a command computes.
pub struct Rank {
    pub device: Device,
    pub ranks: Communicator,
    pub placement: Placement,
}

impl Rank {
    pub fn alone(device: Device) -> Self {
        Self {
            device,
            ranks: Communicator::default(),
            placement: Placement::Resident,
        }
    }
}

impl ParallelArgs {
    /// Calls `work` once on each rank. Only rank 0's output is shown.
    pub fn launch(
        &self,
        backend: &BackendArg,
        trains: bool,
        threads: Option<NonZeroUsize>,
        work: impl Fn(&Rank) -> Result<Outcome> + Sync,
    ) -> Result<Outcome> {
        let is_launched = LAUNCHED.iter().any(|it| std::env::var_os(it).is_some());
        let open = |rank: usize| self.open(backend, rank);
        let work = |rank: &Rank| work(rank).map_err(name_the_flags);
        let on_rank = |ranks: Communicator| {
            let _quiet = output::Quiet::unless(ranks.rank() == 0);
            let device = open(ranks.rank())?;
            let ranks = ranks.on_device(&device)?;
            let placement = match self.parallel {
                Some(Mode::Pipeline) => Placement::PipelineOverRanks(ranks.clone()),
                Some(Mode::Tensor) => Placement::Tensor(ranks.clone()),
                _ => Placement::Resident,
            };
            work(&Rank {
                device,
                ranks,
                placement,
            })
        };
        let (timeout, count) = (
            Duration::from_secs(self.rank_timeout.get()),
            self.devices.len(),
        );
        match self.parallel {
            None => work(&Rank::alone(open(0)?)),
            Some(Mode::Data) if !trains => bail!(
                "--parallel data is for finetune; here there are layerwise, pipeline and tensor"
            ),
            Some(mode)
                if trains && (mode == Mode::Tensor || mode == Mode::Pipeline && is_launched) =>
            {
                bail!(
                    "finetune takes --parallel data, layerwise, or pipeline over the --devices of one process"
                )
            }
            Some(Mode::Layerwise) => {
                ensure!(
                    count <= 1,
                    "--parallel layerwise runs on one device, and --devices names {count}"
                );
                work(&Rank {
                    placement: Placement::Layerwise,
                    ..Rank::alone(open(0)?)
                })
            }
            #[cfg(feature = "mpi")]
            Some(_) if is_launched => tensorjack_collective::run_mpi(timeout, |ranks| {
                on_rank(ranks).map_err(|error| anyhow::Error::msg(output::explain(&error)))
            }),
            #[cfg(not(feature = "mpi"))]
            Some(_) if is_launched => bail!(
                "an MPI launcher started this program, which was built without the feature `mpi`"
            ),
            Some(_) if count == 0 => bail!(
                "--parallel needs --devices, as in cuda:0,cuda:1 or cpu,cpu, or the ranks of mpirun"
            ),
            Some(Mode::Pipeline) => {
                let placement = Placement::Pipeline((1..count).map(open).collect::<Result<_>>()?);
                work(&Rank {
                    placement,
                    ..Rank::alone(open(0)?)
                })
            }
            Some(_) => {
                let devices = (0..count).map(open).collect::<Result<Vec<_>>>()?;
                leave_cores_for(devices.iter().filter(|it| it.is_cpu()).count(), threads)?;
                Ok(run_threads(count, timeout, on_rank)?[0])
            }
        }
    }

    fn open(&self, backend: &BackendArg, rank: usize) -> Result<Device> {
        let device = match &self.devices[..] {
            [] => backend.open()?,
            names => backend::open(Some(names[rank % names.len()].trim()))?,
        };
        if self.memory_limit.is_some() {
            device
                .set_memory_limit(self.memory_limit)
                .context("--memory-limit")?;
        }
        Ok(device)
    }
}

/// Ranks on the CPU compute on their own threads, and share one pool for the other cores.
fn leave_cores_for(ranks: usize, threads: Option<NonZeroUsize>) -> Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let left = NonZeroUsize::new((cores + 1).saturating_sub(ranks).max(1));
    crate::model::set_threads(threads.or(left.filter(|_| ranks > 1)))
}

fn name_the_flags(error: anyhow::Error) -> anyhow::Error {
    let message = output::explain(&error);
    match message.contains("out of memory") {
        true => anyhow::anyhow!(
            "{message}. A model that does not fit its device can run with --parallel layerwise --memory-limit SIZE, \
             with --parallel pipeline or tensor over --devices, or with smaller --weights"
        ),
        false => error,
    }
}
