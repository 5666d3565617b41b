//! What sets each family of decoders apart, beside the settings in its `config.json`.

/// Mistral is a Llama whose config has a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Llama,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma2,
    Gemma3,
    Phi3,
    Gpt2,
}

/// The names of the modules in `transformers`. How many projections there are tells which are fused.
pub(super) struct Names {
    pub(super) model: &'static str,
    pub(super) embedding: &'static str,
    pub(super) layers: &'static str,
    pub(super) final_norm: &'static str,
    pub(super) attention: BranchNames,
    pub(super) mlp: BranchNames,
    pub(super) activation: &'static str,
}

/// One of a layer's two residual branches.
pub(super) struct BranchNames {
    pub(super) norm_before: &'static str,
    pub(super) module: &'static str,
    pub(super) inputs: &'static [&'static str],
    pub(super) output: &'static str,
    /// Dropouts are only observed: this one in the module, and the next after it.
    pub(super) inner_dropout: Option<&'static str>,
    pub(super) outer_dropout: Option<&'static str>,
    pub(super) norm_after: Option<&'static str>,
}

const LLAMA: Names = Names {
    model: "model",
    embedding: "embed_tokens",
    layers: "layers",
    final_norm: "norm",
    attention: BranchNames {
        norm_before: "input_layernorm",
        module: "self_attn",
        inputs: &["q_proj", "k_proj", "v_proj"],
        output: "o_proj",
        inner_dropout: None,
        outer_dropout: None,
        norm_after: None,
    },
    mlp: BranchNames {
        norm_before: "post_attention_layernorm",
        module: "mlp",
        inputs: &["gate_proj", "up_proj"],
        output: "down_proj",
        inner_dropout: None,
        outer_dropout: None,
        norm_after: None,
    },
    activation: "act_fn",
};

const GEMMA: Names = Names {
    attention: BranchNames {
        norm_after: Some("post_attention_layernorm"),
        ..LLAMA.attention
    },
    mlp: BranchNames {
        norm_before: "pre_feedforward_layernorm",
        norm_after: Some("post_feedforward_layernorm"),
        ..LLAMA.mlp
    },
    ..LLAMA
};

const PHI3: Names = Names {
    attention: BranchNames {
        inputs: &["qkv_proj"],
        outer_dropout: Some("resid_attn_dropout"),
        ..LLAMA.attention
    },
    mlp: BranchNames {
        inputs: &["gate_up_proj"],
        outer_dropout: Some("resid_mlp_dropout"),
        ..LLAMA.mlp
    },
    activation: "activation_fn",
    ..LLAMA
};

const GPT2: Names = Names {
    model: "transformer",
    embedding: "wte",
    layers: "h",
    final_norm: "ln_f",
    attention: BranchNames {
        norm_before: "ln_1",
        module: "attn",
        inputs: &["c_attn"],
        output: "c_proj",
        inner_dropout: Some("resid_dropout"),
        ..LLAMA.attention
    },
    mlp: BranchNames {
        norm_before: "ln_2",
        inputs: &["c_fc"],
        output: "c_proj",
        inner_dropout: Some("dropout"),
        ..LLAMA.mlp
    },
    activation: "act",
};

impl Family {
    pub(super) fn names(self) -> &'static Names {
        match self {
            Self::Llama | Self::Mixtral | Self::Qwen2 | Self::Qwen3 | Self::Qwen3Moe => &LLAMA,
            Self::Gemma2 | Self::Gemma3 => &GEMMA,
            Self::Phi3 => &PHI3,
            Self::Gpt2 => &GPT2,
        }
    }

    /// What files call an expert's gate, up and down matrices.
    pub(super) fn expert_matrices(self) -> [&'static str; 3] {
        match self {
            Self::Mixtral => ["w1", "w3", "w2"],
            _ => ["gate_proj", "up_proj", "down_proj"],
        }
    }

    /// Gemma scales its embeddings, and its norms multiply by one plus their weights.
    pub(super) fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma2 | Self::Gemma3)
    }

    /// Whether each head's queries and keys are normalized.
    pub(super) fn has_head_norms(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Gemma3)
    }
}
