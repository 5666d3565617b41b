//! One model's folder in the cache, laid out as `huggingface_hub` does it.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ring::digest;
use tensorjack_files::write_atomically;

use super::http::{Client, Metadata, escape, retry};
use super::settings::Settings;

const PIECE_BYTES: usize = 256 << 10;

/// How far the download of one file has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// The bytes on disk.
    pub done: u64,
    /// Its size, if the server gives it.
    pub total: Option<u64>,
}

pub(super) type Progress = dyn Fn(Download<'_>) + Send + Sync;

pub(super) struct Repository<'a> {
    pub(super) name: &'a str,
    /// A branch, a tag or a commit.
    revision: &'a str,
    settings: &'a Settings,
    progress: &'a Progress,
    folder_name: String,
    client: OnceCell<Client<'a>>,
    /// That of the first file. The others come from it too, even if the model changes meanwhile.
    commit: OnceCell<String>,
}

impl<'a> Repository<'a> {
    pub(super) fn new(name: &'a str, settings: &'a Settings, progress: &'a Progress) -> Self {
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        Self {
            name,
            revision,
            settings,
            progress,
            folder_name: format!("models--{}", name.replace('/', "--")),
            client: OnceCell::new(),
            commit: OnceCell::new(),
        }
    }

    /// The folder of the commit that was last seen, which may lack files.
    pub(super) fn cached_snapshot(&self) -> Option<PathBuf> {
        let named = || fs::read_to_string(self.folder("refs").join(self.revision)).ok();
        let is_commit =
            self.revision.len() == 40 && self.revision.bytes().all(|it| it.is_ascii_hexdigit());
        let commit = is_commit.then(|| self.revision.into()).or_else(named)?;
        Some(self.folder("snapshots").join(commit.trim()))
    }

    /// Takes further files from the commit of `snapshot`.
    pub(super) fn pin(&self, snapshot: &Path) {
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        self.commit.get_or_init(|| commit.into());
    }

    /// Whether the cache has `file` of `snapshot`, or a note that there is no such file.
    pub(super) fn is_settled(&self, snapshot: &Path, file: &str) -> bool {
        let notes = self
            .folder(".no_exist")
            .join(snapshot.file_name().unwrap_or_default());
        snapshot.join(file).exists() || notes.join(file).exists()
    }

    /// Refuses to go on for `what`, which is not in the cache, if downloads are turned off.
    pub(super) fn require_network(&self, what: &str) -> Result<()> {
        match self.settings.offline {
            Some(variable) => bail!(
                "{what} is not in the cache at {}, and {variable} is set",
                self.settings.cache.display()
            ),
            None => Ok(()),
        }
    }

    /// The names of the repository's files.
    pub(super) fn list(&self) -> Result<Vec<PathBuf>> {
        let mut path = format!("api/models/{}", self.name);
        if self.revision != "main" {
            path += &format!("/revision/{}", escape_revision(self.revision));
        }
        let listing = self.client()?.json(&path);
        let listing = listing.context("its list of files")?;
        let files = listing["siblings"].as_array().into_iter().flatten();
        Ok(files
            .filter_map(|it| Some(it["rfilename"].as_str()?.into()))
            .collect())
    }

    /// Brings a file into the cache, and gives its path. `None` if the model has no such file.
    pub(super) fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        // The name becomes a path in the cache, so it must not lead out of it.
        let mut parts = Path::new(file).components();
        ensure!(
            parts.all(|part| matches!(part, Component::Normal(_))),
            "{file} is not a plain file name"
        );
        self.download_plain(file).with_context(|| file.to_owned())
    }

    fn download_plain(&self, file: &str) -> Result<Option<PathBuf>> {
        let at = |revision: &str| {
            format!(
                "{}/resolve/{}/{}",
                self.name,
                escape_revision(revision),
                escape(file)
            )
        };
        let revision = self.commit.get().map_or(self.revision, String::as_str);
        let Some(metadata) = self.client()?.metadata(&at(revision))? else {
            if let Some(commit) = self.commit.get() {
                // Without the note, the next run only asks again.
                let notes = self.folder(".no_exist").join(commit);
                let _ = fs::create_dir_all(&notes).and_then(|()| File::create(notes.join(file)));
            }
            return Ok(None);
        };
        let is_first = self.commit.get().is_none();
        let commit = self.commit.get_or_init(|| metadata.commit.clone());
        let path = self.folder("snapshots").join(commit).join(file);
        let blob = self.folder("blobs").join(&metadata.etag);
        let lock = self.settings.cache.join(".locks").join(&self.folder_name);
        let lock = lock.join(format!("{}.lock", metadata.etag));
        let reference = self.folder("refs").join(self.revision);
        let cannot_write = || format!("cannot write to {}", self.settings.cache.display());
        for folder in [&path, &blob, &lock, &reference]
            .map(|it| it.parent())
            .into_iter()
            .flatten()
        {
            fs::create_dir_all(folder).with_context(cannot_write)?;
        }
        // Whoever has the lock is fetching the same bytes, so it is best to wait.
        let lock = File::create(&lock).with_context(cannot_write)?;
        lock.lock().with_context(cannot_write)?;
        if !path.exists() {
            if !blob.exists() {
                self.store(file, &at(commit), &metadata, &blob)?;
            }
            link(&blob, &path, file).with_context(cannot_write)?;
        }
        if is_first && self.revision != commit {
            write_atomically(reference, |out| Ok(out.write_all(commit.as_bytes())?))?;
        }
        Ok(Some(path))
    }

    /// The blob appears only once it is whole. What came before a failure is kept for the next attempt.
    fn store(&self, file: &str, source: &str, metadata: &Metadata, blob: &Path) -> Result<()> {
        let (partial, total) = (blob.with_added_extension("incomplete"), metadata.len);
        let mut out = File::options().append(true).create(true).open(&partial)?;
        let mut attempt = || {
            let held = out.metadata()?.len();
            let asked = if total.is_some_and(|total| held < total) {
                held
            } else {
                0
            };
            let (mut done, body) = self.client()?.get(source, asked)?;
            File::options().write(true).open(&partial)?.set_len(done)?;
            (self.progress)(Download { file, done, total });
            for_each_piece(body, |piece| {
                done += piece.len() as u64;
                if total.is_some_and(|total| done > total) {
                    File::create(&partial)?;
                    bail!("the server sent more than the file's size");
                }
                out.write_all(piece)?;
                (self.progress)(Download { file, done, total });
                Ok(())
            })?;
            match total {
                Some(total) if done < total => bail!("it ended after {done} of {total} bytes"),
                _ => Ok(out.sync_all()?),
            }
        };
        // A long download on a poor line fails many times, and is worth going on with while it grows.
        let held = || fs::metadata(&partial).map_or(0, |facts| facts.len());
        let mut most = held();
        while let Err(error) = retry(&mut attempt) {
            if held() < most + PIECE_BYTES as u64 {
                return Err(error);
            }
            most = held();
        }
        if !has_hash(&partial, &metadata.etag)? {
            fs::remove_file(&partial)?;
            bail!("it arrived damaged: its SHA-256 is not the one that the server gave");
        }
        drop(out);
        Ok(fs::rename(partial, blob)?)
    }

    fn folder(&self, kind: &str) -> PathBuf {
        self.settings.cache.join(&self.folder_name).join(kind)
    }

    fn client(&self) -> Result<&Client<'a>> {
        match self.client.get() {
            Some(client) => Ok(client),
            None => Client::new(self.settings).map(|client| self.client.get_or_init(|| client)),
        }
    }
}

/// A revision such as `refs/pr/1` is one part of an address.
fn escape_revision(revision: &str) -> String {
    escape(revision).replace('/', "%2F")
}

fn for_each_piece(source: impl Read, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut source = BufReader::with_capacity(PIECE_BYTES, source);
    while let piece @ [_, ..] = source.fill_buf()? {
        let len = piece.len();
        each(piece)?;
        source.consume(len);
    }
    Ok(())
}

/// True too if `etag` is no SHA-256, as for small files.
fn has_hash(file: &Path, etag: &str) -> Result<bool> {
    if etag.len() != 64 || !etag.bytes().all(|it| it.is_ascii_hexdigit()) {
        return Ok(true);
    }
    let mut hash = digest::Context::new(&digest::SHA256);
    for_each_piece(File::open(file)?, |piece| {
        hash.update(piece);
        Ok(())
    })?;
    let hash = hash.finish();
    let digits: String = hash.as_ref().iter().map(|it| format!("{it:02x}")).collect();
    Ok(digits.eq_ignore_ascii_case(etag))
}

/// Makes `path`, which is `file` of a snapshot, give the blob. The link is relative, so a cache can move.
#[cfg(unix)]
fn link(blob: &Path, path: &Path, file: &str) -> io::Result<()> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    let up = "../".repeat(Path::new(file).components().count() + 1);
    let target = Path::new(&up)
        .join("blobs")
        .join(blob.file_name().unwrap_or_default());
    // Some file systems have no links.
    std::os::unix::fs::symlink(target, path).or_else(|_| fs::rename(blob, path))
}

/// Links need a privilege here, so the file itself moves, as it does in `huggingface_hub`.
#[cfg(not(unix))]
fn link(blob: &Path, path: &Path, _file: &str) -> io::Result<()> {
    fs::rename(blob, path)
}
