//! The backends that a program has, and the devices that it has opened.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::DerefMut;

#[cfg(not(feature = "std"))]
use spin::Mutex;
#[cfg(feature = "std")]
use std::sync::Mutex;

use super::DeviceConfig;
use crate::__private::Linked;
use crate::backend::{DeviceInfo, DeviceKind, Provider};
use crate::{CoreError, Device, Result, ValidatableConfig};

const HOW_TO_LINK: &str = if cfg!(target_family = "wasm") {
    "in WebAssembly, register one by hand, as in `tensorjack::register(tensorjack_cpu::provider())`"
} else {
    "depend on a backend crate and name it, as in `use tensorjack_cpu as _;`, \
    because the linker drops a crate that no code names"
};

/// A registered backend, and what probing it found.
#[derive(Debug, Clone)]
pub struct BackendStatus {
    name: String,
    devices: Result<Vec<DeviceInfo>, String>,
}

impl BackendStatus {
    /// The name that selects it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its devices, best first, or the reason that it has none.
    pub fn devices(&self) -> Result<&[DeviceInfo], &str> {
        self.devices.as_deref().map_err(String::as_str)
    }
}

pub(super) struct Registry {
    includes_linked: bool,
    entries: Mutex<Option<Vec<Arc<Entry>>>>,
}

/// Each has a lock of its own, so that a backend that wraps another can open it.
struct Entry {
    provider: &'static dyn Provider,
    opened: Mutex<BTreeMap<usize, Device>>,
}

fn lock<T>(mutex: &Mutex<T>) -> impl DerefMut<Target = T> {
    #[cfg(feature = "std")]
    return mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner);
    #[cfg(not(feature = "std"))]
    return mutex.lock();
}

/// An error's message, without the words that every failed probe shares.
fn reason(error: CoreError) -> String {
    match error {
        CoreError::DeviceNotAvailable { message, .. } => message,
        other => other.to_string(),
    }
}

impl Registry {
    pub(super) const fn new(includes_linked: bool) -> Self {
        Self {
            includes_linked,
            entries: Mutex::new(None),
        }
    }

    fn with_entries<T>(&self, work: impl FnOnce(&mut Vec<Arc<Entry>>) -> T) -> T {
        let linked = inventory::iter::<Linked>
            .into_iter()
            .filter(|_| self.includes_linked);
        work(
            lock(&self.entries)
                .get_or_insert_with(|| linked.map(|linked| Entry::new(linked.0)).collect()),
        )
    }

    /// Best first. Names break ties, since the linker's order is arbitrary.
    fn ranked(&self) -> Vec<Arc<Entry>> {
        let mut entries = self.with_entries(|entries| entries.clone());
        entries.sort_by_key(|entry| (core::cmp::Reverse(entry.provider.priority()), entry.name()));
        entries
    }

    /// The backends that `config` lets be chosen.
    pub(super) fn candidates(&self, config: &DeviceConfig) -> Vec<&'static dyn Provider> {
        let providers = self.ranked().into_iter().map(|entry| entry.provider);
        let is_allowed =
            |it: &&dyn Provider| config.backend_name().is_none_or(|name| name == it.name());
        providers.filter(is_allowed).collect()
    }

    pub(super) fn add(&self, provider: &'static dyn Provider) -> Result<()> {
        self.with_entries(|entries| {
            if entries.iter().any(|entry| entry.name() == provider.name()) {
                return Err(CoreError::invalid_config(format!(
                    "a backend named {} is registered already",
                    provider.name()
                )));
            }
            entries.push(Entry::new(provider));
            Ok(())
        })
    }

    pub(super) fn statuses(&self) -> Vec<BackendStatus> {
        let status = |entry: &Arc<Entry>| BackendStatus {
            name: entry.name().into(),
            devices: entry.devices().map_err(reason),
        };
        self.ranked().iter().map(status).collect()
    }

    /// The device, and, unless it was asked for, why no better one was taken.
    pub(super) fn select(&self, config: &DeviceConfig) -> Result<(Device, Option<String>)> {
        config.validate()?;
        let entries = self.ranked();
        if entries.is_empty() {
            return Err(CoreError::device_not_available(format!(
                "no backend is linked: {HOW_TO_LINK}"
            )));
        }
        match config.backend_name() {
            Some(name) => Ok((by_name(&entries, name, config.index_for(name))?, None)),
            None => best(&entries, config).map(|(device, reasons)| (device, Some(reasons))),
        }
    }
}

fn by_name(entries: &[Arc<Entry>], name: &str, index: Option<usize>) -> Result<Device> {
    let Some(entry) = entries.iter().find(|entry| entry.name() == name) else {
        let known = entries
            .iter()
            .map(|entry| entry.name())
            .collect::<Vec<_>>()
            .join(", ");
        return Err(CoreError::device_not_available(format!(
            "unknown backend `{name}`; this program links {known}"
        )));
    };
    entry.open(index.unwrap_or(0)).map_err(|mut error| {
        if let CoreError::DeviceNotAvailable { message, .. } = &mut error {
            *message = format!("{name}: {message}");
        }
        error
    })
}

fn best(entries: &[Arc<Entry>], config: &DeviceConfig) -> Result<(Device, String)> {
    let mut reasons = Vec::new();
    for entry in entries {
        let name = entry.name();
        let opened = match (entry.devices(), config.index_for(name)) {
            // The backend works, so a wrong index is the caller's mistake and no reason to fall back.
            (Ok(_), Some(index)) => Ok(by_name(entries, name, Some(index))?),
            (Ok(devices), None) => match devices
                .iter()
                .position(|info| info.kind() != DeviceKind::SoftwareGpu)
            {
                Some(index) => entry.open(index).map_err(reason),
                None => Err(format!(
                    "{} is a software adapter, used only when asked for by name",
                    devices[0].description()
                )),
            },
            (Err(error), _) => Err(reason(error)),
        };
        match opened {
            Ok(device) if reasons.is_empty() => {
                return Ok((device, "no GPU backend is linked".into()));
            }
            Ok(device) => return Ok((device, reasons.join("; "))),
            Err(reason) => {
                tracing::debug!(backend = name, reason, "passed over a backend");
                reasons.push(format!("{name}: {reason}"));
            }
        }
    }
    Err(CoreError::device_not_available(format!(
        "no backend has a device ({})",
        reasons.join("; ")
    )))
}

impl Entry {
    fn new(provider: &'static dyn Provider) -> Arc<Self> {
        Arc::new(Self {
            provider,
            opened: Mutex::new(BTreeMap::new()),
        })
    }

    fn name(&self) -> &'static str {
        self.provider.name()
    }

    /// Never an empty list.
    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let devices = self.provider.devices()?;
        if devices.is_empty() {
            Err(CoreError::device_not_available("it has no devices"))
        } else {
            Ok(devices)
        }
    }

    fn open(&self, index: usize) -> Result<Device> {
        let mut opened = lock(&self.opened);
        if let Some(device) = opened.get(&index) {
            return Ok(device.clone());
        }
        let count = self.devices()?.len();
        if index >= count {
            return Err(CoreError::device_not_available(format!(
                "there is no device {index}; it has {count}"
            )));
        }
        let device = Device::new(self.provider.open(index)?);
        opened.insert(index, device.clone());
        Ok(device)
    }
}
