//! ONNX Runtime's attention operators.

use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::attention::{Attention, after, join_heads, rotary_node, rotate, split_heads};
use super::index::write_from;
use super::{counting, plus};
use crate::call::{Call, count, counts};
use crate::value::Value;

pub fn microsoft(name: &str) -> Option<Lowering> {
    Some(match name {
        "GroupQueryAttention" => Many(grouped),
        "MultiHeadAttention" => Many(multi_head),
        "Attention" => Like(0, projected),
        "RotaryEmbedding" => Like(0, rotary),
        _ => return None,
    })
}

fn refuse_operands(n: &Call<'_>, places: impl IntoIterator<Item = usize>) -> Result<()> {
    let given = places.into_iter().find(|&place| n.has(place));
    ensure!(
        given.is_none(),
        "operand {} is not supported",
        given.unwrap_or_default()
    );
    Ok(())
}

/// The rows at `positions` of the cosines at `place`, and of the sines after them.
fn tables(n: &Call<'_>, place: usize, positions: &Tensor) -> Result<[Tensor; 2]> {
    let [cos, sin] = [place, place + 1].map(|place| {
        n.x(place)
            .and_then(|table| Tensor::embedding(&table, positions, table.dtype()))
    });
    Ok([cos?, sin?])
}

fn rotary(n: &Call<'_>) -> Result<Tensor> {
    let (x, mut positions) = (n.x(0)?, n.x(1)?);
    if positions.rank() < 2 {
        positions = counting(x.size(-2)?, &positions)?
            .add(&positions)?
            .unsqueeze(0)?;
    }
    let implied = x.size(-1)? / (2 * n.x(2)?.size(-1)?).max(1);
    rotary_node(
        n,
        tables(n, 2, &positions)?,
        Some(count(n.int("num_heads")?.unwrap_or(0))?)
            .filter(|&it| it > 0)
            .unwrap_or(implied),
    )
}

/// Each row of the batch has its own length. The cache grows, unless it has room already.
fn grouped(n: &Call<'_>) -> Result<Vec<Value>> {
    refuse_operands(n, 11..n.inputs.len())?;
    ensure!(
        n.int("smooth_softmax")? != Some(1),
        "a smooth softmax is not supported"
    );
    let (heads, key_heads) = (n.count("num_heads", None)?, n.count("kv_num_heads", None)?);
    let mut qkv = match n.has(1) {
        true => vec![
            split_heads(&n.x(0)?, heads)?,
            split_heads(&n.x(1)?, key_heads)?,
            split_heads(&n.x(2)?, key_heads)?,
        ],
        false => {
            split_heads(&n.x(0)?, heads + 2 * key_heads)?.split([heads, key_heads, key_heads], 1)?
        }
    };
    let ([batch, _, new, _], total) = (qkv[0].sizes()?, count(n.whole(6)?)?);
    let lasts = n.x(5)?.cast(DType::I32)?.reshape([batch, 1])?;
    // A first prompt is padded on the right.
    let starts = if new == total {
        lasts.zeros_like()
    } else {
        lasts.add(1)?.sub(new)
    }?;
    let places = starts.add(&counting(new, &starts)?)?;
    if n.flag("do_rotary", false)? {
        let tables = tables(n, 7, &n.optional(9)?.unwrap_or(places.clone()))?;
        for x in &mut qkv[..2] {
            *x = rotate(x, &tables, n.flag("rotary_interleaved", false)?)?;
        }
    }
    let present = |place: usize, new: &Tensor| {
        let past = n.optional(place)?.map_or_else(|| new.narrow(2, 0, 0), Ok)?;
        let room = past.pad(
            [
                [0; 2],
                [0; 2],
                [0, total.saturating_sub(past.size(2)?)],
                [0; 2],
            ],
            0,
        )?;
        write_from(&room, new, 2, &starts, None)
    };
    let (keys, values) = (present(3, &qkv[1])?, present(4, &qkv[2])?);
    let back = places
        .reshape([batch, 1, new, 1])?
        .sub(&counting(total, &places)?)?;
    let mut masks = vec![back.ge(0)?];
    masks.extend(
        n.int("local_window_size")?
            .filter(|&it| it > 0)
            .map(|window| back.lt(window))
            .transpose()?,
    );
    masks.extend(n.optional(10)?);
    let call = Attention {
        q: qkv.swap_remove(0),
        k: keys.narrow(2, 0, total)?,
        v: values.narrow(2, 0, total)?,
        masks,
        past: None,
    };
    n.like(0, [join_heads(&call.run(n)?)?, keys, values])
}

/// Runs `qkv` with a padding mask and a bias from these places.
fn attend(n: &Call<'_>, [q, k, v]: [Tensor; 3], [mask, bias]: [usize; 2]) -> Result<Tensor> {
    let past = n
        .flag("unidirectional", false)?
        .then_some(k.size(2)?.saturating_sub(q.size(2)?));
    let mut call = Attention {
        q,
        k,
        v,
        masks: Vec::from_iter(n.optional(bias)?),
        past,
    };
    if let Some(mask) = n.optional(mask)? {
        let seen = match *mask.shape() {
            [batch] if batch == call.q.size(0)? => call.within(&mask)?,
            [batch, keys] => mask.gt(0)?.reshape([batch, 1, 1, keys])?,
            _ => mask.sizes::<3>().and_then(|_| mask.gt(0)?.unsqueeze(1))?,
        };
        call.masks.push(
            seen.logical_not()?
                .cast(call.q.dtype())?
                .mul(n.float_or("mask_filter_value", -1e4)?)?,
        );
    }
    join_heads(&call.run(n)?)
}

fn multi_head(n: &Call<'_>) -> Result<Vec<Value>> {
    refuse_operands(n, 8..n.inputs.len())?;
    let (heads, width) = (n.count("num_heads", None)?, n.x(0)?.sizes::<3>()?[2]);
    let operand = |place: usize| {
        let x = n.x(place)?;
        let bias = n
            .optional(3)?
            .filter(|_| x.rank() == 3)
            .map(|bias| bias.narrow(0, place * width, x.size(2)?));
        split_heads(&plus(x.clone(), bias.transpose()?)?, heads)
    };
    let (k, v) = (
        after(n.optional(6)?, operand(1)?)?,
        after(n.optional(7)?, operand(2)?)?,
    );
    n.like(
        0,
        [
            attend(n, [operand(0)?, k.clone(), v.clone()], [4, 5])?,
            k,
            v,
        ],
    )
}

fn projected(n: &Call<'_>) -> Result<Tensor> {
    refuse_operands(n, [4, 6])?;
    ensure!(!n.flag("do_rotary", false)?, "do_rotary is not supported");
    let (all, heads) = (
        plus(n.x(0)?.matmul(&n.x(1)?)?, n.optional(2)?)?,
        n.count("num_heads", None)?,
    );
    let widths = n
        .ints("qkv_hidden_sizes")?
        .map_or(Ok(vec![all.size(-1)? / 3; 3]), counts)?;
    ensure!(widths.len() == 3, "qkv_hidden_sizes must be three sizes");
    let parts = all.split(widths, -1)?;
    attend(
        n,
        [
            split_heads(&parts[0], heads)?,
            split_heads(&parts[1], heads)?,
            split_heads(&parts[2], heads)?,
        ],
        [3, 5],
    )
}
