//! One node with its operands, as an operator sees it.

use tensorjack::{CoreError, Device, Result, Scalar, Tensor};

use crate::ElementType;
use crate::program::{Attribute, Block, Node};
use crate::run::{Memoized, Setting};
use crate::value::{Array, Value};

/// Keeps the arithmetic on an attribute far from overflow.
const MAX_COUNT: i64 = i32::MAX as i64;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub node: &'a Node,
    pub inputs: &'a [Value],
    /// Where it runs: the model's device, or the host.
    pub device: &'a Device,
    pub setting: Setting<'a>,
    /// New for each call.
    pub seed: u64,
}

pub fn invalid(message: impl Into<String>) -> CoreError {
    CoreError::invalid_argument("", message)
}

/// A dim that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    let dim = usize::try_from(from_start).ok().filter(|&dim| dim < rank);
    dim.ok_or_else(|| invalid(format!("axis {axis} is out of range for rank {rank}")))
}

pub fn count(number: i64) -> Result<usize> {
    ensure!(
        (0..=MAX_COUNT).contains(&number),
        "expected a size from 0 to {MAX_COUNT}, got {number}"
    );
    Ok(number as usize)
}

pub fn counts(numbers: &[i64]) -> Result<Vec<usize>> {
    numbers.iter().copied().map(count).collect()
}

/// Operands, by place.
impl Call<'_> {
    pub fn value(&self, place: usize) -> &Value {
        self.inputs.get(place).unwrap_or(&Value::Absent)
    }

    pub fn has(&self, place: usize) -> bool {
        !matches!(self.value(place), Value::Absent)
    }

    pub fn array(&self, place: usize) -> Result<&Array> {
        ensure!(self.has(place), "operand {place} is missing");
        self.value(place).array()
    }

    pub fn kind(&self, place: usize) -> Result<ElementType> {
        Ok(self.array(place)?.kind)
    }

    pub fn shape(&self, place: usize) -> Result<&[usize]> {
        Ok(self.array(place)?.tensor.shape())
    }

    pub fn x(&self, place: usize) -> Result<Tensor> {
        self.array(place)?.on(self.device)
    }

    pub fn optional(&self, place: usize) -> Result<Option<Tensor>> {
        self.has(place).then(|| self.x(place)).transpose()
    }

    /// The operand at `place`, which must have a batch, channels and some more dims.
    pub fn image(&self, place: usize) -> Result<Tensor> {
        let x = self.x(place)?;
        ensure!(
            x.rank() > 2,
            "expected a batch, channels and an image, got shape {:?}",
            x.shape()
        );
        Ok(x)
    }

    /// Its one element, if that is known with no wait.
    pub fn known(&self, place: usize) -> Result<Option<Scalar>> {
        let array = self.array(place)?;
        (array.is_on_host() && array.tensor.numel() == 1)
            .then(|| array.number())
            .transpose()
    }

    pub fn number(&self, place: usize) -> Result<Option<Scalar>> {
        self.has(place)
            .then(|| self.array(place)?.number())
            .transpose()
    }

    pub fn whole(&self, place: usize) -> Result<i64> {
        Ok(self.array(place)?.number()?.to_i64())
    }

    pub fn wholes(&self, place: usize) -> Result<Vec<i64>> {
        Ok(self
            .array(place)?
            .numbers()?
            .into_iter()
            .map(Scalar::to_i64)
            .collect())
    }

    pub fn reals(&self, place: usize) -> Result<Vec<f64>> {
        Ok(self
            .array(place)?
            .numbers()?
            .into_iter()
            .map(Scalar::to_f64)
            .collect())
    }

    /// What older opsets have as the attribute `name`, and newer ones as an operand.
    pub fn listed(&self, name: &str, place: usize) -> Result<Option<Vec<i64>>> {
        match self.has(place) {
            true => self.wholes(place).map(Some),
            false => Ok(self.ints(name)?.map(Into::into)),
        }
    }

    /// What `make` makes of the operands at `places`: once for all runs, if those are constant.
    pub fn prepared(
        &self,
        places: &[usize],
        make: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut ids = places
            .iter()
            .filter_map(|&place| *self.node.inputs.get(place)?);
        match self
            .setting
            .memo
            .filter(|_| ids.all(|id| self.setting.program.slots[id].is_constant))
        {
            Some(memo) => {
                let wrap = |tensor: Tensor| {
                    Ok(vec![
                        Array {
                            kind: ElementType::of(tensor.dtype())?,
                            tensor,
                        }
                        .into(),
                    ])
                };
                Ok(memo.get(self.node, Memoized::Weights, || wrap(make()?))?[0]
                    .array()?
                    .tensor
                    .clone())
            }
            None => make(),
        }
    }

    /// Whether anything reads the result at `place`.
    pub fn wants(&self, place: usize) -> bool {
        matches!(self.node.outputs.get(place), Some(Some(_)))
    }

    /// Results of the type of the operand at `place`.
    pub fn like(
        &self,
        place: usize,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<Value>> {
        let kind = self.kind(place)?;
        tensors
            .into_iter()
            .map(|tensor| typed(kind, &tensor))
            .collect()
    }

    /// Numbers of the host as a vector of the dtype of `like`.
    pub fn vector(&self, numbers: impl IntoIterator<Item = f64>, like: &Tensor) -> Result<Tensor> {
        let numbers = Vec::from_iter(numbers);
        let shape = [numbers.len()];
        Ok(
            Array::from_numbers(ElementType::of(like.dtype())?, numbers, &shape, self.device)?
                .tensor,
        )
    }

    /// Positions of the host as a vector of indices.
    pub fn positions(&self, positions: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let positions = Vec::from_iter(
            positions
                .into_iter()
                .map(|it| it.min(u32::MAX as usize) as u32),
        );
        let len = positions.len();
        Tensor::from_vec(positions, [len], self.device)
    }
}

pub fn typed(kind: ElementType, tensor: &Tensor) -> Result<Value> {
    Array::new(kind, tensor).map(Into::into)
}

macro_rules! attributes {
    ($($method:ident: $variant:ident($value:pat) => $result:expr, $type:ty, $what:literal;)*) => {$(
        pub fn $method(&self, name: &str) -> Result<Option<$type>> {
            match self.node.attributes.iter().find(|it| it.0 == name).map(|it| &it.1) {
                None => Ok(None),
                Some(Attribute::$variant($value)) => Ok(Some($result)),
                Some(_) => Err(invalid(format!("{name} must be {}", $what))),
            }
        }
    )*};
}

/// Attributes, by name.
impl Call<'_> {
    attributes! {
        int: Int(value) => *value, i64, "an integer";
        float: Float(value) => *value, f64, "a float";
        text: Text(text) => text, &str, "a string";
        ints: Ints(values) => values, &[i64], "a list of integers";
        floats: Floats(values) => values, &[f64], "a list of floats";
        texts: Texts(texts) => texts, &[String], "a list of strings";
        tensor: Tensor(array) => array, &Array, "a tensor of one element";
        graph: Graph(block) => block, &Block, "a graph";
    }

    pub fn float_or(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// A size of at least 1.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = required(name, self.int(name)?.map(count).transpose()?.or(default))?;
        ensure!(size > 0, "{name} must be at least 1");
        Ok(size)
    }

    /// `len` sizes of at least `least`, which is also the default.
    pub fn counts(&self, name: &str, len: usize, least: usize) -> Result<Vec<usize>> {
        let sizes = self
            .ints(name)?
            .filter(|it| !it.is_empty())
            .map_or(Ok(vec![least; len]), counts)?;
        ensure!(
            sizes.len() == len && sizes.iter().all(|&size| size >= least),
            "{name} must be {len} sizes of at least {least}, got {sizes:?}"
        );
        Ok(sizes)
    }

    /// The attribute `axis`, as a dim of the first operand.
    pub fn axis(&self, default: i64) -> Result<usize> {
        axis(self.int("axis")?.unwrap_or(default), self.shape(0)?.len())
    }

    /// What goes with the value of a string attribute. The first of `choices` is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self
            .text(name)?
            .filter(|it| !it.is_empty())
            .unwrap_or(choices[0].0);
        let found = choices
            .iter()
            .find(|choice| choice.0 == given)
            .map(|choice| choice.1);
        found.ok_or_else(|| {
            invalid(format!(
                "{name} is {given:?}, and only {:?} are supported",
                Vec::from_iter(choices.iter().map(|it| it.0))
            ))
        })
    }

    pub fn element_type(&self, name: &str) -> Result<Option<ElementType>> {
        let kind = self
            .int(name)?
            .filter(|&code| code != 0)
            .map(ElementType::from_code);
        kind.transpose()
            .map_err(|what| invalid(format!("{name} asks for {what}, which are not supported")))
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| invalid(format!("{name} is missing")))
}
