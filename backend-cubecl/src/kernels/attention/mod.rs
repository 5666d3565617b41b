//! Attention that never stores the scores: a workgroup takes some queries through the keys, a
//! block at a time, rescaling its sums whenever it meets a larger score.
//!
//! Query heads that share a key head are rows of one tile, so each key is read once for them all.
//! With few queries and many keys, the keys are split among workgroups and a second launch joins
//! the parts.

mod mma;
mod operands;
mod single;
mod tiled;

use operands::{JoinParts, Kind};
use tensorjack::{DType, Layout, Result};

use super::rows::Rows;
use crate::device::{Arguments, Array, Gpu, Variant};
use crate::ir::GROUP_SIZE;

/// The most keys times their width for one workgroup, which bounds the length of its loops.
const MAX_PART: usize = 1 << 21;
/// A workgroup goes through this many keys in about the time that a second launch takes.
const UNSPLIT_KEYS: usize = 1024;
const MAX_WIDTH: usize = 1024;
const SHARED_BYTES: usize = 32 << 10;

/// Whether the kernels take queries of this width.
pub(crate) fn takes_attention(gpu: &Gpu, width: usize) -> bool {
    width <= MAX_WIDTH && gpu.properties.hardware.max_shared_memory_size >= SHARED_BYTES
}

/// Views `[batch, heads, queries, last]` as `[batch, key heads, queries, group, last]`.
fn by_key_head(x: &Array, key_heads: usize) -> Array {
    let dims: Vec<_> = x.layout.dims().collect();
    let (group, head_stride) = (dims[1].0 / key_heads, dims[1].1);
    let dims = [
        dims[0],
        (key_heads, group * head_stride),
        dims[2],
        (group, head_stride),
        dims[3],
    ];
    x.viewed(Layout::strided(dims, x.layout.offset()))
}

/// How many pairs of a query and a key count, in one head.
pub(super) fn pairs_seen(queries: usize, keys: usize, causal: bool) -> u64 {
    let (queries, keys) = (queries as u64, keys as u64);
    let seeing = queries.min(keys);
    match causal {
        true => seeing * keys - seeing * (seeing - 1) / 2,
        false => queries * keys,
    }
}

pub(crate) fn attention(
    gpu: &Gpu,
    [q, k, v]: [&Array; 3],
    mask: Option<&Array>,
    causal: bool,
    scale: f64,
) -> Result<Array> {
    let [batch, heads, queries, depth] = [0, 1, 2, 3].map(|dim| q.shape()[dim]);
    let [key_heads, keys, width] = [1, 2, 3].map(|dim| v.shape()[dim]);
    let (group, columns) = (heads / key_heads, if width <= 64 { 64 } else { 128 });
    let on_cores = match mma::Shape::new(gpu, q.dtype, depth, columns) {
        Some(shape) if queries > 1 && gpu.trusts(Variant::Attention(shape.cores))? => Some(shape),
        _ => None,
    };
    // The rows of a tile, and how many elements of a key and of a value a thread reads at once.
    let (tile, run, rows_per_load) = match on_cores {
        Some(_) => (mma::QUERIES, 8, 8),
        None if queries == 1 => (1, 8, 4),
        None => (tiled::QUERIES, 4, 1),
    };
    let tiles = batch
        * key_heads
        * (queries * group).div_ceil(tile as usize)
        * width.div_ceil(columns as usize);
    let wanted = match keys > UNSPLIT_KEYS {
        true => (gpu.busy_groups() / tiles).clamp(1, 64),
        false => 1,
    };
    let share = keys
        .div_ceil(wanted)
        .min(MAX_PART / depth.max(64))
        .next_multiple_of(GROUP_SIZE as usize);
    let (splits, rows) = (keys.div_ceil(share), batch * heads * queries);

    let result = gpu.empty(&[rows, width], q.dtype)?;
    // Each row of a part ends with its largest score and the sum of its weights.
    let parts = (splits > 1)
        .then(|| gpu.empty(&[splits, rows, width + 2], DType::F32))
        .transpose()?;
    let (q, mask) = (
        by_key_head(q, key_heads),
        mask.map(|mask| by_key_head(mask, key_heads)),
    );
    let plain = [&q, k].map(Rows::along_last);
    let vectors = plain.clone().map(|rows| rows.in_runs(run));
    let [q_rows, k_rows] = if vectors.iter().all(|rows| rows.kind().run > 1) {
        vectors
    } else {
        plain
    };
    let operands = [
        q_rows,
        k_rows,
        Rows::along(v, 2).with_rows_per_load(rows_per_load, width),
    ];
    let mask = mask.as_ref().map(Rows::along_last);

    let mut arguments = Arguments::for_groups(splits * tiles);
    operands
        .iter()
        .chain(&mask)
        .for_each(|rows| rows.add_to(&mut arguments));
    let reach = if causal { keys } else { keys + queries };
    arguments.sizes([batch * key_heads, queries, group, width, share, reach]);
    arguments.words([(scale as f32).to_bits()]);
    arguments.buffer(&parts.as_ref().unwrap_or(&result).memory);
    arguments.multiply_adds =
        pairs_seen(queries, keys, causal) * (batch * heads * (depth + width)) as u64;
    let kind = Kind {
        operands: operands.each_ref().map(Rows::kind),
        mask: mask.as_ref().map(Rows::kind),
        columns,
        is_split: splits > 1,
    };
    match on_cores {
        Some(shape) => gpu.launch(mma::Attention { kind, shape }, arguments)?,
        None if queries == 1 => gpu.launch(single::Attention(kind), arguments)?,
        None => gpu.launch(tiled::Attention(kind), arguments)?,
    }

    if let Some(parts) = &parts {
        let mut arguments = Arguments::for_threads(rows * width);
        arguments.sizes([splits, rows, width]);
        arguments.buffer(&parts.memory);
        arguments.buffer(&result.memory);
        gpu.launch(JoinParts(result.dtype), arguments)?;
    }
    Ok(result)
}
