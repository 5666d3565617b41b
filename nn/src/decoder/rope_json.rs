//! Reading the settings of rotary embeddings from `config.json`.

use serde_json::Value;

use super::family::Family;
use super::keys::{Keys, missing};
use super::rope::{Rope, Scaling};

/// The angles of most layers, and those of Gemma 3's layers that have a window.
pub(super) fn read(
    top: Keys<'_>,
    family: Family,
    head_dim: usize,
    context: usize,
) -> Result<(Option<Rope>, Option<Rope>), String> {
    let reader = Reader {
        top,
        family,
        head_dim,
        context,
    };
    let (newer, older) = (top.object("rope_parameters")?, top.object("rope_scaling")?);
    let read = |theta, newer, older| {
        let mut rope = reader.plain(top.number(theta)?.unwrap_or(10_000.0), top)?;
        // Where a file has both, the older key is the one that someone added.
        for (key, settings) in [("rope_parameters", newer), ("rope_scaling", older)] {
            if let Some(settings) = settings {
                let scaled = reader.scaled(rope.theta, settings);
                rope = scaled.map_err(|problem| format!("in {key}, {problem}"))?;
            }
        }
        Ok::<_, String>(Some(rope))
    };
    match (family, newer) {
        (Family::Gpt2, _) => Ok((None, None)),
        (Family::Gemma3, Some(flat)) if flat.text("rope_type")?.is_some() => {
            Err("rope_parameters needs settings under full_attention and sliding_attention".into())
        }
        (Family::Gemma3, _) => {
            let of = |kind| newer.map_or(Ok(None), |it| it.object(kind));
            Ok((
                read("rope_theta", of("full_attention")?, older)?,
                read("rope_local_base_freq", of("sliding_attention")?, None)?,
            ))
        }
        _ => Ok((read("rope_theta", newer, older)?, None)),
    }
}

struct Reader<'a> {
    top: Keys<'a>,
    family: Family,
    head_dim: usize,
    context: usize,
}

impl Reader<'_> {
    fn plain(&self, theta: f64, keys: Keys<'_>) -> Result<Rope, String> {
        const SHARE: &str = "partial_rotary_factor";
        let share = keys.number(SHARE)?.or(self.top.number(SHARE)?);
        Ok(Rope::plain(
            theta,
            (self.head_dim as f64 * share.unwrap_or(1.0)) as usize,
        ))
    }

    fn scaled(&self, theta: f64, keys: Keys<'_>) -> Result<Rope, String> {
        const TRAINED: &str = "original_max_position_embeddings";
        let (is_phi, context) = (self.family == Family::Phi3, self.context);
        keys.refuse_settings(if is_phi {
            &["partial_rotary_factor"]
        } else {
            &[]
        })?;
        let mut entries = keys.0.as_object().into_iter().flatten();
        if let Some((kind, _)) = entries.find(|(_, value)| value.is_object()) {
            return Err(format!(
                "{kind} has settings of its own, which is not supported"
            ));
        }
        let required = |key| keys.number(key)?.ok_or_else(|| missing(key));
        let trained_context = (self.top.number(TRAINED)?.or(keys.number(TRAINED)?))
            .unwrap_or(if is_phi { 4096.0 } else { context as f64 });
        let kind = if keys.text("rope_type")?.is_some() {
            "rope_type"
        } else {
            "type"
        };
        let mut magnitude = 1.0;
        let scaling = match keys.text(kind)? {
            None if keys.number("factor")?.is_some() => return Err(missing("rope_type")),
            // Dynamic scaling starts only past max_position_embeddings, where this model stops.
            None | Some("default" | "dynamic") => Scaling::None,
            Some(name) if name == "longrope" || is_phi && matches!(name, "su" | "yarn") => {
                let factors = |key| {
                    let factor = |value: &Value| value.as_f64().map(|it| it as f32);
                    keys.list(key, "a list of numbers", factor)?
                        .ok_or_else(|| missing(key))
                };
                let factor = keys
                    .number("factor")?
                    .unwrap_or(context as f64 / trained_context);
                magnitude = (keys.number("attention_factor")?)
                    .unwrap_or((1.0 + factor.max(1.0).ln() / trained_context.ln()).sqrt());
                Scaling::Long {
                    short: factors("short_factor")?,
                    long: factors("long_factor")?,
                    threshold: trained_context as usize,
                }
            }
            Some("linear") => Scaling::Linear(required("factor")?),
            Some("llama3") => Scaling::Llama3 {
                factor: required("factor")?,
                trained_context,
                low_turns: required("low_freq_factor")?,
                high_turns: required("high_freq_factor")?,
            },
            Some("yarn") => {
                let factor = keys
                    .number("factor")?
                    .unwrap_or(context as f64 / trained_context);
                let weighted = |weight| Rope::yarn_magnitude(factor, weight);
                magnitude = match (
                    keys.number("attention_factor")?,
                    keys.number("mscale")?,
                    keys.number("mscale_all_dim")?,
                ) {
                    (Some(given), ..) => given,
                    (_, Some(over), Some(under)) if over * under != 0.0 => {
                        weighted(over) / weighted(under)
                    }
                    _ => weighted(1.0),
                };
                Scaling::Yarn {
                    factor,
                    trained_context,
                    low_turns: keys.number("beta_slow")?.unwrap_or(1.0),
                    high_turns: keys.number("beta_fast")?.unwrap_or(32.0),
                    round: keys.flag("truncate")?.unwrap_or(true),
                }
            }
            Some(_) => return Err(keys.unsupported(kind)),
        };
        Ok(Rope {
            scaling,
            magnitude,
            ..self.plain(keys.number("rope_theta")?.unwrap_or(theta), keys)?
        })
    }
}
