//! What a CPU buffer holds.

use std::ops::{Deref, Range};

use candle_core::{CpuStorage, StorageRef};
use tensorjack::backend::{Buffer, Operand, Reservation};
use tensorjack::{HostBytes, Layout};

use crate::convert::Wide;
use crate::memory::Block;
use crate::walk::Walk;

pub(crate) struct Storage {
    data: Data,
    _reservation: Reservation,
}

pub(crate) enum Data {
    /// The only kind that is ever written to.
    Owned(Block),
    /// A caller's vector or a mapped file, aligned for its dtype.
    Host(HostBytes),
    Candle(candle_core::Tensor),
    /// Bytes of another buffer of ours that is not candle's. While it is shared, nothing writes to it.
    Part(Buffer, Range<usize>),
}

impl Storage {
    #[inline]
    pub(crate) fn buffer(data: Data, reservation: Reservation) -> Buffer {
        Buffer::new(Self {
            data,
            _reservation: reservation,
        })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Bytes<'_> {
        match &self.data {
            Data::Owned(block) => Bytes::Plain(block.get()),
            Data::Host(bytes) => Bytes::Plain(bytes),
            Data::Candle(tensor) => Bytes::Candle(tensor.storage_and_layout().0),
            Data::Part(whole, range) => Bytes::Plain(Self::part(whole, range).unwrap_or(&[])),
        }
    }

    /// The bytes that a [`Data::Part`] would have. A part of a part has none, so that no chain forms.
    pub(crate) fn part<'a>(whole: &'a Buffer, range: &Range<usize>) -> Option<&'a [u8]> {
        match &whole.get::<Self>().ok()?.data {
            Data::Owned(block) => block.get().get(range.clone()),
            Data::Host(bytes) => bytes.get(range.clone()),
            Data::Candle(_) | Data::Part(..) => None,
        }
    }

    /// The elements of an operand that is stored as `W`, unless they need candle's lock. They must
    /// be contiguous, or one contiguous part over and over, which is then what this gives.
    #[inline(always)]
    pub(crate) fn repeated_part<W: Wide>(operand: &Operand) -> Option<&[W]> {
        let layout = Some(operand.layout()).filter(|_| operand.dtype() == W::DTYPE)?;
        let len = if layout.is_contiguous() {
            layout.numel()
        } else {
            period(layout)?
        };
        let Bytes::Plain(bytes) = operand.buffer().get::<Self>().ok()?.bytes() else {
            return None;
        };
        bytemuck::cast_slice(bytes)
            .get(layout.offset()..)?
            .get(..len)
    }

    /// The operand's own bytes, if a result may be written over them.
    #[inline]
    pub(crate) fn reusable(operand: &mut Operand) -> Option<&mut [u8]> {
        let len = operand.layout().numel() * operand.dtype().size();
        match &mut operand.reusable::<Self>()?.data {
            Data::Owned(block) => block.get_mut().get_mut(..len),
            _ => None,
        }
    }
}

/// The length of the contiguous part that a broadcast layout repeats, if it is that simple.
fn period(layout: &Layout) -> Option<usize> {
    match *Walk::new(layout.dims(), 0).dims() {
        [(len, 1), (_, 0)] => Some(len),
        _ => None,
    }
}

/// A buffer's bytes. candle's storage stays locked for reading while they are held.
pub(crate) enum Bytes<'a> {
    Plain(&'a [u8]),
    Candle(StorageRef<'a>),
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Candle(storage) => candle_bytes(storage),
        }
    }
}

/// The bytes of a CPU storage of one of our dtypes. Any other has none.
pub(crate) fn candle_bytes(storage: &candle_core::Storage) -> &[u8] {
    use bytemuck::cast_slice;
    match storage {
        candle_core::Storage::Cpu(CpuStorage::U8(values)) => values,
        candle_core::Storage::Cpu(CpuStorage::U32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::I32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::I64(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F16(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::BF16(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F32(values)) => cast_slice(values),
        candle_core::Storage::Cpu(CpuStorage::F64(values)) => cast_slice(values),
        _ => &[],
    }
}
