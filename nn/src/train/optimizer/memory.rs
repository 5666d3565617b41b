//! The state and the master weights that every optimizer keeps.

use std::collections::{BTreeMap, BTreeSet};

use tensorjack::{CoreError, Result, Tensor};

use super::rule::Rule;
use crate::train::gradients::trainable;
use crate::{Gradients, Module};

/// What an optimizer remembers of each parameter, by name.
#[derive(Debug, Clone, Default)]
pub(super) struct Memories(BTreeMap<String, Memory>);

#[derive(Debug, Clone, Default)]
struct Memory {
    steps: u32,
    /// Only for a parameter of a half type.
    master: Option<Tensor>,
    buffers: Vec<Tensor>,
}

impl Memories {
    pub(super) fn update(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        rule: &impl Rule,
        rate: f64,
    ) -> Result<()> {
        self.check_fit(model, gradients, rule)?;
        let buffers = rule.buffers();
        for parameter in trainable(model) {
            let Some(gradient) = gradients.get(parameter.name()) else {
                continue;
            };
            let memory = self.0.entry(parameter.name().into()).or_default();
            while memory.buffers.len() < buffers.len() {
                let shape = rule.buffer_shape(memory.buffers.len(), gradient.shape());
                memory
                    .buffers
                    .push(Tensor::zeros(shape, gradient.dtype(), gradient.device())?);
            }
            // The model may have moved since the last step.
            for tensor in memory.buffers.iter_mut().chain(&mut memory.master) {
                *tensor = tensor.to_device(gradient.device())?;
            }
            memory.steps = memory.steps.saturating_add(1);
            let (weight, used) = (
                parameter.tensor_mut()?,
                &mut memory.buffers[..buffers.len()],
            );
            let dtype = weight.dtype();
            if dtype == dtype.accumulator() {
                rule.apply(weight, gradient, used, memory.steps, rate)?;
                continue;
            }
            let mut master = weight.cast(dtype.accumulator())?;
            if let Some(kept) = memory.master.take() {
                // Where the weight has been assigned since, the master is out of date.
                master = kept.cast(dtype)?.eq(&*weight)?.where_cond(&kept, &master)?;
            }
            rule.apply(&mut master, gradient, used, memory.steps, rate)?;
            *weight = master.cast(dtype)?;
            memory.master = Some(master);
        }
        Ok(())
    }

    /// Checks everything first, so that a mistake leaves no model half updated.
    fn check_fit(&self, model: &dyn Module, gradients: &Gradients, rule: &impl Rule) -> Result<()> {
        let parameters: BTreeMap<_, _> = model
            .parameters()
            .into_iter()
            .map(|each| (each.name(), each))
            .collect();
        for (name, gradient) in gradients.iter() {
            let unknown = || {
                CoreError::invalid_config(format!(
                    "there is a gradient for {name}, and no such parameter"
                ))
            };
            let weight = parameters.get(name).ok_or_else(unknown)?.tensor()?;
            rule.check_shape(name, weight.shape())?;
            let memory = self.0.get(name);
            let buffers = memory.iter().flat_map(|it| it.buffers.iter().enumerate());
            let whole = memory
                .and_then(|it| it.master.as_ref())
                .into_iter()
                .chain([gradient]);
            let mut expected = buffers
                .map(|(index, it)| (it, rule.buffer_shape(index, weight.shape())))
                .chain(whole.map(|it| (it, weight.shape().to_vec())));
            let dtype = weight.dtype().accumulator();
            if let Some((other, _)) =
                expected.find(|(it, shape)| it.shape() != shape || it.dtype() != dtype)
            {
                return Err(CoreError::dim_mismatch(format!(
                    "{name} is {weight:?}, and its gradient or optimizer state is {other:?}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn to_tensors(&self, buffers: &[&str]) -> Result<BTreeMap<String, Tensor>> {
        let mut state = BTreeMap::new();
        for (name, memory) in &self.0 {
            let named = buffers
                .iter()
                .copied()
                .zip(&memory.buffers)
                .chain(memory.master.iter().map(|master| ("master", master)));
            // With no tensor to remember, the count of steps has no use either.
            if let Some((_, first)) = named.clone().next() {
                state.insert(
                    format!("{name}.step"),
                    Tensor::from_vec(vec![memory.steps], [], first.device())?,
                );
            }
            state.extend(named.map(|(role, tensor)| (format!("{name}.{role}"), tensor.clone())));
        }
        Ok(state)
    }

    pub(super) fn from_tensors(
        mut state: BTreeMap<String, Tensor>,
        buffers: &[&str],
    ) -> Result<Self> {
        let names: BTreeSet<String> = state
            .keys()
            .map(|key| key.rsplit_once('.').map_or(&**key, |(name, _)| name).into())
            .collect();
        let mut memories = BTreeMap::new();
        for name in names {
            let mut take = |role: &str| {
                let key = format!("{name}.{role}");
                state.remove(&key).ok_or_else(|| {
                    CoreError::invalid_config(format!("the optimizer's state lacks {key}"))
                })
            };
            let memory = Memory {
                steps: take("step")?.item()?,
                master: take("master").ok(),
                buffers: buffers
                    .iter()
                    .map(|role| take(role))
                    .collect::<Result<_>>()?,
            };
            memories.insert(name, memory);
        }
        match state.keys().next() {
            Some(key) => Err(CoreError::invalid_config(format!(
                "{key} is the state of another kind of optimizer"
            ))),
            None => Ok(Self(memories)),
        }
    }
}
