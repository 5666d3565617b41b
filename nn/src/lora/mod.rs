//! Low-rank adapters on linear layers and embeddings.

mod peft;
mod peft_config;
mod target;

use std::collections::BTreeMap;

pub use peft::{load_lora, save_lora};
use target::{Kind, Target};
use tensorjack::{CoreError, Result, Tensor, ValidatableConfig};

use crate::layers::AdapterSlot;
use crate::{Adapter, Builder, Dropout, Init, Linear, Module, Parameter, impl_module};

/// Which [`Linear`] layers get a LoRA adapter, and of what size.
///
/// An adapted layer adds `x Aᵀ Bᵀ * alpha / rank` to its output. Its own weight, float or
/// quantized, stays as it is, and `B` starts at zero, so the model starts unchanged.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct LoraConfig {
    rank: usize,
    alpha: f64,
    dropout: f64,
    /// `None` for every linear layer.
    targets: Option<Vec<String>>,
}

impl LoraConfig {
    /// Adapters on every linear layer, with an alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 2.0 * rank as f64,
            dropout: 0.0,
            targets: None,
        }
    }

    /// Scales the adapter's output by `alpha / rank`.
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Drops this share of the adapter's input, in [`train_mode`](crate::train_mode).
    pub fn with_dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Adapts only the layers whose paths end in one of these, such as `q_proj` or `3.mlp.up_proj`.
    /// They may name an embedding, or an output layer that is tied to one.
    pub fn with_targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            targets: Some(targets.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Freezes `model` and gives it new `f32` adapters, in place of any that it had.
    ///
    /// A target that names no layer is an error, and then nothing has changed.
    pub fn attach(&self, model: &mut impl Module, seed: u64) -> Result<()> {
        self.validate()?;
        let mut layers = Target::all(model);
        if let Some(targets) = &self.targets {
            let is_idle = |target: &&String| !layers.iter().any(|it| ends_in(it.path, target));
            if let Some(idle) = targets.iter().find(is_idle) {
                return Err(CoreError::invalid_config(format!(
                    "the LoRA target `{idle}` names no linear layer"
                )));
            }
            layers.retain(|layer| targets.iter().any(|target| ends_in(layer.path, target)));
        } else {
            layers.retain(|layer| layer.kind == Kind::Linear);
        }
        if layers.is_empty() {
            return Err(CoreError::invalid_config(
                "the model has no linear layer to adapt",
            ));
        }
        let widest = layers
            .iter()
            .flat_map(|layer| layer.weight.value().shape())
            .max()
            .unwrap_or(0);
        if self.rank > widest {
            return Err(CoreError::invalid_config(format!(
                "a rank of {} is more than the widest layer's {widest}",
                self.rank
            )));
        }
        let adapters = layers.into_iter().map(|layer| {
            let builder = Builder::seeded(seed, layer.weight.value().device());
            Lora::new(&builder, &layer, self.rank, self.alpha, self.dropout)
        });
        let adapters = adapters.collect::<Result<_>>()?;
        install(model, adapters);
        Ok(())
    }
}

impl ValidatableConfig for LoraConfig {
    fn validate(&self) -> Result<()> {
        let Self { rank, alpha, .. } = *self;
        if rank == 0 || !alpha.is_finite() || alpha <= 0.0 {
            return Err(CoreError::invalid_config(format!(
                "LoRA's rank and alpha must be above 0, got {rank} and {alpha}"
            )));
        }
        if self.targets.as_ref().is_some_and(Vec::is_empty) {
            return Err(CoreError::invalid_config(
                "the list of LoRA targets is empty",
            ));
        }
        Dropout::check(self.dropout)
    }
}

/// Whether the last whole parts of `path` are `suffix`.
fn ends_in(path: &str, suffix: &str) -> bool {
    path.strip_suffix(suffix)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Leaves `adapters` as the model's only ones, and as all that is not frozen.
fn install(model: &mut impl Module, adapters: Vec<Lora>) {
    let mut adapters: BTreeMap<_, _> = adapters
        .into_iter()
        .map(|lora| (lora.path.clone(), lora))
        .collect();
    model.set_frozen(true);
    for layer in model.find_mut::<Linear>() {
        let adapter = adapters.remove(layer.path());
        layer.set_adapter(adapter.map(|lora| Box::new(lora) as _));
    }
    for slot in model.find_mut::<AdapterSlot>() {
        let adapter = adapters.remove(slot.path());
        slot.set_adapter(adapter.map(|lora| Box::new(lora) as _));
    }
}

#[derive(Debug, Clone)]
struct Lora {
    /// The path of the layer that it adapts.
    path: String,
    kind: Kind,
    rank: usize,
    alpha: f64,
    dropout: Dropout,
    down: Parameter,
    up: Parameter,
}
impl_module!(Lora { dropout, down, up });

impl Lora {
    fn new(
        root: &Builder,
        layer: &Target<'_>,
        rank: usize,
        alpha: f64,
        dropout: f64,
    ) -> Result<Self> {
        let (builder, shape) = (root.child(layer.path), layer.weight.value().shape());
        // As in PEFT, it is an embedding's first matrix that starts at zero.
        let ([inputs, outputs], [first, second]) = match layer.kind {
            Kind::Embedding => (
                [shape[0], shape[1]],
                [Init::Constant(0.0), Init::Normal(1.0)],
            ),
            _ => (
                [shape[1], shape[0]],
                [Init::for_fan_in(shape[1]), Init::Constant(0.0)],
            ),
        };
        let [down, up] = layer.kind.matrices();
        Ok(Self {
            path: layer.path.into(),
            kind: layer.kind,
            rank,
            alpha,
            dropout: Dropout::new(&builder, dropout)?,
            down: builder.parameter(down, [rank, inputs], first)?,
            up: builder.parameter(up, [outputs, rank], second)?,
        })
    }
}

impl Adapter for Lora {
    fn adapt(&self, x: &Tensor, mut output: Tensor) -> Result<Tensor> {
        let dtype = output.dtype().accumulator();
        let narrow = match self.kind {
            Kind::Embedding => Tensor::embedding(&self.down.tensor()?.transpose(0, 1)?, x, dtype)?,
            _ => self
                .dropout
                .mask(x)?
                .cast(dtype)?
                .linear(&self.down, None)?,
        };
        // The scale goes on the narrow side, where it costs least.
        let narrow = narrow.mul(self.alpha / self.rank as f64)?;
        output.add_assign(&narrow.linear(&self.up, None)?.cast(output.dtype())?)?;
        Ok(output)
    }

    fn try_clone(&self) -> Option<Box<dyn Adapter>> {
        Some(Box::new(self.clone()))
    }
}
