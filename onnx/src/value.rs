//! What flows between nodes.

use tensorjack::{Device, Result, Scalar, Tensor};

use crate::ElementType;
use crate::call::invalid;
use crate::host::HOST;

#[derive(Debug, Clone)]
pub enum Value {
    Array(Array),
    Sequence(Vec<Array>),
    /// An operand that is left out, or an optional with no element.
    Absent,
}

/// A tensor, on the model's device or on the host, and the type that it carries.
#[derive(Debug, Clone)]
pub struct Array {
    pub tensor: Tensor,
    pub kind: ElementType,
}

impl Value {
    pub fn array(&self) -> Result<&Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Sequence(_) => Err(invalid("expected a tensor, got a sequence")),
            Self::Absent => Err(invalid("a tensor that it needs is missing")),
        }
    }

    pub fn arrays(&self) -> &[Array] {
        match self {
            Self::Array(array) => std::slice::from_ref(array),
            Self::Sequence(arrays) => arrays,
            Self::Absent => &[],
        }
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

impl Array {
    /// Casts `tensor` to the carrier of `kind`.
    pub fn new(kind: ElementType, tensor: &Tensor) -> Result<Self> {
        Ok(Self {
            tensor: tensor.cast(kind.carrier(tensor.device()))?,
            kind,
        })
    }

    pub fn from_numbers<T: Into<Scalar>>(
        kind: ElementType,
        numbers: impl IntoIterator<Item = T>,
        shape: &[usize],
        device: &Device,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        numbers
            .into_iter()
            .for_each(|number| kind.encode(number.into(), &mut bytes));
        Ok(Self {
            tensor: kind.upload(bytes, shape, device)?,
            kind,
        })
    }

    pub fn is_on_host(&self) -> bool {
        *self.tensor.device() == *HOST
    }

    pub fn on(&self, device: &Device) -> Result<Tensor> {
        match self.tensor.device() == device {
            true => Ok(self.tensor.clone()),
            false => self.kind.upload(
                self.kind.download(&self.tensor)?,
                self.tensor.shape(),
                device,
            ),
        }
    }

    /// Waits for the device, unless it is on the host.
    pub fn numbers(&self) -> Result<Vec<Scalar>> {
        Ok(ElementType::of(self.tensor.dtype())?
            .decode(&self.tensor.to_bytes()?)
            .collect())
    }

    pub fn number(&self) -> Result<Scalar> {
        ensure!(
            self.tensor.numel() == 1,
            "expected one number, got shape {:?}",
            self.tensor.shape()
        );
        Ok(self.numbers()?[0])
    }
}
