//! Rotary position embedding.

use tensorjack::Result;

use super::rows::{Reader, Rows, RowsKind};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{Output, parameters, thread_index, when};
use crate::numeric::{encode, size};

pub(crate) fn rope(gpu: &Gpu, x_cos_sin: [&Array; 3], interleaved: bool) -> Result<Array> {
    let (x, operands) = (x_cos_sin[0], x_cos_sin.map(Rows::along_last));
    let result = gpu.empty(x.shape(), x.dtype)?;
    let (step, gap) = if interleaved {
        (2, 1)
    } else {
        (1, operands[1].len)
    };
    let pairs = x.layout.numel() / 2;
    let mut arguments = Arguments::for_threads(pairs);
    operands.iter().for_each(|rows| rows.add_to(&mut arguments));
    arguments.sizes([pairs, step, gap]);
    arguments.buffer(&result.memory);
    gpu.launch(Rope(operands.each_ref().map(Rows::kind)), arguments)?;
    Ok(result)
}

/// Each thread turns one pair.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Rope([RowsKind; 3]);

impl Kernel for Rope {
    const NAME: &'static str = "rope";

    fn write(&self) {
        let ([x, cos, sin], [pairs, step, gap]) = (self.0.map(Reader::new), parameters());
        let (dtype, thread) = (self.0[0].dtype(), thread_index());
        let result = Output::new(size(dtype));
        when(thread.lt(pairs), || {
            let (row, pair) = (thread / cos.len, thread % cos.len);
            let [cos, sin] = [&cos, &sin].map(|table| table.row(row).number(pair));
            let (first, source) = (pair * step, x.row(row));
            let (a, b) = (source.number(first), source.number(first + gap));
            result.store(row * x.len + first, encode(dtype, a * cos - b * sin));
            result.store(row * x.len + first + gap, encode(dtype, a * sin + b * cos));
        });
    }
}
