//! What an application asks of device selection.

use alloc::format;
use alloc::string::String;

use crate::{CoreError, Result, ValidatableConfig};

/// Which device [`get_device`](crate::get_device) should open. A later setting overrides an earlier one.
///
/// ```
/// # use tensorjack::DeviceConfig;
/// let config = DeviceConfig::from_env().with_crate_name("my-crate");
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct DeviceConfig {
    backend: Option<String>,
    force_cpu: bool,
    cuda_device: Option<usize>,
    crate_name: Option<String>,
    /// What was wrong in the environment, kept for `validate`.
    malformed: Option<String>,
}

impl DeviceConfig {
    /// Asks for the best device, whatever the environment says.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the environment. An empty variable counts as unset, and a malformed one is an error
    /// from [`get_device`](crate::get_device).
    ///
    /// | Variable | Value |
    /// |---|---|
    /// | `TENSORJACK_BACKEND` | As for [`with_backend`](Self::with_backend) |
    /// | `RUST_AI_FORCE_CPU` | `1`, `true`, `yes` or `on`; `0`, `false`, `no` or `off` |
    /// | `RUST_AI_CUDA_DEVICE` | As for [`with_cuda_device`](Self::with_cuda_device) |
    #[cfg(feature = "std")]
    pub fn from_env() -> Self {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into())
        })
    }

    #[cfg(any(feature = "std", test))]
    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let mut config = Self::new();
        let mut read =
            |name: &str, expected: &str, apply: &dyn Fn(&mut Self, &str) -> Option<()>| {
                let value = lookup(name).unwrap_or_default();
                if !value.trim().is_empty()
                    && apply(&mut config, &value.trim().to_lowercase()).is_none()
                {
                    config.malformed = Some(format!("{name} is `{value}`; expected {expected}"));
                }
            };
        read(
            "TENSORJACK_BACKEND",
            "auto, NAME or NAME:INDEX",
            &|config, value| {
                parse_backend(value)?;
                *config = config.clone().with_backend(value);
                Some(())
            },
        );
        read(
            "RUST_AI_FORCE_CPU",
            "1, true, 0 or false",
            &|config, value| {
                config.force_cpu = matches!(value, "1" | "true" | "yes" | "on");
                (config.force_cpu || matches!(value, "0" | "false" | "no" | "off")).then_some(())
            },
        );
        read(
            "RUST_AI_CUDA_DEVICE",
            "a device's index, from 0",
            &|config, value| {
                config.cuda_device = Some(value.parse().ok()?);
                Some(())
            },
        );
        config
    }

    /// Asks for a backend by name, as `"wgpu"`, or for one of its devices, as `"cuda:1"`.
    /// `"auto"` asks for none in particular.
    pub fn with_backend(self, backend: impl AsRef<str>) -> Self {
        let backend = Some(backend.as_ref().trim().to_lowercase()).filter(|name| name != "auto");
        Self {
            force_cpu: self.force_cpu && backend.is_none(),
            backend,
            ..self
        }
    }

    /// Asks for the CPU. That is a choice, so it does not warn.
    pub fn with_force_cpu(self, force_cpu: bool) -> Self {
        Self {
            backend: self.backend.filter(|_| !force_cpu),
            force_cpu,
            ..self
        }
    }

    /// Which GPU to open if CUDA is selected.
    pub fn with_cuda_device(self, index: usize) -> Self {
        Self {
            cuda_device: Some(index),
            ..self
        }
    }

    /// The name that warnings are given under.
    pub fn with_crate_name(self, name: impl Into<String>) -> Self {
        Self {
            crate_name: Some(name.into()),
            ..self
        }
    }

    pub(super) fn crate_name(&self) -> &str {
        self.crate_name.as_deref().unwrap_or("tensorjack")
    }

    /// The backend asked for by name, if any.
    pub(super) fn backend_name(&self) -> Option<&str> {
        self.parsed()
            .map(|(name, _)| name)
            .or(self.force_cpu.then_some("cpu"))
    }

    /// The device asked for, should the backend `name` be selected.
    pub(super) fn index_for(&self, name: &str) -> Option<usize> {
        self.parsed()
            .and_then(|(_, index)| index)
            .or(self.cuda_device.filter(|_| name == "cuda"))
    }

    fn parsed(&self) -> Option<(&str, Option<usize>)> {
        parse_backend(self.backend.as_deref()?)
    }
}

fn parse_backend(text: &str) -> Option<(&str, Option<usize>)> {
    let (name, index) = match text.split_once(':') {
        Some((name, index)) => (name, Some(index.parse().ok()?)),
        None => (text, None),
    };
    (!name.is_empty()).then_some((name, index))
}

impl ValidatableConfig for DeviceConfig {
    fn validate(&self) -> Result<()> {
        let problem = match (&self.malformed, &self.backend, self.parsed()) {
            (Some(problem), ..) => problem.clone(),
            (_, Some(text), None) => {
                format!("the backend is `{text}`; expected auto, NAME or NAME:INDEX")
            }
            (_, _, Some((name, _))) if self.force_cpu && name != "cpu" => {
                format!("RUST_AI_FORCE_CPU is set, and TENSORJACK_BACKEND asks for {name}")
            }
            _ => return Ok(()),
        };
        Err(CoreError::invalid_config(problem))
    }
}
