//! One decoder layer.

use tensorjack::{Result, Tensor};

use super::attention::{Attention, Tables};
use super::config::DecoderConfig;
use super::family::BranchNames;
use super::mixture::Mixture;
use super::mlp::Mlp;
use super::parts::{Norm, observe_if_named};
use crate::{Builder, KvCache, Module, impl_module};

#[derive(Debug)]
pub(super) struct DecoderLayer {
    path: String,
    attention: Branch<Attention>,
    feed_forward: Branch<FeedForward>,
}
impl_module!(DecoderLayer {
    attention,
    feed_forward
});

impl DecoderLayer {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig, layer: usize) -> Result<Self> {
        let names = config.family.names();
        Ok(Self {
            path: builder.path().into(),
            attention: Branch::new(builder, config, &names.attention, |builder| {
                Attention::new(builder, config, layer)
            })?,
            feed_forward: Branch::new(builder, config, &names.mlp, |builder| {
                Ok(
                    match config.experts.as_ref().filter(|it| it.layers[layer]) {
                        Some(experts) => {
                            FeedForward::Mixture(Mixture::new(builder, config, experts)?)
                        }
                        None => FeedForward::Mlp(Mlp::new(builder, config)?),
                    },
                )
            })?,
        })
    }

    pub(super) fn forward(
        &self,
        x: &Tensor,
        rope: Option<&Tables>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let x = self
            .attention
            .add_to(x, |it, x| it.forward(x, rope, cache))?;
        let x = self.feed_forward.add_to(&x, |it, x| match it {
            FeedForward::Mlp(mlp) => mlp.forward(x),
            FeedForward::Mixture(mixture) => mixture.forward(x),
        })?;
        x.observe(&self.path)
    }
}

/// A residual branch.
#[derive(Debug)]
struct Branch<M> {
    norm_before: Norm,
    module: M,
    dropout_path: Option<String>,
    norm_after: Option<Norm>,
}

impl<M> Branch<M> {
    fn new(
        layer: &Builder,
        config: &DecoderConfig,
        names: &BranchNames,
        module: impl FnOnce(&Builder) -> Result<M>,
    ) -> Result<Self> {
        let norm = |name| Norm::new(&layer.child(name), config, config.hidden_size);
        Ok(Self {
            norm_before: norm(names.norm_before)?,
            module: module(&layer.child(names.module))?,
            dropout_path: names.outer_dropout.map(|it| layer.child(it).path().into()),
            norm_after: names.norm_after.map(norm).transpose()?,
        })
    }

    fn add_to(
        &self,
        x: &Tensor,
        run: impl FnOnce(&M, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        // Only the sum outlives this call, so a backend that fuses it need not store the branch.
        let branch = run(&self.module, &self.norm_before.forward(x)?)?;
        let branch = observe_if_named(branch, self.dropout_path.as_deref())?;
        match &self.norm_after {
            Some(norm) => x.add(&norm.forward(&branch)?),
            None => x.add(&branch),
        }
    }
}

impl<M: Module> Module for Branch<M> {
    fn children(&self) -> Vec<&dyn Module> {
        vec![&self.norm_before, &self.module, &self.norm_after]
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        vec![
            &mut self.norm_before,
            &mut self.module,
            &mut self.norm_after,
        ]
    }
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a layer has one")]
enum FeedForward {
    Mlp(Mlp),
    Mixture(Mixture),
}

impl Module for FeedForward {
    fn children(&self) -> Vec<&dyn Module> {
        match self {
            Self::Mlp(mlp) => vec![mlp],
            Self::Mixture(mixture) => vec![mixture],
        }
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        match self {
            Self::Mlp(mlp) => vec![mlp],
            Self::Mixture(mixture) => vec![mixture],
        }
    }
}
