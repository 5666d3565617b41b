//! The steps that view or rearrange.

use serde::Deserialize;
use tensorjack::{CoreError, DType, Device, PadMode, Result, Tensor};

use super::spelling::wrong_count;
use crate::number::Number;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Reshape {
        shape: Vec<isize>,
    },
    Permute {
        dims: Vec<isize>,
    },
    Transpose {
        dim0: isize,
        dim1: isize,
    },
    Squeeze {
        dim: isize,
    },
    Unsqueeze {
        dim: isize,
    },
    Expand {
        shape: Vec<isize>,
    },
    Narrow {
        dim: isize,
        start: isize,
        length: usize,
    },
    Slice {
        dim: isize,
        start: Option<isize>,
        end: Option<isize>,
        step: Option<isize>,
    },
    Unfold {
        dim: isize,
        size: usize,
        step: usize,
    },
    Detach {},

    Contiguous {},
    ToDevice {},
    Bitcast {
        dtype: DType,
    },
    Flip {
        dims: Vec<isize>,
    },
    Repeat {
        repeats: Vec<usize>,
    },
    Cat {
        #[serde(default)]
        dim: isize,
    },
    Stack {
        #[serde(default)]
        dim: isize,
    },
    Pad {
        pads: Vec<[isize; 2]>,
        value: Option<Number>,
        mode: Option<PadMode>,
    },
    Tril {
        #[serde(default)]
        diagonal: isize,
    },
    Triu {
        #[serde(default)]
        diagonal: isize,
    },
    SliceScatter {
        dim: isize,
        start: isize,
    },
}

pub(super) fn invoke(
    op: &str,
    call: &Call,
    args: &[&Tensor],
    device: &Device,
) -> Result<Vec<Tensor>> {
    let invalid = |message: String| CoreError::invalid_argument(op, message);
    let result = match (call, args) {
        (Call::Reshape { shape }, [x]) => x.reshape(shape),
        (Call::Permute { dims }, [x]) => x.permute(dims),
        (&Call::Transpose { dim0, dim1 }, [x]) => x.transpose(dim0, dim1),
        (&Call::Squeeze { dim }, [x]) => x.squeeze(dim),
        (&Call::Unsqueeze { dim }, [x]) => x.unsqueeze(dim),
        (Call::Expand { shape }, [x]) => x.expand(shape),
        (&Call::Narrow { dim, start, length }, [x]) => x.narrow(dim, start, length),
        (
            &Call::Slice {
                dim,
                start,
                end,
                step,
            },
            [x],
        ) => {
            let step = step.unwrap_or(1);
            let step = usize::try_from(step)
                .map_err(|_| invalid(format!("the step must be positive, got {step}")))?;
            x.slice(
                dim,
                start.unwrap_or(0) as i64..end.map_or(i64::MAX, |end| end as i64),
                step,
            )
        }
        (&Call::Unfold { dim, size, step }, [x]) => x.unfold(dim, size, step),
        (Call::Detach {}, [x]) => x.detach(),

        (Call::Contiguous {}, [x]) => x.contiguous(),
        (Call::ToDevice {}, [x]) => {
            // A second device on the same backend, since a move to the same device does nothing.
            x.to_device(&Device::new(device.backend().clone()))?
                .to_device(device)
        }
        (&Call::Bitcast { dtype }, [x]) => x.bitcast(dtype),
        (Call::Flip { dims }, [x]) => x.flip(dims),
        (Call::Repeat { repeats }, [x]) => x.repeat(repeats),
        (&Call::Cat { dim }, parts) => Tensor::cat(parts, dim),
        (&Call::Stack { dim }, parts) => Tensor::stack(parts, dim),
        (
            Call::Pad {
                pads,
                value,
                mode: None,
            },
            [x],
        ) => x.pad(pads, value.unwrap_or(Number::Int(0))),
        (
            Call::Pad {
                pads,
                value,
                mode: Some(mode),
            },
            [x],
        ) => {
            if value.is_some() || pads.as_flattened().iter().any(|&count| count < 0) {
                return Err(invalid(
                    "a mode takes no value, and no negative count".into(),
                ));
            }
            x.pad_with(
                Vec::from_iter(pads.iter().map(|pair| pair.map(isize::unsigned_abs))),
                *mode,
            )
        }
        (&Call::Tril { diagonal }, [x]) => x.tril(diagonal as i64),
        (&Call::Triu { diagonal }, [x]) => x.triu(diagonal as i64),
        (&Call::SliceScatter { dim, start }, [x, source]) => x.slice_scatter(source, dim, start),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
