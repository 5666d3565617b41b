//! A model's inputs and outputs, as it declares them.

use std::fmt;

use crate::{ElementType, proto};

/// An input or an output. It prints as `name: f32[batch, 3]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Port {
    name: String,
    element_type: ElementType,
    shape: Option<Vec<Size>>,
}

/// One dim of a [`Port`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// Always this.
    Fixed(usize),
    /// Any. It has a name such as `batch`, which may be empty.
    Dynamic(String),
}

impl Port {
    /// The model's name for it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// Its dims, unless even their count is open.
    pub fn shape(&self) -> Option<&[Size]> {
        self.shape.as_deref()
    }

    /// The error says what is unsupported.
    pub(crate) fn read(info: &proto::ValueInfo) -> Result<Self, String> {
        let tensor = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
        let tensor = tensor.ok_or("inputs and outputs that are not declared as tensors")?;
        let size = |dim: &proto::Dim| match dim.size.map(usize::try_from) {
            Some(Ok(size)) => Size::Fixed(size),
            _ => Size::Dynamic(dim.name.clone()),
        };
        Ok(Self {
            name: info.name.clone(),
            element_type: ElementType::from_code(tensor.element_type.into())?,
            shape: tensor
                .shape
                .as_ref()
                .map(|shape| shape.dims.iter().map(size).collect()),
        })
    }

    pub(crate) fn takes(&self, shape: &[usize]) -> bool {
        let fits =
            |(size, given): (&Size, &usize)| !matches!(size, Size::Fixed(size) if size != given);
        self.shape()
            .is_none_or(|own| own.len() == shape.len() && own.iter().zip(shape).all(fits))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Dynamic(name) if name.is_empty() => f.write_str("?"),
            Self::Dynamic(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = self
            .shape()
            .map(|dims| Vec::from_iter(dims.iter().map(Size::to_string)).join(", "));
        write!(
            f,
            "{}: {}[{}]",
            self.name,
            self.element_type,
            dims.as_deref().unwrap_or("...")
        )
    }
}
