//! The gradients of attention, which store three numbers for each query and none of the scores.
//!
//! Each of three passes computes the scores again, a tile at a time. A workgroup owns some queries
//! and goes through the keys, or owns some keys and goes through the queries that share them. So
//! no two workgroups add to one sum.

use tensorjack::{DType, Result};

use super::Rank;
use super::attention::pairs_seen;
use super::partition::RowGroup;
use super::reduce::{add_parts, parts};
use super::rows::{Reader, Rows, RowsKind};
use super::tile::{Grid, SIDE, Sums, Tile, sweep};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{
    F32, Input, Output, Shared, Value, Var, float, for_range, group_index, parameters, uint, when,
};
use crate::numeric::{encode, exp, size};

/// The rows that a workgroup owns, and the rows of the other side that it meets in one step.
const OWNED: u32 = 32;
const MET: u32 = 64;
/// The vectors in a row of factors, with one of padding.
const PITCH: u32 = MET / 4 + 1;
const SHARED_BYTES: usize = 28 << 10;
const BINDINGS: u32 = 11;

/// The most steps for one workgroup, which keeps its loops within what a software driver runs.
fn max_steps(width: usize, value_width: usize) -> usize {
    (1 << 17) / (width + value_width + 256)
}

/// Whether the kernels take `keys` keys and values of these widths.
pub(crate) fn takes_attention_backward(
    gpu: &Gpu,
    keys: usize,
    [width, value_width]: [usize; 2],
) -> bool {
    let hardware = &gpu.properties.hardware;
    // The first pass is never split.
    let slack = if gpu.variants.offered().is_software {
        1
    } else {
        16
    };
    hardware.max_shared_memory_size >= SHARED_BYTES
        && hardware.max_bindings >= BINDINGS
        && width.max(value_width) <= 1024
        && keys.div_ceil(MET as usize) <= slack * max_steps(width, value_width)
}

/// The gradients of `q`, `k` and `v`.
pub(crate) fn attention_backward(
    gpu: &Gpu,
    operands: [&Array; 4],
    mask: Option<&Array>,
    causal: bool,
    scale: f64,
) -> Result<Vec<Array>> {
    let [q, k, v, grad] = operands;
    let (heads, queries) = (q.shape()[0] * q.shape()[1], q.shape()[2]);
    let (key_heads, keys) = (k.shape()[0] * k.shape()[1], k.shape()[2]);
    let (group, widths) = (heads / key_heads, [k, v].map(|x| x.shape()[3]));
    let statistics = gpu.empty(&[heads * queries, 3], DType::F32)?;

    let plain = operands.map(Rows::along_last);
    let vectors = plain.clone().map(|rows| rows.in_runs(4));
    let is_large = Rank::is_worth_fitting(q.layout.numel());
    let rows = if is_large && vectors.iter().all(|rows| rows.kind().run > 1) {
        vectors
    } else {
        plain
    };

    let mut gradients = Vec::new();
    for pass in [Pass::Statistics, Pass::Queries, Pass::Keys] {
        // What the pass gives the gradients of, and the operands whose rows it sums for them.
        let (results, summed) = match pass {
            Pass::Statistics => (vec![], vec![]),
            Pass::Queries => (vec![q], vec![k]),
            Pass::Keys => (vec![k, v], vec![q, grad]),
        };
        let (owners, owned, steps, met_dim) = match pass {
            Pass::Keys => (key_heads, keys, group * queries.div_ceil(MET as usize), 2),
            _ => (heads, queries, keys.div_ceil(MET as usize), 3),
        };
        let widest = results.iter().map(|x| x.shape()[3]).max().unwrap_or(1);
        let columns = if widest <= 64 { 64 } else { 128 };
        let across = widest.div_ceil(columns);
        let tiles = owners * owned.div_ceil(OWNED as usize) * across;
        let splits = match pass {
            Pass::Statistics => 1,
            _ => (gpu.busy_groups() / tiles)
                .clamp(1, steps)
                .max(steps.div_ceil(max_steps(widths[0], widths[1]))),
        };
        let results = results
            .iter()
            .map(|x| parts(gpu, splits, x.layout.numel(), grad.dtype));
        let results = results.collect::<Result<Vec<_>>>()?;
        let summed: Vec<_> = summed.into_iter().map(|x| Rows::along(x, 2)).collect();
        let mask = mask.map(|mask| Rows::along(mask, met_dim));

        let mut arguments = Arguments::for_groups(splits * tiles);
        for rows in rows.iter().chain(&mask).chain(&summed) {
            rows.add_to(&mut arguments);
        }
        let reach = if causal { keys } else { keys + queries };
        arguments.sizes([owners, group, queries, keys, reach, across, splits]);
        arguments.words([(scale as f32).to_bits()]);
        for array in [&statistics].into_iter().chain(&results) {
            arguments.buffer(&array.memory);
        }
        let terms = widths.iter().chain(&widths[..summed.len()]).sum::<usize>();
        arguments.multiply_adds = pairs_seen(queries, keys, causal) * (heads * terms) as u64;
        let kernel = AttentionBackward {
            pass,
            operands: rows.each_ref().map(Rows::kind),
            mask: mask.as_ref().map(Rows::kind),
            summed: summed.iter().map(Rows::kind).collect(),
            columns: columns as u32,
            result: results.first().map_or(DType::F32, |result| result.dtype),
        };
        gpu.launch(kernel, arguments)?;
        for result in results {
            gradients.push(add_parts(gpu, result, grad.dtype)?);
        }
    }
    Ok(gradients)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Pass {
    /// For each query: its largest score, what normalizes its weights, and the weighted mean of
    /// their gradients.
    Statistics,
    Queries,
    /// The keys and the values.
    Keys,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct AttentionBackward {
    pass: Pass,
    operands: [RowsKind; 4],
    mask: Option<RowsKind>,
    summed: Vec<RowsKind>,
    /// How much of a row of a gradient one workgroup sums.
    columns: u32,
    result: DType,
}

impl Kernel for AttentionBackward {
    const NAME: &'static str = "attention_backward";

    fn variant(&self) -> Option<String> {
        Some("attention-backward-tiles".into())
    }

    fn write(&self) {
        let (operands, mask) = (self.operands.map(Reader::new), self.mask.map(Reader::new));
        let summed: Vec<_> = self.summed.iter().copied().map(Reader::new).collect();
        let walk = Walk::new(self.pass == Pass::Keys, operands, mask);
        match self.pass {
            Pass::Statistics => statistics(&walk),
            Pass::Queries | Pass::Keys => self.gradients(&walk, &summed),
        }
    }
}

/// One query and one key.
#[derive(Clone, Copy)]
struct Pair {
    /// Counts the queries of all heads.
    query: Value,
    is_seen: Value,
    /// The lowest float where the key is not seen.
    score: Value,
    /// The gradient of the weight.
    by_weight: Value,
}

impl Pair {
    fn weight(self, peak: Value) -> Value {
        self.is_seen.select(exp(self.score - peak), 0.0)
    }
}

/// A workgroup's way through the rows that its own rows meet.
struct Walk {
    owns_keys: bool,
    operands: [Reader; 4],
    mask: Option<Reader>,
    /// The rows of one head, on the side that is owned and on the side that is met.
    owned: Value,
    met: Value,
    group: Value,
    /// Key `j` is seen by query `i` if `j + queries <= i + reach`.
    reach: Value,
    scale: Value,
    splits: Value,
    /// The owned head among all the splits' heads, and within this split.
    part: Value,
    head: Value,
    split: Value,
    top: Value,
    column_tile: Value,
}

impl Walk {
    fn new(owns_keys: bool, operands: [Reader; 4], mask: Option<Reader>) -> Self {
        let [owners, group, queries, keys, reach, across, splits, scale] = parameters();
        let (owned, met) = if owns_keys {
            (keys, queries)
        } else {
            (queries, keys)
        };
        let down = owned.div_ceil(OWNED);
        let part = group_index() / (across * down);
        Self {
            owns_keys,
            operands,
            mask,
            owned,
            met,
            group,
            reach,
            scale: scale.as_float(),
            splits,
            part,
            head: part % owners,
            split: part / owners,
            top: group_index() / across % down * OWNED,
            column_tile: group_index() % across,
        }
    }

    /// The rows of the tile that this thread has a part in.
    fn own_rows() -> impl Iterator<Item = Value> {
        (0..OWNED / SIDE).map(|i| Grid::SQUARE.row() + i * SIDE)
    }

    /// Gives `body` the head and the first row that each step meets, and this thread's four pairs
    /// for each of its rows. Steps that a causal mask hides are skipped.
    fn for_each_step(&self, body: impl FnOnce(Value, Value, Vec<Vec<Pair>>)) {
        let &Self {
            owned,
            met,
            reach,
            top,
            ..
        } = self;
        let (first_tile, tiles, heads) = if self.owns_keys {
            let first = ((top + met).max(reach) - reach) / MET;
            (first, met.div_ceil(MET) - first, self.group)
        } else {
            let seen = (((top + OWNED).min(owned) + reach).max(owned) - owned).min(met);
            (uint(0), seen.div_ceil(MET), uint(1))
        };
        let (own_tile, met_tile) = (Tile::new(F32, OWNED), Tile::new(F32, MET));
        for_range(self.split, heads * tiles, self.splits, |step| {
            let first = (first_tile + step % tiles) * MET;
            let met_head = match self.owns_keys {
                true => self.head * self.group + step / tiles,
                false => self.head / self.group,
            };
            let [q, k, v, grad] = &self.operands;
            let [dots, by_weights] = [[q, k], [grad, v]].map(|[of_queries, of_keys]| {
                let (own, other) = if self.owns_keys {
                    (of_keys, of_queries)
                } else {
                    (of_queries, of_keys)
                };
                let own_feed =
                    own_tile.feed(own, |row| self.head * owned + (top + row).min(owned - 1));
                // The rows are dealt so that each thread meets four neighbours.
                let met_feed = met_tile.feed(other, |row| {
                    met_head * met + (first + row % SIDE * 4 + row / SIDE).min(met - 1)
                });
                let sums = Sums::new(F32, Grid::SQUARE, OWNED, MET);
                sweep(&[&own_feed, &met_feed], uint(0), own.len, |_| {
                    sums.add_products(|row, quad| own_tile.load(row, quad), met_tile)
                });
                sums.0
            });
            let query_head = if self.owns_keys { met_head } else { self.head };
            let rows = Self::own_rows().zip(dots.iter().zip(&by_weights));
            let pairs = rows.map(|(row, (dots, by_weights))| {
                let place = [
                    (top + row).min(owned - 1),
                    first + Grid::SQUARE.column() * 4,
                ];
                self.pairs(query_head, place, dots, by_weights)
            });
            body(met_head, first, pairs.collect());
        });
    }

    /// The pairs of the owned row `own` with the four rows from `first`.
    fn pairs(
        &self,
        query_head: Value,
        [own, first]: [Value; 2],
        dots: &[Var],
        by_weights: &[Var],
    ) -> Vec<Pair> {
        let terms = self.mask.as_ref().map(|mask| {
            mask.row(query_head * self.owned + own)
                .four_below(first, self.met)
        });
        let pair = |j: usize| {
            let other = first + j as u32;
            let (query, key, queries) = match self.owns_keys {
                true => (other, own, self.met),
                false => (own, other, self.owned),
            };
            let mut is_seen = other.lt(self.met) & (key + queries).le(query + self.reach);
            let mut score = (dots[j].get() * self.scale).opaque();
            match terms.as_ref().map(|terms| terms[j]) {
                Some(term) if term.ty() == F32 => score = score + term,
                Some(allows) => is_seen = is_seen & allows.ne(0),
                None => {}
            }
            Pair {
                query: query_head * queries + query.min(queries - 1),
                is_seen,
                score: is_seen.select(score, f64::from(f32::MIN)).opaque(),
                by_weight: is_seen.select(by_weights[j].get(), 0.0),
            }
        };
        (0..4).map(pair).collect()
    }
}

fn statistics(walk: &Walk) {
    // The peak starts finite, so that -∞ is never taken from itself.
    let start = |_| [f32::MIN.into(), 0.0, 0.0].map(|value| Var::new(float(value)));
    let states: Vec<_> = Walk::own_rows().map(start).collect();
    walk.for_each_step(|_, _, pairs| {
        for ([peak, total, weighted], pairs) in states.iter().zip(pairs) {
            let highest = pairs
                .iter()
                .fold(peak.get(), |peak, pair| peak.max(pair.score));
            let rescale = exp(peak.get() - highest);
            let (mut new_total, mut new_weighted) =
                (total.get() * rescale, weighted.get() * rescale);
            for pair in pairs {
                let weight = pair.weight(highest);
                new_total = new_total + weight;
                new_weighted = weight.mul_add(pair.by_weight, new_weighted);
            }
            peak.set(highest);
            total.set(new_total);
            weighted.set(new_weighted);
        }
    });
    let group = RowGroup {
        lanes: uint(SIDE),
        spacing: uint(1),
    };
    group.combine(states.as_flattened(), |ours, theirs| {
        let merge = |(a, b): (&[Value], &[Value])| {
            let peak = a[0].max(b[0]);
            let [of_a, of_b] = [a, b].map(|state| exp(state[0] - peak));
            [peak, a[1] * of_a + b[1] * of_b, a[2] * of_a + b[2] * of_b]
        };
        ours.chunks(3)
            .zip(theirs.chunks(3))
            .flat_map(merge)
            .collect()
    });

    let result = Output::new(4);
    for (state, row) in states.iter().zip(Walk::own_rows()) {
        let (row, [peak, total, weighted]) = (walk.top + row, state.map(Var::get));
        // A query that saw no key has no weights.
        let normalizer = total.bits().eq(0).select(float(0.0), float(1.0) / total);
        when(row.lt(walk.owned) & Grid::SQUARE.column().eq(0), || {
            for (value, field) in [peak, normalizer, weighted * normalizer]
                .into_iter()
                .zip(0..)
            {
                result.store((walk.head * walk.owned + row) * 3 + field, value.bits());
            }
        });
    }
}

impl AttentionBackward {
    /// Sums the rows of the first of `summed` by the scores' gradients, and of any second by the weights.
    fn gradients(&self, walk: &Walk, summed: &[Reader]) {
        let statistics = Input::new(4);
        let (factors, tile) = (
            Shared::new(F32, 4, OWNED * PITCH),
            Tile::new(F32, self.columns),
        );
        let (left, widths) = (
            walk.column_tile * self.columns,
            [1, 2].map(|at| walk.operands[at].len),
        );
        let sums: Vec<_> = summed
            .iter()
            .map(|_| Sums::new(F32, Grid::SQUARE, OWNED, self.columns))
            .collect();
        walk.for_each_step(|head, first, pairs| {
            let factors_of = |pair: &Pair| {
                let [peak, normalizer, mean] =
                    [0, 1, 2].map(|field| statistics.load(pair.query * 3 + field).as_float());
                let weight = pair.weight(peak) * normalizer;
                let by_score = weight * (pair.by_weight - mean) * walk.scale;
                [by_score, weight].map(|factor| pair.is_seen.select(factor, 0.0))
            };
            let all: Vec<Vec<_>> = pairs
                .iter()
                .map(|row| row.iter().map(factors_of).collect())
                .collect();
            for (i, (reader, width)) in summed.iter().zip(widths).enumerate() {
                for (row, own) in Walk::own_rows().zip(&all) {
                    let vector: Vec<_> = own.iter().map(|factors| factors[i]).collect();
                    factors.store(row * PITCH + Grid::SQUARE.column(), &vector);
                }
                let feed = tile.feed(reader, |column| {
                    head * width + (left + column).min(width - 1)
                });
                sweep(&[&feed], first, (first + MET).min(walk.met), |at| {
                    sums[i].add_products(
                        |row, quad| factors.load(row * PITCH + (at - first) / 4 + quad),
                        tile,
                    );
                });
            }
        });

        for (sums, width) in sums.iter().zip(widths) {
            let result = Output::new(size(self.result));
            for (sums, row) in sums.0.iter().zip(Walk::own_rows()) {
                for (sum, j) in sums.iter().zip(0..) {
                    let (row, column) = (walk.top + row, left + Grid::SQUARE.column() + j * SIDE);
                    when(row.lt(walk.owned) & column.lt(width), || {
                        let at = (walk.part * walk.owned + row) * width + column;
                        result.store(at, encode(self.result, sum.get()));
                    });
                }
            }
        }
    }
}
