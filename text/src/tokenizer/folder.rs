//! A tokenizer in a model's folder, put together as `transformers` does it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tensorjack_files::{read_json, read_text};

use super::{SPACE, Tokenizer};

/// The special tokens that a class has where its config names none.
const DEFAULT_TOKENS: [(&str, &[(&str, &str)]); 4] = [
    (
        "Llama",
        &[
            ("unk_token", "<unk>"),
            ("bos_token", "<s>"),
            ("eos_token", "</s>"),
        ],
    ),
    (
        "GPT2",
        &[
            ("unk_token", END_OF_TEXT),
            ("bos_token", END_OF_TEXT),
            ("eos_token", END_OF_TEXT),
        ],
    ),
    (
        "Qwen2",
        &[
            ("unk_token", END_OF_TEXT),
            ("pad_token", END_OF_TEXT),
            ("eos_token", END_OF_TEXT),
        ],
    ),
    (
        "Gemma",
        &[
            ("unk_token", "<unk>"),
            ("pad_token", "<pad>"),
            ("bos_token", "<bos>"),
            ("eos_token", "<eos>"),
        ],
    ),
];
const END_OF_TEXT: &str = "<|endoftext|>";

impl Tokenizer {
    /// Reads `tokenizer.json`, and what the folder's other files say of special tokens and chats.
    pub fn from_folder(folder: impl AsRef<Path>) -> crate::Result<Self> {
        let folder = Folder(folder.as_ref());
        let (path, config) = (folder.0.join("tokenizer.json"), folder.json("config.json")?);
        let (mut json, settings): (Value, _) = (read_json(&path)?, folder.settings()?);
        let class = class(&settings, &config, &json);
        let named = named_tokens(&settings, class, &json);
        if json.is_object() {
            follow_class(&mut json, class, &settings);
            add_tokens(&mut json, &settings, &named);
        }
        let mut inner = super::parse(&json)
            .with_context(|| format!("{} is not a valid tokenizer", path.display()))?;
        inner.set_encode_special_tokens(settings["split_special_tokens"] == true);

        let id_of = |key| inner.token_to_id(named.get(key)?);
        let (mut begin_token, mut end_tokens) =
            (id_of("bos_token"), Vec::from_iter(id_of("eos_token")));
        let generation = folder.json("generation_config.json")?;
        for (file, json) in [
            ("generation_config.json", generation),
            ("config.json", config),
        ] {
            let ids = |key| {
                token_ids(&json, key).with_context(|| folder.0.join(file).display().to_string())
            };
            begin_token = begin_token.or(ids("bos_token_id")?.first().copied());
            end_tokens.extend(ids("eos_token_id")?);
        }
        Ok(Self {
            begin_token,
            end_tokens,
            named_tokens: named,
            chat_template: folder.template(&settings, "default", "chat_template.jinja")?,
            tool_template: folder.template(
                &settings,
                "tool_use",
                "additional_chat_templates/tool_use.jinja",
            )?,
            ..Self::new(inner)
        })
    }
}

#[derive(Clone, Copy)]
struct Folder<'a>(&'a Path);

impl Folder<'_> {
    /// Unlike `exists`, true of a broken link, so that a cache that lost a file is an error.
    fn lists(self, file: &str) -> bool {
        self.0.join(file).symlink_metadata().is_ok()
    }

    /// The object in a file that need not be there.
    fn json(self, file: &str) -> Result<Value> {
        match self
            .lists(file)
            .then(|| read_json(self.0.join(file)))
            .transpose()?
        {
            Some(object @ Value::Object(_)) => Ok(object),
            None | Some(Value::Null) => Ok(json!({})),
            Some(_) => bail!("{}: expected a JSON object", self.0.join(file).display()),
        }
    }

    /// `tokenizer_config.json`, with what older releases kept in two more files.
    fn settings(self) -> Result<Value> {
        let mut settings = self.json("tokenizer_config.json")?;
        if settings.get("added_tokens_decoder").is_none() {
            for (key, value) in entries(&self.json("special_tokens_map.json")?) {
                settings[key] = value.clone();
            }
            settings["added_tokens_encoder"] = self.json("added_tokens.json")?;
        }
        Ok(settings)
    }

    /// A template, from wherever a release of `transformers` has put it.
    fn template(self, settings: &Value, name: &str, file: &str) -> Result<Option<String>> {
        if self.lists(file) {
            return Ok(Some(read_text(self.0.join(file))?));
        }
        // That file is a processor's, so it counts only where the tokenizer has no template.
        let processors = self.json("chat_template.json")?;
        let mut holders = [settings, &processors]
            .into_iter()
            .map(|it| &it["chat_template"]);
        let template = holders.find(|it| !it.is_null()).and_then(|all| match all {
            Value::Array(named) => Some(&named.iter().find(|it| it["name"] == name)?["template"]),
            Value::Object(named) => named.get(name),
            single => (name == "default").then_some(single),
        });
        Ok(template.and_then(Value::as_str).map(Into::into))
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// A token's text, whether it is given bare or with its settings.
fn content(token: &Value) -> Option<&str> {
    token
        .as_str()
        .or(token["content"].as_str())
        .filter(|it| !it.is_empty())
}

/// The class that `AutoTokenizer` picks, without `Tokenizer`. Empty if it takes the file as it is.
fn class<'a>(settings: &'a Value, config: &Value, json: &Value) -> &'a str {
    let given = settings["tokenizer_class"].as_str();
    let given = given.map(|it| it.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
    match (config["model_type"].as_str().unwrap_or_default(), given) {
        ("mistral" | "ministral" | "mixtral" | "phi3", _) => "",
        (_, Some("Llama")) if json["model"]["byte_fallback"] != true => "",
        (_, Some(class)) => class,
        ("gpt2", None) => "GPT2",
        ("qwen2" | "qwen3" | "qwen3_moe", None) => "Qwen2",
        ("gemma2" | "gemma3" | "gemma3_text", None) => "Gemma",
        _ => "",
    }
}

/// The special tokens that have names, such as `pad_token`.
fn named_tokens(settings: &Value, class: &str, json: &Value) -> BTreeMap<String, String> {
    let added = json["added_tokens"]
        .as_array()
        .map_or(&[][..], Vec::as_slice);
    let is_known = |text: &str| {
        json["model"]["vocab"].get(text).is_some() || added.iter().any(|it| it["content"] == text)
    };
    let defaults = DEFAULT_TOKENS
        .iter()
        .filter(|it| it.0 == class)
        .flat_map(|it| it.1);
    let defaults = defaults.filter(|&&(key, text)| settings.get(key).is_none() && is_known(text));
    let given = entries(settings).filter(|(key, _)| key.ends_with("_token"));
    let extra = ["extra_special_tokens", "model_specific_special_tokens"].map(|key| &settings[key]);
    let given = given.chain(extra.into_iter().flat_map(entries));
    (given.filter_map(|(key, token)| Some((key.as_str(), content(token)?))))
        .chain(defaults.copied())
        .map(|(key, text)| (key.into(), text.into()))
        .collect()
}

/// Some classes mark spaces by the config, whatever `tokenizer.json` says.
fn follow_class(json: &mut Value, class: &str, settings: &Value) {
    let prefix = settings["add_prefix_space"].as_bool();
    match class {
        "Llama" => {
            let scheme = match (prefix, settings["legacy"].as_bool()) {
                (Some(false), _) => "never",
                (_, Some(true)) => "always",
                _ => "first",
            };
            json["normalizer"] = Value::Null;
            json["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
            json["decoder"] = super::sentencepiece_decoder(scheme != "never");
        }
        "GPT2" if json["pre_tokenizer"]["type"] == "ByteLevel" => {
            json["pre_tokenizer"]["add_prefix_space"] = prefix.unwrap_or(false).into();
        }
        _ => {}
    }
}

/// Adds the tokens that only the settings have, and takes their word on the others.
fn add_tokens(json: &mut Value, settings: &Value, named: &BTreeMap<String, String>) {
    let Some(mut tokens) = json["added_tokens"]
        .as_array()
        .cloned()
        .or(json["added_tokens"].is_null().then(Vec::new))
    else {
        return;
    };
    let places = tokens
        .iter()
        .zip(0..)
        .filter_map(|(it, place)| Some((content(it)?.to_owned(), place)));
    let mut places: BTreeMap<String, usize> = places.collect();
    let mut add = |token: &Value, id: u64, is_special: bool, overrules: bool| {
        let Some(text) = content(token) else { return };
        let flag = |key: &str, default| token[key].as_bool().unwrap_or(default);
        let special = is_special || flag("special", false);
        let mut whole = json!({
            "id": id, "content": text, "special": special, "normalized": flag("normalized", !special),
            "single_word": flag("single_word", false), "lstrip": flag("lstrip", false), "rstrip": flag("rstrip", false),
        });
        match places.get(text) {
            Some(&place) if overrules => {
                whole["id"] = tokens[place]["id"].clone();
                tokens[place] = whole;
            }
            Some(_) => {}
            None => {
                places.insert(text.into(), tokens.len());
                tokens.push(whole);
            }
        }
    };
    let is_named = |token: &Value| named.values().any(|it| Some(&**it) == content(token));
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|key| settings[key].as_array());
    let listed = || lists.into_iter().flatten().flatten();
    for (id, token) in entries(&settings["added_tokens_decoder"]) {
        add(token, id.parse().unwrap_or(LAST), is_named(token), true);
    }
    for (text, id) in entries(&settings["added_tokens_encoder"]) {
        let token = json!(text);
        let is_special = is_named(&token) || listed().any(|it| content(it) == Some(text));
        add(&token, id.as_u64().unwrap_or(LAST), is_special, false);
    }
    // The library numbers new tokens in the order that it meets them.
    const LAST: u64 = u32::MAX as u64;
    const ORDER: [&str; 7] = [
        "bos_token",
        "eos_token",
        "unk_token",
        "sep_token",
        "pad_token",
        "cls_token",
        "mask_token",
    ];
    let mut names: Vec<_> = named.iter().collect();
    names.sort_by_key(|(key, _)| ORDER.iter().position(|it| it == key).unwrap_or(ORDER.len()));
    for (key, text) in names {
        let token = Some(&settings[key]).filter(|it| it.is_object());
        add(token.unwrap_or(&json!(text)), LAST, true, false);
    }
    listed().for_each(|token| add(token, LAST, true, false));
    tokens.sort_by_key(|token| token["id"].as_u64());
    json["added_tokens"] = tokens.into();
}

/// A key that may be missing, null, a number or a list. A negative number also means none.
fn token_ids(json: &Value, key: &str) -> Result<Vec<u32>> {
    let value = &json[key];
    let values = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    let mut ids = Vec::new();
    for id in values.iter().filter(|id| !id.is_null()) {
        match id.as_i64() {
            Some(id) => ids.extend(u32::try_from(id)),
            None => bail!("{key} is {value}; expected a token id or a list of them"),
        }
    }
    Ok(ids)
}
