//! How byte-level tokenizers cut text before merging. GGUF files hold only a name for it.

const DIGIT: &str = r"\p{N}";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct Splitting {
    /// Values of `tokenizer.ggml.pre`. We write the first.
    pub(super) names: &'static [&'static str],
    /// Applied in turn. A match and the text between two matches each become a piece.
    pub(super) patterns: &'static [&'static str],
    /// Whether a piece that is in the vocabulary is taken whole. These also begin with a token.
    pub(super) whole_words: bool,
}

pub(super) const SPLITTINGS: [Splitting; 8] = [
    Splitting {
        names: &["gpt-2", "mpt", "olmo", "phi-2"],
        patterns: &[GPT2],
        whole_words: false,
    },
    Splitting {
        names: &[
            "smollm",
            "starcoder",
            "refact",
            "command-r",
            "codeshell",
            "exaone",
            "minerva-7b",
        ],
        patterns: &[DIGIT, GPT2],
        whole_words: false,
    },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        patterns: &[LLAMA3],
        whole_words: true,
    },
    Splitting {
        names: &["dbrx", "smaug-bpe"],
        patterns: &[LLAMA3],
        whole_words: false,
    },
    Splitting {
        names: &["gpt-4o"],
        patterns: &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        whole_words: false,
    },
    Splitting {
        names: &["qwen2", "deepseek-r1-qwen", "stablelm2"],
        patterns: &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        whole_words: false,
    },
    Splitting {
        names: &["tekken", "pixtral"],
        patterns: &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        whole_words: true,
    },
    Splitting {
        names: &["default"],
        patterns: &[r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
        whole_words: false,
    },
];

/// The patterns of a `pre_tokenizer` in `tokenizer.json`, if it is made of nothing else.
pub(super) fn patterns_of(step: &serde_json::Value) -> Option<Vec<&str>> {
    Some(match step["type"].as_str()? {
        "Sequence" => {
            let steps = step["pretokenizers"].as_array()?.iter();
            steps.map(patterns_of).collect::<Option<Vec<_>>>()?.concat()
        }
        "Digits" if step["individual_digits"] == true => vec![DIGIT],
        "ByteLevel" if step["add_prefix_space"] == false => {
            Vec::from_iter((step["use_regex"] == true).then_some(GPT2))
        }
        "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
            vec![step["pattern"]["Regex"].as_str()?]
        }
        _ => return None,
    })
}
