//! Observation files, read one value at a time.

mod json;
mod safetensors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tensorjack::CoreError;
use tensorjack::observation::{ObservationError, ObservationSet, ObservationValue};
use tensorjack_files::{refuse_lfs_pointer, utf16_to_utf8};

use crate::Error;
use crate::files::write_atomically;

const VERSION: u64 = 1;

/// A `.json` or `.safetensors` file of observations, or any safetensors file of named tensors.
///
/// Opening one reads only where its values lie, so a file may be far larger than memory.
///
/// ```no_run
/// use tensorjack_conformance::ObservationFile;
///
/// let mut file = ObservationFile::open("pytorch.safetensors")?;
/// let logits = file.read("model.logits")?;
/// # Ok::<(), tensorjack_conformance::Error>(())
/// ```
#[derive(Debug)]
pub struct ObservationFile {
    path: PathBuf,
    file: File,
    index: Index,
}

#[derive(Debug, Default)]
struct Index {
    places: BTreeMap<String, Place>,
    /// Each key of `places`, once.
    order: Vec<String>,
    is_execution_order: bool,
}

#[derive(Debug)]
enum Place {
    /// The text of one value.
    Json(Range<u64>),
    Tensor(safetensors::Stored),
    /// Safetensors has no place for values other than tensors, so they come with its header.
    Header(ObservationValue),
}

impl ObservationFile {
    /// Opens a file of either format. A pipe or UTF-16 text is first copied to a temporary file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let failed = Error::io("read", path);
        let mut file = open_seekable(path).map_err(&failed)?;
        let mut head = Vec::new();
        (&file).take(32).read_to_end(&mut head).map_err(&failed)?;
        refuse_lfs_pointer(&head).map_err(|message| Error::malformed(path, message))?;
        let index = match head[..] {
            [] => Err("the file is empty".into()),
            // The upper half of the header's length. No text has four zero bytes in a row.
            [_, _, _, _, 0, 0, 0, 0, ..] => safetensors::index(&file),
            _ if has_extension(path, "safetensors") => safetensors::index(&file),
            [0xef, 0xbb, 0xbf, ..] => json::index(&file, 3),
            _ => {
                file.rewind().map_err(&failed)?;
                let copy = utf16_to_utf8(BufReader::new(&file), tempfile::tempfile);
                file = copy.map_err(&failed)?.unwrap_or(file);
                json::index(&file, 0)
            }
        };
        Ok(Self {
            index: index.map_err(|message| Error::malformed(path, message))?,
            path: path.into(),
            file,
        })
    }

    /// Writes `observations` atomically, in the format that `path` ends in: `.json` or `.safetensors`.
    pub fn save(observations: &ObservationSet, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        if has_extension(path, "json") {
            write_atomically(path, |file| json::write(observations, file))
        } else if has_extension(path, "safetensors") {
            write_atomically(path, |file| safetensors::write(observations, file))
        } else {
            let message = "an observation file's name must end in .json or .safetensors";
            Err(Error::malformed(path, message))
        }
    }

    /// The paths of the values, in execution order if the file records it.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.index.order.iter().map(String::as_str)
    }

    /// Reads and checks the value at `path`. Every float dtype becomes `f32`.
    pub fn read(&mut self, path: &str) -> Result<ObservationValue, Error> {
        let value = match self.index.places.get(path) {
            Some(Place::Json(span)) => json::parse(&self.bytes(path, span)?),
            Some(Place::Tensor(stored)) => stored.decode(&self.bytes(path, &stored.span)?)?,
            Some(Place::Header(value)) => Ok(value.clone()),
            None => Err("there is no such path".into()),
        };
        value.map_err(|message| Error::malformed(&self.path, format!("`{path}`: {message}")))
    }

    pub(crate) fn name(&self) -> &Path {
        &self.path
    }

    pub(crate) fn has_execution_order(&self) -> bool {
        self.index.is_execution_order
    }

    fn bytes(&self, path: &str, span: &Range<u64>) -> Result<Vec<u8>, Error> {
        let (mut bytes, len) = (Vec::new(), span.end - span.start);
        if !usize::try_from(len).is_ok_and(|len| bytes.try_reserve_exact(len).is_ok()) {
            let message = format!("{}: `{path}` takes {len} bytes", self.path.display());
            return Err(CoreError::oom(message).into());
        }
        let mut file = &self.file;
        let read = file
            .seek(SeekFrom::Start(span.start))
            .and_then(|_| file.take(len).read_to_end(&mut bytes));
        if read.map_err(Error::io("read", &self.path))? as u64 != len {
            let message = format!("`{path}`: the file has shrunk since it was opened");
            return Err(Error::malformed(&self.path, message));
        }
        Ok(bytes)
    }
}

impl Index {
    fn insert(&mut self, path: String, place: Place) -> Result<(), String> {
        if path.is_empty() {
            return Err(ObservationError::EmptyPath.to_string());
        }
        if self.places.insert(path.clone(), place).is_some() {
            return Err(ObservationError::DuplicatePath(path).to_string());
        }
        self.order.push(path);
        Ok(())
    }

    fn set_execution_order(&mut self, order: Vec<String>) -> Result<(), String> {
        let mut unlisted: BTreeSet<_> = self.places.keys().collect();
        let surplus = order.iter().find(|path| !unlisted.remove(path));
        if let Some(path) = surplus.or(unlisted.first().copied()) {
            return Err(format!(
                "`{path}` must be once among the values and once in the order"
            ));
        }
        (self.order, self.is_execution_order) = (order, true);
        Ok(())
    }
}

fn check_version(version: &str) -> Result<(), String> {
    if version == VERSION.to_string() {
        return Ok(());
    }
    Err(format!(
        "the file has version {version}, and this release reads version {VERSION}"
    ))
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn open_seekable(path: &Path) -> io::Result<File> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}
