//! Summing gradients over ranks while the backward pass runs.

use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use tensorjack::{Result, Tensor};
use tensorjack_autodiff::backward_each;
use tensorjack_collective::Communicator;

use super::gradients::tracking;
use crate::{Gradients, Module};

/// Enough to fill a link, and little enough that the first is sent early.
const BUCKET_BYTES: usize = 16 << 20;

impl Gradients {
    /// As [`accumulate`](Self::accumulate), for a step's last batch. Each gradient then becomes its
    /// sum over `ranks`, which all call this. A rank that has no batch gives no loss.
    ///
    /// Another thread sums buckets of 16 MiB, last layers first, while the backward pass goes on.
    #[doc(alias = "DistributedDataParallel")]
    pub fn accumulate_and_reduce<M: Module>(
        &mut self,
        model: &mut M,
        ranks: &Communicator,
        loss: impl FnOnce(&M) -> Result<Option<Tensor>>,
    ) -> Result<()> {
        let (names, variables, loss) = tracking(model, loss)?;
        // A rank alone has nothing to send.
        let buckets = if ranks.size() > 1 {
            buckets(&variables)
        } else {
            Vec::new()
        };
        let allows_unused = self.allows_unused;
        let mut is_used = vec![0_u8; names.len()];
        let sums = thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel::<Vec<Tensor>>();
            let reduce = || {
                receiver
                    .into_iter()
                    .map(|it| reduce(ranks, it))
                    .collect::<Result<Vec<_>>>()
            };
            let reducer = (!buckets.is_empty())
                .then(|| thread::Builder::new().spawn_scoped(scope, reduce))
                .transpose()?;
            let (mut is_whole, mut unsent) = (vec![false; names.len()], buckets.iter().peekable());
            let mut take = |position: usize, gradient: Option<Tensor>| {
                gradient.map_or(Ok(()), |it| self.add(&names[position], &it))?;
                is_whole[position] = true;
                // Every rank sends them in one order, whichever was ready first.
                while let Some(bucket) =
                    unsent.next_if(|it| !is_whole[(*it).clone()].contains(&false))
                {
                    let parts = bucket
                        .clone()
                        .map(|at| match self.by_name.remove(&names[at]) {
                            Some(gradient) => {
                                is_used[at] = 1;
                                Ok(gradient)
                            }
                            None => variables[at].without_interceptors().full_like(0),
                        });
                    // If the other thread has failed, joining it tells why.
                    let _ = sender.send(parts.collect::<Result<_>>()?);
                }
                Ok(())
            };
            match &loss {
                Some(loss) => {
                    backward_each(loss, &Vec::from_iter(&variables), allows_unused, take)?
                }
                None => (0..names.len()).try_for_each(|position| take(position, None))?,
            }
            drop(sender);
            reducer.map_or(Ok(Vec::new()), |it| {
                it.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        let uses = ranks.all_gather_bytes(&is_used)?;
        for (at, sum) in buckets
            .into_iter()
            .flatten()
            .zip(sums.into_iter().flatten())
        {
            if uses.iter().any(|rank| rank.get(at) == Some(&1)) {
                self.by_name.insert(names[at].clone(), sum);
            }
        }
        Ok(())
    }
}

/// Runs of one dtype and device, from the last to the first.
fn buckets(variables: &[Tensor]) -> Vec<Range<usize>> {
    let (mut buckets, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (at, variable) in variables.iter().enumerate().rev() {
        let own = variable.spec().byte_len();
        let is_like = |other: &Tensor| {
            other.dtype() == variable.dtype() && other.device() == variable.device()
        };
        match buckets.last_mut() {
            Some(last) if bytes + own <= BUCKET_BYTES && is_like(&variables[at + 1]) => {
                (last.start, bytes) = (at, bytes + own)
            }
            _ => {
                buckets.push(at..at + 1);
                bytes = own;
            }
        }
    }
    buckets
}

fn reduce(ranks: &Communicator, parts: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let flat = parts
        .iter()
        .map(|it| it.reshape([it.numel()]))
        .collect::<Result<Vec<_>>>()?;
    let sums = ranks
        .all_reduce(&Tensor::cat(&flat, 0)?)?
        .split(Vec::from_iter(parts.iter().map(Tensor::numel)), 0)?;
    sums.iter()
        .zip(&parts)
        .map(|(sum, part)| sum.reshape(part.shape()))
        .collect()
}
