//! Attention that never stores the scores: a workgroup takes some queries through the keys, a
//! tile at a time, rescaling its sums whenever it meets a larger score.
//!
//! Query heads that share a key head are rows of one tile, so each key is read once for them all.
//! With few queries, the keys are split among workgroups and a second launch joins the parts.

use tensorjack::{DType, Layout, Result};

use super::lanes::Team;
use super::rows::{Reader, Rows, RowsKind};
use super::tile::{Grid, SIDE, Sums, Tile, sweep};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{
    F32, Input, Output, Shared, Value, Var, float, for_range, group_index, parameters,
    thread_index, uint, when,
};
use crate::numeric::{encode, exp, size};

const QUERIES: u32 = 32;
const KEYS: u32 = 64;
/// The vectors in a row of weights, with one of padding.
const WEIGHTS_PITCH: u32 = KEYS / 4 + 1;
/// The most keys times their width for one workgroup, which bounds the length of its loops.
const MAX_PART: usize = 1 << 21;
const MAX_WIDTH: usize = 1024;
const SHARED_BYTES: usize = 32 << 10;

/// Whether the kernel takes queries of this width.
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

pub(crate) fn attention(
    gpu: &Gpu,
    [q, k, v]: [&Array; 3],
    mask: Option<&Array>,
    causal: bool,
    scale: f64,
) -> Result<Array> {
    let (batch, heads, queries) = (q.shape()[0], q.shape()[1], q.shape()[2]);
    let (key_heads, keys, width) = (v.shape()[1], v.shape()[2], v.shape()[3]);
    let (group, columns) = (heads / key_heads, if width <= 64 { 64 } else { 128 });
    let tiles =
        batch * key_heads * (queries * group).div_ceil(QUERIES as usize) * width.div_ceil(columns);
    let max_keys = MAX_PART / q.shape()[3].max(64);
    // Decoding always takes the split form, so that a growing cache never needs a new kernel.
    let is_split = queries == 1 || keys > max_keys;
    let wanted = if is_split {
        gpu.busy_groups().div_ceil(tiles).min(64)
    } else {
        1
    };
    let share = keys
        .div_ceil(wanted)
        .min(max_keys)
        .next_multiple_of(KEYS as usize);
    let (splits, rows) = (keys.div_ceil(share), batch * heads * queries);

    let result = gpu.empty(&[rows, width], q.dtype)?;
    // Each row of a part ends with its largest score and the sum of its weights.
    let parts = is_split
        .then(|| gpu.empty(&[splits, rows, width + 2], DType::F32))
        .transpose()?;
    let (q, mask) = (
        by_key_head(q, key_heads),
        mask.map(|mask| by_key_head(mask, key_heads)),
    );
    let plain = [&q, k].map(Rows::along_last);
    let vectors = plain.clone().map(|rows| rows.in_runs(4));
    let [q_rows, k_rows] = if vectors.iter().all(|rows| rows.kind().run > 1) {
        vectors
    } else {
        plain
    };
    let operands = [q_rows, k_rows, Rows::along(v, 2)];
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
    let (operands, mask) = (
        operands.each_ref().map(Rows::kind),
        mask.as_ref().map(Rows::kind),
    );
    gpu.launch(
        Attention {
            operands,
            mask,
            columns: columns as u32,
            is_split,
        },
        arguments,
    )?;

    if let Some(parts) = &parts {
        let mut arguments = Arguments::for_threads(rows * width);
        arguments.sizes([splits, rows, width]);
        arguments.buffer(&parts.memory);
        arguments.buffer(&result.memory);
        gpu.launch(JoinParts(result.dtype), arguments)?;
    }
    Ok(result)
}

/// The peak to start from. Being finite, it is never -∞ taken from -∞.
fn lowest() -> Value {
    float(f32::MIN.into())
}

/// A query that saw no key gives zeros.
fn normalized(sum: Value, total_weight: Value) -> Value {
    total_weight
        .bits()
        .eq(0)
        .select(float(0.0), sum / total_weight)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Attention {
    operands: [RowsKind; 3],
    mask: Option<RowsKind>,
    /// How much of a value one workgroup sums.
    columns: u32,
    is_split: bool,
}

impl Kernel for Attention {
    const NAME: &'static str = "attention";

    fn write(&self) {
        let ([q, k, v], mask) = (self.operands.map(Reader::new), self.mask.map(Reader::new));
        let [key_heads, queries, group, width, share, reach, scale] = parameters();
        let dtype = if self.is_split {
            DType::F32
        } else {
            self.operands[0].dtype()
        };
        let (result, keys, rows) = (Output::new(size(dtype)), v.len, queries * group);

        let (across, down) = (width.div_ceil(self.columns), rows.div_ceil(QUERIES));
        let (left, top) = (
            group_index() % across * self.columns,
            group_index() / across % down * QUERIES,
        );
        let part = group_index() / (across * down);
        let (head, split) = (part % key_heads, part / key_heads);
        let row_at = |offset: Value| (top + offset).min(rows - 1);
        let keys_seen_by =
            |row: Value| ((row / group + reach + 1).max(queries) - queries).min(keys);
        let end = ((split + 1) * share).min(keys_seen_by(row_at(uint(QUERIES - 1))));
        let own_rows: Vec<_> = (0..QUERIES / SIDE)
            .map(|i| Grid::SQUARE.row() + i * SIDE)
            .collect();

        let (q_tile, k_tile, v_tile) = (
            Tile::new(F32, QUERIES),
            Tile::new(F32, KEYS),
            Tile::new(F32, self.columns),
        );
        let weights = Shared::new(F32, 4, QUERIES * WEIGHTS_PITCH);
        let q_feed = q_tile.feed(&q, |row| head * rows + row_at(row));
        let v_feed = v_tile.feed(&v, |column| head * width + (left + column).min(width - 1));
        let (sums, team) = (
            Sums::new(F32, Grid::SQUARE, QUERIES, self.columns),
            Team {
                lanes: uint(SIDE),
                spacing: uint(1),
            },
        );
        let for_each_row = |initial: Value| {
            own_rows
                .iter()
                .map(|_| Var::new(initial))
                .collect::<Vec<_>>()
        };
        let (peaks, totals) = (for_each_row(lowest()), for_each_row(float(0.0)));

        for_range(split * share, end, KEYS, |first| {
            // The keys are dealt so that each thread scores four in a row.
            let k_feed = k_tile.feed(&k, |row| {
                head * keys + (first + row % SIDE * 4 + row / SIDE).min(keys - 1)
            });
            let (scores, own_key) = (
                Sums::new(F32, Grid::SQUARE, QUERIES, KEYS),
                first + Grid::SQUARE.column() * 4,
            );
            sweep(&[&q_feed, &k_feed], uint(0), q.len, |_| {
                scores.add_products(|row, quad| q_tile.load(row, quad), k_tile)
            });

            let masked = |(&offset, dots): (&Value, &Vec<Var>)| -> Vec<(Value, Value)> {
                let (row, mut scores) = (row_at(offset), Vec::new());
                let terms = mask
                    .as_ref()
                    .map(|mask| mask.row(head * rows + row).four_below(own_key, keys));
                for (dot, j) in dots.iter().zip(0..) {
                    let (is_seen, score) = (
                        (own_key + j).lt(keys_seen_by(row).min(end)),
                        dot.get() * scale.as_float(),
                    );
                    scores.push(match terms.as_ref().map(|terms| terms[j as usize]) {
                        None => (is_seen, score),
                        Some(term) if term.ty() == F32 => (is_seen, score.opaque() + term),
                        Some(allows) => (is_seen & allows.ne(0), score),
                    });
                }
                scores
                    .into_iter()
                    .map(|(is_seen, score)| (is_seen, is_seen.select(score, lowest()).opaque()))
                    .collect()
            };
            let scores: Vec<_> = own_rows.iter().zip(&scores.0).map(masked).collect();
            let highest = |(row, peak): (&Vec<(Value, Value)>, &Var)| {
                row.iter()
                    .fold(peak.get(), |peak, &(_, score)| peak.max(score))
            };
            let new_peaks: Vec<_> = scores
                .iter()
                .zip(&peaks)
                .map(highest)
                .map(Var::new)
                .collect();
            team.combine(&new_peaks, |ours, theirs| {
                ours.iter().zip(theirs).map(|(a, &b)| a.max(b)).collect()
            });

            for (i, &offset) in own_rows.iter().enumerate() {
                let peak = new_peaks[i].get();
                let rescale = exp(peaks[i].get() - peak);
                let row: Vec<_> = scores[i]
                    .iter()
                    .map(|&(is_seen, score)| is_seen.select(exp(score - peak), 0.0))
                    .collect();
                weights.store(offset * WEIGHTS_PITCH + Grid::SQUARE.column(), &row);
                totals[i].set(
                    row.into_iter()
                        .fold(totals[i].get() * rescale, |total, weight| total + weight),
                );
                sums.0[i]
                    .iter()
                    .for_each(|sum| sum.set(sum.get() * rescale));
                peaks[i].set(peak);
            }
            sweep(&[&v_feed], first, (first + KEYS).min(end), |key| {
                sums.add_products(
                    |row, quad| weights.load(row * WEIGHTS_PITCH + (key - first) / 4 + quad),
                    v_tile,
                );
            });
        });
        team.add_up(&totals);

        let pitch = if self.is_split { width + 2 } else { width };
        for (i, &offset) in own_rows.iter().enumerate() {
            let (row, total) = (top + offset, totals[i].get());
            let start = ((part * group + row % group) * queries + row / group) * pitch;
            for (sum, j) in sums.0[i].iter().zip(0..) {
                let column = left + Grid::SQUARE.column() + j * SIDE;
                let value = if self.is_split {
                    sum.get()
                } else {
                    normalized(sum.get(), total)
                };
                when(row.lt(rows) & column.lt(width), || {
                    result.store(start + column, encode(dtype, value))
                });
            }
            if self.is_split {
                when(row.lt(rows) & (left + Grid::SQUARE.column()).eq(0), || {
                    result.store(start + width, peaks[i].get().bits());
                    result.store(start + width + 1, total.bits());
                });
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct JoinParts(DType);

impl Kernel for JoinParts {
    const NAME: &'static str = "attention_join";

    fn write(&self) {
        let ([splits, rows, width], thread) = (parameters(), thread_index());
        let (parts, result) = (Input::new(4), Output::new(size(self.0)));
        when(thread.lt(rows * width), || {
            let field = |split: Value, at: Value| {
                parts
                    .load((split * rows + thread / width) * (width + 2) + at)
                    .as_float()
            };
            let [peak, total, sum] = [lowest(), float(0.0), float(0.0)].map(Var::new);
            for_range(0, splits, 1, |split| {
                peak.set(peak.get().max(field(split, width)))
            });
            for_range(0, splits, 1, |split| {
                let rescale = exp(field(split, width) - peak.get());
                total.set(field(split, width + 1).mul_add(rescale, total.get()));
                sum.set(field(split, thread % width).mul_add(rescale, sum.get()));
            });
            result.store(thread, encode(self.0, normalized(sum.get(), total.get())));
        });
    }
}
