//! ONNX's attention and rotary embedding, and the parts that ONNX Runtime's share with them.

use tensorjack::{AttentionOptions, DType, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::{along, counting, times, wide};
use crate::call::{Call, count, invalid};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Attention" => Many(attention),
        "LinearAttention" => Many(linear_attention),
        "RotaryEmbedding" => Like(0, |n| {
            let table = |place| {
                n.x(place).and_then(|it| {
                    n.optional(3)?.map_or(Ok(it.clone()), |ids| {
                        Tensor::embedding(&it, &ids, it.dtype())
                    })
                })
            };
            rotary_node(
                n,
                [table(1)?, table(2)?],
                count(n.int("num_heads")?.unwrap_or(0))?,
            )
        }),
        _ => return None,
    })
}

/// `[batch, positions, heads * width]` as `[batch, heads, positions, width]`, which stays as it is.
pub fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let [batch, positions, width] = x.sizes()?;
    ensure!(heads > 0, "it needs a count of heads");
    x.reshape([batch, positions, heads, width / heads])?
        .transpose(1, 2)
}

pub fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(1, 2)?.flatten(2, 3)
}

/// Turns the start of each head. The tables are `[batch, positions, pairs]`.
pub fn rotate(x: &Tensor, [cos, sin]: &[Tensor; 2], interleaved: bool) -> Result<Tensor> {
    let (width, turned) = (x.size(3)?, 2 * cos.size(-1)?);
    let [cos, sin] = [cos, sin].map(|table| table.cast(x.dtype())?.unsqueeze(1));
    let start = x.narrow(3, 0, turned)?.rope(&cos?, &sin?, interleaved)?;
    if turned == width {
        Ok(start)
    } else {
        Tensor::cat(&[start, x.narrow(3, turned, width - turned)?], 3)
    }
}

pub fn rotary_node(n: &Call<'_>, tables: [Tensor; 2], heads: usize) -> Result<Tensor> {
    let x = n.x(0)?;
    let split = split_heads(&x, heads)?;
    let pairs = Some(count(n.int("rotary_embedding_dim")?.unwrap_or(0))?)
        .filter(|&it| it > 0)
        .unwrap_or(split.size(3)?)
        / 2;
    let [cos, sin] = tables.map(|table| table.narrow(-1, 0, pairs));
    let turned = rotate(&split, &[cos?, sin?], n.flag("interleaved", false)?)?;
    if x.rank() == 3 {
        join_heads(&turned)
    } else {
        Ok(turned)
    }
}

pub fn after(past: Option<Tensor>, new: Tensor) -> Result<Tensor> {
    past.map_or(Ok(new.clone()), |past| Tensor::cat(&[past, new], 2))
}

/// One call, whose operands have their heads apart.
pub struct Attention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    /// Each is added, or is true for what is seen.
    pub masks: Vec<Tensor>,
    /// If it is causal, the key that the first query lines up with.
    pub past: Option<usize>,
}

impl Attention {
    /// Which keys come before `lens`, which has a count for each row of the batch.
    pub fn within(&self, lens: &Tensor) -> Result<Tensor> {
        counting(self.k.size(2)?, lens)?.lt(&along(lens, 0, 4)?)
    }

    fn mask(&self, is_causal: bool) -> Result<Option<Tensor>> {
        let causal = self.past.filter(|_| is_causal).map(|past| {
            Tensor::ones(
                [self.q.size(2)?, self.k.size(2)?],
                DType::Bool,
                self.q.device(),
            )?
            .tril(past as i64)
        });
        let mut masks = self.masks.iter().cloned().chain(causal.transpose()?);
        let first = masks.next();
        let join = |a: Tensor, b: Tensor| match (a.dtype(), b.dtype()) {
            (DType::Bool, DType::Bool) => a.logical_and(&b),
            _ => self.added(&a)?.add(&self.added(&b)?),
        };
        let joined = first.map(|first| masks.try_fold(first, join)).transpose()?;
        joined
            .map(|it| {
                if it.dtype() == DType::Bool {
                    Ok(it)
                } else {
                    self.added(&it)
                }
            })
            .transpose()
    }

    fn added(&self, mask: &Tensor) -> Result<Tensor> {
        let number = |value| Tensor::full([], value, self.q.dtype(), self.q.device());
        match mask.dtype() {
            DType::Bool => mask.where_cond(&number(0.0)?, &number(f64::NEG_INFINITY)?),
            _ => mask.cast(self.q.dtype()),
        }
    }

    fn scale(&self, n: &Call<'_>) -> Result<f64> {
        Ok(n.float("scale")?
            .filter(|&it| it != 0.0)
            .unwrap_or((self.q.size(3)? as f64).sqrt().recip()))
    }

    pub fn run(&self, n: &Call<'_>) -> Result<Tensor> {
        if n.float_or("softcap", 0.0)? > 0.0 {
            return Ok(self.stages(n)?.0);
        }
        // Ours lines the last query up with the last key.
        let is_aligned =
            self.past == self.k.size(2)?.checked_sub(self.q.size(2)?) && self.past.is_some();
        let (mask, options) = (
            self.mask(!is_aligned)?,
            AttentionOptions::new()
                .with_causal(is_aligned)
                .with_scale(self.scale(n)?),
        );
        self.q.attention(
            &self.k,
            &self.v.cast(self.q.dtype())?,
            mask.iter().fold(options, AttentionOptions::with_mask),
        )
    }

    /// The result; and the scores as they are scaled, capped, masked and made weights.
    fn stages(&self, n: &Call<'_>) -> Result<(Tensor, [Tensor; 4])> {
        let q = wide(&self.q)?;
        let shared = |x: &Tensor| {
            x.cast(q.dtype())?
                .repeat_interleave(q.size(1)? / x.size(1)?.max(1), 1)
        };
        let scaled = q
            .matmul(&shared(&self.k)?.transpose(2, 3)?)?
            .mul(self.scale(n)?)?;
        let cap = n.float_or("softcap", 0.0)?;
        let capped = if cap > 0.0 {
            scaled.div(cap)?.tanh()?.mul(cap)?
        } else {
            scaled.clone()
        };
        let masked = super::plus(
            capped.clone(),
            self.mask(true)?.map(|mask| self.added(&mask)).transpose()?,
        )?;
        let weights = masked
            .softmax(3)?
            .masked_fill(&masked.amax([3], true)?.eq(f64::NEG_INFINITY)?, 0)?;
        Ok((
            weights.matmul(&shared(&self.v)?)?,
            [scaled, capped, masked, weights],
        ))
    }
}

fn attention(n: &Call<'_>) -> Result<Vec<Value>> {
    let heads = |place, name| split_heads(&n.x(place)?, count(n.int(name)?.unwrap_or(0))?);
    let (q, new_keys) = (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?);
    let (k, v) = (
        after(n.optional(4)?, new_keys.clone())?,
        after(n.optional(5)?, heads(2, "kv_num_heads")?)?,
    );
    let (keys, past) = (k.size(2)?, k.size(2)? - new_keys.size(2)?);
    let mut call = Attention {
        q,
        k,
        v,
        masks: Vec::new(),
        past: n.flag("is_causal", false)?.then_some(past),
    };
    if let Some(mask) = n.optional(3)? {
        let mut pads = vec![[0; 2]; mask.rank()];
        pads.last_mut()
            .into_iter()
            .for_each(|last| last[1] = keys.saturating_sub(mask.shape()[mask.rank() - 1]));
        let hidden = if mask.dtype().is_float() {
            f64::NEG_INFINITY
        } else {
            0.0
        };
        call.masks
            .push(if pads.last().is_some_and(|last| last[1] > 0) {
                mask.pad(pads, hidden)?
            } else {
                mask
            });
    }
    if let Some(lens) = n.optional(6)? {
        call.masks.push(call.within(&lens)?);
    }
    let (y, scores) =
        match n.wants(3) {
            true => {
                let ((y, stages), mode) = (
                    call.stages(n)?,
                    count(n.int("qk_matmul_output_mode")?.unwrap_or(0))?,
                );
                (
                    y,
                    Some(stages.into_iter().nth(mode).ok_or_else(|| {
                        invalid(format!("there is no qk_matmul_output_mode {mode}"))
                    })?),
                )
            }
            false => (call.run(n)?, None),
        };
    let y = if n.shape(0)?.len() == 3 {
        join_heads(&y)?
    } else {
        y
    };
    Ok([
        n.like(0, [y, call.k])?,
        n.like(2, [call.v])?,
        n.like(0, scores)?,
    ]
    .concat())
}

/// A step at a time, on a state of `[batch, key heads, key width, value width]`.
fn linear_attention(n: &Call<'_>) -> Result<Vec<Value>> {
    let (heads, key_heads) = (
        n.count("q_num_heads", None)?,
        n.count("kv_num_heads", None)?,
    );
    let operand = |place, heads| split_heads(&wide(&n.x(place)?)?, heads);
    let (q, k, v) = (
        operand(0, heads)?,
        operand(1, key_heads)?,
        operand(2, key_heads)?,
    );
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let ([decays, corrects], [batch, _, steps, width]) =
        (n.choice("update_rule", &rules)?, q.sizes()?);
    let decay = decays.then(|| operand(4, key_heads)?.exp()).transpose()?;
    let rate = corrects
        .then(|| operand(5, n.x(5)?.size(-1)?))
        .transpose()?;
    let mut state = match n.optional(3)? {
        Some(past) => past.cast(q.dtype())?,
        None => Tensor::zeros([batch, key_heads, width, v.size(3)?], q.dtype(), n.device)?,
    };
    let mut outputs = Vec::new();
    for at in 0..steps {
        let (key, mut value) = (k.narrow(2, at, 1)?, v.narrow(2, at, 1)?);
        if let Some(decay) = &decay {
            state = state.mul(&decay.narrow(2, at, 1)?.transpose(2, 3)?)?;
        }
        if let Some(rate) = &rate {
            value = value
                .sub(&key.matmul(&state)?)?
                .mul(&rate.narrow(2, at, 1)?)?;
        }
        state = state.add(&key.transpose(2, 3)?.mul(&value)?)?;
        let queries = q
            .select(2, at)?
            .reshape([batch, key_heads, heads / key_heads, width])?;
        outputs.push(queries.matmul(&state)?.flatten(1, 3)?);
    }
    let scale = n
        .float("scale")?
        .filter(|&it| it != 0.0)
        .unwrap_or((width as f64).sqrt().recip());
    Ok([
        n.like(0, [times(Tensor::stack(&outputs, 1)?, scale)?])?,
        n.like(if n.has(3) { 3 } else { 0 }, [state])?,
    ]
    .concat())
}
