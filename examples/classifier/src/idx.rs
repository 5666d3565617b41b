//! The gzipped IDX files that MNIST and its kin come in.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;

pub const SIDE: usize = 28;

/// Grey levels row by row, and a class.
pub type Example = ([u8; SIDE * SIDE], u8);

/// `part` is `train` or `t10k`.
pub fn read(folder: &Path, part: &str) -> Result<Vec<Example>> {
    let images = values(&folder.join(format!("{part}-images-idx3-ubyte.gz")), 3)?;
    let labels = values(&folder.join(format!("{part}-labels-idx1-ubyte.gz")), 1)?;
    let is_paired = images.len() == labels.len() * SIDE * SIDE;
    ensure!(
        is_paired,
        "{part} does not have an image of {SIDE} by {SIDE} for each label"
    );
    Ok(images.as_chunks().0.iter().copied().zip(labels).collect())
}

fn values(path: &Path, rank: u8) -> Result<Vec<u8>> {
    let (mut bytes, header) = (Vec::new(), 4 + 4 * usize::from(rank));
    File::open(path)
        .and_then(|file| GzDecoder::new(file).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let is_idx = bytes.starts_with(&[0, 0, 8, rank]) && bytes.len() >= header;
    ensure!(is_idx, "{} is not an IDX file of bytes", path.display());
    Ok(bytes.split_off(header))
}
