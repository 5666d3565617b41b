//! Ops as data: what backends run and interceptors see.
//!
//! [`Tensor`](crate::Tensor) methods resolve negative dims and defaults, then build an [`Op`].
//! A released variant never gains a field, since an older backend would ignore it: a new meaning
//! comes as a new variant, with a decomposition.
//!
//! Operands are listed in parentheses, with `?` on those that may be left out. Each op means what
//! the method of its name means. A backend gets no empty operand. Those of elementwise ops, the
//! tables of `Rope` and the mask of `Attention` are already broadcast; weights, biases and
//! statistics keep their own shape.

// A family's file has its ops' attributes, names, shape rules, broadcasting, decompositions and methods.
mod attention_backward;
mod backward;
mod blocks;
mod broadcast;
mod check;
mod copy;
mod create;
mod custom;
mod doubling;
mod elementwise;
mod index;
mod linalg;
mod math;
mod primitive;
pub(crate) mod product;
mod quantized;
mod recurrent;
mod reduction;
pub(crate) mod resample;
pub(crate) mod rules;
mod signal;
mod steps;
pub(crate) mod transformer;
mod view;
pub(crate) mod vision;

pub use backward::BackwardOp;
pub use copy::CopyOp;
pub use create::CreateOp;
pub use custom::{Attribute, CustomCall, CustomOp};
pub use elementwise::ElementwiseOp;
pub use index::{IndexOp, ScatterReduction};
pub use linalg::LinalgOp;
pub use math::MathOp;
pub use primitive::{
    BinaryOp, CompareOp, Extreme, Precision, Primitive, ReduceOp, ScatterMode, UnaryOp,
};
pub use product::ProductOp;
pub use quantized::{Activations, QuantizedOp};
pub use recurrent::RecurrentOp;
pub use reduction::{Reduction, ReductionOp};
pub use resample::ResampleOp;
use serde::{Deserialize, Serialize};
pub use signal::SignalOp;
pub use transformer::TransformerOp;
pub use view::ViewOp;
pub use vision::{VisionOp, Window};

/// One operation, with its attributes and without its operands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Op {
    /// One of the ops that every backend implements.
    Primitive(Primitive),
    /// A new layout over the same buffer. No backend sees it.
    View(ViewOp),
    /// `(x)`: moves `x` to the call's device, through the host. No backend sees it.
    ToDevice,
    /// Makes a tensor from attributes alone.
    Create(CreateOp),
    /// Rearranges elements into a new buffer.
    Copy(CopyOp),
    /// Computes each element from the same position in the operands.
    Elementwise(ElementwiseOp),
    /// Combines or orders elements along dims.
    Reduction(ReductionOp),
    /// Reads or writes rows by index.
    Index(IndexOp),
    /// Matrix products beyond [`Primitive::Matmul`].
    Product(ProductOp),
    /// The fused ops of transformer models.
    Transformer(TransformerOp),
    /// Convolution, pooling and batch norm.
    Vision(VisionOp),
    /// Ops on packed weights.
    Quantized(QuantizedOp),
    /// An op that a downstream crate defines.
    Custom(CustomCall),
    /// The gradients of the ops whose rules would otherwise store large intermediates.
    Backward(BackwardOp),
    /// The less common elementwise functions of floats.
    Math(MathOp),
    /// Interpolation, and other ways to read an image at new positions.
    Resample(ResampleOp),
    /// Fourier transforms.
    Signal(SignalOp),
    /// Factoring square matrices.
    Linalg(LinalgOp),
    /// Recurrent layers.
    Recurrent(RecurrentOp),
}

impl Op {
    /// Whether the op has a decomposition into simpler ops, so that a backend may decline it.
    pub fn is_composite(&self) -> bool {
        !matches!(self, Self::Primitive(_) | Self::View(_) | Self::ToDevice)
    }
}

macro_rules! op_from {
    ($($family:ty => $variant:ident),*) => {$(
        impl From<$family> for Op {
            fn from(op: $family) -> Self {
                Self::$variant(op)
            }
        }
    )*};
}
op_from!(
    Primitive => Primitive, ViewOp => View, CreateOp => Create, CopyOp => Copy,
    ElementwiseOp => Elementwise, ReductionOp => Reduction, IndexOp => Index, ProductOp => Product,
    TransformerOp => Transformer, VisionOp => Vision, QuantizedOp => Quantized,
    BackwardOp => Backward, MathOp => Math, ResampleOp => Resample, SignalOp => Signal,
    LinalgOp => Linalg, RecurrentOp => Recurrent
);
