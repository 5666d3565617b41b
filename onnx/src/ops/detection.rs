//! Boxes. Both operators read them back to the host.

use tensorjack::{Result, Scalar, Tensor};

use super::Lowering::{self, Like, Typed};
use super::{product, wide};
use crate::ElementType::I64;
use crate::call::{Call, count};

/// The most points along one side of a region, and the most weights for them.
const MAX_SAMPLES: usize = 1 << 22;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "NonMaxSuppression" => Typed(I64, suppress),
        "RoiAlign" => Like(0, align),
        _ => return None,
    })
}

/// The two ends of a box along each axis.
type Corners = [[f32; 2]; 2];

fn overlap(a: Corners, b: Corners) -> f32 {
    let area = |it: Corners| {
        it.iter()
            .map(|[low, high]| (high - low).max(0.0))
            .product::<f32>()
    };
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    shared / (area(a) + area(b) - shared)
}

fn suppress(n: &Call<'_>) -> Result<Tensor> {
    let [batch, classes, len] = n.array(1)?.tensor.sizes()?;
    ensure!(
        n.shape(0)? == [batch, len, 4],
        "boxes of {:?} do not go with scores of {:?}",
        n.shape(0)?,
        n.shape(1)?
    );
    let (most, limit) = (
        n.number(2)?.map_or(0, Scalar::to_i64),
        n.number(3)?.map_or(0.0, Scalar::to_f64) as f32,
    );
    let (least, is_centred) = (
        n.number(4)?.map_or(f64::NEG_INFINITY, Scalar::to_f64),
        n.flag("center_point_box", false)?,
    );
    let corners = |numbers: &[f64]| -> Corners {
        [0, 1].map(
            |axis| match [numbers[axis] as f32, numbers[2 + axis] as f32] {
                [centre, size] if is_centred => [centre - size / 2.0, centre + size / 2.0],
                [a, b] => [a.min(b), a.max(b)],
            },
        )
    };
    let (boxes, mut rows) = (
        Vec::from_iter(n.reals(0)?.chunks_exact(4).map(corners)),
        Vec::new(),
    );
    for (lane, scores) in n.reals(1)?.chunks_exact(len.max(1)).enumerate() {
        let (boxes, mut order) = (
            &boxes[lane / classes * len..],
            Vec::from_iter((0..len).filter(|&at| scores[at] > least)),
        );
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for at in order {
            if (kept.len() as i64) < most
                && !kept
                    .iter()
                    .any(|&other| overlap(boxes[at], boxes[other]) > limit)
            {
                kept.push(at);
            }
        }
        rows.extend(
            kept.into_iter()
                .map(|at| [lane / classes, lane % classes, at]),
        );
    }
    n.positions(rows.concat())?.reshape([rows.len(), 3])
}

/// Bilinear samples on a grid average along each axis apart, so a region is two products.
fn align(n: &Call<'_>) -> Result<Tensor> {
    n.choice("mode", &[("avg", ())])?;
    let (x, scale, ratio) = (
        wide(&n.x(0)?)?,
        n.float_or("spatial_scale", 1.0)?,
        count(n.int("sampling_ratio")?.unwrap_or(0))?,
    );
    let is_centred = n.node.opset >= 16
        && n.choice(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    let ([_, channels, height, width], bins) = (
        x.sizes()?,
        [
            n.count("output_height", Some(1))?,
            n.count("output_width", Some(1))?,
        ],
    );
    let weights = |start: f64, end: f64, len: usize, bins: usize| {
        let size = if is_centred {
            (end - start) * scale
        } else {
            ((end - start) * scale).max(1.0)
        } / bins as f64;
        let (first, points) = (
            start * scale - if is_centred { 0.5 } else { 0.0 },
            if ratio > 0 {
                ratio
            } else {
                size.ceil() as usize
            },
        );
        ensure!(
            len > 0 && product(&[bins, points.max(len)]) <= MAX_SAMPLES,
            "a region needs more than the limit of {MAX_SAMPLES} points, or the image is empty"
        );
        let mut weights = vec![0.0; bins * len];
        for point in 0..bins * points {
            let at = first + (point as f64 + 0.5) * size / points as f64;
            if (-1.0..=len as f64).contains(&at) {
                let (at, row) = (
                    at.clamp(0.0, len as f64 - 1.0),
                    &mut weights[point / points * len..],
                );
                row[at as usize] += (1.0 - at.fract()) / points as f64;
                row[at.ceil() as usize] += at.fract() / points as f64;
            }
        }
        n.vector(weights, &x)?.reshape([bins, len])
    };
    let (boxes, images) = (n.reals(1)?, n.wholes(2)?);
    ensure!(
        boxes.len() == 4 * images.len(),
        "expected an image for each box"
    );
    let mut regions = vec![Tensor::zeros(
        [0, channels, bins[0], bins[1]],
        x.dtype(),
        n.device,
    )?];
    for (ends, image) in boxes.chunks_exact(4).zip(images) {
        let rows = weights(ends[1], ends[3], height, bins[0])?.matmul(&x.narrow(
            0,
            count(image)?,
            1,
        )?)?;
        regions.push(rows.linear(&weights(ends[0], ends[2], width, bins[1])?, None)?);
    }
    Tensor::cat(&regions, 0)
}
