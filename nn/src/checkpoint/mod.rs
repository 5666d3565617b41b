//! Named tensors in files, mapped into memory and read on demand.

mod open;
mod pickle;
mod pytorch;
mod safetensors;
mod stored;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use safetensors::save_safetensors;
pub(crate) use stored::{Encoding, Stored};
use tensorjack::{Device, HostBytes, Result, Tensor};
pub(crate) use tensorjack_files::Region;
use tensorjack_files::malformed;

type Naming = Box<dyn Fn(&str) -> String + Send + Sync>;

/// How the files of `transformers` hold a matrix of `[outputs, inputs]`.
#[derive(Debug, Clone, Default)]
pub(crate) enum Arrangement {
    #[default]
    AsHeld,
    /// As in a `Conv1D` layer.
    Transposed,
    /// Cut into equal runs of rows, with these names: one for each expert.
    Split(Arc<[String]>),
}

/// The tensors of a safetensors or PyTorch file, or of a set of shards.
///
/// The files are memory-mapped, and a backend that computes in host memory may use them in place.
/// So replace a file by renaming another over it; do not write into it while its tensors live.
pub struct Checkpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
    metadata: BTreeMap<String, String>,
    naming: Option<Naming>,
    /// False for GGUF, which holds every matrix as we do.
    is_arranged: bool,
}

impl Checkpoint {
    /// Opens a safetensors file, a file from `torch.save`, a `.json` index of shards of either, or a
    /// folder that has one of these under the name that `transformers` gives it.
    ///
    /// Only headers are read, and nothing in a pickle is executed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        open::open(path.as_ref())
    }

    /// Reads the contents of a safetensors or PyTorch file, for where there are no files. Errors call it `name`.
    pub fn from_bytes(name: &str, bytes: impl Into<HostBytes>) -> Result<Self> {
        open::read(
            name.as_ref(),
            &Region::in_memory(name.as_ref(), bytes.into())?,
        )
    }

    pub(crate) fn new(path: &Path, tensors: BTreeMap<String, Stored>) -> Self {
        Self {
            path: path.into(),
            tensors,
            metadata: BTreeMap::new(),
            naming: None,
            is_arranged: true,
        }
    }

    pub(crate) fn without_arrangements(self) -> Self {
        Self {
            is_arranged: false,
            ..self
        }
    }

    pub(crate) fn tensors_mut(&mut self) -> &mut BTreeMap<String, Stored> {
        &mut self.tensors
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
        self.find(name).ok().map(|(_, stored)| stored.shape())
    }

    /// A tensor on `device`, in the dtype that the file has, or in `f32` if that is a half type
    /// that the device cannot hold.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (name, stored) = self.get(name)?;
        self.check_readable(name, stored)?;
        stored.upload(device)?.to_dense()
    }

    /// Whether two tensors are both there, and have the same bytes.
    pub(crate) fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        let (Ok((_, first)), Ok((_, second))) = (self.find(first), self.find(second)) else {
            return Ok(false);
        };
        Ok(first.shape() == second.shape()
            && first.encoding() == second.encoding()
            && first.bytes()?[..] == second.bytes()?[..])
    }

    /// A tensor that must have `shape` once it is put together, with the names of its parts in the file.
    pub(crate) fn arranged(
        &self,
        name: &str,
        shape: &[usize],
        arrangement: &Arrangement,
    ) -> Result<(Vec<&str>, Stored)> {
        let (names, stored) = match (arrangement, shape) {
            (Arrangement::Transposed, &[rows, columns]) if self.is_arranged => {
                let (name, stored) = self.shaped(name, &[columns, rows])?;
                (vec![name], stored.transposed())
            }
            (Arrangement::Split(names), &[rows, columns]) if self.is_arranged => {
                let part = |name: &String| {
                    let (name, stored) = self.shaped(name, &[rows / names.len(), columns])?;
                    Ok((name, stored.clone()))
                };
                let (names, parts) = names.iter().map(part).collect::<Result<_>>()?;
                (names, Stored::stack(parts))
            }
            _ => {
                let (name, stored) = self.shaped(name, shape)?;
                (vec![name], Some(stored.clone()))
            }
        };
        let mixed = || {
            malformed(
                &self.path,
                format_args!("the parts of {name} differ in type"),
            )
        };
        Ok((names, stored.ok_or_else(mixed)?))
    }

    /// A tensor that must have `shape`, with its name in the file.
    fn shaped(&self, name: &str, shape: &[usize]) -> Result<(&str, &Stored)> {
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
        self.find(name).map_err(|name| {
            let hint = self
                .nearest(&name)
                .map(|near| format!("; the file has {near}"));
            let hint = hint.unwrap_or_default();
            malformed(&self.path, format_args!("tensor {name} is missing{hint}"))
        })
    }

    /// A name that has one more prefix or one fewer, or else one that is spelled almost alike.
    fn nearest(&self, name: &str) -> Option<&str> {
        let is_under =
            |long: &str, short| long.strip_suffix(short).is_some_and(|it| it.ends_with('.'));
        let prefixed = self
            .names()
            .find(|it| is_under(it, name) || is_under(name, it));
        // Another layer's tensor is near in spelling, and is not what was meant.
        let digits = |name: &str| String::from_iter(name.matches(char::is_numeric));
        let alike = self
            .names()
            .filter(|it| it.len() < 256 && digits(it) == digits(name));
        let spelled = alike.map(|it| (strsim::levenshtein(it, name), it));
        prefixed.or_else(|| Some(spelled.min().filter(|it| it.0 <= name.len() / 4)?.1))
    }

    /// The error is the name that the file should have had.
    fn find(&self, name: &str) -> Result<(&str, &Stored), String> {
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
            .ok_or(name)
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
