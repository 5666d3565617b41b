//! Max and average pooling and their gradients, which read each window where it lies.

use tensorjack::op::Window;
use tensorjack::{DType, Result};

use super::partition::{RowPartition, RowThread};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{
    F32, Input, Output, Value, Var, float, for_range, parameter, parameters, thread_index, uint,
    when,
};
use crate::numeric::{decode, divide, encode, ordered, size};

/// The most elements in a window, which at most one workgroup reads.
const MAX_TAPS: usize = 1 << 20;
/// The most windows that one element's gradient looks through, in one thread.
const MAX_OVERLAP: usize = 1 << 14;
/// Windows of this many elements are shared among neighbouring threads.
const WIDE: usize = 256;

/// A kernel's way over an image.
#[derive(Clone, Copy)]
pub(crate) struct Pooling {
    pub(crate) kernel: [usize; 2],
    pub(crate) window: Window,
    /// Whether an average counts the padding, or `None` for the largest element.
    pub(crate) counts_padding: Option<bool>,
}

impl Pooling {
    pub(crate) fn is_taken(self) -> bool {
        self.kernel[0].saturating_mul(self.kernel[1]) <= MAX_TAPS
    }

    /// Whether the backward kernel takes a gradient of this shape.
    pub(crate) fn is_taken_backward(self, grad: &[usize]) -> bool {
        let [down, across] = [0, 1].map(|axis| {
            let span = (self.kernel[axis] - 1) * self.window.dilation[axis] + 1;
            span.div_ceil(self.window.stride[axis]).min(grad[2 + axis])
        });
        self.is_taken() && down * across <= MAX_OVERLAP
    }

    /// Adds what [`Axis::pair`] declares.
    fn add_to(self, [input, output]: [&[usize]; 2], arguments: &mut Arguments<'_>) {
        let Window {
            stride,
            padding,
            dilation,
        } = self.window;
        for axis in 0..2 {
            let counted = if self.counts_padding == Some(true) {
                padding[axis]
            } else {
                0
            };
            arguments.sizes([input[2 + axis], output[2 + axis], self.kernel[axis]]);
            arguments.sizes([stride[axis], padding[axis], dilation[axis], counted]);
        }
    }

    fn run(self, gpu: &Gpu, x: &Array, shape: &[usize], gives: Gives) -> Result<Array> {
        let result = gpu.empty(
            shape,
            if gives == Gives::Winner {
                DType::U32
            } else {
                x.dtype
            },
        )?;
        let taps = self.kernel[0] * self.kernel[1];
        let mut arguments = RowPartition::new(gpu, result.layout.numel(), taps, taps >= WIDE)
            .unsplit()
            .arguments();
        self.add_to([x.shape(), shape], &mut arguments);
        add_images(x, &mut arguments);
        arguments.buffer(&result.memory);
        gpu.launch(Pool(x.dtype, gives), arguments)?;
        Ok(result)
    }

    pub(crate) fn forward(self, gpu: &Gpu, x: &Array, shape: &[usize]) -> Result<Array> {
        self.run(
            gpu,
            x,
            shape,
            self.counts_padding.map_or(Gives::Largest, |_| Gives::Mean),
        )
    }

    /// The gradient of an input of `shape`. Only max pooling needs the input itself.
    pub(crate) fn backward(
        self,
        gpu: &Gpu,
        x: Option<&Array>,
        grad: &Array,
        shape: &[usize],
    ) -> Result<Array> {
        let winners = x
            .map(|x| self.run(gpu, x, grad.shape(), Gives::Winner))
            .transpose()?;
        let result = gpu.empty(shape, grad.dtype)?;
        let mut arguments = Arguments::for_threads(result.layout.numel());
        self.add_to([shape, grad.shape()], &mut arguments);
        add_images(grad, &mut arguments);
        arguments.sizes([result.layout.numel()]);
        for array in winners.iter().chain([&result]) {
            arguments.buffer(&array.memory);
        }
        let kernel = PoolBackward {
            dtype: grad.dtype,
            has_winners: winners.is_some(),
        };
        gpu.launch(kernel, arguments)?;
        Ok(result)
    }
}

/// One axis of a [`Pooling`], inside a kernel.
#[derive(Clone, Copy)]
struct Axis {
    input: Value,
    output: Value,
    kernel: Value,
    stride: Value,
    padding: Value,
    dilation: Value,
    /// The padding that an average counts.
    counted: Value,
}

impl Axis {
    fn pair() -> [Self; 2] {
        [(); 2].map(|()| {
            let [input, output, kernel, stride, padding, dilation, counted] = parameters();
            Self {
                input,
                output,
                kernel,
                stride,
                padding,
                dilation,
                counted,
            }
        })
    }

    /// The position under a tap. In the leading padding it wraps, and so lies past the input too.
    fn source(self, window: Value, tap: Value) -> Value {
        window * self.stride + tap * self.dilation - self.padding
    }

    /// How many of a window's positions an average counts.
    fn divisor(self, window: Value) -> Value {
        let start = window * self.stride;
        (start + self.kernel).min(self.padding + self.input + self.counted)
            - start.max(self.padding - self.counted)
    }

    /// Runs `body` for each window that spans `position`.
    fn for_each_window(self, position: Value, body: impl FnOnce(Value)) {
        let (padded, reach) = (position + self.padding, (self.kernel - 1) * self.dilation);
        let first = (padded.max(reach) - reach).div_ceil(self.stride);
        for_range(first, (padded / self.stride + 1).min(self.output), 1, body);
    }
}

/// Adds what [`images`] declares.
fn add_images<'a>(x: &'a Array, arguments: &mut Arguments<'a>) {
    arguments.buffer(&x.memory);
    arguments.sizes([x.layout.offset(), x.shape()[1]]);
    arguments.sizes(x.layout.strides().iter().copied());
}

/// Gives the bits at a row and a column of one channel, counted through the whole batch.
fn images(dtype: DType, plane: Value) -> impl Fn(Value, Value) -> Value {
    let (input, [offset, channels, by_image, by_channel, by_row, by_column]) =
        (Input::new(size(dtype)), parameters());
    let start = offset + plane / channels * by_image + plane % channels * by_channel;
    move |row, column| input.load(start + row * by_row + column * by_column)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Gives {
    Mean,
    Largest,
    /// Where in its channel the first largest element is.
    Winner,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Pool(DType, Gives);

impl Kernel for Pool {
    const NAME: &'static str = "pool";

    fn write(&self) {
        let (&Self(dtype, gives), lane, [down, across]) = (self, RowThread::new(), Axis::pair());
        let (line, left) = (lane.row / across.output, lane.row % across.output);
        let (x, top) = (images(dtype, line / down.output), line % down.output);
        let for_each_element = |body: &dyn Fn(Value, Value)| {
            lane.for_each_item(|tap| {
                let (row, column) = (
                    down.source(top, tap / across.kernel),
                    across.source(left, tap % across.kernel),
                );
                when(row.lt(down.input) & column.lt(across.input), || {
                    body(x(row, column), row * across.input + column)
                });
            });
        };

        let bits = if gives == Gives::Mean {
            let sum = Var::new(float(0.0));
            for_each_element(&|bits, _| sum.set(sum.get() + decode(dtype, bits)));
            lane.add_up(&[sum]);
            encode(
                dtype,
                divide(
                    sum.get(),
                    (down.divisor(top) * across.divisor(left)).to(F32),
                ),
            )
        } else {
            // A candidate is a key, a place and the element. Any element beats the padding's key of 0.
            let padding = match dtype {
                DType::F16 => 0xfc00,
                DType::BF16 => 0xff80,
                _ => f32::NEG_INFINITY.to_bits(),
            };
            let best = [0, u32::MAX, padding].map(|value| Var::new(uint(value)));
            let better = |a: &[Value], b: &[Value]| -> Vec<Value> {
                let is_b = b[0].gt(a[0]) | (b[0].eq(a[0]) & b[1].lt(a[1]));
                (0..3).map(|part| is_b.select(b[part], a[part])).collect()
            };
            for_each_element(&|bits, place| {
                let winner = better(
                    &best.map(Var::get),
                    &[ordered(dtype, bits).key, place, bits],
                );
                (0..3).for_each(|part| best[part].set(winner[part]));
            });
            lane.combine(&best, better);
            best[if gives == Gives::Winner { 1 } else { 2 }].get()
        };
        let result = Output::new(if gives == Gives::Winner {
            4
        } else {
            size(dtype)
        });
        when(lane.leads, || result.store(lane.row, bits));
    }
}

/// Each element gathers from the windows over it, so the sums need no atomics.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct PoolBackward {
    dtype: DType,
    has_winners: bool,
}

impl Kernel for PoolBackward {
    const NAME: &'static str = "pool_backward";

    fn write(&self) {
        let ([down, across], thread) = (Axis::pair(), thread_index());
        let area = down.input * across.input;
        let (plane, place) = (thread / area, thread % area);
        let (grad, count) = (images(self.dtype, plane), parameter());
        let (winners, result) = (
            self.has_winners.then(|| Input::new(4)),
            Output::new(size(self.dtype)),
        );
        when(thread.lt(count), || {
            let sum = Var::new(float(0.0));
            down.for_each_window(place / across.input, |top| {
                across.for_each_window(place % across.input, |left| {
                    let whole = decode(self.dtype, grad(top, left));
                    let share = match winners {
                        Some(winners) => {
                            let winner =
                                winners.load((plane * down.output + top) * across.output + left);
                            winner.eq(place).select(whole, 0.0)
                        }
                        None => whole / (down.divisor(top) * across.divisor(left)).to(F32),
                    };
                    sum.set(sum.get() + share);
                });
            });
            result.store(thread, encode(self.dtype, sum.get()));
        });
    }
}
