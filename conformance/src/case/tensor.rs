//! Tensors as case files hold them.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use tensorjack::{CoreError, DType, HostBytes, Layout, MAX_RANK};

use super::tiling;
use crate::array::{Array, for_each_index, try_collect};
use crate::host;
use crate::number::{NEGATIVE_NAN, Number};

/// The most elements in one tensor of a case, or in the buffer that an input is a view of.
pub(crate) const MAX_ELEMENTS: usize = 1 << 28;

pub(super) const LARGE_BUFFER_BYTES: usize = 1 << 23;

/// Values in row-major order, whatever the layout that they are to be given.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Fields")]
pub(crate) struct CaseTensor {
    pub array: Array,
    /// Where an input lies in its buffer, if it does not simply fill it. If it is larger than
    /// `array`, that is a [tile](tiling).
    pub view: Option<Layout>,
    pub requires_grad: bool,
    /// For an expected tensor, what each element adds to the case's absolute tolerance.
    pub bounds: Vec<Number>,
}

impl CaseTensor {
    pub fn contiguous(array: Array) -> Self {
        Self {
            array,
            view: None,
            requires_grad: false,
            bounds: Vec::new(),
        }
    }

    pub fn strided(array: Array, strides: Vec<usize>, offset: usize) -> Self {
        let view = Layout::strided(array.shape.iter().copied().zip(strides), offset);
        Self::viewed(array, view)
    }

    pub fn viewed(array: Array, view: Layout) -> Self {
        Self {
            view: Some(view),
            ..Self::contiguous(array)
        }
    }

    pub fn shape(&self) -> &[usize] {
        self.view.as_ref().map_or(&self.array.shape, Layout::shape)
    }

    pub fn is_tiled(&self) -> bool {
        self.shape() != self.array.shape
    }

    /// The elements in the buffer. A view that is not dense has a margin after it.
    pub fn buffer_len(&self) -> usize {
        const MARGIN: usize = 5;
        match &self.view {
            Some(view) if self.is_tiled() && view.is_dense() => view.end(),
            Some(view) => view.end() + MARGIN,
            None => self.array.len(),
        }
    }

    /// The bytes of the buffer. What the view skips holds [`poison`].
    pub fn buffer(&self) -> Result<HostBytes, CoreError> {
        let (dtype, size) = (self.array.dtype, self.array.dtype.size());
        let Some(view) = &self.view else {
            return Ok(self.array.to_bytes().into());
        };
        let fill = |buffer: &mut [u8]| {
            if self.buffer_len() > view.numel() || !view.is_dense() {
                buffer.fill(poison(dtype));
            }
            if self.is_tiled() {
                return tiling::fill(buffer, &self.array, view);
            }
            let elements = self.array.to_bytes();
            for (place, element) in places(view).into_iter().zip(elements.chunks(size)) {
                buffer[place * size..][..size].copy_from_slice(element);
            }
        };
        match self.buffer_len().saturating_mul(size) {
            bytes @ ..LARGE_BUFFER_BYTES => {
                let mut buffer = try_collect(std::iter::repeat_n(0, bytes))?;
                fill(&mut buffer);
                Ok(buffer.into())
            }
            bytes => {
                let mut buffer = host::zeros(bytes)?;
                fill(&mut buffer);
                Ok(HostBytes::new(buffer))
            }
        }
    }
}

/// A byte that makes NaN or a large integer, so that a stray read shows in the result.
pub(super) fn poison(dtype: DType) -> u8 {
    match dtype {
        DType::Bool => 1,
        dtype if dtype.is_float() => 0xff,
        _ => 0x5a,
    }
}

/// The position in the buffer of each element of a view.
fn places(view: &Layout) -> Vec<usize> {
    let mut places = Vec::new();
    for_each_index(view.shape(), |index| {
        let distance: usize = index
            .iter()
            .zip(view.strides())
            .map(|(i, stride)| i * stride)
            .sum();
        places.push(view.offset() + distance);
    });
    places
}

pub(crate) fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    Layout::dense(shape).strides().to_vec()
}

#[derive(Deserialize)]
#[serde(expecting = "a tensor, with dtype, shape and values")]
struct Fields {
    dtype: DType,
    shape: Vec<usize>,
    tile: Option<Vec<usize>>,
    values: Vec<Number>,
    strides: Option<Vec<usize>>,
    offset: Option<usize>,
    requires_grad: Option<bool>,
    bounds: Option<Vec<Number>>,
}

impl TryFrom<Fields> for CaseTensor {
    type Error = String;

    fn try_from(fields: Fields) -> Result<Self, String> {
        let Fields {
            dtype,
            shape,
            tile,
            values,
            strides,
            offset,
            requires_grad,
            bounds,
        } = fields;
        if shape.len() > MAX_RANK {
            return Err(format!(
                "rank {} is over the limit of {MAX_RANK}",
                shape.len()
            ));
        }
        let bounds = bounds.unwrap_or_default();
        let (whole, shape) = (shape.clone(), tile.unwrap_or(shape));
        if Layout::dense(&shape).numel() != values.len() {
            return Err(format!(
                "{} values do not fill shape {shape:?}",
                values.len()
            ));
        }
        if ![0, values.len()].contains(&bounds.len()) {
            return Err(format!(
                "{} bounds do not fill shape {shape:?}",
                bounds.len()
            ));
        }
        let fits = |value: &&Number| match (**value, value.cast(dtype)) {
            (Number::Float(given), Number::Int(held)) => given == held as f64 && held != i64::MAX,
            (given, held) => dtype.is_float() || given == held,
        };
        if let Some(value) = values.iter().find(|value| !fits(value)) {
            return Err(format!("{dtype} cannot hold {value}"));
        }
        let array = Array::new(dtype, &shape, values.iter().map(|value| value.cast(dtype)));
        let tensor = match (strides, offset) {
            (None, None) if whole == shape => Self::contiguous(array),
            (strides, offset) => {
                let strides = strides.unwrap_or_else(|| row_major_strides(&whole));
                checked_view(array, &whole, strides, offset.unwrap_or(0))?
            }
        };
        Ok(Self {
            requires_grad: requires_grad.unwrap_or(false),
            bounds,
            ..tensor
        })
    }
}

fn checked_view(
    array: Array,
    shape: &[usize],
    strides: Vec<usize>,
    offset: usize,
) -> Result<CaseTensor, String> {
    if strides.len() != shape.len() {
        return Err(format!("strides {strides:?} do not suit shape {shape:?}"));
    }
    let view = Layout::strided(shape.iter().copied().zip(strides), offset);
    if view.end().max(view.numel()) > MAX_ELEMENTS {
        return Err(format!(
            "the shape, strides and offset reach past the limit of {MAX_ELEMENTS} elements"
        ));
    }
    match array.shape == shape {
        true => check_agrees(&array, &view)?,
        false => tiling::validate(&array.shape, &view)?,
    }
    Ok(CaseTensor::viewed(array, view))
}

/// Checks that the elements that share a place in the buffer are equal.
fn check_agrees(array: &Array, view: &Layout) -> Result<(), String> {
    let mut occupants: Vec<_> = places(view).into_iter().zip(array.iter()).collect();
    occupants.sort_by_key(|occupant| occupant.0);
    let clash = |[(here, a), (there, b)]: &[(usize, Number); 2]| {
        here == there && a != b && !(a.is_nan() && b.is_nan())
    };
    if occupants.array_windows().any(clash) {
        return Err(format!(
            "strides {:?} put different values in one place",
            view.strides()
        ));
    }
    Ok(())
}

impl Serialize for CaseTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("dtype", &self.array.dtype)?;
        map.serialize_entry("shape", self.shape())?;
        if self.is_tiled() {
            map.serialize_entry("tile", &self.array.shape)?;
        }
        if let Some(view) = &self.view {
            map.serialize_entry("strides", view.strides())?;
            map.serialize_entry("offset", &view.offset())?;
        }
        map.serialize_entry("values", &Elements(&self.array))?;
        if self.requires_grad {
            map.serialize_entry("requires_grad", &true)?;
        }
        if !self.bounds.is_empty() {
            map.serialize_entry("bounds", &self.bounds)?;
        }
        map.end()
    }
}

struct Elements<'a>(&'a Array);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.dtype {
            DType::Bool => serializer.collect_seq(self.0.iter().map(Number::is_true)),
            _ => serializer.collect_seq(self.0.iter().map(Element)),
        }
    }
}

struct Element(Number);

impl Serialize for Element {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Number::Float(value) if value.to_bits() == NEGATIVE_NAN.to_bits() => {
                "-NaN".serialize(serializer)
            }
            number => number.serialize(serializer),
        }
    }
}
