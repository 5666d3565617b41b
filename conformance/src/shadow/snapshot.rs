//! A tensor's buffer on the host, with the layout that the op was given.

use tensorjack::backend::Operand;
use tensorjack::{CoreError, DType, Device, Layout, Result, Tensor};

use crate::array::{Array, for_each_index};
use crate::case::CaseTensor;

/// It is taken with no kernel, since a backend's strided copy is itself under test.
pub(super) struct Snapshot {
    /// The buffer, up to the last element of the layout.
    bytes: Vec<u8>,
    layout: Layout,
    dtype: DType,
}

impl Snapshot {
    pub fn take(tensor: &Tensor) -> Result<Self> {
        let (layout, dtype) = (tensor.layout().clone(), tensor.dtype());
        let mut bytes = Vec::new();
        if tensor.numel() > 0 {
            let (buffer, len) = (tensor.operand().buffer().clone(), layout.end());
            let whole = Operand::new(buffer, Layout::dense(&[len]), dtype);
            bytes = tensor.device().backend().download(&whole)?;
            if bytes.len() != len * dtype.size() {
                let message = format!(
                    "{len} elements of {dtype} came back as {} bytes",
                    bytes.len()
                );
                return Err(CoreError::kernel(message));
            }
        }
        Ok(Self {
            bytes,
            layout,
            dtype,
        })
    }

    /// The same values in the same layout, on `device`.
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        let (layout, dtype) = (&self.layout, self.dtype);
        if self.bytes.is_empty() {
            return Tensor::from_bytes(Vec::<u8>::new(), layout.shape(), dtype, device);
        }
        let buffer = Tensor::from_bytes(self.bytes.clone(), [layout.end()], dtype, device)?;
        buffer.as_strided(layout.shape(), layout.strides(), layout.offset())
    }

    /// The elements in row-major order.
    pub fn array(&self) -> Array {
        let (layout, size) = (&self.layout, self.dtype.size());
        if layout.is_dense() {
            return Array::from_bytes(self.dtype, layout.shape(), &self.bytes);
        }
        let mut elements = Vec::with_capacity(layout.numel() * size);
        for_each_index(layout.shape(), |index| {
            let steps = index.iter().zip(layout.strides());
            let place = steps.fold(layout.offset(), |place, (i, stride)| place + i * stride);
            elements.extend_from_slice(&self.bytes[place * size..][..size]);
        });
        Array::from_bytes(self.dtype, layout.shape(), &elements)
    }

    pub fn to_input(&self) -> CaseTensor {
        let layout = &self.layout;
        if layout.is_dense() || self.bytes.is_empty() {
            return CaseTensor::contiguous(self.array());
        }
        CaseTensor::strided(self.array(), layout.strides().into(), layout.offset())
    }
}
