//! A matrix that is too large for one of its device's buffers.

use tensorjack::{DType, Result, Tensor, Weight};

use crate::ParameterValue;

/// Runs of a matrix's rows, each in a buffer of its own. There are two or more, of one format.
#[derive(Debug, Clone)]
pub struct RowBlocks(Vec<ParameterValue>);

impl RowBlocks {
    /// One block stands for itself.
    pub(crate) fn join(mut blocks: Vec<ParameterValue>) -> ParameterValue {
        match blocks.len() {
            1 => blocks.remove(0),
            _ => ParameterValue::Blocks(Self(blocks)),
        }
    }

    pub(crate) fn parts(&self) -> &[ParameterValue] {
        &self.0
    }

    /// Each block, with its first row and how many it has.
    fn spans(&self) -> impl Iterator<Item = (&ParameterValue, usize, usize)> {
        self.0.iter().scan(0, |next, block| {
            let (start, rows) = (*next, block.shape()[0]);
            *next += rows;
            Some((block, start, rows))
        })
    }
}

impl Weight for RowBlocks {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let outputs = self.spans().map(|(block, start, rows)| {
            let bias = bias.map(|it| it.narrow(0, start, rows)).transpose()?;
            block.project(x, bias.as_ref())
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, -1)
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        // An id out of range stays so in the first block or the last, where it is an error.
        let (first, rows) = (&self.0[0], self.0[0].shape()[0]);
        let mut vectors = first.weight().look_up(&ids.clamp_max(rows - 1)?, dtype)?;
        for (number, (block, start, rows)) in (1..).zip(self.spans()).skip(1) {
            let mut own = ids.clamp_min(start)?.sub(start)?;
            if number < self.0.len() {
                own = own.clamp_max(rows - 1)?;
            }
            let is_later = ids.ge(start)?.unsqueeze(-1)?;
            vectors = is_later.where_cond(&block.weight().look_up(&own, dtype)?, &vectors)?;
        }
        Ok(vectors)
    }
}
