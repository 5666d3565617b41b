//! Reading an operand in row-major order, whatever its strides and dtype.

use std::panic::resume_unwind;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorjack::backend::Operand;
use tensorjack::{CoreError, DType, Layout, Result};

use crate::convert::{Wide, with_bits};
use crate::memory::reserve;
use crate::simd::Level;
use crate::storage::{Bytes, Storage};
use crate::walk::{Walk, copy_run};

/// An operand, checked against its buffer and open for reading.
pub(crate) struct Input<'a> {
    bytes: Bytes<'a>,
    pub(crate) layout: &'a Layout,
    pub(crate) dtype: DType,
    pub(crate) walk: Walk,
}

/// Room for elements that cannot be read in place. It allocates on first use.
#[derive(Default)]
pub(crate) struct Scratch {
    stored: Vec<u64>,
    wide: Vec<u64>,
}

/// `len` values of `T` in `words`, which grows if it must.
#[inline]
fn room<T: Pod>(words: &mut Vec<u64>, len: usize) -> &mut [T] {
    let needed = len
        .saturating_mul(size_of::<T>())
        .div_ceil(size_of::<u64>());
    if words.len() < needed {
        grow(words, needed);
    }
    &mut cast_slice_mut(words)[..len]
}

/// Every read may need room, so a refusal unwinds to [`caught`](crate::parallel::caught) instead of being returned.
#[cold]
fn grow(words: &mut Vec<u64>, len: usize) {
    if let Err(error) = reserve(words, len) {
        resume_unwind(Box::new(error));
    }
    words.resize(len, 0);
}

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn new(operand: &'a Operand) -> Result<Self> {
        let (bytes, layout, dtype) = (
            operand.buffer().get::<Storage>()?.bytes(),
            operand.layout(),
            operand.dtype(),
        );
        if layout.end() > bytes.len() / dtype.size() {
            return Err(CoreError::kernel(format!(
                "{layout:?} of {dtype} does not fit a buffer of {} bytes",
                bytes.len()
            )));
        }
        Ok(Self {
            bytes,
            layout,
            dtype,
            walk: Walk::new(layout.dims(), layout.offset()),
        })
    }

    pub(crate) fn shape(&self) -> &'a [usize] {
        self.layout.shape()
    }

    /// The whole buffer, as elements of the dtype's size.
    #[inline]
    pub(crate) fn all<T: Pod>(&self) -> &[T] {
        cast_slice(&self.bytes)
    }

    /// The elements of a contiguous operand.
    #[inline]
    pub(crate) fn elements<T: Pod>(&self) -> &[T] {
        &self.all()[self.layout.offset()..][..self.layout.numel()]
    }

    /// `len` elements from row-major position `start`, as they are stored.
    #[inline]
    pub(crate) fn stored<'s>(
        &'s self,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [u8] {
        self.stored_in(start, len, &mut scratch.stored)
    }

    #[inline]
    fn stored_in<'s>(&'s self, start: usize, len: usize, words: &'s mut Vec<u64>) -> &'s [u8] {
        let ((run, stride), size) = (self.walk.dims()[0], self.dtype.size());
        if stride == 1 && (self.walk.dims().len() == 1 || start % run + len <= run) {
            return &self.bytes[self.walk.locate(start) * size..][..len * size];
        }
        let bytes = room(words, len * size);
        with_bits!(self.dtype, Bits => self.walk.gather::<Bits>(self.all(), start, cast_slice_mut(bytes)));
        bytes
    }

    /// `len` elements from row-major position `start`, in the type that they compute in.
    #[inline]
    pub(crate) fn read<'s, W: Wide>(
        &'s self,
        level: Level,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [W] {
        let bytes = self.stored_in(start, len, &mut scratch.stored);
        if self.dtype == W::DTYPE {
            return cast_slice(bytes);
        }
        let values = room(&mut scratch.wide, len);
        W::load(level, self.dtype, bytes, values);
        values
    }

    /// `len` floats that lie `stride` apart from position `at` in the buffer.
    #[inline]
    pub(crate) fn line<'s>(
        &'s self,
        level: Level,
        at: usize,
        stride: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let size = self.dtype.size();
        let bytes = if stride == 1 {
            &self.bytes[at * size..][..len * size]
        } else {
            let bytes = room(&mut scratch.stored, len * size);
            with_bits!(self.dtype, Bits => copy_run::<Bits>(&self.all()[at..], stride, cast_slice_mut(bytes)));
            bytes
        };
        if self.dtype == DType::F32 {
            return cast_slice(bytes);
        }
        let values = room(&mut scratch.wide, len);
        f32::load(level, self.dtype, bytes, values);
        values
    }
}

impl Scratch {
    /// `len` values to compute into.
    #[inline]
    pub(crate) fn values<W: Pod>(&mut self, len: usize) -> &mut [W] {
        room(&mut self.wide, len)
    }

    /// Lets `compute` fill `out`, which holds `dtype`, in the type that it computes in.
    #[inline]
    pub(crate) fn write<W: Wide>(
        &mut self,
        level: Level,
        dtype: DType,
        out: &mut [u8],
        compute: impl FnOnce(&mut [W]),
    ) {
        let direct = dtype == W::DTYPE;
        let len = out.len() / dtype.size();
        compute(if direct {
            cast_slice_mut(out)
        } else {
            self.values(len)
        });
        if !direct {
            W::store(level, dtype, self.values(len), out);
        }
    }
}
