//! A runner for the binary, and a tiny random Llama with a tokenizer.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack::Tensor;
use tensorjack_nn::{Builder, Llama, LlamaConfig, Module};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const VOCABULARY: usize = 280;
pub const CONTEXT: usize = 96;

/// The binary on the CPU, with no network, and with nothing of the user's settings.
pub fn tensorjack(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorjack"));
    for variable in [
        "RUST_AI_FORCE_CPU",
        "RUST_AI_CUDA_DEVICE",
        "RUST_LOG",
        "TRANSFORMERS_OFFLINE",
        "HF_TOKEN",
        "HF_TOKEN_PATH",
    ] {
        command.env_remove(variable);
    }
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-cache");
    command
        .args(args)
        .env("TENSORJACK_BACKEND", "cpu")
        .env("HF_HUB_OFFLINE", "1");
    command
        .env("HF_HUB_CACHE", home.join("hub"))
        .env("HF_HOME", home);
    command
}

/// Ways to run a command and judge how it ended.
pub trait Run {
    /// Its stdout, after it succeeded.
    fn text(&mut self) -> String;

    /// What it prints with `--json`.
    fn json(&mut self) -> Value;

    /// Asserts exit status 2, with one line on stderr that has `words`.
    fn assert_refused(&mut self, words: &str);
}

impl Run for Command {
    #[track_caller]
    fn text(&mut self) -> String {
        let output = self.output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").text()).unwrap()
    }

    #[track_caller]
    fn assert_refused(&mut self, words: &str) {
        let output = self.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), message.lines().count()),
            (Some(2), 1),
            "{message}"
        );
        assert!(message.contains(words), "expected {words:?} in: {message}");
    }
}

pub fn ids(json: &Value) -> Vec<u32> {
    serde_json::from_value(json.clone()).unwrap()
}

/// A model's folder, whose path has a space and an accent. Ids 0 and 1 are `<s>` and `</s>`.
pub struct TinyModel {
    folder: TempDir,
    pub llama: Llama,
}

impl TinyModel {
    /// With a byte-level tokenizer that adds no token to a text.
    pub fn new() -> Self {
        let mut alphabet: Vec<_> = ByteLevel::alphabet()
            .into_iter()
            .map(String::from)
            .collect();
        alphabet.sort();
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
        let steps = json!([{"type": "Digits", "individual_digits": true}, bytes]);
        let json = json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": bytes});
        Self::with_tokenizer(
            json,
            alphabet,
            &["t h", "th e", "Ġ the", "1 2", "Ġ Ġ", "Ã ©"],
        )
    }

    /// With a SentencePiece tokenizer that begins each text with `<s>`.
    pub fn sentencepiece() -> Self {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let alphabet = bytes.chain("▁thea".chars().map(String::from)).collect();
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
        let framed = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let json = json!({
            "model": {"byte_fallback": true},
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
            "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
            "post_processor": {
                "type": "TemplateProcessing", "single": framed, "pair": framed,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
        });
        Self::with_tokenizer(
            json,
            alphabet,
            &["h e", "▁ t", "t h", "▁t he", "e a", "▁ a"],
        )
    }

    fn with_tokenizer(mut tokenizer: Value, alphabet: Vec<String>, merges: &[&str]) -> Self {
        let special = ["<s>", "</s>"];
        let merged = merges.iter().map(|merge| merge.replace(' ', ""));
        let tokens = special
            .map(String::from)
            .into_iter()
            .chain(alphabet)
            .chain(merged);
        tokenizer["model"]["type"] = "BPE".into();
        tokenizer["model"]["vocab"] = tokens.zip(0..).collect();
        tokenizer["model"]["merges"] = merges.into();
        let added = |(id, content)| {
            json!({"id": id, "content": content, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        };
        tokenizer["added_tokens"] = special.iter().enumerate().map(added).collect();
        let template = "{{ bos_token }}{% for message in messages %}\n  {% if message.role == 'user' %}\n\
            {{ message.content.strip() }}{{ eos_token }}{% endif %}{% endfor %}\n\
            {% if add_generation_prompt %}>{% endif %}";
        let settings = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
        let config = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
            "max_position_embeddings": CONTEXT, "eos_token_id": null,
        });

        let builder = Builder::seeded(1, &tensorjack_cpu_core::device().unwrap());
        let llama = Llama::new(
            LlamaConfig::from_json(&config.to_string()).unwrap(),
            &builder,
        )
        .unwrap();
        let model = Self {
            folder: TempDir::with_prefix("modèle 1").unwrap(),
            llama,
        };
        model.llama.save(&model.file("model.safetensors")).unwrap();
        for (name, json) in [
            ("config", config),
            ("tokenizer", tokenizer),
            ("tokenizer_config", settings),
        ] {
            fs::write(model.file(&format!("{name}.json")), format!("{json:#}")).unwrap();
        }
        model
    }

    /// Puts one of `tensorjack-nn`'s models in the folder. Its tokens are its ids as words.
    pub fn become_family(&self, folder: &Path) {
        for file in ["config.json", "model.safetensors"] {
            fs::copy(folder.join(file), self.file(file)).unwrap();
        }
        let vocab: Value = (0..40).map(|id| (id.to_string(), id)).collect();
        let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "0"});
        let tokenizer = json!({"model": words, "pre_tokenizer": {"type": "Whitespace"}});
        fs::write(self.file("tokenizer.json"), tokenizer.to_string()).unwrap();
        fs::remove_file(self.file("tokenizer_config.json")).unwrap();
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Sets a key in one of the folder's JSON files, which need not exist.
    pub fn set(&self, file: &str, key: &str, value: Value) {
        let mut json: Value = read_json(self.file(file)).unwrap_or_default();
        json[key] = value;
        fs::write(self.file(file), json.to_string()).unwrap();
    }

    /// The binary with `args`, on this model.
    pub fn command(&self, args: &[&str]) -> Command {
        on_model(self.path(), args)
    }

    pub fn tokenizer(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.file("tokenizer.json")).unwrap()
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer()
            .encode(text, false)
            .unwrap()
            .get_ids()
            .into()
    }

    /// The logits after each of `ids`, computed with no cache.
    pub fn logits(&self, ids: &[u32]) -> Vec<Vec<f32>> {
        let ids = Tensor::from_vec(ids.to_vec(), [1, ids.len()], self.llama.device()).unwrap();
        let logits = self.llama.forward(&ids).unwrap().to_vec().unwrap();
        logits.chunks(VOCABULARY).map(Into::into).collect()
    }
}

pub fn on_model(model: &Path, args: &[&str]) -> Command {
    let mut command = tensorjack(args);
    command.arg("--model").arg(model);
    command
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: impl AsRef<Path>) -> std::io::Result<T> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
