//! Several generations, decoded together.

use std::collections::VecDeque;

use anyhow::Context;
use tensorjack::Tensor;
use tensorjack_nn::KvCache;

use super::sequence::Sequence;
use super::{Prompt, Setup, Token};
use crate::error::Result;
use crate::ids::upload_ids;

/// The tokens of several generations by turns, each with the index of its prompt.
///
/// Each is the [`Generation`](super::Generation) that its prompt would get alone, but for rounding.
/// One that has ended costs nothing more. An error ends all.
pub struct Batch<'g, 'a> {
    setup: &'g Setup<'a>,
    rows: Vec<(Sequence<'a>, KvCache)>,
    ready: VecDeque<(usize, Token)>,
}

impl<'g, 'a> Batch<'g, 'a> {
    pub(super) fn new(
        setup: &'g Setup<'a>,
        prompts: impl ExactSizeIterator<Item = Result<Prompt<'a>>>,
    ) -> Result<Self> {
        // All are checked before any is read.
        let is_one = prompts.len() == 1;
        let prompts = (1..).zip(prompts).map(|(number, prompt)| match prompt {
            Err(error) if is_one => Err(error.into()),
            _ => prompt.with_context(|| format!("prompt {number}")),
        });
        let prompts = prompts.collect::<anyhow::Result<Vec<_>>>()?;
        let rows = prompts.into_iter().map(|prompt| {
            let mut cache = setup.cache_for(&prompt);
            Ok((setup.read(prompt, &mut cache)?, cache))
        });
        Ok(Self {
            setup,
            rows: rows.collect::<Result<_>>()?,
            ready: VecDeque::new(),
        })
    }

    /// The ids of each prompt.
    pub fn prompts(&self) -> Vec<&[u32]> {
        self.rows.iter().map(|(row, _)| row.prompt()).collect()
    }

    /// For each prompt, the `count` likeliest first tokens, with their logits, from the highest down.
    pub fn top_logits(&self, count: usize) -> Vec<Vec<(u32, f32)>> {
        let rows = self.rows.iter();
        rows.map(|(row, _)| row.top_logits(count)).collect()
    }

    fn step(&mut self) -> Result<()> {
        let (setup, rows) = (self.setup, self.rows.iter_mut().enumerate());
        let (mut rows, mut caches): (Vec<_>, Vec<_>) = rows
            .filter(|(_, (row, _))| !row.is_done)
            .map(|(index, (row, cache))| ((index, row), cache))
            .unzip();
        if rows.is_empty() {
            return Ok(());
        }
        let last: Option<Vec<_>> = rows.iter().map(|(_, row)| row.last()).collect();
        if let Some(last) = last {
            let ids = upload_ids(&last, setup.model)?.reshape([last.len(), 1])?;
            let logits = setup.model.next_logits_batch(&ids, &mut caches)?;
            for (place, (_, row)) in rows.iter_mut().enumerate() {
                row.logits = logits.narrow(0, place, 1)?;
            }
        }
        let picks = rows.iter().map(|(_, row)| row.pick(setup));
        let ids = Tensor::cat(&picks.collect::<Result<Vec<_>>>()?, 0)?.to_vec()?;
        for (((index, row), cache), id) in rows.into_iter().zip(caches).zip(ids) {
            self.ready.push_back((index, row.push(setup, id)?));
            if row.is_done {
                *cache = KvCache::default();
            }
        }
        Ok(())
    }
}

impl Iterator for Batch<'_, '_> {
    type Item = Result<(usize, Token)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty()
            && let Err(error) = self.step()
        {
            self.rows.iter_mut().for_each(|(row, _)| row.is_done = true);
            self.ready.clear();
            return Some(Err(error));
        }
        self.ready.pop_front().map(Ok)
    }
}
