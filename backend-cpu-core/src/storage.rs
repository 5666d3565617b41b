//! What a CPU buffer holds.

use std::any::Any;
use std::ops::{Deref, Range};

use tensorjack::backend::{Buffer, Operand, Reservation};
use tensorjack::{CoreError, DType, HostBytes, Layout, Result, Spec, Tensor};

use crate::convert::Wide;
use crate::cpu::Cpu;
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
    Locked(Box<dyn Locked>),
    /// Bytes of another buffer of ours that needs no lock. While it is shared, nothing writes to it.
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
            Data::Locked(storage) => Bytes::Locked(storage.read()),
            Data::Part(whole, range) => Bytes::Plain(Self::part(whole, range).unwrap_or(&[])),
        }
    }

    /// The bytes that a [`Data::Part`] would have. A part of a part has none, so that no chain forms.
    pub(crate) fn part<'a>(whole: &'a Buffer, range: &Range<usize>) -> Option<&'a [u8]> {
        match &whole.get::<Self>().ok()?.data {
            Data::Owned(block) => block.get().get(range.clone()),
            Data::Host(bytes) => bytes.get(range.clone()),
            Data::Locked(_) | Data::Part(..) => None,
        }
    }

    /// The elements of an operand that is stored as `W`, unless they need a lock. They must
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

/// A buffer's bytes. Another library's storage stays locked for reading while they are held.
pub(crate) enum Bytes<'a> {
    Plain(&'a [u8]),
    Locked(Box<dyn AsRef<[u8]> + Sync + 'a>),
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Locked(guard) => (**guard).as_ref(),
        }
    }
}

/// Another library's storage, which that library may write to between our reads.
pub trait Locked: Send + Sync + 'static {
    /// Locks the bytes for reading. There are as many each time.
    fn read(&self) -> Box<dyn AsRef<[u8]> + Sync + '_>;
}

/// A vector on the CPU device that views `storage`, which is aligned for `dtype`.
pub fn share_locked(storage: impl Locked, dtype: DType) -> Result<Tensor> {
    let device = crate::device()?;
    let cpu = (&**device.backend() as &dyn Any).downcast_ref::<Cpu>();
    let cpu = cpu.ok_or_else(|| CoreError::device_not_available("another backend is named cpu"))?;
    let bytes = (*storage.read()).as_ref().len();
    let buffer = Storage::buffer(Data::Locked(Box::new(storage)), cpu.meter.reserve(bytes)?);
    Tensor::from_buffer(buffer, &Spec::new([bytes / dtype.size()], dtype), &device)
}
