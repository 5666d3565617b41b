//! Ranks that are threads of one process.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tensorjack::backend::Collective;
use tensorjack::{CoreError, Result, Spec, Tensor};

use crate::communicator::{Links, name};
use crate::group::{lock, panic_message, waited};
use crate::{Communicator, Group};

const MAX_RANKS: usize = 1024;

/// Runs `work` on each of `size` threads, up to 1,024, and gives their results in the order of their ranks.
///
/// Once a rank fails, the others get an error from their next collective, and this gives the first
/// failure. A rank that waits for longer than `timeout` fails. Rank 0 is the calling thread.
pub fn run_threads<T: Send, E: From<CoreError> + Display + Send>(
    size: usize,
    timeout: Duration,
    work: impl Fn(Communicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(CoreError::invalid_config(format!(
            "a group of threads has 1 to {MAX_RANKS} ranks, got {size}"
        ))
        .into());
    }
    let shared = Arc::new(Shared {
        state: Mutex::default(),
        changed: Condvar::new(),
        links: Links::default(),
        size,
        timeout,
    });
    let run = |rank: usize| {
        let ranks = Communicator::sharing(
            Rank {
                shared: shared.clone(),
                rank,
            },
            shared.links.clone(),
        );
        let ended = catch_unwind(AssertUnwindSafe(|| {
            let result = work(ranks.clone())?;
            Ok::<_, E>(ranks.agree("its end").map(|()| result)?)
        }));
        let ended = ended.unwrap_or_else(|panic| {
            shared.fail(rank, panic_message(&*panic));
            resume_unwind(panic)
        });
        ended.inspect_err(|error| shared.fail(rank, error))
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let start = |rank| {
            let started = thread::Builder::new().spawn_scoped(scope, move || run(rank));
            started.inspect_err(|error| shared.fail(rank, error))
        };
        let others = Vec::from_iter((1..size).map(start));
        let first = run(0);
        let others = others.into_iter().map(|other| {
            let other =
                other.map_err(|error| CoreError::oom(format!("cannot start a thread: {error}")))?;
            other.join().unwrap_or_else(|panic| resume_unwind(panic))
        });
        [first].into_iter().chain(others).collect()
    });
    if let Some((rank, _)) = lock(&shared.state).failure {
        results.swap(0, rank);
    }
    results.into_iter().collect()
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    links: Links,
    size: usize,
    timeout: Duration,
}

/// By sender and receiver.
type Queues<T> = BTreeMap<[usize; 2], VecDeque<T>>;

#[derive(Default)]
struct State {
    messages: Queues<Vec<u8>>,
    /// Tensors are values, so handing one over copies nothing.
    tensors: Queues<Tensor>,
    /// The first.
    failure: Option<(usize, String)>,
}

impl Shared {
    fn fail(&self, rank: usize, reason: impl Display) {
        lock(&self.state)
            .failure
            .get_or_insert_with(|| (rank, reason.to_string()));
        self.changed.notify_all();
        lock(&self.links).iter().for_each(|link| link.abort());
    }
}

struct Rank {
    shared: Arc<Shared>,
    rank: usize,
}

impl Rank {
    fn post<T>(&self, queues: fn(&mut State) -> &mut Queues<T>, items: Vec<(usize, T)>) {
        let mut state = lock(&self.shared.state);
        for (to, item) in items {
            queues(&mut state)
                .entry([self.rank, to])
                .or_default()
                .push_back(item);
        }
        drop(state);
        self.shared.changed.notify_all();
    }

    fn take<T>(&self, queues: fn(&mut State) -> &mut Queues<T>, from: usize) -> Result<T> {
        let (
            Shared {
                state,
                changed,
                timeout,
                ..
            },
            mut taken,
        ) = (&*self.shared, None);
        let woken = changed.wait_timeout_while(lock(state), *timeout, |state| {
            taken = queues(state)
                .get_mut(&[from, self.rank])
                .and_then(VecDeque::pop_front);
            taken.is_none() && state.failure.is_none()
        });
        let (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        taken.ok_or_else(|| {
            CoreError::io(match &state.failure {
                Some((rank, reason)) => format!("rank {rank} failed: {reason}"),
                None => waited(self.rank, &format!("rank {from}"), *timeout),
            })
        })
    }
}

impl Group for Rank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.shared.size
    }

    fn exchange(&self, message: &[u8], peers: &[usize]) -> Result<Vec<Vec<u8>>> {
        self.post(
            |it| &mut it.messages,
            peers.iter().map(|&to| (to, message.into())).collect(),
        );
        peers
            .iter()
            .map(|&from| self.take(|it| &mut it.messages, from))
            .collect()
    }

    fn run(&self, collective: Collective, x: &Tensor, _: &Spec) -> Result<Tensor> {
        use Collective::*;
        let all = 0..self.size();
        let (receivers, senders) = match collective {
            AllReduce | AllGather | ReduceScatter => (all.clone(), all),
            Broadcast(root) => (if root == self.rank { all } else { 0..0 }, root..root + 1),
            Send(to) => (to..to + 1, 0..0),
            Receive(from) => (0..0, from..from + 1),
            later => return Err(CoreError::not_implemented(name(later))),
        };
        let parts = receivers.map(|to| match collective {
            ReduceScatter => Ok((to, x.narrow(0, to, 1)?.squeeze(0)?)),
            _ => Ok((to, x.clone())),
        });
        self.post(|it| &mut it.tensors, parts.collect::<Result<_>>()?);
        let mut parts =
            senders.map(|from| self.take(|it| &mut it.tensors, from)?.to_device(x.device()));
        if collective == AllGather {
            return Tensor::stack(&parts.collect::<Result<Vec<_>>>()?, 0);
        }
        let mut sum = parts.next().unwrap_or_else(|| Ok(x.clone()))?;
        parts.try_for_each(|part| sum.add_assign(&part?))?;
        Ok(sum)
    }
}
