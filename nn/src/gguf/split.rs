//! Models in several files, named as in `model-00002-of-00003.gguf`.

use std::path::{Path, PathBuf};

use tensorjack::Result;
use tensorjack_files::malformed;

use super::Value;
use super::read::{Contents, read_part};

/// The files of the model that `path` is a part of, going by its name alone. That is just `path`
/// unless the name ends as in `-00002-of-00003.gguf`.
pub fn part_paths(path: impl AsRef<Path>) -> Vec<PathBuf> {
    let path = path.as_ref();
    let parts = || {
        let (rest, count) = path
            .file_name()?
            .to_str()?
            .strip_suffix(".gguf")?
            .rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parse = |digits: &str| {
            digits
                .parse::<u16>()
                .ok()
                .filter(|it| format!("{it:05}") == digits)
        };
        let (number, last) = (parse(number)?, parse(count)?);
        let part = |number| path.with_file_name(format!("{stem}-{number:05}-of-{count}.gguf"));
        (1..=last)
            .contains(&number)
            .then(|| (1..=last).map(part).collect())
    };
    parts().unwrap_or_else(|| vec![path.into()])
}

/// A file, or the whole of the model that it is a part of.
pub(crate) fn read(path: &Path) -> Result<Contents> {
    let number = |file: &Contents, key: &str| file.metadata.get(key).and_then(Value::as_u64);
    let named = read_part(path)?;
    let Some(count) = number(&named, "split.count").filter(|&count| count > 1) else {
        return Ok(named);
    };
    let paths = part_paths(path);
    if paths.len() as u64 != count {
        let problem = format!(
            "it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf"
        );
        return Err(malformed(path, problem));
    }
    let part = |index: usize| {
        let (file, place) = (&paths[index], index + 1);
        if !file.exists() {
            let problem = format!(
                "its part {place} of {count}, {}, is missing",
                file.display()
            );
            return Err(malformed(path, problem));
        }
        let part = read_part(file)?;
        if [number(&part, "split.no"), number(&part, "split.count")]
            != [Some(index as u64), Some(count)]
        {
            let problem = format!("its header does not say that it is part {place} of {count}");
            return Err(malformed(file, problem));
        }
        Ok(part)
    };
    // The first part has the metadata.
    let mut whole = part(0)?;
    for (index, file) in paths.iter().enumerate().skip(1) {
        for (name, stored) in part(index)?.tensors {
            if whole.tensors.insert(name.clone(), stored).is_some() {
                return Err(malformed(
                    file,
                    format!("tensor {name} is in an earlier part too"),
                ));
            }
        }
    }
    let found = whole.tensors.len() as u64;
    match number(&whole, "split.tensors.count") {
        Some(expected) if expected != found => Err(malformed(
            path,
            format!("its parts hold {found} tensors, and should hold {expected}"),
        )),
        _ => Ok(whole),
    }
}
