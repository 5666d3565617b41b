//! Convolution, pooling and batch norm.

use super::Scope::{self, Floats, Grid, Once, Widths};
use super::constants::{FLOATS, MANY};
use super::entry::{Entry, entry};
use super::{Form, backward, form};
use crate::suite::values::Fill;

pub fn entries() -> Vec<Entry> {
    vec![
        entry("conv1d", FLOATS, conv1d()),
        entry("conv2d", FLOATS, conv2d()),
        entry("conv_transpose2d", FLOATS, conv_transpose2d()),
        entry("max_pool2d", FLOATS, max_pool2d()),
        entry("avg_pool2d", FLOATS, avg_pool2d()),
        entry("batch_norm", FLOATS, batch_norm()),
        entry("max_pool2d_backward", FLOATS, backward::max_pool2d()),
        entry("avg_pool2d_backward", FLOATS, backward::avg_pool2d()),
    ]
}

fn conv1d() -> Vec<Form> {
    let main = form(Grid, "padded", &[&[2, 3, 17], &[4, 3, 3], &[4]]).set("padding", [1]);
    let mut forms = vec![
        main.variant(Floats, "strided-dilated")
            .set("stride", [2])
            .set("dilation", [3]),
        form(Widths, "grouped", &[&[2, 6, 67], &[4, 3, 5]]).set("groups", 2),
        form(Once, "depthwise", &[&[1, 33, 9], &[33, 1, 4], &[33]])
            .set("groups", 33)
            .set("padding", [3]),
        form(Once, "long", &[&[1, 1, MANY], &[2, 1, 2]]),
        form(Once, "empty", &[&[0, 3, 5], &[4, 3, 3]]),
    ];
    forms.extend(main.unusual(30));
    forms.insert(0, main);
    forms
}

fn conv2d() -> Vec<Form> {
    let main = form(Grid, "padded", &[&[2, 3, 7, 9], &[4, 3, 3, 2], &[4]]).set("padding", [1, 2]);
    let mut forms = vec![
        main.variant(Floats, "strided").set("stride", [2, 3]),
        main.variant(Floats, "dilated").set("dilation", [1, 3]),
        main.variant(Once, "window-in-padding")
            .set("padding", [4, 3]),
        form(Widths, "grouped", &[&[2, 6, 5, 7], &[4, 3, 2, 3], &[4]]).set("groups", 2),
        form(Widths, "depthwise", &[&[1, 17, 9, 9], &[34, 1, 3, 3]])
            .set("groups", 17)
            .set("padding", [1, 1]),
        form(
            Widths,
            "pointwise",
            &[&[2, 67, 5, 7], &[33, 67, 1, 1], &[33]],
        ),
        form(Once, "pointwise-strided", &[&[2, 5, 7, 7], &[3, 5, 1, 1]]).set("stride", [2, 2]),
        form(Once, "tiles", &[&[1, 16, 19, 33], &[17, 16, 3, 3]]).set("padding", [1, 1]),
        form(
            Floats,
            "many-filters",
            &[&[2, 6, 19, 17], &[38, 3, 3, 2], &[38]],
        )
        .set("groups", 2)
        .set("stride", [2, 3])
        .set("padding", [2, 1])
        .set("dilation", [2, 3]),
        form(
            Once,
            "many-deep-filters",
            &[&[7, 131, 3, 3], &[67, 131, 3, 3]],
        )
        .set("padding", [1, 1]),
        form(
            Once,
            "small-planes",
            &[&[11, 6, 5, 4], &[38, 3, 3, 2], &[38]],
        )
        .set("groups", 2)
        .set("stride", [2, 3])
        .set("padding", [2, 1])
        .set("dilation", [2, 3]),
        form(
            Floats,
            "odd-windows",
            &[&[2, 131, 5, 10], &[17, 131, 3, 3], &[17]],
        )
        .set("padding", [1, 1]),
        form(Once, "vast-dilation", &[&[1, 2, 3, 3], &[2, 2, 2, 2]])
            .set("dilation", [40, 1])
            .set("padding", [20, 0]),
        form(Once, "stem", &[&[1, 3, 23, 23], &[8, 3, 7, 7]])
            .set("stride", [2, 2])
            .set("padding", [3, 3]),
        form(Floats, "deep", &[&[1, 500, 3, 3], &[2, 500, 3, 3]]).fill_all(Fill::Between(0.5, 1.5)),
        // Few results, each a very long sum.
        form(
            Once,
            "image-sized-kernel",
            &[&[1, 3, 300, 301], &[1, 3, 299, 300]],
        ),
        form(Once, "many-images", &[&[MANY, 1, 1, 2], &[1, 1, 1, 2]]),
        form(Once, "empty", &[&[0, 3, 5, 5], &[4, 3, 3, 3]]),
    ];
    forms.extend(main.unusual(60));
    forms.insert(0, main);
    forms
}

fn conv_transpose2d() -> Vec<Form> {
    let main = form(Grid, "strided", &[&[2, 3, 4, 5], &[3, 4, 3, 2], &[4]]).set("stride", [2, 3]);
    let mut forms = vec![
        main.variant(Floats, "padded")
            .set("padding", [2, 1])
            .set("output_padding", [1, 2]),
        main.variant(Widths, "dilated").set("dilation", [3, 2]),
        main.variant(Once, "padding-past-kernel")
            .set("padding", [3, 4]),
        form(Widths, "grouped", &[&[2, 6, 3, 4], &[6, 2, 2, 3], &[4]]).set("groups", 2),
        form(Once, "tiles", &[&[1, 33, 9, 11], &[33, 5, 4, 4]])
            .set("stride", [2, 2])
            .set("padding", [1, 1]),
        form(
            Floats,
            "many-filters",
            &[&[2, 6, 5, 4], &[6, 19, 3, 4], &[38]],
        )
        .set("groups", 2)
        .set("stride", [2, 3])
        .set("padding", [2, 1])
        .set("output_padding", [1, 2])
        .set("dilation", [3, 2]),
        form(Once, "stride-past-kernel", &[&[2, 5, 3, 4], &[5, 67, 1, 2]])
            .set("stride", [2, 5])
            .set("padding", [0, 3])
            .set("output_padding", [1, 4]),
        form(Floats, "deep", &[&[1, 1000, 2, 2], &[1000, 2, 2, 2]])
            .fill_all(Fill::Between(0.5, 1.5)),
        form(Once, "empty", &[&[0, 3, 5, 5], &[3, 4, 3, 3]]),
    ];
    forms.extend(main.unusual(30));
    forms.insert(0, main);
    forms
}

fn window(
    scope: Scope,
    label: &str,
    shape: &[usize],
    [kernel, stride, padding]: [[usize; 2]; 3],
) -> Form {
    form(scope, label, &[shape])
        .set("kernel_size", kernel)
        .set("stride", stride)
        .set("padding", padding)
}

fn pooling() -> Vec<Form> {
    let mut forms = vec![
        window(Grid, "padded", &[2, 3, 7, 9], [[3, 2], [2, 1], [1, 1]]),
        window(
            Widths,
            "unpadded",
            &[1, 17, 33, 35],
            [[2, 2], [2, 2], [0, 0]],
        ),
        window(Floats, "ceil", &[2, 2, 8, 10], [[3, 3], [2, 3], [1, 0]]).set("ceil_mode", true),
        window(
            Once,
            "ceil-drops-window",
            &[1, 2, 5, 5],
            [[2, 2], [2, 2], [1, 1]],
        )
        .set("ceil_mode", true),
        window(
            Floats,
            "global",
            &[1, 2, 50, 50],
            [[50, 50], [1, 1], [0, 0]],
        )
        .fill(0, Fill::Between(0.5, 1.5)),
        window(
            Once,
            "many-channels",
            &[1, MANY, 1, 2],
            [[1, 2], [1, 1], [0, 0]],
        ),
        window(Once, "empty", &[0, 3, 4, 4], [[2, 2], [2, 2], [0, 0]]),
    ];
    forms.extend(forms[0].unusual(12));
    forms
}

fn max_pool2d() -> Vec<Form> {
    let mut forms = pooling();
    forms.extend([
        forms[0]
            .variant(Floats, "negative")
            .fill(0, Fill::Between(-9.0, -1.0)),
        forms[0]
            .variant(Floats, "all-minus-infinity")
            .fill(0, Fill::Cycle(&[f64::NEG_INFINITY])),
        forms[0].variant(Widths, "dilated").set("dilation", [2, 3]),
        window(
            Once,
            "window-in-padding",
            &[1, 2, 1, 4],
            [[2, 2], [1, 1], [1, 0]],
        )
        .set("dilation", [2, 1]),
    ]);
    forms
}

fn avg_pool2d() -> Vec<Form> {
    let mut forms = pooling();
    let uncounted =
        [0, 2].map(|i| forms[i].variant(Floats, format!("{}-uncounted", forms[i].label)));
    forms.extend(uncounted.map(|form| form.set("count_include_pad", false)));
    forms
}

fn batch_norm() -> Vec<Form> {
    let call = |scope, label, shape: &[usize]| {
        let channels = &shape[1..2];
        form(
            scope,
            label,
            &[shape, channels, channels, channels, channels],
        )
        .fill(2, Fill::Between(0.01, 4.0))
        .set("eps", 1e-5)
    };
    let main = call(Grid, "2x3x5x8", &[2, 3, 5, 8]);
    let mut forms = vec![
        call(Widths, "rank-2", &[5, 67]),
        call(Widths, "rank-3", &[2, 3, 257]),
        call(Once, "empty", &[0, 3, 2, 2]),
        main.variant(Floats, "zero-variance")
            .fill(2, Fill::Cycle(&[0.0]))
            .set("eps", 1e-3),
    ];
    forms.extend(main.unusual(9));
    forms.insert(0, main);
    forms
}
