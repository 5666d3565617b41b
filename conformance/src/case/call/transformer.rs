//! The steps that run a transformer's fused ops.

use serde::Deserialize;
use tensorjack::{AttentionOptions, Result, Tensor};

use super::spelling::{usual_eps, wrong_count};

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Softmax {
        dim: isize,
    },
    LogSoftmax {
        dim: isize,
    },
    LayerNorm {
        #[serde(default = "usual_eps")]
        eps: f64,
    },
    RmsNorm {
        eps: f64,
    },
    Rope {
        #[serde(default)]
        interleaved: bool,
    },
    Attention {
        #[serde(default)]
        causal: bool,
        scale: Option<f64>,
        #[serde(default)]
        dropout: f64,
        #[serde(default)]
        seed: u64,
    },
    CrossEntropy {
        #[serde(default = "ignored_target")]
        ignore_index: i64,
    },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (&Call::Softmax { dim }, [x]) => x.softmax(dim),
        (&Call::LogSoftmax { dim }, [x]) => x.log_softmax(dim),
        (&Call::LayerNorm { eps }, [x] | [x, _] | [x, _, _]) => {
            x.layer_norm(args.get(1).copied(), args.get(2).copied(), eps)
        }
        (&Call::RmsNorm { eps }, [x] | [x, _]) => x.rms_norm(args.get(1).copied(), eps),
        (&Call::Rope { interleaved }, [x, cos, sin]) => x.rope(cos, sin, interleaved),
        (
            &Call::Attention {
                causal,
                scale,
                dropout,
                seed,
            },
            [q, k, v] | [q, k, v, _],
        ) => {
            let options = AttentionOptions::new()
                .with_causal(causal)
                .with_dropout(dropout, seed);
            let options = scale.map_or(options, |scale| options.with_scale(scale));
            q.attention(
                k,
                v,
                args.get(3).map_or(options, |mask| options.with_mask(mask)),
            )
        }
        (&Call::CrossEntropy { ignore_index }, [logits, target]) => {
            logits.cross_entropy(target, Some(ignore_index))
        }
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

fn ignored_target() -> i64 {
    -100
}
