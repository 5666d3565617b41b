//! The layers that can take an adapter.

use crate::layers::AdapterSlot;
use crate::{Linear, Module, Parameter};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Linear,
    Embedding,
    /// An output layer that multiplies by an embedding's table.
    TiedHead,
}

impl Kind {
    /// PEFT's names for the adapter's two matrices.
    pub(super) fn matrices(self) -> [&'static str; 2] {
        match self {
            Self::Embedding => ["lora_embedding_A", "lora_embedding_B"],
            Self::Linear | Self::TiedHead => ["lora_A.weight", "lora_B.weight"],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) path: &'a str,
    pub(super) kind: Kind,
    pub(super) weight: &'a Parameter,
}

impl<'a> Target<'a> {
    pub(super) fn all(model: &'a impl Module) -> Vec<Self> {
        let layers = model.find::<Linear>().into_iter().map(|layer| Self {
            path: layer.path(),
            kind: Kind::Linear,
            weight: layer.weight(),
        });
        let parameters = model.parameters();
        let slots = model.find::<AdapterSlot>().into_iter().filter_map(|slot| {
            let is_table =
                |it: &&&Parameter| it.name().strip_suffix(".weight") == Some(slot.table());
            let is_own = slot.path() == slot.table();
            Some(Self {
                path: slot.path(),
                kind: if is_own {
                    Kind::Embedding
                } else {
                    Kind::TiedHead
                },
                weight: parameters.iter().find(is_table)?,
            })
        });
        layers.chain(slots).collect()
    }
}
