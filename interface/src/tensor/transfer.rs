//! Data on its way into and out of a tensor.

use alloc::borrow::Cow;
use alloc::format;
use alloc::vec::Vec;

use super::Tensor;
use crate::backend::{Buffer, Loan, Operand};
use crate::error::require;
use crate::op::Op;
use crate::shape::checked_numel;
use crate::{CoreError, DType, Device, Element, HostBytes, Result, Spec, dispatch, host};

/// Moving data between the host and a device.
impl Tensor {
    /// A tensor of `values`, in row-major order.
    pub fn from_vec<T: Element>(
        values: Vec<T>,
        shape: impl AsRef<[usize]>,
        device: &Device,
    ) -> Result<Self> {
        let (shape, count) = (shape.as_ref(), values.len());
        require!(
            checked_numel("from_vec", shape)? == count,
            "from_vec",
            "{count} values do not fill shape {shape:?}"
        );
        Self::upload(
            "from_vec",
            values.into(),
            &Spec::new(shape, T::DTYPE),
            device,
        )
    }

    /// A tensor of little-endian elements, in row-major order. A bool is one byte, 0 or 1.
    pub fn from_bytes(
        bytes: impl Into<HostBytes>,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (op, bytes, shape) = ("from_bytes", bytes.into(), shape.as_ref());
        let (needed, given) = (checked_numel(op, shape)? * dtype.size(), bytes.len());
        require!(
            needed == given,
            op,
            "shape {shape:?} of {dtype} takes {needed} bytes, got {given}"
        );
        require!(
            dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1),
            op,
            "a bool must be 0 or 1"
        );
        Self::upload(op, bytes, &Spec::new(shape, dtype), device)
    }

    fn upload(op: &str, bytes: HostBytes, spec: &Spec, device: &Device) -> Result<Self> {
        device.check_holds(op, spec.dtype(), bytes.len())?;
        let buffer = if bytes.is_empty() {
            Buffer::NONE
        } else {
            device.meter().count_upload(bytes.len());
            device.backend().upload(bytes, spec.dtype())?
        };
        Ok(Self {
            device: device.clone(),
            ..Self::dense(buffer, spec, device)
        })
    }

    /// The elements as little-endian bytes, in row-major order. Waits for the device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        match self.readable()? {
            Some(dense) => self.received(self.device.backend().download(&dense)?),
            None => Ok(Vec::new()),
        }
    }

    /// [`to_bytes`](Self::to_bytes), for where a thread cannot wait, as in a browser.
    pub async fn to_bytes_async(&self) -> Result<Vec<u8>> {
        match self.readable()? {
            Some(dense) => self.received(self.device.backend().download_async(&dense).await?),
            None => Ok(Vec::new()),
        }
    }

    /// What to download, unless the tensor is empty.
    fn readable(&self) -> Result<Option<Cow<'_, Operand>>> {
        if self.numel() == 0 {
            return Ok(None);
        }
        self.device.chain.allow_read(self)?;
        Ok(Some(match self.layout().is_dense() {
            true => Cow::Borrowed(&self.operand),
            false => Cow::Owned(dispatch::dense_copy(&self.operand, &self.device)?),
        }))
    }

    fn received(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.device.meter().count_download(bytes.len());
        if bytes.len() != self.numel() * self.dtype().size() {
            let (device, count) = (&self.device, bytes.len());
            return Err(CoreError::kernel(format!(
                "{device} gave {count} bytes for {self:?}"
            )));
        }
        Ok(bytes)
    }

    /// The elements in row-major order. `T` must match the dtype. Waits for the device.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element::<T>()?;
        host::decode(&self.to_bytes()?)
    }

    /// [`to_vec`](Self::to_vec), for where a thread cannot wait, as in a browser.
    pub async fn to_vec_async<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element::<T>()?;
        host::decode(&self.to_bytes_async().await?)
    }

    fn check_element<T: Element>(&self) -> Result<()> {
        let (wanted, dtype) = (T::DTYPE, self.dtype());
        require!(
            wanted == dtype,
            "to_vec",
            "asked for {wanted} from a tensor of {dtype}; cast it first"
        );
        Ok(())
    }

    /// The only element. `T` must match the dtype. Waits for the device.
    pub fn item<T: Element>(&self) -> Result<T> {
        require!(
            self.numel() == 1,
            "item",
            "expected one element, got shape {:?}",
            self.shape()
        );
        Ok(self.to_vec().map_err(|error| error.within("item"))?[0])
    }

    /// This tensor on `device`. The data goes through the host, unless the backend has a shorter way.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device == *device && device.chain.is_empty() {
            return Ok(self.clone());
        }
        Ok(dispatch::run(&Op::ToDevice, device, &[self])?.into_first())
    }
}

/// Sharing memory with other libraries. `tensorjack-interop` builds DLPack on these.
impl Tensor {
    /// The memory that [`layout`](Self::layout) counts in, with no copy. Waits for the device.
    pub fn lend(&self) -> Result<Loan> {
        require!(self.numel() > 0, "lend", "an empty tensor has no memory");
        self.device.chain.allow_read(self)?;
        let lent = self.device.backend().lend(&self.operand);
        lent.unwrap_or_else(|| Err(cannot_share(&self.device)))
    }

    /// A view of the elements of `loan`, with no copy. No op writes to them.
    pub fn from_loan(
        loan: Loan,
        (shape, strides): (&[usize], &[usize]),
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (op, count) = ("from_loan", loan.bytes() / dtype.size());
        require!(
            count > 0 && loan.start().addr().is_multiple_of(dtype.size()),
            op,
            "expected whole, aligned elements of {dtype}, got {loan:?}"
        );
        device.check_holds(op, dtype, loan.bytes())?;
        let adopted = device.backend().adopt(loan, dtype);
        let (buffer, first) = adopted.unwrap_or_else(|| Err(cannot_share(device)))?;
        Self::from_buffer(buffer, &Spec::new([first + count], dtype), device)?
            .as_strided(shape, strides, first)
    }
}

fn cannot_share(device: &Device) -> CoreError {
    CoreError::not_implemented(format!(
        "sharing memory on {device}; copy the tensor to the CPU"
    ))
}
