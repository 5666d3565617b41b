//! The steps that read an image at new positions.

use serde::Deserialize;
use tensorjack::{CoreError, GridPadding, InterpolateOptions, Interpolation, Result, Tensor};

use super::spelling::wrong_count;
use super::vision::Sizes;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Interpolate {
        size: Vec<usize>,
        mode: Interpolation,
        #[serde(default)]
        align_corners: bool,
        #[serde(default)]
        antialias: bool,
    },
    AdaptiveAvgPool2d {
        output_size: Sizes,
    },
    GridSample {
        mode: Interpolation,
        padding_mode: GridPadding,
        #[serde(default)]
        align_corners: bool,
    },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let invalid = |message: String| CoreError::invalid_argument(op, message);
    let result = match (call, args) {
        (
            &Call::Interpolate {
                ref size,
                mode,
                align_corners,
                antialias,
            },
            [x],
        ) => {
            let options = InterpolateOptions::new(mode).with_align_corners(align_corners);
            x.interpolate(size, options.with_antialias(antialias))
        }
        (Call::AdaptiveAvgPool2d { output_size }, [x]) => {
            x.adaptive_avg_pool2d(output_size.get().map_err(invalid)?)
        }
        (
            &Call::GridSample {
                mode,
                padding_mode,
                align_corners,
            },
            [x, grid],
        ) => x.grid_sample(grid, mode, padding_mode, align_corners),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
