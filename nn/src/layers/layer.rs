//! What layers share, and a sequence of them.

use std::fmt::{self, Debug};

use tensorjack::{CoreError, Result, Tensor};

use crate::{Builder, Module, impl_module};

/// A module that maps one tensor to another, and so fits in a [`Sequential`].
pub trait Layer: Module + Debug + Send + Sync {
    /// The layer's output.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// Implements [`Layer`] with a type's own `forward`, which needs no import.
macro_rules! impl_layer {
    ($($type:ty),*) => {$(
        impl $crate::Layer for $type {
            fn forward(&self, x: &tensorjack::Tensor) -> tensorjack::Result<tensorjack::Tensor> {
                <$type>::forward(self, x)
            }
        }
    )*};
}
pub(super) use impl_layer;

/// Runs the layer at `path`: its output is offered for observation, and its errors name it.
pub(super) fn run_layer(path: &str, forward: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    in_layer(path, forward)?.observe(path)
}

pub(super) fn in_layer<T>(path: &str, forward: impl FnOnce() -> Result<T>) -> Result<T> {
    forward().map_err(|mut error| {
        if let CoreError::InvalidArgument { message, .. }
        | CoreError::IndexOutOfRange { message, .. }
        | CoreError::DimMismatch { message, .. } = &mut error
            && !path.is_empty()
        {
            *message += &format!(" (in {path})");
        }
        error
    })
}

/// An error unless `x` is `[batch, channels, ...]`, or with a `dim` of -1, ends in that size.
pub(super) fn check_size(x: &Tensor, dim: isize, size: usize) -> Result<()> {
    if x.size(dim).ok() != Some(size) {
        let shape = x.shape();
        return Err(CoreError::dim_mismatch(format!(
            "dim {dim} of the input must have size {size}, got shape {shape:?}"
        )));
    }
    Ok(())
}

/// Layers that run in turn. As in PyTorch, each one's name is its position.
///
/// ```
/// use tensorjack::Tensor;
/// use tensorjack_nn::{Builder, Lambda, Linear, Module, Sequential};
///
/// let net = Sequential::new(&Builder::seeded(0, &tensorjack_cpu::device()?))
///     .then(|it| Linear::new(it, 4, 16, true))?
///     .then(|it| Ok(Lambda::new(it, Tensor::relu)))?
///     .then(|it| Linear::new(it, 16, 2, true))?;
/// assert_eq!(net.parameters()[2].name(), "2.weight");
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct Sequential {
    builder: Builder,
    layers: Vec<Box<dyn Layer>>,
}
impl_module!(Sequential { layers });

impl Sequential {
    /// No layers yet.
    pub fn new(builder: &Builder) -> Self {
        Self {
            builder: builder.clone(),
            layers: Vec::new(),
        }
    }

    /// Adds the layer that `make` makes with the builder of the next position.
    pub fn then<L: Layer>(mut self, make: impl FnOnce(&Builder) -> Result<L>) -> Result<Self> {
        self.layers
            .push(Box::new(make(&self.builder.child(self.layers.len()))?));
        Ok(self)
    }

    /// Gives each layer the output of the one before.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let output = self
            .layers
            .iter()
            .try_fold(x.clone(), |x, layer| layer.forward(&x))?;
        match self.builder.path() {
            "" => Ok(output),
            path => output.observe(path),
        }
    }
}

type Function = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

/// A function as a layer, such as an activation.
pub struct Lambda {
    path: String,
    function: Box<Function>,
}
impl_module!(Lambda {});
impl_layer!(Sequential, Lambda);

impl Lambda {
    /// A layer with no parameters.
    pub fn new(
        builder: &Builder,
        function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self {
            path: builder.path().into(),
            function: Box::new(function),
        }
    }

    /// Calls the function.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        run_layer(&self.path, || (self.function)(x))
    }
}

impl Debug for Lambda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lambda({:?})", self.path)
    }
}
