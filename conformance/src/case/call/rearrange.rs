//! The steps that rearrange or pick, and are made of plainer ones.

use serde::Deserialize;
use tensorjack::{DType, Result, Tensor};

use super::spelling::wrong_count;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Roll {
        shifts: Vec<i64>,
        #[serde(default)]
        dims: Vec<isize>,
    },
    Diagonal {
        #[serde(default)]
        offset: i64,
        #[serde(default)]
        dim1: isize,
        #[serde(default = "second")]
        dim2: isize,
    },
    RepeatInterleave {
        repeats: usize,
        dim: isize,
    },
    PixelShuffle {
        upscale_factor: usize,
    },
    OneHot {
        num_classes: usize,
        dtype: DType,
    },
    Nonzero {},
    MaskedSelect {},
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Roll { shifts, dims }, [x]) => x.roll(shifts, dims),
        (&Call::Diagonal { offset, dim1, dim2 }, [x]) => x.diagonal(offset, dim1, dim2),
        (&Call::RepeatInterleave { repeats, dim }, [x]) => x.repeat_interleave(repeats, dim),
        (&Call::PixelShuffle { upscale_factor }, [x]) => x.pixel_shuffle(upscale_factor),
        (&Call::OneHot { num_classes, dtype }, [x]) => x.one_hot(num_classes, dtype),
        (Call::Nonzero {}, [x]) => x.nonzero(),
        (Call::MaskedSelect {}, [x, mask]) => x.masked_select(mask),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

fn second() -> isize {
    1
}
