//! Walking a model's layers and parameters.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::Path;

use tensorjack::{CoreError, DType, Device, Result};

use crate::{Checkpoint, Layer, Parameter, save_safetensors};

/// A tree whose leaves are [`Parameter`]s. Derive it, or use [`impl_module!`](crate::impl_module).
///
/// A `Box`, an `Option` or a `Vec` of modules is a module.
///
/// ```
/// use tensorjack_nn::{Layer, Linear, Module};
///
/// #[derive(Module)]
/// struct Net {
///     body: Vec<Box<dyn Layer>>,
///     head: Linear,
///     classes: usize,
///     #[module(skip)]
///     labels: Vec<String>,
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "under `#[derive(Module)]`, mark a field that holds no parameter with `#[module(skip)]`"
)]
pub trait Module: Any {
    /// The modules and parameters directly within this one.
    fn children(&self) -> Vec<&dyn Module>;

    /// The same as [`children`](Self::children), in the same order.
    fn children_mut(&mut self) -> Vec<&mut dyn Module>;

    /// Every outermost `T` in the tree, as in `model.find::<Linear>()`.
    fn find<T: Module>(&self) -> Vec<&T>
    where
        Self: Sized,
    {
        find(self)
    }

    /// Every outermost `T` in the tree, to change.
    fn find_mut<T: Module>(&mut self) -> Vec<&mut T>
    where
        Self: Sized,
    {
        find_mut(self)
    }

    /// Every parameter, in a fixed order.
    fn parameters(&self) -> Vec<&Parameter> {
        self.children()
            .into_iter()
            .flat_map(Module::parameters)
            .collect()
    }

    /// Every parameter, in the order of [`parameters`](Self::parameters), to change.
    fn parameters_mut(&mut self) -> Vec<&mut Parameter> {
        self.children_mut()
            .into_iter()
            .flat_map(Module::parameters_mut)
            .collect()
    }

    /// The parameter with this full name.
    fn parameter_mut(&mut self, name: &str) -> Result<&mut Parameter> {
        let found = self
            .parameters_mut()
            .into_iter()
            .find(|parameter| parameter.name() == name);
        found.ok_or_else(|| CoreError::invalid_config(format!("there is no parameter {name}")))
    }

    /// Freezes or thaws every parameter.
    fn set_frozen(&mut self, frozen: bool) {
        for parameter in self.parameters_mut() {
            parameter.mark_frozen(frozen);
        }
    }

    /// Moves every parameter to `device`. On an error none has moved.
    fn move_to(&mut self, device: &Device) -> Result<()> {
        let moved = self
            .parameters()
            .into_iter()
            .map(|each| each.latest().to_device(device));
        let moved = moved.collect::<Result<Vec<_>>>()?;
        self.parameters_mut()
            .into_iter()
            .zip(moved)
            .try_for_each(|(each, value)| each.assign(value))
    }

    /// Casts every parameter to the float `dtype`, but for statistics and what is quantized. On an
    /// error none has changed.
    fn cast_to(&mut self, dtype: DType) -> Result<()> {
        if !dtype.is_float() {
            return Err(CoreError::invalid_config(format!(
                "parameters must be floats, got {dtype}"
            )));
        }
        let cast = self.parameters().into_iter().map(|each| each.cast(dtype));
        let cast = cast.collect::<Result<Vec<_>>>()?;
        self.parameters_mut()
            .into_iter()
            .zip(cast)
            .try_for_each(|(each, value)| each.assign(value))
    }

    /// As [`save`](Self::save), to any kind of path.
    fn save_to(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.save(path.as_ref())
    }

    /// Writes every parameter to a safetensors file, atomically. Quantized ones are unpacked.
    ///
    /// Read it back through [`Builder::from_checkpoint`](crate::Builder::from_checkpoint) or
    /// [`restore`](Self::restore).
    fn save(&self, path: &Path) -> Result<()> {
        let tensors = self.parameters().into_iter().map(Parameter::arranged);
        // transformers refuses a file that has no such note.
        let metadata = BTreeMap::from([("format".into(), "pt".into())]);
        save_safetensors(
            path,
            tensors.collect::<Result<Vec<_>>>()?.concat(),
            &metadata,
        )
    }

    /// Gives every parameter its values from `checkpoint`, keeping its dtype and device.
    ///
    /// Fails, and changes nothing, if one is missing, has another shape, or is quantized.
    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let read = self.parameters().into_iter().map(|each| {
            let old = each.tensor()?;
            let (_, stored) = checkpoint.arranged(each.name(), old.shape(), each.arrangement())?;
            stored.upload(old.device())?.to_dense()?.cast(old.dtype())
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        self.parameters_mut()
            .into_iter()
            .zip(read)
            .try_for_each(|(each, value)| each.assign(value))
    }
}

fn find<T: Module>(module: &dyn Module) -> Vec<&T> {
    match (module as &dyn Any).downcast_ref() {
        Some(found) => vec![found],
        None => module.children().into_iter().flat_map(find).collect(),
    }
}

fn find_mut<T: Module>(module: &mut dyn Module) -> Vec<&mut T> {
    if (module as &dyn Any).is::<T>() {
        return (module as &mut dyn Any)
            .downcast_mut()
            .into_iter()
            .collect();
    }
    module
        .children_mut()
        .into_iter()
        .flat_map(find_mut)
        .collect()
}

/// Implements [`Module`] for a struct, given the fields that are modules or parameters.
///
/// ```
/// use tensorjack_nn::{Linear, RmsNorm, impl_module};
///
/// struct Block {
///     norm: RmsNorm,
///     layers: Vec<Linear>,
///     scale: f64,
/// }
/// impl_module!(Block { norm, layers });
/// ```
#[macro_export]
macro_rules! impl_module {
    ($type:ty { $($field:ident),* $(,)? }) => {
        impl $crate::Module for $type {
            fn children(&self) -> ::std::vec::Vec<&dyn $crate::Module> {
                ::std::vec![$(&self.$field),*]
            }

            fn children_mut(&mut self) -> ::std::vec::Vec<&mut dyn $crate::Module> {
                ::std::vec![$(&mut self.$field),*]
            }
        }
    };
}

impl Module for Parameter {
    fn children(&self) -> Vec<&dyn Module> {
        Vec::new()
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        Vec::new()
    }

    fn parameters(&self) -> Vec<&Parameter> {
        vec![self]
    }

    fn parameters_mut(&mut self) -> Vec<&mut Parameter> {
        self.settle();
        vec![self]
    }
}

macro_rules! boxes {
    ($($(<$generic:ident>)? Box<$inner:ty>),*) => {$(
        impl$(<$generic: Module>)? Module for Box<$inner> {
            fn children(&self) -> Vec<&dyn Module> {
                vec![&**self]
            }

            fn children_mut(&mut self) -> Vec<&mut dyn Module> {
                vec![&mut **self]
            }
        }
    )*};
}
boxes!(<M> Box<M>, Box<dyn Module>, Box<dyn Layer>);

macro_rules! containers {
    ($($container:ident),*) => {$(
        impl<M: Module> Module for $container<M> {
            fn children(&self) -> Vec<&dyn Module> {
                self.iter().map(|module| module as _).collect()
            }

            fn children_mut(&mut self) -> Vec<&mut dyn Module> {
                self.iter_mut().map(|module| module as _).collect()
            }
        }
    )*};
}
containers!(Option, Vec);
