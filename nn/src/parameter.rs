//! A model's named tensors.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorjack::quant::QuantizedTensor;
use tensorjack::{CoreError, DType, Device, Result, Tensor, Weight};

use crate::blocks::RowBlocks;
use crate::checkpoint::Arrangement;
use crate::placed::Placed;

/// What a [`Parameter`] holds.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum ParameterValue {
    /// An ordinary tensor.
    Dense(Tensor),
    /// A matrix that stays packed on its device.
    Quantized(QuantizedTensor),
    /// A matrix that was loaded in runs of rows, since it is too large for one buffer of its device.
    Blocks(RowBlocks),
    /// A matrix that a [`Placement`](crate::Placement) leaves in its file, or splits over ranks.
    Placed(Placed),
}

impl ParameterValue {
    /// The shape, as if unpacked.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Dense(tensor) => tensor.shape().into(),
            Self::Quantized(matrix) => matrix.shape().into(),
            Self::Placed(matrix) => matrix.shape().into(),
            Self::Blocks(blocks) => {
                let shapes = || blocks.parts().iter().map(Self::shape);
                vec![shapes().map(|it| it[0]).sum(), blocks.parts()[0].shape()[1]]
            }
        }
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.storage()[0].device()
    }

    /// The values as an ordinary tensor: itself, or a quantized matrix unpacked to `f32`.
    pub fn to_dense(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.clone()),
            Self::Quantized(matrix) => matrix.dequantize(),
            Self::Placed(matrix) => matrix.whole()?.to_dense(),
            Self::Blocks(blocks) => {
                let parts = blocks.parts().iter().map(Self::to_dense);
                Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
            }
        }
    }

    /// The same values on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => tensor.to_device(device)?.into(),
            Self::Quantized(matrix) => matrix.to_device(device)?.into(),
            Self::Blocks(_) => self.map_blocks(|block| block.to_device(device))?,
            Self::Placed(matrix) => matrix.whole()?.to_device(device)?,
        })
    }

    /// Its blocks of rows, or else itself.
    pub(crate) fn blocks(&self) -> &[Self] {
        match self {
            Self::Blocks(blocks) => blocks.parts(),
            whole => std::slice::from_ref(whole),
        }
    }

    pub(crate) fn map_blocks(&self, map: impl Fn(&Self) -> Result<Self>) -> Result<Self> {
        self.blocks()
            .iter()
            .map(map)
            .collect::<Result<_>>()
            .map(RowBlocks::join)
    }

    /// The tensors that take the memory: for each block, the values or the packed bytes.
    pub(crate) fn storage(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense(tensor) => vec![tensor],
            Self::Quantized(matrix) => vec![matrix.packed()],
            Self::Blocks(blocks) => blocks.parts().iter().flat_map(Self::storage).collect(),
            Self::Placed(matrix) => matrix.storage(),
        }
    }

    pub(crate) fn weight(&self) -> &dyn Weight {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Quantized(matrix) => matrix,
            Self::Blocks(blocks) => blocks,
            Self::Placed(matrix) => matrix.weight(),
        }
    }

    /// As [`Weight::project`], for activations of any dtype.
    pub(crate) fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (weight, dtype) = (self.weight(), x.dtype());
        match self {
            Self::Dense(matrix) if needs_widening(dtype, matrix.dtype()) => {
                weight.project(&x.cast(DType::F32)?, bias)?.cast(dtype)
            }
            Self::Dense(_) if bias.is_some_and(|it| needs_widening(dtype, it.dtype())) => {
                let bias = bias.map(|bias| bias.cast(dtype)).transpose()?;
                weight.project(x, bias.as_ref())
            }
            _ => weight.project(x, bias),
        }
    }
}

impl From<Tensor> for ParameterValue {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

impl From<QuantizedTensor> for ParameterValue {
    fn from(matrix: QuantizedTensor) -> Self {
        Self::Quantized(matrix)
    }
}

/// A tensor of a model, under its full name, such as `model.layers.0.mlp.up_proj.weight`.
///
/// It is a [`Weight`], so [`Tensor::linear`] and [`Tensor::embedding`] take it packed or not.
#[derive(Debug, Clone)]
pub struct Parameter {
    name: String,
    value: ParameterValue,
    frozen: bool,
    /// Measured rather than learned, so that no thaw may hand it to an optimizer.
    is_statistic: bool,
    arrangement: Arrangement,
    /// An adapter's file replaced the value, so saving the adapter saves it too.
    is_from_adapter: bool,
    pending: Pending,
}

/// A statistic's value from a forward pass, which has only a shared borrow of its model.
#[derive(Debug, Default)]
struct Pending(Mutex<Option<Tensor>>);

impl Pending {
    fn lock(&self) -> MutexGuard<'_, Option<Tensor>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Clone for Pending {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.lock().clone()))
    }
}

impl Parameter {
    /// A parameter that is not frozen, unless it is quantized.
    pub fn new(name: impl Into<String>, value: impl Into<ParameterValue>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            frozen: false,
            is_statistic: false,
            arrangement: Arrangement::AsHeld,
            is_from_adapter: false,
            pending: Pending::default(),
        }
    }

    /// The full name, as in a checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it holds.
    pub fn value(&self) -> &ParameterValue {
        &self.value
    }

    /// The tensor. Fails if the parameter is quantized.
    pub fn tensor(&self) -> Result<&Tensor> {
        match &self.value {
            ParameterValue::Dense(tensor) => Ok(tensor),
            other => Err(not_dense(&self.name, other)),
        }
    }

    /// The tensor, to update in place. Fails if the parameter is quantized.
    pub fn tensor_mut(&mut self) -> Result<&mut Tensor> {
        self.settle();
        match &mut self.value {
            ParameterValue::Dense(tensor) => Ok(tensor),
            other => Err(not_dense(&self.name, other)),
        }
    }

    /// Replaces the value with one of the same shape.
    pub fn assign(&mut self, value: impl Into<ParameterValue>) -> Result<()> {
        let value = value.into();
        self.check_shape(&value.shape())?;
        (self.value, self.pending) = (value, Pending::default());
        Ok(())
    }

    /// Replaces a [statistic](crate::Builder::statistic) with a function of its latest value, from
    /// within a forward pass.
    ///
    /// Saving sees the new value at once. [`tensor`](Self::tensor) does after the model has next
    /// lent its parameters to change, as [`Gradients::accumulate`](crate::Gradients::accumulate) and
    /// [`eval_mode`](crate::eval_mode) have it do.
    pub fn update(&self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        if !self.is_statistic {
            let name = &self.name;
            return Err(CoreError::invalid_config(format!(
                "{name} is not a statistic; make it with `Builder::statistic`"
            )));
        }
        // A graph or a capture would otherwise live as long as the model.
        let new = change(&self.latest().to_dense()?)?.without_interceptors();
        self.check_shape(new.shape())?;
        *self.pending.lock() = Some(new);
        Ok(())
    }

    pub(crate) fn latest(&self) -> ParameterValue {
        let pending = self.pending.lock().clone();
        pending.map_or_else(|| self.value.clone(), Into::into)
    }

    pub(crate) fn settle(&mut self) {
        if let Some(new) = self.pending.lock().take() {
            self.value = new.into();
        }
    }

    pub(crate) fn cast(&self, dtype: DType) -> Result<ParameterValue> {
        self.latest().map_blocks(|block| match block {
            ParameterValue::Dense(tensor) if !self.is_statistic => Ok(tensor.cast(dtype)?.into()),
            kept => Ok(kept.clone()),
        })
    }

    /// The tensor in the dtype of the activations `x`.
    pub(crate) fn like(&self, x: &Tensor) -> Result<Tensor> {
        self.tensor()?.cast(x.dtype())
    }

    fn check_shape(&self, given: &[usize]) -> Result<()> {
        let (name, shape) = (&self.name, self.value.shape());
        if shape != given {
            return Err(CoreError::dim_mismatch(format!(
                "{name} has shape {shape:?}, got {given:?}"
            )));
        }
        Ok(())
    }

    /// Whether training leaves it alone. One that is not a plain tensor is always frozen, and so is
    /// a statistic.
    pub fn is_frozen(&self) -> bool {
        self.frozen || self.is_statistic || !matches!(self.value, ParameterValue::Dense(_))
    }

    /// Whether it is a [statistic](crate::Builder::statistic), which forward passes change.
    pub fn is_statistic(&self) -> bool {
        self.is_statistic
    }

    pub(crate) fn into_statistic(self) -> Self {
        Self {
            is_statistic: true,
            ..self
        }
    }

    pub(crate) fn with_arrangement(self, arrangement: Arrangement) -> Self {
        Self {
            arrangement,
            ..self
        }
    }

    pub(crate) fn arrangement(&self) -> &Arrangement {
        &self.arrangement
    }

    /// The tensors that stand for it in a file, unpacked.
    pub(crate) fn arranged(&self) -> Result<Vec<(&str, Tensor)>> {
        let dense = self.latest().to_dense()?;
        Ok(match &self.arrangement {
            Arrangement::AsHeld => vec![(&self.name, dense)],
            Arrangement::Transposed => vec![(&self.name, dense.transpose(0, 1)?)],
            Arrangement::Split(names) => {
                let parts = dense.split(vec![dense.size(0)? / names.len(); names.len()], 0)?;
                names.iter().map(String::as_str).zip(parts).collect()
            }
        })
    }

    pub(crate) fn assign_from_adapter(&mut self, value: Tensor) -> Result<()> {
        self.assign(value).map(|()| self.is_from_adapter = true)
    }

    pub(crate) fn is_from_adapter(&self) -> bool {
        self.is_from_adapter
    }

    pub(crate) fn mark_frozen(&mut self, frozen: bool) {
        self.frozen = frozen;
    }
}

fn not_dense(name: &str, value: &ParameterValue) -> CoreError {
    let form = match value {
        ParameterValue::Blocks(_) => "too large for one buffer",
        ParameterValue::Placed(_) => "not wholly on its device",
        _ => "quantized",
    };
    CoreError::invalid_config(format!("{name} is {form}, and a plain tensor is needed"))
}

/// Whether activations of `dtype` are of a half type that cannot hold a weight of `held`.
pub(crate) fn needs_widening(dtype: DType, held: DType) -> bool {
    dtype.is_half() && held.is_float() && held != dtype
}

impl Weight for Parameter {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.value.project(x, bias)
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        self.value.weight().look_up(ids, dtype)
    }
}
