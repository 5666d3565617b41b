//! Multi-head attention, with PyTorch's parameters.

use tensorjack::{AttentionOptions, CoreError, Result, Tensor};

use super::layer::{check_size, in_layer};
use crate::{Builder, Dropout, Init, Linear, Mode, Parameter, impl_module};

/// Attention between projections of `[batch, positions, width]`.
#[derive(Debug, Clone)]
pub struct MultiheadAttention {
    path: String,
    in_weight: Parameter,
    in_bias: Option<Parameter>,
    out: Linear,
    mode: Mode,
    width: usize,
    heads: usize,
    dropout: f64,
}
impl_module!(MultiheadAttention {
    in_weight,
    in_bias,
    out,
    mode
});

impl MultiheadAttention {
    /// A layer with the parameters `in_proj_weight` and `out_proj.weight`, and if asked for, their biases.
    /// In training it drops attention weights with the probability `dropout`.
    pub fn new(
        builder: &Builder,
        width: usize,
        heads: usize,
        bias: bool,
        dropout: f64,
    ) -> Result<Self> {
        Dropout::check(dropout)?;
        if width == 0 || !width.is_multiple_of(heads) {
            return Err(CoreError::invalid_config(format!(
                "a width of {width} does not make {heads} heads"
            )));
        }
        let zeros = |builder: &Builder, name, len| {
            bias.then(|| builder.parameter(name, [len], Init::Constant(0.0)))
                .transpose()
        };
        let (out, stacked) = (builder.child("out_proj"), width.saturating_mul(3));
        // Glorot's bound, for a matrix of `[3 * width, width]`.
        let init = Init::Uniform((1.5 / width as f64).sqrt());
        Ok(Self {
            path: builder.path().into(),
            in_weight: builder.parameter("in_proj_weight", [stacked, width], init)?,
            in_bias: zeros(builder, "in_proj_bias", stacked)?,
            out: Linear::from_parameters(
                &out,
                out.matrix("weight", [width; 2], Init::for_fan_in(width))?,
                zeros(&out, "bias", width)?,
            ),
            mode: Mode::default(),
            width,
            heads,
            dropout,
        })
    }

    /// What each query finds. A mask is that of [`Tensor::attention`]: `true` is seen, unlike in
    /// PyTorch's layer, and one for padding is `[batch, 1, 1, keys]`.
    pub fn forward(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        mut options: AttentionOptions<'_>,
    ) -> Result<Tensor> {
        if let Some(seed) = self.mode.next_seed().filter(|_| self.dropout > 0.0) {
            options = options.with_dropout(self.dropout, seed);
        }
        let attended = in_layer(&self.path, || {
            let (keys, values) = (self.project(keys, 1)?, self.project(values, 2)?);
            self.project(queries, 0)?
                .attention(&keys, &values, options)?
                .transpose(1, 2)?
                .flatten(2, 3)
        })?;
        self.out.forward(&attended)?.observe(&self.path)
    }

    /// Applies one third of the stacked projection, and gives `[batch, heads, positions, head width]`.
    fn project(&self, x: &Tensor, third: usize) -> Result<Tensor> {
        check_size(x, -1, self.width)?;
        let [batch, positions, width] = x.sizes()?;
        let part = |stacked: &Parameter| {
            stacked
                .tensor()?
                .narrow(0, third * width, width)?
                .cast(x.dtype())
        };
        let bias = self.in_bias.as_ref().map(part).transpose()?;
        x.linear(&part(&self.in_weight)?, bias.as_ref())?
            .reshape([batch, positions, self.heads, width / self.heads])?
            .transpose(1, 2)
    }
}
