//! Optimizers, with PyTorch's arithmetic.

use std::collections::{BTreeMap, BTreeSet};

use tensorjack::{CoreError, Result, Tensor, ValidatableConfig};

use super::gradients::trainable;
use super::{Gradients, check_amount};
use crate::Module;

/// Moves parameters against their gradients.
///
/// [`Sgd`] and [`AdamW`] update a half-precision parameter through a master copy in `f32`, so that
/// steps below its precision still add up.
pub trait Optimizer {
    /// Updates each parameter that has a gradient and is not frozen, in place where it can.
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()>;

    /// All that it remembers between steps, as named tensors for a checkpoint.
    fn state(&self) -> Result<BTreeMap<String, Tensor>>;

    /// Goes on from a [`state`](Self::state). On an error nothing has changed.
    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()>;
}

/// Stochastic gradient descent.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Sgd {
    momentum: f64,
    weight_decay: f64,
    memories: Memories,
}

impl Sgd {
    /// No momentum and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of the last step's direction that is added to the next.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The multiple of each weight that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }

    fn buffers(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 {
            &[]
        } else {
            &["momentum_buffer"]
        }
    }
}

impl ValidatableConfig for Sgd {
    fn validate(&self) -> Result<()> {
        check_amount("momentum", self.momentum)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Optimizer for Sgd {
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()> {
        self.validate()?;
        check_amount("the learning rate", learning_rate)?;
        self.memories.update(
            model,
            gradients,
            self.buffers(),
            |weight, gradient, buffers, _| {
                let mut direction = gradient.clone();
                if self.weight_decay != 0.0 {
                    direction.add_assign(&weight.mul(self.weight_decay)?)?;
                }
                if let [velocity] = buffers {
                    velocity.mul_assign(self.momentum)?;
                    velocity.add_assign(&direction)?;
                    direction = velocity.clone();
                }
                weight.sub_assign(&direction.mul(learning_rate)?)
            },
        )
    }

    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        self.memories.to_tensors(self.buffers())
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        Memories::from_tensors(state, self.buffers()).map(|memories| self.memories = memories)
    }
}

/// Adam, with weight decay kept apart from the gradient.
#[derive(Debug, Clone)]
#[must_use]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    memories: Memories,
}

impl Default for AdamW {
    fn default() -> Self {
        Self {
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            memories: Memories::default(),
        }
    }
}

impl AdamW {
    const BUFFERS: &[&str] = &["exp_avg", "exp_avg_sq"];

    /// PyTorch's defaults: betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of 0.01.
    pub fn new() -> Self {
        Self::default()
    }

    /// How slowly the running means of the gradient and of its square forget. Each is below 1.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self {
            betas: [first, second],
            ..self
        }
    }

    /// What is added to the divisor.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The share of each weight, times the learning rate, that a step takes off.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for AdamW {
    fn validate(&self) -> Result<()> {
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(CoreError::invalid_config(format!(
                "betas must be at least 0 and below 1, got {:?}",
                self.betas
            )));
        }
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Optimizer for AdamW {
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()> {
        self.validate()?;
        check_amount("the learning rate", learning_rate)?;
        self.memories.update(
            model,
            gradients,
            Self::BUFFERS,
            |weight, gradient, means, steps| {
                for ((mean, beta), sample) in means
                    .iter_mut()
                    .zip(self.betas)
                    .zip([gradient, &gradient.mul(gradient)?])
                {
                    mean.mul_assign(beta)?;
                    mean.add_assign(&sample.mul(1.0 - beta)?)?;
                }
                // Both means start at zero, which this makes up for.
                let [first_share, second_share] =
                    self.betas.map(|beta| 1.0 - beta.powf(steps.into()));
                let mut divisor = means[1].sqrt()?;
                divisor.div_assign(second_share.sqrt())?;
                divisor.add_assign(self.eps)?;
                let mut change = means[0].div(&divisor)?;
                change.mul_assign(learning_rate / first_share)?;
                if self.weight_decay != 0.0 {
                    weight.mul_assign(1.0 - learning_rate * self.weight_decay)?;
                }
                weight.sub_assign(&change)
            },
        )
    }

    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        self.memories.to_tensors(Self::BUFFERS)
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        Memories::from_tensors(state, Self::BUFFERS).map(|memories| self.memories = memories)
    }
}

/// What an optimizer remembers of each parameter, by name.
#[derive(Debug, Clone, Default)]
struct Memories(BTreeMap<String, Memory>);

#[derive(Debug, Clone, Default)]
struct Memory {
    steps: u32,
    /// Only for a parameter of a half type.
    master: Option<Tensor>,
    buffers: Vec<Tensor>,
}

impl Memories {
    /// Calls `rule` with each wide weight, its gradient, its buffers, and its steps with this one.
    fn update(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        buffers: &[&str],
        rule: impl Fn(&mut Tensor, &Tensor, &mut [Tensor], u32) -> Result<()>,
    ) -> Result<()> {
        self.check_fit(model, gradients)?;
        for parameter in trainable(model) {
            let Some(gradient) = gradients.get(parameter.name()) else {
                continue;
            };
            let memory = self.0.entry(parameter.name().into()).or_default();
            while memory.buffers.len() < buffers.len() {
                memory.buffers.push(gradient.zeros_like()?);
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
                rule(weight, gradient, used, memory.steps)?;
                continue;
            }
            let mut master = weight.cast(dtype.accumulator())?;
            if let Some(kept) = memory.master.take() {
                // Where the weight has been assigned since, the master is out of date.
                master = kept.cast(dtype)?.eq(&*weight)?.where_cond(&kept, &master)?;
            }
            rule(&mut master, gradient, used, memory.steps)?;
            *weight = master.cast(dtype)?;
            memory.master = Some(master);
        }
        Ok(())
    }

    /// Checks everything first, so that a mistake leaves no model half updated.
    fn check_fit(&self, model: &dyn Module, gradients: &Gradients) -> Result<()> {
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
            let remembered = self
                .0
                .get(name)
                .into_iter()
                .flat_map(|memory| memory.buffers.iter().chain(&memory.master));
            let fits = |other: &Tensor| {
                other.shape() == weight.shape() && other.dtype() == weight.dtype().accumulator()
            };
            if let Some(other) = remembered.chain([gradient]).find(|other| !fits(other)) {
                return Err(CoreError::dim_mismatch(format!(
                    "{name} is {weight:?}, and its gradient or optimizer state is {other:?}"
                )));
            }
        }
        Ok(())
    }

    fn to_tensors(&self, buffers: &[&str]) -> Result<BTreeMap<String, Tensor>> {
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

    fn from_tensors(mut state: BTreeMap<String, Tensor>, buffers: &[&str]) -> Result<Self> {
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
