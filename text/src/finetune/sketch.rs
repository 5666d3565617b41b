//! A few numbers for each matrix, which tell models apart. Unlike a hash, they survive rounding.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tensorjack::{DType, Device, Tensor};
use tensorjack_nn::{Linear, Module, Parameter};

/// The relative change of a matrix that counts. Backends differ by a hundredth of it.
const TOLERANCE: f32 = 1e-4;
const PROBES: usize = 2;

#[derive(Serialize, Deserialize)]
pub struct Sketch(Vec<f32>);

impl Sketch {
    /// Of the frozen matrices.
    pub fn of_base(model: &impl Module) -> Result<Self> {
        Self::of_matrices(model, true)
    }

    /// Of the trained matrices, and of what the layers make of them, which shows their scale.
    pub fn of_adapter(model: &impl Module) -> Result<Self> {
        let mut sketch = Self::of_matrices(model, false)?;
        for layer in model.find::<Linear>() {
            if layer.parameters().iter().any(|it| !it.is_frozen()) {
                sketch.add(layer.weight(), |x| layer.forward(x))?;
            }
        }
        Ok(sketch)
    }

    pub fn is_near(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        self.0.len() == other.0.len() && pairs.all(|(a, b)| (a - b).abs() <= TOLERANCE)
    }

    fn of_matrices(model: &impl Module, frozen: bool) -> Result<Self> {
        let mut sketch = Self(Vec::new());
        for matrix in model.parameters() {
            if matrix.is_frozen() == frozen && matrix.value().shape().len() == 2 {
                sketch.add(matrix, |x| x.linear(matrix, None))?;
            }
        }
        Ok(sketch)
    }

    /// Adds the direction of what `map` makes of fixed vectors, and the logarithm of its length.
    fn add(
        &mut self,
        like: &Parameter,
        map: impl Fn(&Tensor) -> tensorjack::Result<Tensor>,
    ) -> Result<()> {
        let (shape, device) = (like.value().shape(), like.value().device());
        let mapped = map(&signs([PROBES, shape[1]], 0, device)?)?.cast(DType::F32)?;
        let length = mapped.mul(&mapped)?.sum([1], false)?.add(1e-30)?.sqrt()?;
        let along = mapped
            .mul(&signs([PROBES, shape[0]], 1, device)?)?
            .sum([1], false)?;
        let numbers = Tensor::cat(&[along.div(&length)?, length.log()?], 0)?.to_vec::<f32>()?;
        // JSON has no NaN, and the loss will show damaged weights.
        self.0.extend(
            numbers
                .into_iter()
                .map(|it| if it.is_finite() { it } else { 0.0 }),
        );
        Ok(())
    }
}

/// Ones of either sign, which no rounding of activations changes.
fn signs(shape: [usize; 2], seed: u64, device: &Device) -> tensorjack::Result<Tensor> {
    let halves = Tensor::rand(shape, seed, DType::F32, device)?.lt(0.5)?;
    halves.cast(DType::F32)?.mul(2.0)?.sub(1.0)
}
