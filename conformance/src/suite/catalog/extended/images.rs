//! Resampling, group norm, convolution and pooling over one axis or three, and the ops of training on images.

use crate::suite::catalog::Scope::{Floats, Grid, Once, Widths};
use crate::suite::catalog::entry::{Entry, entry};
use crate::suite::catalog::{FLOATS, Form, backward, form, sized};
use crate::suite::values::Fill;

const IMAGES: &[usize] = &[2, 2, 5, 7];

pub fn entries() -> Vec<Entry> {
    let volume =
        form(Grid, "padded", &[&[2, 2, 4, 3, 5], &[3, 2, 2, 3, 2], &[3]]).set("padding", [1, 0, 2]);
    let conv3d = [
        volume.clone(),
        volume
            .variant(Floats, "strided-dilated")
            .set("stride", [2, 1, 3])
            .set("dilation", [3, 1, 2]),
        form(Widths, "grouped", &[&[2, 6, 5, 4, 7], &[4, 3, 3, 2, 3]]).set("groups", 2),
        form(
            Floats,
            "many-filters",
            &[&[2, 4, 5, 4, 7], &[34, 2, 2, 3, 2], &[34]],
        )
        .set("groups", 2)
        .set("stride", [2, 1, 3])
        .set("padding", [1, 0, 2])
        .set("dilation", [3, 1, 2]),
        form(Once, "empty", &[&[0, 2, 3, 3, 3], &[3, 2, 2, 2, 2]]),
    ];
    let line = form(Grid, "strided", &[&[2, 4, 7], &[4, 3, 5], &[6]])
        .set("stride", 3)
        .set("groups", 2);
    let transposed = [
        line.clone(),
        line.variant(Floats, "padded")
            .set("padding", 4)
            .set("output_padding", 2),
        line.variant(Once, "dilated")
            .set("stride", 4)
            .set("dilation", 6),
        line.variant(Once, "stride-past-kernel")
            .set("stride", 7)
            .set("output_padding", 5),
    ];
    let pool = form(Grid, "padded", &[&[2, 3, 12]])
        .set("kernel_size", 3)
        .set("stride", 2)
        .set("padding", 1);
    let ceil = pool.variant(Floats, "ceil").set("ceil_mode", true);
    let dilated = pool.variant(Once, "dilated").set("dilation", 2);
    let uncounted = ceil
        .variant(Once, "uncounted")
        .set("count_include_pad", false);
    let adaptive = |scope, size: [usize; 2]| {
        form(scope, sized(&size), &[&[2, 2, 6, 7]]).set("output_size", size)
    };
    let averaged = [
        (Grid, [4, 3]),
        (Floats, [1, 1]),
        (Once, [2, 7]),
        (Once, [9, 10]),
    ]
    .map(|(scope, size)| adaptive(scope, size));
    let normed = form(Grid, "affine", &[&[2, 6, 3, 2], &[6], &[6]]).set("num_groups", 3);
    let group_norm = [
        normed.clone(),
        form(Floats, "offset-mean", &[&[2, 4, 300]])
            .set("num_groups", 2)
            .fill(0, Fill::Between(99.0, 101.0)),
        form(Once, "rank-2", &[&[5, 66], &[66]])
            .set("num_groups", 2)
            .set("eps", 0.1),
        form(Once, "empty", &[&[0, 4, 3]]).set("num_groups", 4),
    ];
    vec![
        entry("conv3d", FLOATS, conv3d),
        entry("conv_transpose1d", FLOATS, transposed),
        entry("max_pool1d", FLOATS, [pool.clone(), ceil.clone(), dilated]),
        entry("avg_pool1d", FLOATS, [pool, ceil, uncounted]),
        entry(
            "adaptive_avg_pool2d",
            FLOATS,
            [&averaged[..], &averaged[0].non_finite(30)].concat(),
        ),
        entry(
            "group_norm",
            FLOATS,
            [&group_norm[..], &normed.non_finite(40)].concat(),
        ),
        entry("conv2d_relu", FLOATS, conv2d_relu()),
        entry("batch_norm_training", FLOATS, batch_norm_training()),
        entry(
            "batch_norm_training_backward",
            FLOATS,
            backward::of_batch_norm(batch_norm_training()),
        ),
        entry("conv2d_weight_backward", FLOATS, backward::conv2d_weight()),
        entry("interpolate", FLOATS, interpolate()),
        entry("grid_sample", FLOATS, grid_sample()),
    ]
}

fn conv2d_relu() -> Vec<Form> {
    let call = |scope, label, x: [usize; 4], filters: usize| {
        let residual = [x[0], filters, x[2], x[3]];
        form(
            scope,
            label,
            &[&x, &[filters, x[1], 3, 3], &[filters], &residual],
        )
        .set("padding", [1, 1])
    };
    let main = call(Grid, "residual", [2, 3, 5, 7], 4);
    let mut forms = vec![
        main.clone(),
        form(Widths, "grouped", &[&[2, 6, 9, 7], &[4, 3, 2, 3], &[4]])
            .set("groups", 2)
            .set("stride", [2, 1]),
        call(Once, "deep", [1, 131, 5, 10], 17),
        call(Once, "small-planes", [11, 3, 3, 2], 13),
        call(Once, "large-planes", [3, 2, 200, 167], 2),
        call(Once, "empty", [0, 3, 5, 5], 4),
    ];
    forms.extend(main.non_finite(60));
    forms
}

fn batch_norm_training() -> Vec<Form> {
    let call = |scope, label, shape: &[usize]| {
        form(scope, label, &[shape, &shape[1..2], &shape[1..2]]).set("eps", 1e-5)
    };
    let main = call(Grid, "2x3x5x8", &[2, 3, 5, 8]);
    let mut forms = vec![
        main.clone(),
        call(Widths, "rank-2", &[5, 67]).set("eps", 0.1),
        call(Widths, "small-planes", &[37, 19, 2, 1]),
        call(Floats, "offset-mean", &[3, 2, 1031]).fill(0, Fill::Between(99.0, 101.0)),
        call(Once, "no-channels", &[2, 0, 3]),
        call(Once, "no-images", &[0, 3, 2]),
    ];
    forms.extend(main.non_finite(100));
    forms
}

fn interpolate() -> Vec<Form> {
    let call = |scope, label: String, shape, size: &[usize], mode: &str| {
        form(scope, label, &[shape])
            .set("size", size)
            .set("mode", mode)
    };
    let mut forms = vec![call(Grid, "bilinear".into(), IMAGES, &[8, 4], "bilinear")];
    for mode in ["nearest", "nearest-exact", "bilinear", "bicubic"] {
        for size in [[10, 14], [13, 3], [1, 2], [5, 20]] {
            let plain = call(
                Widths,
                format!("{mode}-{}", sized(&size)),
                IMAGES,
                &size,
                mode,
            );
            if mode.starts_with("bi") {
                forms.extend(["align_corners", "antialias"].map(|flag| {
                    plain
                        .variant(Once, format!("{}-{flag}", plain.label))
                        .set(flag, true)
                }));
            }
            forms.push(plain);
        }
    }
    forms.extend([
        call(Once, "line".into(), &[1, 2, 1000], &[333], "linear"),
        call(
            Once,
            "volume".into(),
            &[1, 2, 3, 4, 5],
            &[5, 3, 9],
            "trilinear",
        ),
        call(Floats, "special".into(), IMAGES, &[7, 9], "nearest").fill(0, Fill::Special),
    ]);
    forms
}

fn grid_sample() -> Vec<Form> {
    let call = |scope, mode: &str, padding: &str, aligned: bool| {
        form(
            scope,
            format!("{mode}-{padding}-{aligned}"),
            &[IMAGES, &[2, 4, 6, 2]],
        )
        .fill(1, Fill::Between(-1.6, 1.6))
        .set("mode", mode)
        .set("padding_mode", padding)
        .set("align_corners", aligned)
    };
    let far = call(Once, "bilinear", "reflection", false)
        .variant(Once, "far")
        .fill(1, Fill::Between(-9.0, 9.0));
    let mut forms = vec![
        call(Once, "bilinear", "zeros", false).variant(Grid, "2x4x6"),
        far,
    ];
    for mode in ["nearest", "bilinear", "bicubic"] {
        for padding in ["zeros", "border", "reflection"] {
            forms.extend([false, true].map(|aligned| call(Once, mode, padding, aligned)));
        }
    }
    forms
}
