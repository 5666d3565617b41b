//! A layer's feed-forward network.

use tensorjack::{Result, Tensor};

use super::config::DecoderConfig;
use super::family::Family;
use super::parts::{is_captured, observe_if_named, projection};
use crate::placed::{Split, share};
use crate::settings::Activation;
use crate::{Builder, Linear, impl_module};

#[derive(Debug)]
pub(super) struct Mlp {
    path: String,
    activation_path: String,
    dropout_path: Option<String>,
    /// What the activation reads. It may also hold what that is multiplied by, in its second half.
    first: Linear,
    up: Option<Linear>,
    output: Linear,
    is_fused: bool,
    /// Of the hidden units, over ranks.
    split: Option<Split>,
    activation: Activation,
}
impl_module!(Mlp { first, up, output });

impl Mlp {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig) -> Result<Self> {
        let (all, is_fused) = (config.family.names(), config.family == Family::Phi3);
        let (names, width, inner) = (&all.mlp, config.hidden_size, config.intermediate_size);
        let linear = |name, sizes| projection(builder.child(name), config, sizes, config.mlp_bias);
        let (up, halves) = (names.inputs.get(1), 1 + usize::from(is_fused));
        let first = builder.child(names.inputs[0]).with_runs(|rank| {
            let own = share(inner, rank, builder.ranks().map_or(1, |it| it.size()));
            (0..halves)
                .map(|half| half * inner + own.start..half * inner + own.end)
                .collect()
        });
        Ok(Self {
            path: builder.path().into(),
            activation_path: builder.child(all.activation).path().into(),
            dropout_path: names
                .inner_dropout
                .map(|it| builder.child(it).path().into()),
            first: projection(first, config, [width, halves * inner], config.mlp_bias)?,
            up: up.map(|&name| linear(name, [width, inner])).transpose()?,
            output: linear(names.output, [inner, width])?,
            is_fused,
            split: builder.ranks().map(|ranks| Split::even(ranks, inner)),
            activation: config.activation,
        })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = match self.split.as_ref().filter(|_| !is_captured(x)) {
            Some(split) => split.gather(&self.hidden(|layer| layer.forward_own(x))?)?,
            None => self.hidden(|layer| layer.forward(x))?,
        };
        let output = self.output.forward(&hidden)?;
        observe_if_named(output, self.dropout_path.as_deref())?.observe(&self.path)
    }

    fn hidden(&self, project: impl Fn(&Linear) -> Result<Tensor>) -> Result<Tensor> {
        let activate = |x: Tensor| self.activation.apply(&x)?.observe(&self.activation_path);
        let first = project(&self.first)?;
        match &self.up {
            Some(up) => activate(first)?.mul(&project(up)?),
            None if self.is_fused => {
                let half = first.size(-1)? / 2;
                activate(first.narrow(-1, 0, half)?)?.mul(&first.narrow(-1, half, half)?)
            }
            None => activate(first),
        }
    }
}
