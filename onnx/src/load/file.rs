//! The bytes of a model, and of the files beside it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::{Buf, Bytes};
use tensorjack::op::Primitive;
use tensorjack::{Device, HostBytes, Result, Tensor};
use tensorjack_files::{Region, failed, malformed};

use crate::host::{self, HOST};
use crate::value::Array;
use crate::{ElementType, proto};

/// That of Protocol Buffers.
const MAX_FILE_BYTES: usize = 1 << 31;
/// Two bytes of a file may parse to hundreds. A node takes about 40 of these.
const MAX_NUMBERS: usize = 1 << 23;

pub struct Files {
    pub path: PathBuf,
    own: Region,
    pub external: BTreeMap<PathBuf, Region>,
}

/// Bytes that end early once the parser has taken too many tags, lengths and numbers from them.
struct Metered {
    bytes: Bytes,
    steps: usize,
}

impl Buf for Metered {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.steps += 1;
        // Within the last bytes, the parser counts on what remained a step ago.
        if self.steps > MAX_NUMBERS && self.bytes.len() > 16 {
            self.bytes.clear();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        self.bytes.split_to(len)
    }
}

impl Files {
    pub fn open(path: &Path) -> Result<(Self, proto::Model)> {
        let own = Region::open(path)?;
        if own.as_ref().len() > MAX_FILE_BYTES {
            return Err(malformed(
                path,
                "it is over the limit of 2 GiB; save the weights as external data",
            ));
        }
        let mut bytes = Metered {
            bytes: Bytes::from_owner(own.clone()),
            steps: 0,
        };
        let model = proto::Model::decode(&mut bytes).map_err(|error| error.to_string());
        let problem = match model {
            _ if bytes.steps > MAX_NUMBERS => {
                format!("its graph is over the limit of {MAX_NUMBERS} tags and numbers")
            }
            Ok(model) => {
                return Ok((
                    Self {
                        path: path.into(),
                        own,
                        external: BTreeMap::new(),
                    },
                    model,
                ));
            }
            Err(error) if error.contains("recursion limit") => super::too_deep(),
            Err(error) => format!("it is cut off, damaged or not an ONNX model: {error}"),
        };
        Err(malformed(path, problem))
    }

    /// On `device`, unless it is small and `may_stay` on the host.
    pub fn array(
        &mut self,
        tensor: &proto::Tensor,
        device: &Device,
        may_stay: bool,
    ) -> Result<Array> {
        let (path, name) = (self.path.clone(), &tensor.name);
        let damaged = |problem: &str| malformed(&path, format_args!("tensor {name:?} {problem}"));
        let kind = ElementType::from_code(tensor.element_type.into())
            .map_err(|what| damaged(&format!("has {what}")))?;
        let shape = tensor
            .dims
            .iter()
            .map(|&size| usize::try_from(size).ok())
            .collect::<Option<Vec<_>>>();
        let count = shape
            .iter()
            .flatten()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        let (shape, count) = shape
            .zip(count)
            .ok_or_else(|| damaged(&format!("has shape {:?}", tensor.dims)))?;
        let len = count.saturating_mul(kind.bits()).div_ceil(8);
        let packed = [&tensor.floats, &tensor.doubles]
            .into_iter()
            .flatten()
            .chain([&tensor.raw]);
        let bytes = match Vec::from_iter(packed.filter(|it| !it.is_empty()))[..] {
            _ if tensor.is_external => HostBytes::new(self.external(tensor, len)?),
            [] => varints(tensor, kind)
                .ok_or_else(|| damaged("has a damaged number"))?
                .into(),
            [whole] => self.part(whole),
            ref parts => Vec::from_iter(parts.iter().flat_map(|part| part.iter().copied())).into(),
        };
        if bytes.len() != len {
            return Err(damaged(&format!(
                "has {} bytes, and shape {shape:?} of {kind} takes {len}",
                bytes.len()
            )));
        }
        let stays = may_stay && count.saturating_mul(kind.carrier(&HOST).size()) <= host::MAX_BYTES;
        // The CPU reads in place what is aligned. That maps up to 2 MiB of each neighbour too,
        // which most likely is not aligned and has been copied.
        let is_amid_copies = !tensor.is_external
            && device.is_cpu()
            && !stays
            && len < 16 << 20
            && bytes
                .as_ptr()
                .addr()
                .is_multiple_of(kind.bits().div_ceil(8));
        let mut tensor = kind.upload(bytes, &shape, if stays { &HOST } else { device })?;
        if is_amid_copies {
            tensor = Tensor::apply(&Primitive::Copy.into(), &[&tensor], device)?.swap_remove(0);
        }
        Ok(Array { tensor, kind })
    }

    /// As a region, whose pages leave memory once they have been copied.
    fn part(&self, bytes: &Bytes) -> HostBytes {
        let start = bytes
            .as_ptr()
            .addr()
            .checked_sub(self.own.as_ref().as_ptr().addr());
        match start.and_then(|start| self.own.part(start, bytes.len())) {
            Some(region) => HostBytes::new(region),
            None => HostBytes::new(bytes.clone()),
        }
    }

    fn external(&mut self, tensor: &proto::Tensor, needed: usize) -> Result<Region> {
        let entry = |key| {
            tensor
                .external
                .iter()
                .find(|it| it.key == key)
                .map(|it| &*it.value)
        };
        let (name, location) = (&tensor.name, entry("location").unwrap_or_default());
        let path = self.beside(Path::new(location))?.ok_or_else(|| {
            malformed(&self.path, format_args!("tensor {name:?} is in {location:?}, which is not a file inside the model's folder"))
        })?;
        if !self.external.contains_key(&path) {
            self.external.insert(path.clone(), Region::open(&path)?);
        }
        let number = |key, default| entry(key).map_or(Some(default), |text| text.parse().ok());
        let range = number("offset", 0).zip(number("length", needed));
        let part = range.and_then(|(start, len)| self.external[&path].part(start, len));
        part.ok_or_else(|| {
            malformed(
                &path,
                format_args!("it does not have all of tensor {name:?}; it may be cut off"),
            )
        })
    }

    /// The file at `location`, unless that leads out of the model's folder.
    ///
    /// A cache may hold a model as links into one store, so the folder of its own target counts too.
    fn beside(&self, location: &Path) -> Result<Option<PathBuf>> {
        if !location
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Ok(None);
        }
        let resolve = |path: &Path| {
            path.canonicalize()
                .map_err(|error| failed("read", path, error))
        };
        let model = std::path::absolute(&self.path)?;
        let folder = model.parent().unwrap_or(&model);
        let target = resolve(&folder.join(location))?;
        let is_inside =
            target.starts_with(resolve(folder)?) || target.parent() == resolve(&model)?.parent();
        Ok((is_inside && target.is_file()).then_some(target))
    }
}

/// Small types and the bits of half ones are stored as whole numbers.
fn varints(tensor: &proto::Tensor, kind: ElementType) -> Option<Vec<u8>> {
    let (mut bytes, width) = (Vec::new(), kind.bits().div_ceil(8));
    for mut part in [&tensor.int32s, &tensor.int64s, &tensor.uint64s]
        .into_iter()
        .flatten()
        .cloned()
    {
        while !part.is_empty() {
            bytes.extend(
                &prost::encoding::decode_varint(&mut part)
                    .ok()?
                    .to_le_bytes()[..width],
            );
        }
    }
    Some(bytes)
}
