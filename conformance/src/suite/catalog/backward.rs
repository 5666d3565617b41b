//! The backward ops.

use tensorjack::DType::{BF16, Bool, F16, F32};
use tensorjack::op::{BackwardOp, Window};

use super::Scope::{self, Floats, Grid, Layouts, Once, Only};
use super::constants::{MANY, NAN};
use super::{Form, Operand, form};
use crate::suite::values::Fill;

const HIDDEN: &[f64] = &[f64::NEG_INFINITY];

impl Form {
    /// This call as training makes it: half operands, and an `f32` gradient at `position`.
    fn with_wide_gradient(&self, position: usize) -> Self {
        self.variant(Only(BF16), "wide-gradient")
            .typed(position, F32)
    }
}

pub fn attention() -> Vec<Form> {
    let call = |scope,
                label: &str,
                [batch, heads, key_heads, queries, keys, width, value_width]: [usize; 7],
                causal,
                mask: Option<&[usize]>| {
        let (q, grad) = (
            [batch, heads, queries, width],
            [batch, heads, queries, value_width],
        );
        let (k, v) = (
            [batch, key_heads, keys, width],
            [batch, key_heads, keys, value_width],
        );
        let shapes: Vec<&[usize]> = [&q[..], &k, &v, &grad].into_iter().chain(mask).collect();
        form(scope, label, &shapes)
            .fill_all(Fill::Between(-1.5, 1.5))
            .applying(BackwardOp::Attention { causal, scale: 0.3 })
    };
    let (small, narrow) = ([2, 4, 2, 5, 7, 16, 16], [2, 2, 2, 19, 2, 8, 8]);
    let main = call(Layouts, "grouped", small, false, None);
    let steep = BackwardOp::Attention {
        causal: false,
        scale: 12.0,
    };
    vec![
        main.clone(),
        main.with_wide_gradient(3),
        main.variant(Once, "nan").fill(0, Fill::Sprinkled(NAN, 300)),
        main.variant(Once, "nan-gradient")
            .fill(3, Fill::Sprinkled(NAN, 300)),
        main.variant(Once, "narrow-gradient")
            .typed(3, F16)
            .refused(),
        call(Floats, "causal-after-cache", small, true, None),
        call(
            Once,
            "causal-blind-queries",
            [1, 2, 1, 107, 35, 8, 8],
            true,
            None,
        ),
        call(
            Once,
            "causal-tiles",
            [2, 3, 1, 131, 150, 33, 13],
            true,
            None,
        ),
        call(Once, "causal-large", [1, 4, 2, 68, 68, 64, 64], true, None),
        call(Once, "causal-long", [1, 2, 1, 230, 300, 5, 3], true, None),
        call(Once, "wide-heads", [1, 1, 1, 33, 65, 136, 272], false, None),
        call(Once, "one-key", [1; 7], false, None),
        call(
            Once,
            "many-queries",
            [1, 1, 1, MANY / 2, 2, 2, 2],
            false,
            None,
        ),
        call(Once, "many-keys", [1, 1, 1, 2, MANY, 2, 2], true, None),
        call(Once, "no-queries", [1, 2, 2, 0, 3, 4, 4], false, None),
        call(Once, "no-keys", [1, 2, 2, 3, 0, 4, 4], false, None),
        call(Once, "no-width", [1, 2, 1, 3, 5, 0, 4], true, None),
        call(Once, "steep", [1, 2, 2, 9, 150, 16, 16], false, None).applying(steep),
        call(
            Once,
            "additive-mask",
            [2, 4, 2, 70, 67, 4, 4],
            false,
            Some(&[2, 4, 70, 67]),
        ),
        call(Once, "additive-mask-blind", narrow, false, Some(&[19, 2]))
            .fill(4, Fill::Sprinkled(HIDDEN, 2)),
        call(
            Once,
            "patchy-mask",
            [3, 2, 1, 130, 200, 8, 8],
            false,
            Some(&[3, 1, 130, 200]),
        )
        .fill(4, Fill::Patches([130, 200]))
        .typed(4, Bool),
        call(Once, "bool-mask-blind", narrow, false, Some(&[19, 2])).typed(4, Bool),
        call(
            Once,
            "padding-mask-causal",
            small,
            true,
            Some(&[2, 1, 1, 7]),
        )
        .typed(4, Bool),
    ]
}

/// The forward op's calls, each with a gradient.
pub fn of_cross_entropy(forward: Vec<Form>) -> Vec<Form> {
    let with_gradient = |mut call: Form| {
        call.operands.push(Operand {
            shape: Vec::new(),
            dtype: None,
            fill: Fill::Between(-3.0, -2.0),
            view: None,
        });
        let ignore_index = call.attributes["ignore_index"].as_i64();
        call.applying(BackwardOp::CrossEntropy { ignore_index })
    };
    let mut forms: Vec<_> = forward.into_iter().map(with_gradient).collect();
    forms.push(forms[0].with_wide_gradient(2));
    forms
}

/// The calls of a norm with at most a weight, each with a gradient.
pub fn of_norm(forward: Vec<Form>, op: fn(f64) -> BackwardOp) -> Vec<Form> {
    let with_gradient = |mut call: Form| {
        let gradient = Operand {
            fill: Fill::Between(-1.0, 3.0),
            ..call.operands[0].clone()
        };
        call.operands.insert(1, gradient);
        // The sizes and the values need not be tried in every dtype again.
        if call.scope != Grid {
            call.scope = Once;
        }
        let eps = call.attributes["eps"].as_f64().expect("a norm has one");
        call.applying(op(eps))
    };
    let mut forms: Vec<_> = forward.into_iter().map(with_gradient).collect();
    forms.push(forms[0].with_wide_gradient(1));
    forms
}

/// A forward call of pooling, with the height and width of its result.
struct Pool {
    scope: Scope,
    label: &'static str,
    shape: [usize; 4],
    kernel_size: [usize; 2],
    window: Window,
    ceil_mode: bool,
    size: [usize; 2],
}

impl Pool {
    fn new(
        scope: Scope,
        label: &'static str,
        shape: [usize; 4],
        [kernel_size, stride, padding]: [[usize; 2]; 3],
        size: [usize; 2],
    ) -> Self {
        let (window, ceil_mode) = (
            Window {
                stride,
                padding,
                dilation: [1, 1],
            },
            false,
        );
        Self {
            scope,
            label,
            shape,
            kernel_size,
            window,
            ceil_mode,
            size,
        }
    }

    fn all() -> [Self; 7] {
        let ceil = Self::new(
            Once,
            "ceil",
            [2, 2, 8, 10],
            [[3, 3], [2, 3], [1, 0]],
            [5, 4],
        );
        [
            Self::new(
                Grid,
                "padded",
                [2, 3, 7, 9],
                [[3, 2], [2, 1], [1, 1]],
                [4, 10],
            ),
            Self {
                ceil_mode: true,
                ..ceil
            },
            Self::new(
                Once,
                "gaps",
                [1, 17, 33, 35],
                [[2, 2], [3, 4], [0, 0]],
                [11, 9],
            ),
            Self::new(
                Once,
                "overlapping",
                [1, 2, 12, 13],
                [[7, 5], [1, 1], [3, 1]],
                [12, 11],
            ),
            Self::new(
                Once,
                "global",
                [1, 2, 20, 20],
                [[20, 20], [1, 1], [0, 0]],
                [1, 1],
            ),
            Self::new(
                Once,
                "many-channels",
                [1, MANY, 1, 2],
                [[1, 2], [1, 1], [0, 0]],
                [1, 1],
            ),
            Self::new(
                Once,
                "empty",
                [0, 3, 4, 4],
                [[2, 2], [2, 2], [0, 0]],
                [2, 2],
            ),
        ]
    }

    fn dilated(mut self, dilation: [usize; 2]) -> Self {
        self.window.dilation = dilation;
        self
    }

    fn gradient(&self) -> Vec<usize> {
        [&self.shape[..2], &self.size].concat()
    }

    fn max(&self) -> Form {
        form(self.scope, self.label, &[&self.shape, &self.gradient()]).applying(
            BackwardOp::MaxPool2d {
                kernel_size: self.kernel_size,
                window: self.window,
                ceil_mode: self.ceil_mode,
            },
        )
    }

    fn average(&self, count_include_pad: bool) -> Form {
        form(self.scope, self.label, &[&self.gradient()]).applying(BackwardOp::AvgPool2d {
            input_size: [self.shape[2], self.shape[3]],
            kernel_size: self.kernel_size,
            window: self.window,
            ceil_mode: self.ceil_mode,
            count_include_pad,
        })
    }
}

pub fn max_pool2d() -> Vec<Form> {
    let dilated = [
        Pool::new(
            Once,
            "dilated",
            [2, 3, 7, 9],
            [[3, 2], [2, 1], [1, 1]],
            [3, 8],
        )
        .dilated([2, 3]),
        Pool::new(
            Once,
            "window-in-padding",
            [1, 2, 1, 4],
            [[2, 2], [1, 1], [1, 0]],
            [1, 3],
        )
        .dilated([2, 1]),
    ];
    let mut forms: Vec<_> = Pool::all().iter().chain(&dilated).map(Pool::max).collect();
    let main = forms[0].clone();
    forms.extend(main.non_finite(4));
    for (label, side) in [("halving", 2), ("halving-overlapping", 3)] {
        let sizes = [[side; 2], [2; 2], [side - 2; 2]];
        let call = Pool::new(Floats, label, [2, 3, 6, 76], sizes, [3, 38]).max();
        let unusual = [
            ("ties", Fill::Ties),
            ("nan", Fill::Sprinkled(NAN, 400)),
            ("minus-infinity", Fill::Cycle(HIDDEN)),
        ];
        forms.extend(
            unusual.map(|(kind, fill)| call.variant(Once, format!("{label}-{kind}")).fill(0, fill)),
        );
        forms.push(call);
    }
    forms.extend([
        main.with_wide_gradient(1),
        main.variant(Floats, "ties").fill(0, Fill::Ties),
        forms[4].variant(Once, "global-ties").fill(0, Fill::Ties),
        main.variant(Once, "all-minus-infinity")
            .fill(0, Fill::Cycle(HIDDEN)),
        main.variant(Once, "nan-gradient")
            .fill(1, Fill::Sprinkled(NAN, 12)),
        Pool::new(
            Once,
            "misshapen",
            [1, 1, 4, 4],
            [[2, 2], [2, 2], [0, 0]],
            [2, 3],
        )
        .max()
        .refused(),
    ]);
    forms
}

pub fn avg_pool2d() -> Vec<Form> {
    let pools = Pool::all();
    let mut forms: Vec<_> = pools.iter().map(|pool| pool.average(true)).collect();
    forms.extend(forms[0].non_finite(12));
    let uncounted = |pool: &Pool| {
        pool.average(false)
            .variant(Once, format!("{}-uncounted", pool.label))
    };
    forms.extend(pools[..2].iter().map(uncounted));
    forms
}

pub fn conv2d_weight() -> Vec<Form> {
    let call =
        |scope, label, x: [usize; 4], [filters, groups]: [usize; 2], sizes: [[usize; 2]; 4]| {
            let [kernel_size, stride, padding, dilation] = sizes;
            let [height, width] = [0, 1].map(|i| {
                (x[2 + i] + 2 * padding[i] - dilation[i] * (kernel_size[i] - 1) - 1) / stride[i] + 1
            });
            let window = Window {
                stride,
                padding,
                dilation,
            };
            form(scope, label, &[&x, &[x[0], filters, height, width]]).applying(
                BackwardOp::Conv2dWeight {
                    kernel_size,
                    window,
                    groups,
                },
            )
        };
    let plain = |side| [[side; 2], [1; 2], [side / 2; 2], [1; 2]];
    let main = call(
        Grid,
        "padded",
        [2, 3, 7, 9],
        [4, 1],
        [[3, 2], [1, 1], [1, 2], [1, 1]],
    );
    let mut forms = vec![
        main.clone(),
        main.with_wide_gradient(1),
        call(
            Floats,
            "strided-dilated",
            [2, 4, 12, 11],
            [6, 2],
            [[2, 3], [3, 2], [2, 1], [2, 3]],
        ),
        call(Once, "depthwise", [2, 17, 9, 9], [34, 17], plain(3)),
        call(Once, "pointwise", [3, 67, 5, 7], [33, 1], plain(1)),
        call(Once, "tiles", [2, 5, 13, 12], [134, 1], plain(3)),
        call(
            Once,
            "patches",
            [2, 3, 35, 33],
            [17, 1],
            [[16; 2], [16; 2], [0; 2], [1; 2]],
        ),
        call(Floats, "many-windows", [3, 1, 40, 41], [2, 1], plain(3))
            .fill_all(Fill::Between(0.5, 1.5)),
        call(Once, "many-images", [MANY, 1, 1, 2], [1, 1], plain(1)),
        call(Once, "empty", [0, 3, 5, 5], [4, 1], plain(3)),
    ];
    forms.extend(main.non_finite(60));
    forms
}

/// The forward op's calls, each with a gradient in place of the bias.
pub fn of_batch_norm(forward: Vec<Form>) -> Vec<Form> {
    let without_bias = |mut call: Form| {
        call.operands.pop();
        call
    };
    let forms = forward.into_iter().map(without_bias).collect();
    of_norm(forms, |eps| BackwardOp::BatchNormTraining { eps })
}
