//! Images in a folder for each class.

use std::path::{Path, PathBuf};

use tensorjack::{Device, Result, Tensor};
use tensorjack_files::{failed, malformed};
use tensorjack_nn::ImageProcessor;
use walkdir::{DirEntry, WalkDir};

use super::{Dataset, element};

const READ: [&str; 4] = ["jpg", "jpeg", "jfif", "png"];
/// Images that we cannot decode. To pass them over would lose examples unseen.
const UNREAD: [&str; 9] = [
    "avif", "bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp",
];

/// JPEG and PNG files at any depth under a folder for each class, as torchvision reads them.
///
/// An example is pixels of `[3, height, width]` and the number of its class. Files are decoded as
/// they are asked for. Hidden ones, and those that are not images, are passed over.
#[derive(Debug, Clone)]
pub struct ImageFolder {
    classes: Vec<String>,
    files: Vec<(PathBuf, u32)>,
    processor: ImageProcessor,
    device: Device,
}

impl ImageFolder {
    /// Lists the images under `root`. Classes are numbered in the order of their names.
    pub fn open(
        root: impl AsRef<Path>,
        processor: ImageProcessor,
        device: &Device,
    ) -> Result<Self> {
        let (root, mut classes, mut files) = (root.as_ref(), Vec::new(), Vec::new());
        let walk = WalkDir::new(root)
            .min_depth(1)
            .follow_links(true)
            .sort_by_file_name();
        for entry in walk.into_iter().filter_entry(is_visible) {
            let entry = entry.map_err(|error| {
                let path = error.path().unwrap_or(root).to_owned();
                failed("read", &path, error.into())
            })?;
            let path = entry.path();
            let extension = path.extension().unwrap_or_default();
            let is_in = |kinds: &[&str]| kinds.iter().any(|it| extension.eq_ignore_ascii_case(it));
            match (entry.depth(), entry.file_type().is_dir()) {
                (1, true) => classes.push(entry.file_name().to_string_lossy().into_owned()),
                (_, false) if is_in(&UNREAD) => {
                    return Err(malformed(path, "only JPEG and PNG images can be read"));
                }
                (1, false) if is_in(&READ) => {
                    return Err(malformed(path, "it is in no class's folder"));
                }
                (_, false) if is_in(&READ) => files.push((path.into(), classes.len() as u32 - 1)),
                _ => {}
            }
        }
        if files.is_empty() {
            return Err(malformed(
                root,
                "expected a folder of images for each class",
            ));
        }
        let has_images = |class| files.binary_search_by_key(&class, |file| file.1).is_ok();
        if let Some((_, name)) = (0..).zip(&classes).find(|&(class, _)| !has_images(class)) {
            return Err(malformed(&root.join(name), "this class has no images"));
        }
        Ok(Self {
            classes,
            files,
            processor,
            device: device.clone(),
        })
    }

    /// The name of each class. Those of a validation folder must be the same.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }
}

fn is_visible(entry: &DirEntry) -> bool {
    let name = entry.file_name().as_encoded_bytes();
    !name.starts_with(b".") && name != b"__MACOSX"
}

impl Dataset for ImageFolder {
    type Item = (Tensor, u32);

    fn len(&self) -> usize {
        self.files.len()
    }

    fn example(&self, index: usize) -> Result<Self::Item> {
        let (path, class) = element(&self.files, index)?;
        Ok((
            self.processor.pixels(path, &self.device)?.squeeze(0)?,
            *class,
        ))
    }

    fn place(&self, index: usize) -> String {
        element(&self.files, index).map_or(String::new(), |(path, _)| path.display().to_string())
    }
}
