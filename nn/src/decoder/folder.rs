//! A decoder in a folder, in the forms that `transformers` has saved it.

use std::path::Path;

use tensorjack::Result;

use super::config::DecoderConfig;
use super::config_json;
use crate::Checkpoint;
use crate::warning::warning;

const HEAD: &str = "lm_head.weight";

pub(super) fn open(folder: &Path) -> Result<(DecoderConfig, Checkpoint)> {
    let mut config = config_json::read(&folder.join("config.json"))?;
    let mut checkpoint = Checkpoint::open(folder)?;
    split_fused_experts(&mut checkpoint, &config);
    let names = config.family.names();
    let has = |name: &str| checkpoint.shape(name).is_some();
    let own = format!("{}.", names.model);
    // A model saved without its head has no prefix, and one with a vision tower a longer one.
    let prefix = [&*own, "", "language_model.model.", "model.language_model."]
        .into_iter()
        .find(|prefix| has(&format!("{prefix}{}.weight", names.final_norm)))
        .map_or(own.clone(), String::from);
    let embedding = format!("{prefix}{}.weight", names.embedding);
    let head = ["language_model.lm_head.weight", HEAD]
        .into_iter()
        .find(|it| has(it));
    // Of two tied tensors a file keeps one, and tools differ on which.
    let is_head_alone = head.is_some() && !has(&embedding);
    let tied = match (config.tied, head) {
        // As in transformers, the file overrules a config that would drop its head.
        (Some(true), Some(head)) if !is_head_alone => checkpoint.are_equal(head, &embedding)?,
        (Some(tied), _) => tied,
        (None, head) => head.is_none(),
    };
    if config.tied == Some(true) && !tied {
        warning!(
            "tie_word_embeddings is set, but {} has an lm_head of its own, which is used",
            checkpoint.path().display()
        );
    }
    config.tied = Some(tied);
    let head = head.unwrap_or(HEAD);
    let has_old_mixtures = checkpoint
        .names()
        .any(|it| it.contains(".block_sparse_moe."));
    let checkpoint = checkpoint.with_naming(move |name| {
        let name = match name.strip_prefix(&own) {
            Some(rest) => format!("{prefix}{rest}"),
            None if name == HEAD => head.into(),
            None => name.into(),
        };
        match name {
            _ if tied && is_head_alone && name == embedding => head.into(),
            _ if has_old_mixtures => name.replace(".mlp.", ".block_sparse_moe."),
            _ => name,
        }
    });
    Ok((config, checkpoint))
}

/// Whether a tensor that the model has not read is nothing to warn of.
pub(super) fn is_needless(name: &str) -> bool {
    let buffers = [
        "rotary_emb.inv_freq",
        ".attn.bias",
        ".attn.masked_bias",
        HEAD,
    ];
    let vision = ["vision_tower.", "multi_modal_projector."];
    buffers.iter().any(|it| name.ends_with(it)) || vision.iter().any(|it| name.contains(it))
}

/// Gives each expert its own tensors, as most files do.
fn split_fused_experts(checkpoint: &mut Checkpoint, config: &DecoderConfig) {
    let Some(experts) = &config.experts else {
        return;
    };
    let (count, inner, width) = (experts.count, experts.width, config.hidden_size);
    let [gate, up, down] = config.family.expert_matrices();
    let (tensors, mut parts) = (checkpoint.tensors_mut(), Vec::new());
    tensors.retain(|name, stored| {
        let (module, matrices) = match name.rsplit_once('.') {
            Some((module, "gate_up_proj")) if stored.shape() == [count, 2 * inner, width] => {
                (module, vec![(gate, 0..inner), (up, inner..2 * inner)])
            }
            Some((module, "down_proj")) if stored.shape() == [count, width, inner] => {
                (module, vec![(down, 0..width)])
            }
            _ => return true,
        };
        for (matrix, rows) in matrices {
            parts.extend((0..count).filter_map(|expert| {
                let part = stored.matrix(expert, rows.clone())?;
                Some((format!("{module}.{expert}.{matrix}.weight"), part))
            }));
        }
        false
    });
    tensors.extend(parts);
}
