//! Tensors as case files hold them.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use tensorjack::{CoreError, DType, Layout, MAX_RANK};

use crate::array::{Array, for_each_index, try_collect};
use crate::number::Number;

/// The most elements in one tensor of a case, or in the buffer that an input is a view of.
pub(crate) const MAX_ELEMENTS: usize = 1 << 28;

/// Values in row-major order, whatever the layout that they are to be given.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Fields")]
pub(crate) struct CaseTensor {
    pub array: Array,
    /// Where an input lies in its buffer, if it does not simply fill it.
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
        Self {
            view: Some(view),
            ..Self::contiguous(array)
        }
    }

    /// The bytes of the buffer. What the view skips, and a margin after it, holds NaN or a large
    /// integer, so that a stray read shows in the result.
    pub fn buffer(&self) -> Result<Vec<u8>, CoreError> {
        const MARGIN: usize = 5;
        let (elements, size) = (self.array.to_bytes(), self.array.dtype.size());
        let Some(view) = &self.view else {
            return Ok(elements);
        };
        let poison = match self.array.dtype {
            DType::Bool => 1,
            dtype if dtype.is_float() => 0xff,
            _ => 0x5a,
        };
        let mut buffer = try_collect(std::iter::repeat_n(poison, (view.end() + MARGIN) * size))?;
        for (place, element) in places(view).into_iter().zip(elements.chunks(size)) {
            buffer[place * size..][..size].copy_from_slice(element);
        }
        Ok(buffer)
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
            (None, None) => Self::contiguous(array),
            (strides, offset) => {
                let strides = strides.unwrap_or_else(|| row_major_strides(&shape));
                checked_view(array, strides, offset.unwrap_or(0))?
            }
        };
        Ok(Self {
            requires_grad: requires_grad.unwrap_or(false),
            bounds,
            ..tensor
        })
    }
}

fn checked_view(array: Array, strides: Vec<usize>, offset: usize) -> Result<CaseTensor, String> {
    if strides.len() != array.rank() {
        return Err(format!(
            "strides {strides:?} do not suit shape {:?}",
            array.shape
        ));
    }
    let view = Layout::strided(array.shape.iter().copied().zip(strides), offset);
    if view.end() > MAX_ELEMENTS {
        return Err(format!(
            "the strides and offset reach past the limit of {MAX_ELEMENTS} elements"
        ));
    }
    let mut occupants: Vec<_> = places(&view).into_iter().zip(array.iter()).collect();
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
    Ok(CaseTensor {
        view: Some(view),
        ..CaseTensor::contiguous(array)
    })
}

impl Serialize for CaseTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("dtype", &self.array.dtype)?;
        map.serialize_entry("shape", &self.array.shape)?;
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
            _ => serializer.collect_seq(self.0.iter()),
        }
    }
}
