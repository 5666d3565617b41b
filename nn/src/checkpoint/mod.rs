//! Named tensors in files, mapped into memory and read on demand.

mod mapped;
mod safetensors;
mod stored;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) use mapped::Region;
pub use safetensors::save_safetensors;
pub(crate) use stored::{Encoding, Stored};
use tensorjack::{Device, Result, Tensor};
use tensorjack_files::malformed;

type Naming = Box<dyn Fn(&str) -> String + Send + Sync>;

/// The tensors of a safetensors file, or of a set of shards.
///
/// The files are memory-mapped, and a backend that computes in host memory may use them in place.
/// So replace a file by renaming another over it; do not write into it while its tensors live.
pub struct Checkpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
    metadata: BTreeMap<String, String>,
    naming: Option<Naming>,
}

impl Checkpoint {
    /// Opens a `.safetensors` file, a `.json` index of shards, or a folder that has
    /// `model.safetensors` or `model.safetensors.index.json`. Only headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        safetensors::open(path.as_ref())
    }

    pub(crate) fn new(path: &Path, tensors: BTreeMap<String, Stored>) -> Self {
        Self {
            path: path.into(),
            tensors,
            metadata: BTreeMap::new(),
            naming: None,
        }
    }

    /// Translates the names that a model asks for into those in the file.
    ///
    /// ```no_run
    /// # use tensorjack_nn::Checkpoint;
    /// let checkpoint = Checkpoint::open("bert-base")?.with_naming(|name| format!("bert.{name}"));
    /// # Ok::<(), tensorjack::CoreError>(())
    /// ```
    #[must_use]
    pub fn with_naming(self, naming: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self {
            naming: Some(Box::new(naming)),
            ..self
        }
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tensors' names in the file, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The notes in the header.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The shape of a tensor, if it is there.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.get(name).ok().map(|(_, stored)| stored.shape())
    }

    /// A tensor on `device`, in the dtype that the file has, or in `f32` if that is a half type
    /// that the device cannot hold.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (name, stored) = self.get(name)?;
        self.check_readable(name, stored)?;
        stored.upload(device)?.to_dense()
    }

    /// A tensor that must have `shape`, with its name in the file.
    pub(crate) fn shaped(&self, name: &str, shape: &[usize]) -> Result<(&str, &Stored)> {
        let (name, stored) = self.get(name)?;
        self.check_readable(name, stored)?;
        let found = stored.shape();
        if found != shape {
            let problem =
                format!("tensor {name} has shape {found:?}, and the model needs {shape:?}");
            return Err(malformed(&self.path, problem));
        }
        Ok((name, stored))
    }

    fn check_readable(&self, name: &str, stored: &Stored) -> Result<()> {
        match stored.encoding() {
            Encoding::Unknown(kind) => Err(malformed(
                &self.path,
                format_args!("tensor {name} has the unsupported type {kind}"),
            )),
            _ => Ok(()),
        }
    }

    fn get(&self, name: &str) -> Result<(&str, &Stored)> {
        let name = self
            .naming
            .as_ref()
            .map_or_else(|| name.into(), |naming| naming(name));
        // Checkpoints that came from TensorFlow have its names for a norm's weight and bias.
        let old_name = || match name.rsplit_once('.')? {
            (module, "weight") => Some(format!("{module}.gamma")),
            (module, "bias") => Some(format!("{module}.beta")),
            _ => None,
        };
        let found = self
            .tensors
            .get_key_value(&name)
            .or_else(|| self.tensors.get_key_value(&old_name()?));
        found
            .map(|(name, stored)| (name.as_str(), stored))
            .ok_or_else(|| malformed(&self.path, format_args!("tensor {name} is missing")))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Checkpoint({:?}, {} tensors)",
            self.path,
            self.tensors.len()
        )
    }
}
