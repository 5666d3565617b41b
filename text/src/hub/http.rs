//! Requests to the Hub.

use std::io::Read;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::Settings;

const ATTEMPTS: u32 = 4;
const REDIRECTS: u32 = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;

/// What the Hub says of a file.
pub(super) struct Metadata {
    pub(super) commit: String,
    /// For a large file, the SHA-256 of its contents.
    pub(super) etag: String,
    pub(super) len: Option<u64>,
}

/// A failure that another attempt would only repeat.
#[derive(Debug)]
struct Refused(u16);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if matches!(self.0, 401 | 403) {
            f.write_str("check its name, or set HF_TOKEN if it is private or gated: ")?;
        }
        write!(f, "the server answered {}", self.0)
    }
}

impl std::error::Error for Refused {}

/// No answer from this endpoint.
#[derive(Debug)]
pub(super) struct Unreachable(String);

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer from {}", self.0)
    }
}

pub(super) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings) -> Result<Self> {
        let timeout = Some(settings.timeout()?);
        // Named here, so that the process's default provider stays the application's choice.
        #[allow(
            deprecated,
            reason = "the other provider's C library takes minutes to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tensorjack/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Ok(Self {
            agent: config.build().new_agent(),
            settings,
        })
    }

    /// `None` if there is no such file. Like the others, `path` follows the endpoint, and is escaped.
    pub(super) fn metadata(&self, path: &str) -> Result<Option<Metadata>> {
        let mut url = self.url(path);
        for _ in 0..REDIRECTS {
            let response = retry(|| self.send(Method::HEAD, &url, 0))?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            let status = response.status();
            match header("location").filter(|_| status.is_redirection()) {
                // A model that was renamed, or a small file. Only another host's answer lacks the headers.
                Some(moved) if moved.starts_with('/') && !moved.starts_with("//") => {
                    let origin: Vec<_> = url.splitn(4, '/').take(3).collect();
                    url = origin.join("/") + moved;
                    continue;
                }
                _ => {}
            }
            // Both become names in the cache, so they must not lead out of it.
            let name = |value: Option<&str>, what| {
                let value = value
                    .unwrap_or_default()
                    .trim_start_matches("W/")
                    .trim_matches('"');
                let is_plain = value.starts_with(|it: char| it.is_ascii_alphanumeric())
                    && !value.contains(['/', '\\', ':']);
                is_plain.then(|| value.to_owned()).with_context(|| {
                    format!("the server's answer has no usable {what}; is it a Hugging Face Hub?")
                })
            };
            if status == 404 {
                return match header("x-error-code") {
                    Some("RevisionNotFound") => bail!("the model has no such revision"),
                    _ => Ok(None),
                };
            }
            let own_len = header("content-length").filter(|_| status.is_success());
            return Ok(Some(Metadata {
                commit: name(header("x-repo-commit"), "X-Repo-Commit")?,
                etag: name(header("x-linked-etag").or(header("etag")), "ETag")?,
                len: header("x-linked-size")
                    .or(own_len)
                    .and_then(|it| it.parse().ok()),
            }));
        }
        bail!("the server redirects without end")
    }

    pub(super) fn json(&self, path: &str) -> Result<Value> {
        retry(|| {
            Ok(serde_json::from_reader(
                self.get(path, 0)?.1.take(MAX_LISTING_BYTES),
            )?)
        })
    }

    /// Asks for the bytes from `start` on. Gives where the answer does start, which may be 0.
    pub(super) fn get(&self, path: &str, start: u64) -> Result<(u64, impl Read + use<>)> {
        let response = self.send(Method::GET, &self.url(path), start)?;
        let range = response.headers().get("content-range");
        let is_asked = |range: &[u8]| range.starts_with(format!("bytes {start}-").as_bytes());
        let start = match response.status().as_u16() {
            200 => 0,
            206 if range.is_some_and(|it| is_asked(it.as_bytes())) => start,
            other => bail!(Refused(other)),
        };
        Ok((
            start,
            std::io::BufReader::new(response.into_body().into_reader()),
        ))
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.settings.endpoint)
    }

    fn send(&self, method: Method, url: &str, start: u64) -> Result<Response<Body>> {
        let redirects = if method == Method::HEAD { 0 } else { REDIRECTS };
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request
            .body(())
            .context("HF_ENDPOINT or HF_TOKEN is malformed")?;
        let request = self
            .agent
            .configure_request(request)
            .max_redirects(redirects);
        let response = (self.agent.run(request.build()))
            .with_context(|| Unreachable(self.settings.endpoint.clone()))?;
        match response.status().as_u16() {
            status @ (408 | 429 | 500..) => Err(anyhow!("the server answered {status}")),
            status @ 400.. if status != 404 => bail!(Refused(status)),
            _ => Ok(response),
        }
    }
}

pub(super) fn escape(path: &str) -> String {
    percent_encoding::utf8_percent_encode(path, ESCAPED).to_string()
}

const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');

/// Tries again after a failure that may pass, waiting longer each time.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(error) if !error.is::<Refused>() => {
                tracing::debug!("trying again after: {error:#}");
                thread::sleep(Duration::from_millis(250 << failures));
            }
            result => return result,
        }
    }
    attempt()
}
