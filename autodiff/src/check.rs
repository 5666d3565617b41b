//! Checking gradients against finite differences.

use tensorjack::{CoreError, DType, Result, Tensor, ValidatableConfig};

use crate::{grad, variable};

/// Compares the gradient of a function with central differences, element by element.
///
/// Use it on a [`custom_backward`](crate::custom_backward), with small inputs: the function runs
/// twice for each element. Keep the inputs more than a step away from kinks and ties.
///
/// ```
/// use tensorjack::{DType, Tensor};
/// use tensorjack_autodiff::GradientCheck;
///
/// let x = Tensor::randn([2, 3], 1, DType::F64, &tensorjack_cpu::device()?)?;
/// GradientCheck::new().run(&[&x], |inputs| inputs[0].softmax(-1))?;
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct GradientCheck {
    step: Option<f64>,
    tolerance: Option<f64>,
}

impl GradientCheck {
    /// A step of 1e-6 and a tolerance of 1e-6 if everything is `f64`, otherwise 1e-2 and 5e-3.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far each element is moved, either way.
    pub fn with_step(self, step: f64) -> Self {
        Self {
            step: Some(step),
            ..self
        }
    }

    /// The difference allowed, as a share of the input's largest gradient.
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self {
            tolerance: Some(tolerance),
            ..self
        }
    }

    /// Checks `function` at `inputs`, which are `f32` or `f64`. Its result may have any shape.
    ///
    /// The error names the first input and element whose gradient is wrong, with both values.
    pub fn run(
        self,
        inputs: &[&Tensor],
        function: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        self.validate()?;
        if inputs.iter().all(|input| input.numel() == 0) {
            return Err(failure("the inputs have no elements to check".into()));
        }
        let variables = inputs
            .iter()
            .copied()
            .map(variable)
            .collect::<Result<Vec<_>>>()?;
        let result = function(&variables)?;
        // Unequal weights, since a plain sum hides every error that sums to zero.
        let weights = Tensor::rand(result.shape(), 0, result.dtype(), result.device())?.add(0.5)?;
        let gradients = grad(
            &result.mul(&weights)?.sum_all()?,
            &variables.iter().collect::<Vec<_>>(),
        )?;
        let (weights, results) = (read(&weights)?, read(&result)?);

        let is_f64 = variables
            .iter()
            .chain([&result])
            .all(|tensor| tensor.dtype() == DType::F64);
        let (step, tolerance, epsilon) = if is_f64 {
            (1e-6, 1e-6, f64::EPSILON)
        } else {
            (1e-2, 5e-3, f32::EPSILON.into())
        };
        let (step, tolerance) = (
            self.step.unwrap_or(step),
            self.tolerance.unwrap_or(tolerance),
        );
        // What rounding the results alone can do to a difference.
        let noise = 4.0 * epsilon * largest(&results) / step;

        let plain = inputs
            .iter()
            .map(|input| input.detach())
            .collect::<Result<Vec<_>>>()?;
        for (position, gradient) in gradients.iter().enumerate() {
            let (values, analytic) = (read(&plain[position])?, read(gradient)?);
            let allowed = tolerance * largest(&analytic) + noise;
            for (element, analytic) in analytic.into_iter().enumerate() {
                let moved_by = |distance: f64| -> Result<(f64, Vec<f64>)> {
                    let (mut values, mut moved) = (values.clone(), plain.clone());
                    values[element] += distance;
                    moved[position] = write(values, &plain[position])?;
                    Ok((read(&moved[position])?[element], read(&function(&moved)?)?))
                };
                let ((high, above), (low, below)) = (moved_by(step)?, moved_by(-step)?);
                let rise: f64 = above
                    .iter()
                    .zip(below)
                    .zip(&weights)
                    .map(|((a, b), weight)| (a - b) * weight)
                    .sum();
                let numeric = rise / (high - low);
                let agree = (analytic - numeric).abs() <= allowed && analytic.is_finite();
                if !agree {
                    return Err(failure(format!(
                        "element {element} of input {position} has a gradient of {analytic:e}, and differences give {numeric:e}"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl ValidatableConfig for GradientCheck {
    fn validate(&self) -> Result<()> {
        for (name, value) in [("step", self.step), ("tolerance", self.tolerance)] {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
                return Err(CoreError::invalid_config(format!(
                    "a gradient check's {name} must be finite and above 0, got {value}"
                )));
            }
        }
        Ok(())
    }
}

fn failure(message: String) -> CoreError {
    CoreError::invalid_argument("gradient check", message)
}

/// The largest finite magnitude.
fn largest(values: &[f64]) -> f64 {
    values
        .iter()
        .filter(|value| value.is_finite())
        .fold(0.0, |most, value| value.abs().max(most))
}

/// Widens on the host, since the device may have no `f64`.
fn read(tensor: &Tensor) -> Result<Vec<f64>> {
    match tensor.dtype() {
        DType::F64 => tensor.to_vec(),
        DType::F32 => Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect()),
        other => Err(failure(format!("differences need f32 or f64, got {other}"))),
    }
}

fn write(values: Vec<f64>, like: &Tensor) -> Result<Tensor> {
    if like.dtype() == DType::F64 {
        return Tensor::from_vec(values, like.shape(), like.device());
    }
    Tensor::from_vec(
        values.iter().map(|&value| value as f32).collect(),
        like.shape(),
        like.device(),
    )
}
