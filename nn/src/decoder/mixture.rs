//! A sparse mixture of experts.

use tensorjack::quant::QuantizedTensor;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::config::{DecoderConfig, Experts};
use crate::checkpoint::Arrangement;
use crate::settings::Activation;
use crate::{Builder, Init, Parameter, ParameterValue, impl_module};

/// This rank's rows of `gate`, `up` and `down`, on the device.
type Stacks = [ParameterValue; 3];

#[derive(Debug)]
pub(super) struct Mixture {
    path: String,
    router_path: String,
    experts_path: String,
    /// Always `f32`: rounding it changes which experts are chosen.
    router: Parameter,
    /// Each has the rows of every expert in turn.
    gate: Parameter,
    up: Parameter,
    down: Parameter,
    count: usize,
    used: usize,
    normalizes: bool,
    activation: Activation,
}
impl_module!(Mixture {
    router,
    gate,
    up,
    down
});

impl Mixture {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig, sizes: &Experts) -> Result<Self> {
        let (router, experts) = (builder.child("gate"), builder.child("experts"));
        let (count, width, inner) = (sizes.count, config.hidden_size, sizes.width);
        let stack = |name, in_files, inputs, outputs: usize| {
            let part = |expert| format!("{}.{expert}.{in_files}.weight", experts.path());
            let parts = Arrangement::Split((0..count).map(part).collect());
            let builder = experts.child(name).with_arrangement(parts);
            builder.matrix(
                "weight",
                [count * outputs, inputs],
                Init::for_fan_in(inputs),
            )
        };
        let [gate, up, down] = config.family.expert_matrices();
        Ok(Self {
            path: builder.path().into(),
            router_path: router.path().into(),
            experts_path: experts.path().into(),
            router: router.parameter("weight", [count, width], Init::for_fan_in(width))?,
            gate: stack("gate_proj", gate, width, inner)?,
            up: stack("up_proj", up, width, inner)?,
            down: stack("down_proj", down, inner, width)?,
            count,
            used: sizes.used,
            normalizes: sizes.normalizes,
            activation: config.activation,
        })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [batch, positions, width] = x.sizes()?;
        let tokens = x.flatten(0, 1)?;
        let logits = tokens.cast(DType::F32)?.linear(&self.router, None)?;
        let mut odds = logits.observe(&self.router_path)?.softmax(-1)?;
        if let Some(shard) = self.gate.value().shard() {
            // Devices of different backends could break a near tie differently.
            odds = shard.split.ranks.broadcast(&odds, 0)?;
        }
        let stacks = &[
            self.gate.value().local()?,
            self.up.value().local()?,
            self.down.value().local()?,
        ];
        let (mut weights, chosen) = odds.topk(self.used, -1, true)?;
        if self.normalizes {
            weights = weights.div(&weights.sum([-1], true)?)?;
        }
        let chosen = chosen.flatten(0, 1)?;
        let outputs = if positions == 1 {
            self.run_by_token(stacks, &tokens, &chosen)?
        } else {
            self.run_by_expert(stacks, &tokens, &chosen)?
        };
        let outputs = outputs.reshape([batch * positions, self.used, width])?;
        let weighted = outputs.mul(&weights.cast(x.dtype())?.unsqueeze(-1)?)?;
        let mixed = weighted.sum([1], false)?.observe(&self.experts_path)?;
        mixed
            .reshape([batch, positions, width])?
            .observe(&self.path)
    }

    /// For decoding. The device picks each expert's matrices, so the host never waits for it.
    fn run_by_token(&self, stacks: &Stacks, tokens: &Tensor, chosen: &Tensor) -> Result<Tensor> {
        let outputs = (0..chosen.numel()).map(|choice| {
            let expert = chosen.narrow(0, choice, 1)?;
            let x = tokens.narrow(0, choice / self.used, 1)?;
            self.run(stacks, &x, |stack| stack.index_select(0, &expert))
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }

    /// For a prompt. One read of the choices lets each expert take all of its tokens at once.
    fn run_by_expert(&self, stacks: &Stacks, tokens: &Tensor, chosen: &Tensor) -> Result<Tensor> {
        let experts = chosen.cast(DType::U32)?.to_vec::<u32>()?;
        let len = u32::try_from(experts.len())
            .map_err(|_| CoreError::invalid_argument("decode", "too many tokens at once"))?;
        let mut order: Vec<u32> = (0..len).collect();
        order.sort_by_key(|&choice| experts[choice as usize]);
        let mut places = vec![0_u32; order.len()];
        for (place, &choice) in (0..).zip(&order) {
            places[choice as usize] = place;
        }
        let upload = |values: Vec<u32>| Tensor::from_vec(values, [order.len()], tokens.device());
        let rows = upload(order.iter().map(|it| it / self.used as u32).collect())?;
        let (mut outputs, mut start) = (Vec::new(), 0);
        for group in order.chunk_by(|&a, &b| experts[a as usize] == experts[b as usize]) {
            let x = tokens.index_select(0, &rows.narrow(0, start, group.len())?)?;
            let expert = experts[group[0] as usize] as usize;
            outputs.push(self.run(stacks, &x, |stack| stack.narrow(0, expert, 1))?);
            start += group.len();
        }
        Tensor::cat(&outputs, 0)?.index_select(0, &upload(places)?)
    }

    /// One expert. `pick` takes its part of `[experts, rows, columns]`.
    fn run(
        &self,
        [gate, up, down]: &Stacks,
        x: &Tensor,
        pick: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let project = |x: &Tensor, stack: &ParameterValue| {
            let all = stack.storage()[0];
            let [rows, columns] = all.sizes()?;
            let own = pick(&all.reshape([self.count, rows / self.count, columns])?)?.squeeze(0)?;
            let matrix: ParameterValue = match stack {
                ParameterValue::Quantized(like) => {
                    QuantizedTensor::from_packed(own, like.format())?
                        .with_activations(like.activations())
                        .into()
                }
                _ => own.into(),
            };
            matrix.project(x, None)
        };
        let whole = |own: Tensor, stack: &Parameter| match stack.value().shard() {
            Some(shard) => shard.split.gather(&own),
            None => Ok(own),
        };
        let gate = self.activation.apply(&project(x, gate)?)?;
        let hidden = whole(gate.mul(&project(x, up)?)?, &self.gate)?;
        whole(project(&hidden, down)?, &self.down)
    }
}
