//! What a device says about itself.

use alloc::string::String;
use core::fmt;

/// What does the computing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A hardware GPU or another accelerator.
    Gpu,
    /// A GPU interface that runs on the CPU. It is used only when asked for by name.
    SoftwareGpu,
}

/// A device's name and limits. It prints as `backend:index`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    backend: String,
    index: usize,
    kind: DeviceKind,
    description: String,
    max_buffer_bytes: u64,
    memory_bytes: Option<u64>,
}

impl DeviceInfo {
    /// Device `index` of the backend named `backend`, with no description and no limit.
    pub fn new(backend: impl Into<String>, index: usize, kind: DeviceKind) -> Self {
        Self {
            backend: backend.into(),
            index,
            kind,
            description: String::new(),
            max_buffer_bytes: u64::MAX,
            memory_bytes: None,
        }
    }

    /// Says what the hardware is, for people.
    #[must_use]
    pub fn with_description(self, description: impl Into<String>) -> Self {
        Self {
            description: description.into(),
            ..self
        }
    }

    /// States the largest buffer.
    #[must_use]
    pub fn with_max_buffer_bytes(self, max_buffer_bytes: u64) -> Self {
        Self {
            max_buffer_bytes,
            ..self
        }
    }

    /// States all of the device's memory.
    #[must_use]
    pub fn with_memory_bytes(self, memory_bytes: Option<u64>) -> Self {
        Self {
            memory_bytes,
            ..self
        }
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// The device's position among the backend's devices.
    pub fn index(&self) -> usize {
        self.index
    }

    /// What does the computing.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// What the hardware is, for people.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The most bytes that one tensor can take.
    pub fn max_buffer_bytes(&self) -> u64 {
        self.max_buffer_bytes
    }

    /// All of the device's memory, where the backend can tell.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory_bytes
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.backend, self.index)
    }
}
