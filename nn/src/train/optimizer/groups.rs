//! Other optimizers or settings for some of the parameters.

use std::collections::BTreeMap;
use std::fmt;

use tensorjack::{Result, Tensor};

use crate::settings::check_amount;
use crate::{Gradients, Module, Optimizer};

/// Shares parameters among optimizers by name. Each goes to the first group that takes it.
///
/// ```
/// use tensorjack_nn::{AdamW, Groups};
///
/// let optimizer = Groups::new(AdamW::new())
///     .with_group(|name| name.ends_with("bias"), AdamW::new().with_weight_decay(0.0), 1.0)
///     .with_group(|name| name.starts_with("body."), AdamW::new(), 0.1);
/// ```
#[must_use]
pub struct Groups {
    /// The last takes what is left.
    groups: Vec<Group>,
}

struct Group {
    takes: Box<dyn Fn(&str) -> bool + Send + Sync>,
    optimizer: Box<dyn Optimizer + Send + Sync>,
    rate_factor: f64,
}

impl Groups {
    /// `rest` gets every parameter that no group takes.
    pub fn new(rest: impl Optimizer + Send + Sync + 'static) -> Self {
        Self { groups: Vec::new() }.with_group(|_| true, rest, 1.0)
    }

    /// Gives `optimizer` the parameters whose full names pass `takes`, at `rate_factor` times the learning rate.
    pub fn with_group(
        mut self,
        takes: impl Fn(&str) -> bool + Send + Sync + 'static,
        optimizer: impl Optimizer + Send + Sync + 'static,
        rate_factor: f64,
    ) -> Self {
        let group = Group {
            takes: Box::new(takes),
            optimizer: Box::new(optimizer),
            rate_factor,
        };
        self.groups
            .insert(self.groups.len().saturating_sub(1), group);
        self
    }

    fn owner(&self, name: &str) -> Option<usize> {
        self.groups.iter().position(|group| (group.takes)(name))
    }
}

impl Optimizer for Groups {
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()> {
        self.groups
            .iter()
            .try_for_each(|it| check_amount("a group's factor", it.rate_factor))?;
        for index in 0..self.groups.len() {
            let own = gradients.filter(|name| self.owner(name) == Some(index));
            let group = &mut self.groups[index];
            group
                .optimizer
                .step(model, &own, learning_rate * group.rate_factor)?;
        }
        Ok(())
    }

    /// Each name starts with its group's position.
    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut all = BTreeMap::new();
        for (index, group) in self.groups.iter().enumerate() {
            let own = group.optimizer.state()?.into_iter();
            all.extend(own.map(|(key, tensor)| (format!("{index}:{key}"), tensor)));
        }
        Ok(all)
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        let mut shares = vec![BTreeMap::new(); self.groups.len()];
        for (key, tensor) in state {
            let place = key.split_once(':').and_then(|(index, rest)| {
                Some((shares.get_mut(index.parse::<usize>().ok()?)?, rest))
            });
            let Some((share, rest)) = place else {
                return Err(tensorjack::CoreError::invalid_config(format!(
                    "{key} is not the state of any of these groups"
                )));
            };
            share.insert(rest.into(), tensor);
        }
        let before = self
            .groups
            .iter()
            .map(|it| it.optimizer.state())
            .collect::<Result<_>>()?;
        let mut load = |shares: Vec<_>| {
            self.groups
                .iter_mut()
                .zip(shares)
                .try_for_each(|(group, share)| group.optimizer.load_state(share))
        };
        load(shares).or_else(|error| load(before).and(Err(error)))
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Groups({})", self.groups.len())
    }
}
