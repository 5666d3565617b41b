//! One failed case.

use std::fmt::{self, Write};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorjack::backend::DeviceInfo;

use crate::case::Script;
use crate::{Case, Error};

/// A case that failed. It prints with its worst element, and its shrunk form if it has one.
#[derive(Debug)]
pub struct Failure {
    name: String,
    message: String,
    /// The shrunk case, and how it fails.
    shrunk: Option<(Case, String)>,
    saved: Option<Result<PathBuf, Error>>,
}

impl Failure {
    pub(crate) fn new(name: &str, message: &str) -> Self {
        Self {
            name: name.into(),
            message: message.into(),
            shrunk: None,
            saved: None,
        }
    }

    pub(crate) fn attach(&mut self, case: Script, message: &str) {
        self.shrunk = Some((Case(case), message.into()));
    }

    pub(crate) fn save(&mut self, folder: &Path, device: &DeviceInfo) {
        let name = format!("{device}-{}", self.name)
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let path = folder.join(name).with_extension("jsonl");
        self.saved = self.case().map(|case| {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
            case.save(&path).map(|()| path)
        });
    }

    /// The name of the case, which as a filter runs it again.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What was wrong.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// A small case that fails in the same way, with its answers. Only the first failure of each
    /// op has one.
    pub fn case(&self) -> Option<&Case> {
        self.shrunk.as_ref().map(|(case, _)| case)
    }

    pub(super) fn to_json(&self) -> Value {
        let file = self.saved.as_ref().and_then(|saved| saved.as_ref().ok());
        json!({"name": self.name, "message": self.message, "file": file.map(|path| path.to_string_lossy())})
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.message)?;
        if let Some((Case(case), message)) = &self.shrunk {
            write!(f, "\n  shrunk to:{}\n    {message}", listing(case)?)?;
        }
        match &self.saved {
            Some(Ok(path)) => write!(f, "\n  saved for `tensorjack replay` as {}", path.display()),
            Some(Err(error @ Error::Io { source, .. })) => {
                write!(f, "\n  not saved: {error}: {source}")
            }
            Some(Err(error)) => write!(f, "\n  not saved: {error}"),
            None => Ok(()),
        }
    }
}

/// The inputs and steps, one to a line.
fn listing(case: &Script) -> Result<String, fmt::Error> {
    const SHOWN: usize = 8;
    let mut text = String::new();
    for (name, input) in &case.inputs {
        write!(
            text,
            "\n    {name}: {} {:?}",
            input.array.dtype, input.array.shape
        )?;
        if let Some(view) = &input.view {
            write!(
                text,
                ", strides {:?}, offset {}",
                view.strides(),
                view.offset()
            )?;
        }
        let values: Vec<_> = input
            .array
            .iter()
            .take(SHOWN)
            .map(|value| value.to_string())
            .collect();
        write!(
            text,
            " = {}{}",
            values.join(" "),
            if input.array.len() > SHOWN {
                " ..."
            } else {
                ""
            }
        )?;
    }
    for step in &case.steps {
        let attributes = step
            .attributes
            .iter()
            .map(|(key, value)| format!("{key}={value}"));
        let arguments: Vec<_> = step.args.iter().cloned().chain(attributes).collect();
        write!(
            text,
            "\n    {} = {}({})",
            step.out.join(", "),
            step.op,
            arguments.join(", ")
        )?;
    }
    Ok(text)
}
