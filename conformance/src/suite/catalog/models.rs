//! The calls that real models make, in their shapes and strides.
//!
//! A test of `tensorjack-nn` records its models' calls, and finds each of them here.

use serde_json::json;
use tensorjack::DType::{self, BF16, Bool, F16, F32, U32};
use tensorjack::op::{Activations, BackwardOp, QuantizedOp};
use tensorjack::quant::QuantFormat::{self, Q4_0, Q4_K, Q6_K, Q8_0};

use super::Scope::Only;
use super::constants::ALL;
use super::entry::{Entry, entry};
use super::{Form, form, sized, tiled, tiled_by};
use crate::suite::values::Fill;

/// Beyond these a call is left to a thorough run.
const MOST_WEIGHTS: usize = 140_000_000;
const MOST_NARROW_WEIGHTS: usize = 30 << 20;
const MOST_MULTIPLY_ADDS: usize = 140_000_000;

const SMALL: Fill = Fill::Between(-1.0, 1.0);

/// The sizes of a transformer.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub vocabulary: usize,
}

const fn sizes([width, inner, heads, key_heads, vocabulary]: [usize; 5]) -> Sizes {
    Sizes {
        width,
        inner,
        heads,
        key_heads,
        vocabulary,
    }
}

const SMOLLM2: Sizes = sizes([576, 1536, 9, 3, 49_152]);

const DECODERS: [(&str, Sizes); 5] = [
    ("smollm2-135m", SMOLLM2),
    ("qwen2.5-0.5b", sizes([896, 4864, 14, 2, 151_936])),
    ("llama-3.2-1b", sizes([2048, 8192, 32, 8, 128_256])),
    ("llama-2-7b", sizes([4096, 11_008, 32, 32, 32_000])),
    ("llama-3-8b", sizes([4096, 14_336, 32, 8, 128_256])),
];

/// Tokens fed at once, after so many in a cache of this capacity.
#[derive(Clone, Copy)]
pub struct Step {
    pub tokens: usize,
    pub past: usize,
    pub capacity: usize,
}

/// The calls of one step of one model.
pub struct Calls {
    prefix: String,
    thorough: bool,
    pub forms: Vec<(&'static str, Form)>,
}

pub fn entries() -> Vec<Entry> {
    let step = |tokens, past, capacity| Step {
        tokens,
        past,
        capacity,
    };
    let mut all = Vec::new();
    for (name, sizes) in DECODERS {
        let is_smallest = sizes.width == SMOLLM2.width;
        for (phase, step, thorough) in [
            ("decode", step(1, 131, 2048), false),
            ("draft", step(6, 1300, 2048), !is_smallest),
            ("prefill", step(131, 0, 2048), !is_smallest),
            ("long-prefill", step(512, 0, 2048), true),
        ] {
            all.push(Calls::new(format!("{name}-{phase}"), thorough).decoder(sizes, step));
        }
        for (past, thorough) in [(2100, false), (8300, !is_smallest), (33_000, true)] {
            let mut calls = Calls::new(format!("{name}-decode-at-{past}"), thorough);
            calls.cached_attention(sizes, step(1, past, past.next_power_of_two()));
            all.push(calls);
        }
        all.push(Calls::new(format!("{name}-training"), !is_smallest).training(sizes, 131));
    }
    let bert = sizes([768, 3072, 12, 12, 30_522]);
    all.push(Calls::new("bert-base".into(), false).encoder(bert, [2, 27]));
    all.push(Calls::new("bert-base-batch".into(), true).encoder(bert, [32, 512]));
    all.push(Calls::new("resnet-50".into(), false).resnet(1));
    all.push(Calls::new("resnet-50-batch".into(), true).resnet(32));
    let forms = all.into_iter().flat_map(|calls| calls.forms);
    forms.map(|(op, form)| entry(op, ALL, [form])).collect()
}

/// Calls with weights that are large enough for a backend to repack and keep.
pub fn weighted() -> Vec<Entry> {
    let mut calls = Calls::new("weights".into(), false);
    for rows in [1, 33] {
        calls.linear(F32, &[1, rows], [256, 512], false);
        calls.packed(Q4_0, rows, [256, 512]);
        let product = tiled([rows, 256], |[m, n]| {
            form(Only(F32), "", &[&[m, 512], &[512, n]])
        });
        calls.add("matmul", &sized(&[rows, 512, 256]), product);
    }
    calls.convolution(1, [64, 64], 14, 3, 1);
    let forms = calls.forms.into_iter();
    forms.map(|(op, form)| entry(op, &[F32], [form])).collect()
}

impl Calls {
    pub fn new(prefix: String, thorough: bool) -> Self {
        Self {
            prefix,
            thorough,
            forms: Vec::new(),
        }
    }

    /// A call that the model has made before is left out.
    fn add(&mut self, op: &'static str, detail: &str, mut form: Form) {
        form.label = format!("{}-{detail}", self.prefix);
        let is_f32 =
            form.scope == Only(F32) && form.operands.iter().all(|it| it.dtype != Some(BF16));
        let most = if is_f32 {
            MOST_WEIGHTS
        } else {
            MOST_NARROW_WEIGHTS
        };
        form.thorough |= self.thorough || form.largest_operand() > most;
        let same = |(known, it): &(_, Form)| {
            *known == op && (&it.label, it.scope) == (&form.label, form.scope)
        };
        if !self.forms.iter().any(same) {
            self.forms.push((op, form));
        }
    }

    /// An op on operands of one shape, whose dim `along` is repeated.
    fn elementwise(&mut self, op: &'static str, operands: usize, shape: &[usize], along: usize) {
        let call = tiled([shape[along]], |[size]| {
            let shape = crate::array::with(shape, along, size);
            form(Only(F32), "", &vec![&shape[..]; operands])
        });
        self.add(op, &sized(shape), call);
    }

    /// `weight` is that of the activations too, unless they are `f32`.
    fn linear(&mut self, weight: DType, rows: &[usize; 2], [n, k]: [usize; 2], bias: bool) {
        let mut call = tiled([rows[1], n], |[m, n]| {
            let shapes: [&[usize]; 3] = [&[rows[0], m, k], &[n, k], &[n]];
            form(Only(F32), "", &shapes[..2 + usize::from(bias)]).fill(1, SMALL)
        });
        call.thorough = rows[0] * rows[1] * n * k > MOST_MULTIPLY_ADDS;
        let detail = sized(&[rows[0] * rows[1], k, n]);
        if weight == F32 {
            return self.add("linear", &detail, call);
        }
        self.add("linear", &detail, call.variant(Only(weight), ""));
        self.add(
            "linear",
            &format!("{detail}-{weight}-weight"),
            call.typed(1, weight),
        );
    }

    fn packed(&mut self, format: QuantFormat, rows: usize, [n, k]: [usize; 2]) {
        let activations = Activations::Int8;
        let mut call = tiled([rows, n], |[m, n]| {
            form(Only(F32), "", &[&[1, m, k], &[n, k]]).packed(1, format)
        });
        call.thorough = rows * n * k > MOST_MULTIPLY_ADDS || n * k > MOST_NARROW_WEIGHTS;
        let call = call.applying(QuantizedOp::Linear {
            format,
            activations,
        });
        self.add(
            "packed_linear_int8",
            &format!("{format}-{}", sized(&[rows, k, n])),
            call,
        );
    }

    fn embedding(&mut self, dtype: DType, ids: [usize; 2], [rows, width]: [usize; 2]) {
        let call = tiled([width], |[width]| {
            form(Only(dtype), "", &[&[rows, width], &ids])
        });
        let call = call
            .typed(1, U32)
            .fill(1, Fill::below(rows))
            .set("dtype", F32.to_string());
        self.add("embedding", &sized(&[rows, width, ids[0] * ids[1]]), call);
    }

    pub fn decoder(mut self, sizes: Sizes, step: Step) -> Self {
        let Sizes {
            width,
            inner,
            heads,
            key_heads,
            vocabulary,
        } = sizes;
        let (tokens, head_width) = (step.tokens, width / heads);
        for dtype in [F32, BF16] {
            self.embedding(dtype, [1, tokens], [vocabulary, width]);
        }
        let layers = [
            [width, width],
            [key_heads * head_width, width],
            [inner, width],
            [width, inner],
        ];
        let layers = layers.map(|shape| (tokens, shape));
        for (rows, shape) in layers.into_iter().chain([(1, [vocabulary, width])]) {
            if rows == 1 && tokens > 1 {
                continue;
            }
            self.linear(F32, &[1, rows], shape, false);
            self.linear(BF16, &[1, rows], shape, false);
            let formats = match shape[1] % Q4_K.block_len() {
                0 => [Q4_K, Q6_K],
                _ => [Q4_0, Q8_0],
            };
            self.packed(formats[usize::from(shape[0] == width)], rows, shape);
        }
        let norm = tiled([tokens], |[tokens]| {
            form(Only(F32), "", &[&[1, tokens, width], &[width]])
        });
        self.add("rms_norm", &sized(&[tokens, width]), norm.set("eps", 1e-5));
        for heads in [heads, key_heads] {
            let rope = tiled([tokens], |[tokens]| {
                let table = [tokens, head_width / 2];
                form(
                    Only(F32),
                    "",
                    &[&[1, heads, tokens, head_width], &table, &table],
                )
                .by_position(0)
            });
            self.add(
                "rope",
                &sized(&[heads, tokens, head_width]),
                rope.fill(1, SMALL).fill(2, SMALL),
            );
        }
        self.cached_attention(sizes, step);
        self.merge_heads([1, tokens, heads, head_width]);
        self.elementwise("silu", 1, &[1, tokens, inner], 1);
        self.elementwise("mul", 2, &[1, tokens, inner], 1);
        self.elementwise("add", 2, &[1, tokens, width], 1);
        if tokens == 1 {
            let logits =
                form(Only(F32), "", &[&[1, vocabulary]]).fill(0, Fill::Between(-20.0, 20.0));
            let logits = logits.set("dim", 1);
            self.add("argmax", "logits", logits.clone());
            self.add("softmax", "logits", logits.clone());
            self.add(
                "cumsum",
                "logits",
                logits.clone().fill(0, Fill::Between(0.0, 1e-5)),
            );
            self.add("topk", "logits", logits.clone().set("k", 50));
            self.add("sort", "logits", logits.set("descending", true));
        }
        self
    }

    /// The copy that puts attention's heads side by side again.
    fn merge_heads(&mut self, [batch, tokens, heads, width]: [usize; 4]) {
        let copy = tiled([batch, tokens], |[batch, tokens]| {
            form(Only(F32), "", &[&[batch, tokens, heads, width]])
                .strided(0, &[heads * tokens * width, width, tokens * width, 1])
        });
        self.add("contiguous", "heads", copy);
    }

    fn cached_attention(
        &mut self,
        sizes: Sizes,
        Step {
            tokens,
            past,
            capacity,
        }: Step,
    ) {
        let (group, width) = (sizes.heads / sizes.key_heads, sizes.width / sizes.heads);
        let keys = past + tokens;
        // Keys come dense from `rope`, and values as a view of their projection.
        for (detail, is_view) in [("cache", true), ("cache-keys", false)] {
            let append = tiled([width], |[width]| {
                let shapes = [capacity, tokens].map(|length| [1, sizes.key_heads, length, width]);
                let call = form(Only(F32), "", &[&shapes[0], &shapes[1]]);
                if is_view { call.by_position(1) } else { call }
            });
            // With one token the two are the same.
            if is_view || tokens > 1 {
                self.add(
                    "slice_scatter",
                    detail,
                    append.set("dim", 2).set("start", past),
                );
            }
        }
        let attention = tiled_by([sizes.key_heads], [3], |[heads]| {
            let cache = [1, heads, keys, width];
            let strides = [heads * capacity * width, capacity * width, width, 1];
            form(
                Only(F32),
                "",
                &[&[1, heads * group, tokens, width], &cache, &cache],
            )
            .strided(1, &strides)
            .strided(2, &strides)
        });
        let attention = attention
            .fill_all(Fill::Between(-1.5, 1.5))
            .set("causal", true);
        // At depth, the oracle's time goes to the values of the cache.
        let dtypes: &[_] = if keys < 2048 {
            &[F32, F16, BF16]
        } else {
            &[F32]
        };
        for &dtype in dtypes {
            self.add("attention", "cache", attention.variant(Only(dtype), ""));
        }
    }

    /// What the gradients of a decoder add.
    fn training(mut self, sizes: Sizes, tokens: usize) -> Self {
        let Sizes {
            width,
            inner,
            vocabulary,
            ..
        } = sizes;
        let input = tiled([tokens, width], |[m, n]| {
            form(Only(F32), "", &[&[m, inner], &[inner, n]])
        });
        self.add("matmul", "input-gradient", input);
        let weight = tiled([inner, width], |[m, n]| {
            form(Only(F32), "", &[&[m, tokens], &[tokens, n]]).strided(0, &[1, m])
        });
        self.add("matmul", "weight-gradient", weight);
        let table = tiled([width], |[width]| {
            form(
                Only(F32),
                "",
                &[&[vocabulary, width], &[tokens], &[tokens, width]],
            )
        });
        let table = table
            .typed(1, U32)
            .fill(1, Fill::below(vocabulary))
            .set("dim", 0);
        self.add("index_add", "table-gradient", table);
        let bias = tiled([inner], |[n]| form(Only(F32), "", &[&[tokens, n]]));
        self.add("sum", "bias-gradient", bias.set("dims", [0]));
        let norm = tiled([tokens], |[m]| {
            form(Only(F32), "", &[&[m, width], &[m, width], &[width]])
        });
        self.add(
            "rms_norm_backward",
            "norm",
            norm.applying(BackwardOp::RmsNorm { eps: 1e-5 }),
        );
        let loss =
            form(Only(F32), "", &[&[9, vocabulary], &[9]]).fill(0, Fill::Between(-20.0, 20.0));
        let loss = loss
            .typed(1, U32)
            .fill(1, Fill::below(vocabulary))
            .set("ignore_index", -100);
        self.add("cross_entropy", "loss", loss.clone());
        self.add(
            "cross_entropy_backward",
            "loss",
            super::backward::of_cross_entropy(vec![loss]).remove(0),
        );
        self
    }

    pub fn encoder(mut self, sizes: Sizes, [batch, tokens]: [usize; 2]) -> Self {
        let Sizes {
            width,
            inner,
            heads,
            vocabulary,
            ..
        } = sizes;
        self.embedding(F32, [batch, tokens], [vocabulary, width]);
        self.embedding(F32, [batch, tokens], [2, width]);
        self.embedding(F32, [1, tokens], [512, width]);
        for shape in [[width, width], [inner, width], [width, inner]] {
            self.linear(F32, &[batch, tokens], shape, true);
        }
        let states = |[batch, tokens]: [usize; 2], rest: &[&[usize]]| {
            form(
                Only(F32),
                "",
                &[&[&[batch, tokens, width][..]], rest].concat(),
            )
        };
        let norm = tiled([batch, tokens], |sizes| {
            states(sizes, &[&[width], &[width]])
        });
        self.add("layer_norm", "states", norm.set("eps", 1e-12));
        let places = tiled([batch, tokens], |sizes| {
            states(sizes, &[&[1, sizes[1], width]])
        });
        self.add("add", "positions", places);
        self.elementwise("add", 2, &[batch, tokens, width], 1);
        self.elementwise("gelu", 1, &[batch, tokens, inner], 1);
        let attention = tiled_by([batch, heads], [3, 3], |[batch, heads]| {
            let shape = [batch, heads, tokens, width / sizes.heads];
            let call = form(
                Only(F32),
                "",
                &[&shape, &shape, &shape, &[batch, 1, 1, tokens]],
            );
            call.by_position(0).by_position(1).by_position(2)
        });
        self.add(
            "attention",
            "padded",
            attention.fill_all(SMALL).typed(3, Bool),
        );
        self.merge_heads([batch, tokens, heads, width / heads]);
        let pooler = tiled([width], |[n]| {
            form(Only(F32), "", &[&[batch, width], &[n, width], &[n]])
                .strided(0, &[tokens * width, 1])
        });
        self.add("linear", "pooler", pooler.fill(1, SMALL));
        self.elementwise("tanh", 1, &[batch, width], 0);
        self
    }

    /// Gives the side of the result.
    fn convolution(
        &mut self,
        batch: usize,
        [inputs, outputs]: [usize; 2],
        side: usize,
        kernel: usize,
        stride: usize,
    ) -> usize {
        let call = tiled_by([batch, outputs], [3, 5], |[batch, outputs]| {
            form(
                Only(F32),
                "",
                &[
                    &[batch, inputs, side, side],
                    &[outputs, inputs, kernel, kernel],
                ],
            )
        });
        let call = call.set("stride", stride).set("padding", kernel / 2);
        self.add(
            "conv2d",
            &sized(&[inputs, outputs, side, kernel, stride]),
            call,
        );
        side / stride
    }

    /// A convolution with its batch norm and ReLU.
    fn conv_layer(
        &mut self,
        batch: usize,
        widths: [usize; 2],
        side: usize,
        kernel: usize,
        stride: usize,
    ) -> usize {
        let side = self.convolution(batch, widths, side, kernel, stride);
        let norm = tiled_by([batch, widths[1]], [3, 5], |[batch, channels]| {
            let each: &[usize] = &[channels];
            form(
                Only(F32),
                "",
                &[&[batch, channels, side, side], each, each, each, each],
            )
        });
        let (norm, shape) = (
            norm.fill(2, Fill::Between(0.01, 4.0)),
            [batch, widths[1], side, side],
        );
        self.add("batch_norm", &sized(&shape), norm);
        self.elementwise("relu", 1, &shape, 1);
        side
    }

    fn resnet(mut self, batch: usize) -> Self {
        let image = |channels, side| {
            tiled_by([batch, channels], [3, 5], |[batch, channels]| {
                form(Only(F32), "", &[&[batch, channels, side, side]])
            })
        };
        let (mut width, mut side) = (64, self.conv_layer(batch, [3, 64], 224, 7, 2));
        let pool = image(width, side)
            .set("kernel_size", 3)
            .set("stride", 2)
            .set("padding", 1);
        self.add("max_pool2d", "stem", pool);
        side /= 2;
        for (outputs, stride) in [(256, 1), (512, 2), (1024, 2), (2048, 2)] {
            // Every block of a stage after the first is like the second.
            for stride in [stride, 1] {
                let narrow = outputs / 4;
                if width != outputs {
                    self.conv_layer(batch, [width, outputs], side, 1, stride);
                }
                self.conv_layer(batch, [width, narrow], side, 1, 1);
                side = self.conv_layer(batch, [narrow, narrow], side, 3, stride);
                self.conv_layer(batch, [narrow, outputs], side, 1, 1);
                self.elementwise("add", 2, &[batch, outputs, side, side], 1);
                width = outputs;
            }
        }
        self.add(
            "mean",
            "features",
            image(width, side)
                .set("dims", json!([2, 3]))
                .set("keepdim", true),
        );
        let head = tiled([batch, 1000], |[m, n]| {
            form(Only(F32), "", &[&[m, width], &[n, width], &[n]])
        });
        self.add("linear", "classifier", head);
        self
    }
}
