//! Sizes at which a kernel's addresses outgrow their type, or its method changes.

use serde_json::json;
use tensorjack::DType::{self, BF16, F32, U8, U32};

use super::Scope::Only;
use super::constants::ALL;
use super::entry::{Entry, entry, has};
use super::grown::grown_first;
use super::{Form, all_families, form, sized, tiled, tiled_by};
use crate::case::row_major_strides;
use crate::suite::values::Fill;

/// Elementwise ops address alike, so these stand for the rest at the sizes that take time.
const ELEMENTWISE: &str = "neg silu gelu cast add lt where";

/// The ops that a default run takes past 24 bits: the primitives, and those that backends fuse first.
const COMMON: &str = "contiguous permute transpose bitcast cat slice_scatter neg silu gelu cast add lt where sum amax argmax \
    cumsum sort embedding index_select gather scatter scatter_add matmul linear softmax layer_norm rms_norm \
    rope attention conv2d max_pool2d batch_norm dequantize";

/// Ops that a default run also takes, or whose weights it takes, past 128 and 256 MiB, where a binding or a descriptor may end.
const BOUND: &str = "add embedding linear matmul";

/// Ops that a default run gives a stride past 24 bits.
const STRIDED: &str = "contiguous cast add sum softmax matmul attention";

/// Ops whose first form does not treat its first dim as a batch. `unbatched` has forms for them.
const UNBATCHED: &str = "reshape permute transpose expand flip repeat pad embedding cross_entropy \
    cross_entropy_backward packed_matmul packed_embedding batch_norm_training batch_norm_training_backward \
    conv2d_weight_backward lstm lstm_backward";

/// Whether an elementwise op stands for the rest.
pub fn is_typical(op: &str) -> bool {
    has(ELEMENTWISE, op)
}

pub fn entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    for (family, of_family) in all_families() {
        for Entry { op, dtypes, forms } in of_family {
            let mut widths = vec![(16, dtypes[0]), (24, dtypes[0])];
            if has(BOUND, op) {
                widths.push((26, dtypes[0]));
            }
            if family != "elementwise" || is_typical(op) {
                // In bytes, an f32's address passes 31 and 32 bits at 30.
                widths.push((30, dtypes[0]));
                match dtypes.iter().find(|dtype| **dtype == U8) {
                    Some(_) => widths.push((32, U8)),
                    None if dtypes.contains(&BF16) => widths.extend([(31, BF16), (32, BF16)]),
                    None => widths.push((31, dtypes[0])),
                }
            }
            let crossing = widths.into_iter().flat_map(|(bits, dtype)| {
                let elements = usize::try_from((1_u64 << bits) + (1 << (bits - 4))).ok();
                let batched = elements.and_then(|it| batched(op, &forms[0], dtype, it));
                let others = elements
                    .into_iter()
                    .flat_map(|it| unbatched(op, &forms[0], it));
                let forms: Vec<_> = batched.into_iter().chain(others).collect();
                let is_weight =
                    |form: &Form| ["weight", "table", "right"].contains(&&form.label[..]);
                let forms = forms
                    .into_iter()
                    .filter(move |it| bits != 26 || op == "add" || is_weight(it));
                forms.map(move |form| Form {
                    thorough: bits > if has(COMMON, op) { 26 } else { 16 },
                    ..form.variant(
                        Only(dtype),
                        format!("address-of-{bits}-bits-{}", form.label),
                    )
                })
            });
            entries.push(entry(
                op,
                ALL,
                crossing
                    .chain(far_apart(family, op, dtypes[0], &forms))
                    .chain(sweep(op))
                    .chain(whole_tiles(op))
                    .chain(many_wide_rows(op)),
            ));
        }
    }
    entries
}

/// `form` with a batch so large that its largest tensor has `elements`.
fn batched(op: &str, form: &Form, dtype: DType, elements: usize) -> Option<Form> {
    let first = form.operands.first().filter(|_| !has(UNBATCHED, op))?;
    // A factorization reads values, so it has no dry run. Its result is no larger than its matrices.
    let outputs = match op {
        "cholesky" | "solve" => vec![first.shape.clone()],
        _ => form.dry_run(op, dtype).ok()?.outputs,
    };
    let largest = outputs.iter().map(|shape| shape.iter().product()).max()?;
    let (period, rank) = (first.shape[0], first.shape.len());
    let batch = (elements * period).div_ceil(first.shape.iter().product::<usize>().max(largest));
    // An odd period, where the form's own is even.
    let stretched = tiled_by([batch], [period | 1], |[batch]| {
        let mut form = form.variant(form.scope, "batch");
        for operand in &mut form.operands {
            if operand.shape.len() == rank && operand.shape[0] == period {
                operand.shape[0] = batch;
            }
        }
        form
    });
    Some(stretched)
}

/// Forms in which something other than a batch has `elements`.
fn unbatched(op: &str, first: &Form, elements: usize) -> Vec<Form> {
    let side = elements.isqrt() + 1;
    let call = |label, shapes: &[&[usize]]| form(Only(F32), label, shapes);
    let rows = |width: usize| {
        tiled([elements / width + 1], |[rows]| {
            call("rows", &[&[rows, 3, width / 3]])
        })
    };
    let indexed = |form: Form, size| form.typed(1, U32).fill(1, Fill::below(size));
    match op {
        "permute" => vec![
            tiled([side, side / 3 + 1], |[m, n]| {
                call("rotated", &[&[m, 3, n]])
            })
            .set("dims", [2, 0, 1]),
        ],
        "transpose" => vec![
            tiled([side, side], |[m, n]| call("square", &[&[m, n]]))
                .set("dim0", 0)
                .set("dim1", 1),
        ],
        "flip" => vec![rows(51).set("dims", [1, 2])],
        "repeat" => vec![
            tiled([elements / 102 + 1], |[rows]| call("rows", &[&[rows, 17]]))
                .set("repeats", [1, 6]),
        ],
        "pad" => vec![rows(51).set("pads", [[0, 0], [1, 0], [0, 2]])],
        "sum" | "amax" | "argmax" | "cumsum" | "softmax" => {
            let columns = tiled([elements / 67 + 1], |[n]| call("columns", &[&[67, n]]));
            let key = if matches!(op, "sum" | "amax") {
                "dims"
            } else {
                "dim"
            };
            vec![columns.set(key, if key == "dims" { json!([0]) } else { 0.into() })]
        }
        "embedding" => vec![
            indexed(
                tiled([elements / 1009 + 1], |[width]| {
                    call("table", &[&[1009, width], &[67]])
                }),
                1009,
            ),
            indexed(
                tiled([elements / 67 + 1], |[ids]| {
                    call("result", &[&[1009, 67], &[ids]])
                }),
                1009,
            ),
        ],
        "matmul" => vec![
            tiled([side, side], |[m, n]| call("result", &[&[m, 3], &[3, n]])),
            tiled([elements / 67 + 1], |[n]| {
                call("right", &[&[2, 67], &[67, n]])
            }),
        ],
        "linear" => vec![
            tiled([side, side], |[m, n]| {
                call("result", &[&[m, 3], &[n, 3], &[n]])
            }),
            tiled([elements / 67 + 1], |[n]| {
                call("weight", &[&[2, 67], &[n, 67]])
            }),
        ],
        "packed_linear" | "packed_linear_int8" => {
            vec![tiled([elements / first.operands[1].shape[1] + 1], |[n]| {
                let mut form = first.variant(first.scope, "weight");
                form.operands[1].shape[0] = n;
                form
            })]
        }
        "packed_matmul" | "packed_embedding" => {
            let place = usize::from(op == "packed_embedding");
            vec![tiled([elements / 64 + 1], |[m]| {
                let mut form = first.variant(first.scope, "result");
                form.operands[place].shape[0] = m;
                form
            })]
        }
        // These mix along their first dim, and treat the positions along their second alike and apart.
        "batch_norm_training"
        | "batch_norm_training_backward"
        | "conv2d_weight_backward"
        | "lstm"
        | "lstm_backward" => {
            let shape = &first.operands[0].shape;
            let period = shape[1];
            let count = elements.div_ceil(shape.iter().product::<usize>() / period);
            vec![tiled_by([count], [period], |[count]| {
                let form = first.variant(first.scope, "second-dim");
                form.resized(|size| if size == period { count } else { size })
            })]
        }
        _ => Vec::new(),
    }
}

/// An op's first grown form, with two slices of its first operand further apart than a stride of
/// 16, 24 or 30 bits reaches.
fn far_apart(family: &str, op: &str, dtype: DType, forms: &[Form]) -> Vec<Form> {
    let Some(grown) = grown_first(family, op, dtype, forms).into_iter().next() else {
        return Vec::new();
    };
    let batch = grown.operands[0].shape[0];
    let pair = grown.resized(|size| if size == batch { 2 } else { size });
    let strided = |bits: u32| {
        let mut strides = row_major_strides(&pair.operands[0].shape);
        strides[0] += 1 << bits;
        let form = pair.variant(Only(dtype), format!("stride-of-{bits}-bits"));
        Form {
            thorough: bits > if has(STRIDED, op) { 24 } else { 16 },
            ..form.strided(0, &strides)
        }
    };
    let widths = [16, 24, 30]
        .into_iter()
        .filter(|&bits| bits < 30 || has(STRIDED, op));
    widths
        .map(strided)
        .filter(|_| pair.dry_run(op, dtype).is_ok())
        .collect()
}

/// Sizes that are whole tiles on every side, for which a backend keeps its fastest kernels.
fn whole_tiles(op: &str) -> Vec<Form> {
    let call = |sizes: [usize; 4], shapes: &[&[usize]]| {
        form(Only(F32), format!("whole-tiles-{}", sized(&sizes)), shapes)
    };
    match op {
        "matmul" | "linear" => [
            [1, 128, 128, 128],
            [4, 128, 256, 128],
            [1, 16, 1024, 512],
            [1, 512, 512, 512],
        ]
        .map(|sizes @ [batch, m, k, n]| {
            tiled([m, n], |[m, n]| match op {
                "matmul" => call(sizes, &[&[batch, m, k], &[batch, k, n]]),
                _ => call(sizes, &[&[batch, m, k], &[n, k], &[n]]),
            })
        })
        .into(),
        "attention" => [[2, 128, 128, 64], [2, 64, 256, 128], [8, 1, 1024, 64]]
            .map(|sizes @ [heads, queries, keys, width]| {
                let cache = [1, heads / 2, keys, width];
                let form = call(sizes, &[&[1, heads, queries, width], &cache, &cache]);
                form.fill_all(Fill::Between(-1.5, 1.5))
                    .set("causal", queries != keys)
            })
            .into(),
        _ => Vec::new(),
    }
}

/// Thousands of workgroups that each share a wide row, so that a rare race between its threads shows.
fn many_wide_rows(op: &str) -> Option<Form> {
    const WIDTH: usize = 1100;
    let (key, value) = match op {
        "softmax" | "log_softmax" | "argmax" | "cumsum" => ("dim", json!(1)),
        "sum" | "amax" | "var" => ("dims", json!([1])),
        "layer_norm" | "rms_norm" => ("eps", json!(1e-5)),
        _ => return None,
    };
    let rows = tiled([15_013], |[rows]| {
        form(Only(F32), "many-wide-rows", &[&[rows, WIDTH]])
    });
    Some(rows.set(key, value))
}

/// Equal terms round the same way every time, so one running `f32` total drifts, along any dim.
fn like_terms() -> Vec<Form> {
    let sums: [([usize; 3], &[usize]); 6] = [
        ([1, 300_007, 3], &[1]),
        ([1, 70_001, 67], &[1]),
        ([2, 50_021, 130], &[1]),
        ([70, 70_001, 1], &[1]),
        ([64, 1031, 33], &[0, 1]),
        ([67, 33, 1031], &[0, 2]),
    ];
    let sum = |(shape, dims): ([usize; 3], &[usize])| {
        let periods = std::array::from_fn(|dim| if dims.contains(&dim) { shape[dim] } else { 1 });
        let label = format!("like-terms-{}", sized(&shape));
        let form = tiled_by(shape, periods, |shape| form(Only(F32), &label, &[&shape]));
        form.fill(0, Fill::Cycle(&[0.1]))
            .set("dims", dims)
            .set("keepdim", true)
    };
    sums.map(sum).into()
}

/// Inner lengths and rows around which backends split a sum, or give up on shared memory.
fn sweep(op: &str) -> Vec<Form> {
    const LENGTHS: [usize; 12] = [
        511, 513, 1024, 1100, 2047, 2304, 4096, 4099, 8200, 11_008, 16_411, 33_001,
    ];
    // Of one sign, so that a dropped term always shows.
    let one_sign = Fill::Between(0.5, 1.5);
    let call = |shapes: &[&[usize]]| form(Only(F32), "", shapes);
    let labelled =
        |form: Form, sizes: &[usize]| form.variant(Only(F32), format!("sweep-{}", sized(sizes)));
    let lanes = |extra: fn(Form) -> Form| {
        let lane = |length| labelled(extra(call(&[&[3, length]])), &[3, length]);
        LENGTHS.map(lane).into()
    };
    match op {
        "matmul" | "linear" => (LENGTHS.into_iter())
            .flat_map(|k| [[1, k, 1], [1, k, 130], [4, k, 24], [17, k, 65]])
            .map(|[m, k, n]| {
                // Only one part of a split sum may add the bias.
                let has_bias = op == "linear" && m == 4;
                let product = tiled_by([m, n], [3, 5], |[m, n]| {
                    let right = if op == "linear" { [n, k] } else { [k, n] };
                    let form = call(&[&[m, k][..], &right, &[n]][..2 + usize::from(has_bias)])
                        .fill_all(one_sign);
                    if has_bias {
                        form.fill(2, Fill::Between(100.0, 200.0))
                    } else {
                        form
                    }
                });
                labelled(product, &[m, k, n])
            })
            .collect(),
        "sum" | "mean" => [lanes(|form| form.set("dims", [1])), like_terms()].concat(),
        "amax" | "var" => lanes(|form| form.set("dims", [1])),
        "argmax" | "cumsum" | "sort" | "softmax" | "log_softmax" => {
            lanes(|form| form.set("dim", 1))
        }
        "topk" => lanes(|form| form.set("k", 300)),
        "rms_norm" | "layer_norm" => (LENGTHS.into_iter())
            .map(|n| labelled(call(&[&[3, n], &[n]]).set("eps", 1e-6), &[3, n]))
            .collect(),
        // Queries, keys and the width of a head.
        "attention" => [
            [1, 257, 40],
            [1, 513, 80],
            [1, 1025, 96],
            [3, 4100, 32],
            [65, 300, 48],
            [129, 129, 80],
            [33, 97, 256],
            [300, 300, 16],
            [520, 1100, 8],
        ]
        .map(|[queries, keys, width]| {
            let cache = [2, 2, keys, width];
            let form =
                call(&[&[2, 4, queries, width], &cache, &cache]).fill_all(Fill::Between(-1.5, 1.5));
            labelled(form.set("causal", true), &[queries, keys, width])
        })
        .into(),
        _ => Vec::new(),
    }
}
