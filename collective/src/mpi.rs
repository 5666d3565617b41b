//! Ranks that are the processes of an MPI job.

use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{
    Communicator as _, CommunicatorCollectives, Destination, Equivalence, Root, Source,
};
use tensorjack::backend::Collective;
use tensorjack::{CoreError, DType, Element, Result, Spec, Tensor};

use crate::communicator::name;
use crate::group::{lock, panic_message, waited};
use crate::{Communicator, Group};

/// MPI counts in 32 bits, so longer data goes in pieces of this many elements.
const PIECE: usize = 1 << 27;
const FAILURE: i32 = 2;

/// Runs `work` as one rank of the job that `mpirun` or `srun` started. A process can do so once.
///
/// If `work` fails, or a rank waits for longer than `timeout`, this prints why and ends the whole job
/// with status 2, since no other process could be told. A process that dies has its launcher end the job.
pub fn run_mpi<T, E: From<CoreError> + Display>(
    timeout: Duration,
    work: impl FnOnce(Communicator) -> Result<T, E>,
) -> Result<T, E> {
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or_else(|| CoreError::invalid_config("MPI has been started before in this process"))?;
    let (world, waiting) = (universe.world(), Arc::default());
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let (watched, is_open) = (Arc::downgrade(&waiting), Arc::new(Mutex::new(true)));
    let ranks = Communicator::new(Process {
        rank,
        size,
        is_open: is_open.clone(),
        waiting,
    });
    let ended = catch_unwind(AssertUnwindSafe(|| {
        if threading < Threading::Serialized {
            return Err(CoreError::not_implemented("threads in this MPI library").into());
        }
        thread::Builder::new()
            .spawn(move || watch(&watched, rank, timeout))
            .map_err(CoreError::from)?;
        let result = work(ranks.clone())?;
        Ok::<_, E>(ranks.agree("its end").map(|()| result)?)
    }));
    let reason = match ended {
        Ok(Ok(result)) => {
            *lock(&is_open) = false;
            return Ok(result);
        }
        Ok(Err(error)) => format!("{error:#}"),
        Err(panic) => panic_message(&*panic).into(),
    };
    complain(format_args!("rank {rank}: {reason}"));
    world.abort(FAILURE)
}

fn complain(message: impl Display) {
    // In one piece, so that the lines of ranks do not mix. With stderr closed there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("error: {message}\n").as_bytes());
}

/// Nothing interrupts a blocking MPI call, so the process must end.
fn watch(waiting: &Weak<Mutex<Option<Instant>>>, rank: usize, timeout: Duration) {
    while let Some(since) = waiting.upgrade() {
        if lock(&since).is_some_and(|it| it.elapsed() > timeout) {
            complain(waited(rank, "the others", timeout));
            process::exit(FAILURE);
        }
        thread::sleep(Duration::from_millis(250));
    }
}

struct Process {
    rank: usize,
    size: usize,
    /// Held through each call, since MPI takes one at a time.
    is_open: Arc<Mutex<bool>>,
    /// When the current call began.
    waiting: Arc<Mutex<Option<Instant>>>,
}

impl Process {
    fn call<T>(&self, call: impl FnOnce(&SimpleCommunicator) -> T) -> Result<T> {
        let is_open = lock(&self.is_open);
        if !*is_open {
            return Err(CoreError::io("the MPI job has ended"));
        }
        *lock(&self.waiting) = Some(Instant::now());
        let result = call(&SimpleCommunicator::world());
        *lock(&self.waiting) = None;
        Ok(result)
    }

    fn sum<T: Element + Equivalence>(
        &self,
        collective: Collective,
        x: &Tensor,
        output: &Spec,
    ) -> Result<Tensor> {
        let (own, add) = (x.to_vec::<T>()?, SystemOperation::sum());
        let mut sums = own[..output.numel()].to_vec();
        if collective == Collective::ReduceScatter {
            check_count(collective, own.len())?;
            self.call(|world| world.reduce_scatter_block_into(&own, &mut sums, add))?;
        } else {
            for (own, sums) in own.chunks(PIECE).zip(sums.chunks_mut(PIECE)) {
                self.call(|world| world.all_reduce_into(own, sums, add))?;
            }
        }
        Tensor::from_vec(sums, output.shape(), x.device())
    }
}

fn check_count(collective: Collective, count: usize) -> Result<()> {
    i32::try_from(count).map(drop).map_err(|_| {
        CoreError::invalid_argument(
            name(collective),
            format!("{count} items are over MPI's limit of {}", i32::MAX),
        )
    })
}

impl Group for Process {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&self, message: &[u8], peers: &[usize]) -> Result<Vec<Vec<u8>>> {
        check_count(Collective::AllGather, message.len())?;
        self.call(|world| {
            let peers = || peers.iter().map(|&peer| world.process_at_rank(peer as i32));
            mpi::request::scope(|scope| {
                let sends = Vec::from_iter(peers().map(|peer| peer.immediate_send(scope, message)));
                let received = peers().map(|peer| peer.receive_vec().0).collect();
                sends
                    .into_iter()
                    .for_each(|send| send.wait_without_status());
                received
            })
        })
    }

    fn run(&self, collective: Collective, x: &Tensor, output: &Spec) -> Result<Tensor> {
        use Collective::*;
        let mut bytes = match (collective, x.dtype()) {
            (AllReduce | ReduceScatter, dtype) => {
                return match dtype {
                    DType::U8 => self.sum::<u8>(collective, x, output),
                    DType::U32 => self.sum::<u32>(collective, x, output),
                    DType::I32 => self.sum::<i32>(collective, x, output),
                    DType::I64 => self.sum::<i64>(collective, x, output),
                    DType::F32 => self.sum::<f32>(collective, x, output),
                    DType::F64 => self.sum::<f64>(collective, x, output),
                    _ => Err(CoreError::unsupported(name(collective), dtype, "MPI")),
                };
            }
            (Send(_), _) => x.to_bytes()?,
            (Broadcast(root), _) if root == self.rank => x.to_bytes()?,
            _ => vec![0; output.byte_len()],
        };
        match collective {
            AllGather => {
                let own = x.to_bytes()?;
                check_count(collective, own.len())?;
                self.call(|world| world.all_gather_into(&own, &mut bytes))?;
            }
            Broadcast(peer) | Send(peer) | Receive(peer) => {
                for piece in bytes.chunks_mut(PIECE) {
                    self.call(
                        |world| match (collective, world.process_at_rank(peer as i32)) {
                            (Send(_), to) => to.send(piece),
                            (Receive(_), from) => _ = from.receive_into(piece),
                            (_, root) => root.broadcast_into(piece),
                        },
                    )?;
                }
            }
            later => return Err(CoreError::not_implemented(name(later))),
        }
        Tensor::from_bytes(bytes, output.shape(), output.dtype(), x.device())
    }
}
