//! The gradients of a model's parameters.

use std::collections::{BTreeMap, BTreeSet};

use tensorjack::{CoreError, DType, Result, Tensor};
use tensorjack_autodiff::{backward_each, named_variable};

use crate::{Module, Parameter};

/// A gradient for each parameter that is not frozen, by name. Those of half types are `f32`.
#[derive(Debug, Clone, Default)]
pub struct Gradients {
    pub(super) by_name: BTreeMap<String, Tensor>,
    pub(super) allows_unused: bool,
}

impl Gradients {
    /// No gradients yet, to [`accumulate`](Self::accumulate) into.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`new`](Self::new), for a model that may skip a branch. A parameter that the loss does not
    /// reach then has no gradient, and an optimizer leaves it and its state alone.
    pub fn allowing_unused() -> Self {
        Self {
            allows_unused: true,
            ..Self::new()
        }
    }

    /// Computes `loss` on `model`, and adds its gradients to these. Gives the loss.
    ///
    /// Parameters are tracked only during this call, so any other use of the model costs nothing
    /// extra. One that is not frozen and that the loss does not reach is an error, unless that is
    /// [allowed](Self::allowing_unused).
    pub fn accumulate<M: Module>(
        &mut self,
        model: &mut M,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (names, variables, loss) = tracking(model, loss)?;
        backward_each(
            &loss,
            &Vec::from_iter(&variables),
            self.allows_unused,
            |position, gradient| gradient.map_or(Ok(()), |it| self.add(&names[position], &it)),
        )?;
        loss.detach()
    }

    pub(super) fn add(&mut self, name: &str, gradient: &Tensor) -> Result<()> {
        // A capture on an input would go on into the parameters, and never end.
        let gradient = gradient.without_interceptors();
        match self.by_name.get_mut(name) {
            Some(sum) => sum.add_assign(&gradient)?,
            None => drop(self.by_name.insert(name.into(), gradient)),
        }
        Ok(())
    }

    /// The gradient of the parameter with this full name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name)
    }

    /// Sets a gradient, and gives the one before.
    pub fn insert(&mut self, name: impl Into<String>, gradient: Tensor) -> Option<Tensor> {
        self.by_name
            .insert(name.into(), gradient.without_interceptors())
    }

    /// Takes a gradient out, so that a step leaves its parameter alone.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.by_name.remove(name)
    }

    /// Those of one part of the model, to step it alone.
    #[must_use]
    pub fn of(&self, part: &dyn Module) -> Self {
        let names: BTreeSet<_> = part.parameters().into_iter().map(Parameter::name).collect();
        self.filter(|name| names.contains(name))
    }

    pub(super) fn filter(&self, keep: impl Fn(&str) -> bool) -> Self {
        let mut kept = self.clone();
        kept.by_name.retain(|name, _| keep(name));
        kept
    }

    /// Every name and gradient, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_name
            .iter()
            .map(|(name, gradient)| (name.as_str(), gradient))
    }

    /// Multiplies every gradient by `factor`.
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        self.by_name
            .values_mut()
            .try_for_each(|gradient| gradient.mul_assign(factor))
    }

    /// Scales the gradients down so that their joint Euclidean norm is at most `max_norm`, as
    /// PyTorch's `clip_grad_norm_` does. Waits for the device.
    ///
    /// Gives the norm that they had. If that is not finite they are left alone: skip the step, or stop.
    pub fn clip_norm(&mut self, max_norm: f64) -> Result<f64> {
        check_norm(max_norm)?;
        let norm = self.norm()?;
        let factor = max_norm / (norm + 1e-6);
        if norm.is_finite() && factor < 1.0 {
            self.scale(factor)?;
        }
        Ok(norm)
    }

    /// As [`clip_norm`](Self::clip_norm), with no wait: the norm is a scalar on the device. If it is not
    /// finite, the gradients are spoilt. No gradients at all are an error.
    pub fn clip_on_device(&mut self, max_norm: f64) -> Result<Tensor> {
        check_norm(max_norm)?;
        let squares = self
            .squares()?
            .ok_or_else(|| CoreError::invalid_config("there are no gradients"))?;
        let norm = squares.sum_all()?.sqrt()?;
        if max_norm.is_finite() {
            let factor = norm
                .full_like(max_norm)?
                .div(&norm.add(1e-6)?)?
                .clamp_max(1.0)?;
            for gradient in self.by_name.values_mut() {
                gradient.mul_assign(
                    &factor
                        .to_device(gradient.device())?
                        .cast(gradient.dtype())?,
                )?;
            }
        }
        Ok(norm)
    }

    /// Their joint Euclidean norm. Waits for the device.
    pub fn norm(&self) -> Result<f64> {
        let squares = self
            .squares()?
            .map_or(Ok(Vec::new()), |it| it.to_vec::<f32>())?;
        Ok(squares
            .into_iter()
            .fold(0.0, |sum, it| sum + f64::from(it))
            .sqrt())
    }

    /// The squared norm of each.
    fn squares(&self) -> Result<Option<Tensor>> {
        let Some(device) = self.by_name.values().next().map(Tensor::device) else {
            return Ok(None);
        };
        let squares = self.by_name.values().map(|each| {
            each.mul(each)?
                .sum_all()?
                .cast(DType::F32)?
                .to_device(device)
        });
        Tensor::stack(&squares.collect::<Result<Vec<_>>>()?, 0).map(Some)
    }
}

/// Runs `loss` with a variable for each parameter that is not frozen. Gives their names and those too.
pub(super) fn tracking<M: Module, T>(
    model: &mut M,
    loss: impl FnOnce(&M) -> Result<T>,
) -> Result<(Vec<String>, Vec<Tensor>, T)> {
    let (mut names, mut originals, mut variables, mut stand_ins) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for parameter in trainable(model) {
        let tensor = parameter.tensor()?;
        // Tracking a wide copy keeps a small gradient from being rounded to zero.
        let variable = named_variable(
            parameter.name(),
            &tensor.cast(tensor.dtype().accumulator())?,
        )?;
        names.push(parameter.name().to_owned());
        originals.push(tensor.clone());
        stand_ins.push(variable.cast(tensor.dtype())?);
        variables.push(variable);
    }
    check_names(&names)?;

    assign(model, stand_ins)?;
    let loss = loss(model);
    assign(model, originals)?;
    Ok((names, variables, loss?))
}

fn check_norm(max_norm: f64) -> Result<()> {
    if max_norm.is_nan() || max_norm <= 0.0 {
        return Err(CoreError::invalid_config(format!(
            "the largest norm must be above 0, got {max_norm}"
        )));
    }
    Ok(())
}

pub(super) fn trainable(model: &mut dyn Module) -> impl Iterator<Item = &mut Parameter> {
    model
        .parameters_mut()
        .into_iter()
        .filter(|parameter| !parameter.is_frozen())
}

fn assign(model: &mut dyn Module, tensors: Vec<Tensor>) -> Result<()> {
    trainable(model)
        .zip(tensors)
        .try_for_each(|(parameter, tensor)| parameter.assign(tensor))
}

fn check_names(names: &[String]) -> Result<()> {
    let mut seen = BTreeSet::new();
    match names.iter().find(|&name| !seen.insert(name)) {
        Some(name) => Err(CoreError::invalid_config(format!(
            "two parameters are called {name}; give each layer its own `Builder::child`"
        ))),
        None if names.is_empty() => Err(CoreError::invalid_config(
            "there is nothing to train: every parameter is frozen",
        )),
        None => Ok(()),
    }
}
