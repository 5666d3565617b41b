//! The files of `torch.save`: a zip archive, or before PyTorch 1.6, a run of pickles.

use std::collections::BTreeMap;
use std::io::Cursor;

use tensorjack::DType;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::{Encoding, Region, Stored};

type Parsed<T> = Result<T, String>;
type Tensors = BTreeMap<String, Stored>;

const MAX_RANK: usize = 16;

/// The keys under which training scripts put a model's weights, beside the optimizer's.
const WRAPPERS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];

/// Each storage class, the bytes of its elements, and their dtype if we have it.
const STORAGES: [(&str, usize, Option<DType>); 12] = [
    ("FloatStorage", 4, Some(DType::F32)),
    ("HalfStorage", 2, Some(DType::F16)),
    ("BFloat16Storage", 2, Some(DType::BF16)),
    ("DoubleStorage", 8, Some(DType::F64)),
    ("LongStorage", 8, Some(DType::I64)),
    ("IntStorage", 4, Some(DType::I32)),
    ("ByteStorage", 1, Some(DType::U8)),
    ("BoolStorage", 1, Some(DType::Bool)),
    ("CharStorage", 1, None),
    ("ShortStorage", 2, None),
    ("ComplexFloatStorage", 8, None),
    ("ComplexDoubleStorage", 16, None),
];

/// The file's tensors, or `None` if it is not PyTorch's.
pub(super) fn read(file: &Region) -> Option<Parsed<Tensors>> {
    const MAGIC_NUMBER: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    match file.as_ref() {
        [b'P', b'K', 3, 4, ..] => Some(read_archive(file)),
        // From protocol 4, a frame's header comes first.
        [0x80, _, rest @ ..] | [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..]
            if rest.starts_with(MAGIC_NUMBER) =>
        {
            Some(read_legacy(file))
        }
        _ => None,
    }
}

fn read_archive(file: &Region) -> Parsed<Tensors> {
    let broken = |error| format!("the file is cut off or damaged: {error}");
    let mut archive = ZipArchive::new(Cursor::new(file.as_ref())).map_err(broken)?;
    let mut entries = BTreeMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(broken)?;
        // Every entry is in one folder, which is named after the file.
        let path = entry.name().map_err(broken)?;
        let (_, name) = path.split_once('/').unwrap_or_default();
        if name == "constants.pkl" {
            return Err("it is a TorchScript program; save its state_dict()".into());
        }
        let bytes = || {
            file.part(
                entry.data_start()?.try_into().ok()?,
                entry.size().try_into().ok()?,
            )
        };
        let is_plain = entry.compression() == CompressionMethod::Stored;
        entries.insert(name.to_owned(), bytes().filter(|_| is_plain));
    }
    let entry = |name: &str| match entries.get(name) {
        Some(Some(bytes)) => Ok(bytes),
        Some(None) => Err(format!("its entry {name} is compressed or cut off")),
        None => Err(format!("it is a zip archive with no {name}")),
    };
    if entry("byteorder").is_ok_and(|order| order.as_ref() == b"big") {
        return Err("big-endian files are not supported".into());
    }
    let pickle = Pickle::read(&mut entry("data.pkl")?.as_ref())?;
    refuse_code(&pickle)?;
    tensors(&pickle, |key| entry(&format!("data/{key}")))
}

fn read_legacy(file: &Region) -> Parsed<Tensors> {
    let (mut rest, len) = (file.as_ref(), file.as_ref().len());
    // The magic number, the version, and the sizes of C's types.
    for _ in 0..3 {
        Pickle::read(&mut rest)?;
    }
    let (pickle, keys) = (Pickle::read(&mut rest)?, Pickle::read(&mut rest)?);
    refuse_code(&pickle)?;
    let all = (0..pickle.objects.len()).filter_map(|id| Storage::read(&pickle, id));
    let widths: BTreeMap<_, _> = all.map(|it| (it.key, it.width)).collect();
    let mut storages = BTreeMap::new();
    for &key in keys.items(keys.root).unwrap_or_default() {
        let mut next = || {
            let key = keys.text(key)?;
            let count = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
            let size = usize::try_from(count)
                .ok()?
                .checked_mul(*widths.get(key)?)?;
            let bytes = file.part(len - rest.len(), size)?;
            rest = &rest[size..];
            Some((key, bytes))
        };
        storages.extend([next().ok_or("the file is cut off or damaged within its storages")?]);
    }
    let missing = |key: &str| format!("its storage {key} is missing");
    tensors(&pickle, |key| storages.get(key).ok_or_else(|| missing(key)))
}

/// Nothing would be run in any case. But what an unknown function makes could be a weight that we miss.
fn refuse_code(pickle: &Pickle<'_>) -> Parsed<()> {
    for object in &pickle.objects {
        match *object {
            Object::Global("collections", "OrderedDict")
            | Object::Global("__builtin__" | "builtins", "set")
            | Object::Global("torch", "Size" | "device") => {}
            Object::Global("torch", name) if STORAGES.iter().any(|it| it.0 == name) => {}
            Object::Global("torch._utils", name) if is_tensor(name) || is_parameter(name) => {}
            Object::Global(module, name) => {
                return Err(format!(
                    "its pickle needs {module:.80}.{name:.80}, and only plain tensors are read; save a state_dict()"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

fn is_tensor(function: &str) -> bool {
    matches!(function, "_rebuild_tensor" | "_rebuild_tensor_v2")
}

fn is_parameter(function: &str) -> bool {
    matches!(
        function,
        "_rebuild_parameter" | "_rebuild_parameter_with_state"
    )
}

fn tensors<'r>(
    pickle: &Pickle<'_>,
    storage: impl Fn(&str) -> Parsed<&'r Region>,
) -> Parsed<Tensors> {
    let entries = |dict: Id| {
        let (pairs, _) = pickle.items(dict).unwrap_or_default().as_chunks();
        (pairs.iter()).filter_map(|&[key, value]| Some((pickle.text(key)?, value)))
    };
    let wrapped = WRAPPERS.iter().find_map(|wrapper| {
        entries(pickle.root)
            .find(|&(key, value)| key == *wrapper && entries(value).next().is_some())
    });
    let mut tensors = Tensors::new();
    for (name, value) in entries(wrapped.map_or(pickle.root, |(_, dict)| dict)) {
        if let Some(arguments) = tensor_arguments(pickle, value) {
            let damaged = || format!("tensor {name:.200} is damaged, or lies outside its storage");
            let view = View::read(pickle, arguments).filter(|_| name.len() <= 1024);
            let view = view.ok_or_else(damaged)?;
            let bytes = storage(view.storage.key)?;
            tensors.insert(name.into(), view.locate(bytes).ok_or_else(damaged)?);
        }
    }
    if tensors.is_empty() {
        return Err("it has no dict of tensors; save a state_dict()".into());
    }
    Ok(tensors)
}

fn tensor_arguments<'p>(pickle: &'p Pickle<'_>, id: Id) -> Option<&'p [Id]> {
    let call = |id: Id| match pickle.objects[id] {
        Object::Call(callee, arguments, _) => {
            Some((pickle.global_name(callee)?, pickle.items(arguments)?))
        }
        _ => None,
    };
    let (function, arguments) = match call(id)? {
        (function, &[data, ..]) if is_parameter(function) => call(data)?,
        plain => plain,
    };
    is_tensor(function).then_some(arguments)
}

struct Storage<'a> {
    key: &'a str,
    class: &'static str,
    width: usize,
    dtype: Option<DType>,
}

impl<'a> Storage<'a> {
    fn read(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let Object::Persistent(fields) = pickle.objects[id] else {
            return None;
        };
        let &[_, class, key, _, _, ref view @ ..] = pickle.items(fields)? else {
            return None;
        };
        // Before PyTorch 0.4.1, a storage could be a part of another.
        if view.iter().any(|&it| pickle.items(it).is_some()) {
            return None;
        }
        let class = pickle.global_name(class)?;
        let &(class, width, dtype) = STORAGES.iter().find(|it| it.0 == class)?;
        Some(Self {
            key: pickle.text(key).filter(|key| key.len() <= 64)?,
            class,
            width,
            dtype,
        })
    }
}

struct View<'a> {
    storage: Storage<'a>,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn read(pickle: &Pickle<'a>, arguments: &[Id]) -> Option<Self> {
        let &[storage, offset, shape, strides, ..] = arguments else {
            return None;
        };
        let sizes = |id| -> Option<Vec<_>> {
            let items = pickle.items(id).filter(|it| it.len() <= MAX_RANK)?;
            items.iter().map(|&it| pickle.size(it)).collect()
        };
        Some(Self {
            storage: Storage::read(pickle, storage)?,
            offset: pickle.size(offset)?,
            shape: sizes(shape)?,
            strides: sizes(strides)?,
        })
        .filter(|view| view.shape.len() == view.strides.len())
    }

    fn locate(self, bytes: &Region) -> Option<Stored> {
        let Some(dtype) = self.storage.dtype else {
            let encoding = Encoding::Unknown(self.storage.class.into());
            return Some(Stored::new(bytes.part(0, 0)?, self.shape, encoding));
        };
        let start = self.offset.checked_mul(dtype.size())?;
        let rest = bytes.part(start, bytes.as_ref().len().checked_sub(start)?)?;
        Stored::strided(&rest, self.shape, self.strides, dtype)
    }
}
