//! The environment variables of `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

pub(super) struct Settings {
    pub(super) cache: PathBuf,
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    /// The variable that turns downloads off.
    pub(super) offline: Option<&'static str>,
    timeout: Option<String>,
}

impl Settings {
    pub(super) fn from_env() -> Self {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let user = || env::home_dir().unwrap_or_else(env::temp_dir);
        let path = |name| {
            let path = PathBuf::from(env::var_os(name).filter(|it| !it.is_empty())?);
            Some(
                path.strip_prefix("~")
                    .map_or(path.clone(), |rest| user().join(rest)),
            )
        };
        let is_on = |name| {
            text(name).is_some_and(|it| matches!(&*it.to_lowercase(), "1" | "true" | "yes" | "on"))
        };
        let home = path("HF_HOME").unwrap_or_else(|| {
            let usual = || user().join(".cache");
            path("XDG_CACHE_HOME")
                .unwrap_or_else(usual)
                .join("huggingface")
        });
        let token_files = path("HF_TOKEN_PATH")
            .into_iter()
            .chain([home.join("token")]);
        let token = (["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
            .into_iter()
            .filter_map(text))
        .chain(token_files.filter_map(|file| fs::read_to_string(file).ok()))
        .map(|token| token.trim().to_owned())
        .find(|token| !token.is_empty());
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self {
            cache: (path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")))
                .unwrap_or(home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
                .into_iter()
                .find(|name| text(name).is_some())
                .filter(|name| is_on(name)),
            timeout: text("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }

    /// How long the server may be silent.
    pub(super) fn timeout(&self) -> Result<Duration> {
        let text = self.timeout.as_deref().unwrap_or("10");
        let seconds = text.trim().parse::<u32>().ok().filter(|&it| it > 0);
        let seconds = seconds.with_context(|| {
            format!("HF_HUB_DOWNLOAD_TIMEOUT is {text}; expected a whole number of seconds")
        })?;
        Ok(Duration::from_secs(seconds.into()))
    }
}
