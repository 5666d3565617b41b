//! Flash attention: an online softmax over tiles of keys, with no matrix of scores.

use tensorjack::DType;

use super::bug::Bug;
use super::elementwise::{map, update};
use super::gemm::dot;
use super::kernel::{Context, Input};

const TILE: usize = 64;
const HIDDEN: f64 = f64::NEG_INFINITY;
/// From here, decoding is bound by reading the cache, so a group's heads share each load.
const MIN_DECODE_KEYS: usize = 512;
/// What many models add to a score to hide it.
const LOW_MASK: f32 = -1e4;

/// What names the plan of a call, unless one tile holds its keys and it needs none.
pub fn plan_key(q: &[usize], k: &[usize]) -> Option<Vec<usize>> {
    (k[2] > TILE).then(|| [q, k].concat())
}

pub fn attention(context: &Context, inputs: &[Input], causal: bool, scale: f64, out: &mut [f32]) {
    let [_, heads, queries, width] = inputs[0].sizes();
    let [_, key_heads, keys, value_width] = inputs[2].sizes();
    let [q, k, v] = [0, 1, 2].map(|operand| inputs[operand].data::<f32>());
    let mask = inputs.get(3);
    let seen = mask.filter(|it| it.dtype == DType::Bool).map(|it| it.bytes);
    let added = mask
        .filter(|it| it.dtype == DType::F32)
        .map(Input::data::<f32>);
    // A weight of zero still carries an infinite value into the result, as a NaN.
    let skips_tiles = causal && queries > 1 && v.iter().all(|x| x.is_finite());
    let group = heads / key_heads;
    let shifts = queries == 1 && keys >= MIN_DECODE_KEYS && context.has(Bug::DecodeGroupShift);
    let key_head = |head: usize| {
        if shifts {
            head / heads * key_heads + ((head % heads) >> group.ilog2()).min(key_heads - 1)
        } else {
            head / group
        }
    };
    let sparse = added.filter(|_| keys > TILE && context.has(Bug::FiniteMaskSkipsTile));
    let mapped = seen.filter(|_| keys > TILE && context.has(Bug::MaskMapOfFirstSequence));
    let (mut scores, mut sums) = (Vec::with_capacity(TILE), vec![0.0; value_width]);

    for (row, (q, out)) in q
        .chunks_exact(width)
        .zip(out.chunks_exact_mut(value_width))
        .enumerate()
    {
        let (query, first_key) = (row % queries, key_head(row / queries) * keys);
        let visible = if causal {
            (query + 1 + keys).saturating_sub(queries)
        } else {
            keys
        };
        let score = |key: usize| {
            if key >= visible || seen.is_some_and(|it| it[row * keys + key] == 0) {
                return HIDDEN;
            }
            let product = dot(q, &k[(first_key + key) * width..][..width]);
            product * scale + added.map_or(0.0, |it| it[row * keys + key].into())
        };
        let tiles = if !skips_tiles {
            keys.div_ceil(TILE)
        } else if context.has(Bug::CausalTileSkip) {
            keys.saturating_sub(queries) / TILE + query / TILE + 1
        } else {
            visible.div_ceil(TILE)
        };

        let (mut peak, mut total) = (HIDDEN, 0.0);
        sums.fill(0.0);
        for start in (0..keys).step_by(TILE).take(tiles) {
            let tile = start..keys.min(start + TILE);
            let is_low = |mask: &[f32]| tile.clone().all(|key| mask[row * keys + key] <= LOW_MASK);
            let is_hidden =
                |mask: &[u8]| !mask[row % (heads * queries) * keys..][tile.clone()].contains(&1);
            if sparse.is_some_and(is_low) || mapped.is_some_and(is_hidden) {
                continue;
            }
            scores.clear();
            scores.extend(tile.map(score));
            let former = peak;
            peak = scores
                .iter()
                .fold(peak, |a, &b| if a > b || a.is_nan() { a } else { b });
            let shift = if peak == HIDDEN && !context.has(Bug::MaskedFirstTile) {
                0.0
            } else {
                peak
            };
            let decay = (former - shift).exp();
            total *= decay;
            sums.iter_mut().for_each(|sum| *sum *= decay);
            let values = v[(first_key + start) * value_width..].chunks_exact(value_width);
            for (score, values) in scores.iter().zip(values) {
                let weight = (score - shift).exp();
                total += weight;
                update(&mut sums, values, |sum, value| {
                    sum + weight * f64::from(value)
                });
            }
        }
        map(&sums, out, |sum| {
            if peak == HIDDEN {
                0.0
            } else {
                (sum / total) as f32
            }
        });
    }
}
