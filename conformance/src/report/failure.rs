//! One failed case.

use std::fmt::{self, Write};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorjack::backend::DeviceInfo;

use crate::case::Script;
use crate::case::file::write_lines;
use crate::{Case, Error};

const MOST_LISTED: usize = 20;

/// A case that failed. It prints with its worst element, and its shrunk form if it has one.
#[derive(Debug)]
pub struct Failure {
    name: String,
    message: String,
    kernels: Vec<String>,
    /// What replaying it has shown.
    note: Option<&'static str>,
    /// A case that shows the failure, and how it fails if it has been shrunk.
    case: Option<(Case, Option<String>)>,
    /// The cases that must run before that one.
    earlier: Vec<Script>,
    saved: Option<Result<PathBuf, Error>>,
}

impl Failure {
    pub(crate) fn new(name: &str, message: &str) -> Self {
        Self {
            name: name.into(),
            message: message.into(),
            kernels: Vec::new(),
            note: None,
            case: None,
            earlier: Vec::new(),
            saved: None,
        }
    }

    pub(crate) fn having_run(mut self: Box<Self>, kernels: &[String]) -> Box<Self> {
        self.kernels = kernels.into();
        self
    }

    pub(crate) fn note(&mut self, note: &'static str) {
        self.note = Some(note);
    }

    /// Attaches a shrunk case.
    pub(crate) fn attach(&mut self, case: Script, message: &str) {
        self.case = Some((Case(case), Some(message.into())));
    }

    /// Attaches the case as it is, with those that it needs before it.
    pub(crate) fn attach_history(&mut self, earlier: Vec<Script>, case: Script) {
        (self.earlier, self.case) = (earlier, Some((Case(case), None)));
    }

    pub(super) fn is_explained(&self) -> bool {
        self.case.is_some() || self.note.is_some()
    }

    pub(crate) fn save(&mut self, folder: &Path, device: &DeviceInfo) {
        let name = format!("{device}-{}", self.name)
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let path = folder.join(name).with_extension("jsonl");
        self.saved = self.case().map(|Case(case)| {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
            write_lines(&path, self.earlier.iter().chain([case])).map(|()| path)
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
    /// op has one. If it fails only after earlier cases, the saved file has those too.
    pub fn case(&self) -> Option<&Case> {
        self.case.as_ref().map(|(case, _)| case)
    }

    pub(super) fn to_json(&self) -> Value {
        let file = self.saved.as_ref().and_then(|saved| saved.as_ref().ok());
        json!({
            "name": self.name,
            "message": self.message,
            "kernels": self.kernels,
            "note": self.note,
            "earlier": self.earlier.iter().map(|case| &case.name).collect::<Vec<_>>(),
            "file": file.map(|path| path.to_string_lossy()),
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.message)?;
        match self.kernels.len() {
            0 => {}
            1..=MOST_LISTED => write!(f, "\n  ran {}", self.kernels.join(", "))?,
            many => write!(f, "\n  ran {many} kernels")?,
        }
        if let Some(note) = self.note {
            write!(f, "\n  {note}")?;
            for case in self.earlier.iter().take(MOST_LISTED) {
                write!(f, "\n  after {}", case.name)?;
            }
        }
        if let Some((Case(case), Some(message))) = &self.case {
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
            input.array.dtype,
            input.shape()
        )?;
        if input.is_tiled() {
            write!(text, " in tiles of {:?}", input.array.shape)?;
        }
        if let Some(view) = input.view.as_ref().filter(|view| !view.is_dense()) {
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
