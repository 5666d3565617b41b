//! The CPU backend with one fault planted in it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tensorjack::backend::{
    Backend, Buffer, DeviceInfo, DeviceKind, Meter, Operand, Reservation, Support,
};
use tensorjack::op::{Op, Primitive};
use tensorjack::{DType, Device, HostBytes, Layout, Result, Spec, Tensor};

/// What a faulty kernel gives in place of the first result.
pub type Kernel = fn(&Launch<'_>) -> Result<Tensor>;

/// A buffer that can be overwritten, as a real device's can: a vector on the good device.
pub struct Memory {
    pub contents: Mutex<Tensor>,
    _counted: Reservation,
}

/// One call of the op that has the fault.
pub struct Launch<'a> {
    pub op: &'a Op,
    /// On the good device.
    pub inputs: Vec<Tensor>,
    pub memory: Vec<Arc<Memory>>,
    /// Whether the first operand may be overwritten.
    pub reusable: bool,
    pub backend: &'a Faulty,
    second_result: Mutex<Option<Tensor>>,
}

impl Launch<'_> {
    pub fn x(&self) -> &Tensor {
        &self.inputs[0]
    }

    /// The right result.
    pub fn right(&self) -> Result<Tensor> {
        self.run(self.op.clone())
    }

    /// Another op, on the same inputs.
    pub fn run(&self, op: impl Into<Op>) -> Result<Tensor> {
        self.apply(&op.into(), &self.inputs)
    }

    /// The op, with one input replaced.
    pub fn with(&self, place: usize, input: Tensor) -> Result<Tensor> {
        let mut inputs = self.inputs.clone();
        inputs[place] = input;
        self.apply(self.op, &inputs)
    }

    /// The op, with each input replaced by what `change` makes of it.
    pub fn with_each(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.apply(
            self.op,
            &self.inputs.iter().map(change).collect::<Result<Vec<_>>>()?,
        )
    }

    fn apply(&self, op: &Op, inputs: &[Tensor]) -> Result<Tensor> {
        let results = Tensor::apply(op, &inputs.iter().collect::<Vec<_>>(), &self.backend.good)?;
        *self.second_result.lock().unwrap() = results.get(1).cloned();
        Ok(results[0].clone())
    }

    /// Changes the positions that the last sort gave.
    pub fn change_positions(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
        let mut positions = self.second_result.lock().unwrap();
        *positions = positions.as_ref().map(change).transpose()?;
        Ok(())
    }

    /// The op, with one input read through the wrong strides and offset, and zeros past its buffer.
    pub fn misread(&self, place: usize, strides: &[usize], offset: usize) -> Result<Tensor> {
        let shape = self.inputs[place].shape();
        let end = Layout::strided(shape.iter().copied().zip(strides.iter().copied()), offset).end();
        let memory = self.memory[place]
            .contents
            .lock()
            .unwrap()
            .pad([[0, end]], 0)?;
        self.with(place, memory.as_strided(shape, strides, offset)?)
    }
}

pub struct Faulty {
    pub good: Device,
    pub meter: Arc<Meter>,
    /// Every buffer made, in order.
    pub allocations: Mutex<Vec<Weak<Memory>>>,
    /// For a kernel that caches by shape.
    pub plans: Mutex<HashMap<Vec<usize>, Op>>,
    pub op: &'static str,
    pub kernel: Kernel,
    pub lacks: &'static [DType],
    pub stores: &'static [DType],
    pub max_buffer_bytes: u64,
}

impl Faulty {
    /// A backend on which `kernel` runs the op named `op`.
    pub fn new(op: &'static str, kernel: Kernel) -> Self {
        Self {
            good: tensorjack_cpu::device().unwrap(),
            meter: Meter::new(),
            allocations: Mutex::default(),
            plans: Mutex::default(),
            op,
            kernel,
            lacks: &[],
            stores: &[],
            max_buffer_bytes: u64::MAX,
        }
    }

    pub fn open(self) -> Device {
        Device::new(Arc::new(self))
    }

    /// Such a device, with all dtypes but `lacks`.
    pub fn device(op: &'static str, kernel: Kernel, lacks: &'static [DType]) -> Device {
        Self {
            lacks,
            ..Self::new(op, kernel)
        }
        .open()
    }

    fn buffer(&self, tensor: &Tensor) -> Result<Buffer> {
        let contents = Mutex::new(tensor.contiguous()?.reshape([tensor.numel()])?);
        let memory = Arc::new(Memory {
            contents,
            _counted: self.meter.reserve(tensor.spec().byte_len())?,
        });
        self.allocations
            .lock()
            .unwrap()
            .push(Arc::downgrade(&memory));
        Ok(Buffer::new(memory))
    }
}

fn memory(operand: &Operand) -> Result<Arc<Memory>> {
    operand.buffer().get().cloned()
}

fn tensor(operand: &Operand) -> Result<Tensor> {
    let layout = operand.layout();
    memory(operand)?.contents.lock().unwrap().as_strided(
        layout.shape(),
        layout.strides(),
        layout.offset(),
    )
}

impl Backend for Faulty {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("faulty", 0, DeviceKind::Cpu).with_max_buffer_bytes(self.max_buffer_bytes)
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        !self.lacks.contains(&dtype)
    }

    fn stores_dtype(&self, dtype: DType) -> bool {
        self.stores.contains(&dtype)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        let length = bytes.len() / dtype.size();
        self.buffer(&Tensor::from_bytes(bytes, [length], dtype, &self.good)?)
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        tensor(operand)?.to_bytes()
    }

    fn support(&self, op: &Op, _inputs: &[Operand]) -> Support {
        if !op.is_composite() || op.name() == self.op {
            Support::Strided
        } else {
            Support::Declined
        }
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.run_composite(&op.clone().into(), inputs, outputs)
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        _outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let launch = Launch {
            op,
            reusable: inputs
                .first_mut()
                .is_some_and(|first| first.reusable::<Arc<Memory>>().is_some()),
            inputs: inputs.iter().map(tensor).collect::<Result<_>>()?,
            memory: inputs.iter().map(memory).collect::<Result<_>>()?,
            backend: self,
            second_result: Mutex::default(),
        };
        let first = if op.name() == self.op {
            (self.kernel)(&launch)?
        } else {
            launch.right()?
        };
        let second = launch.second_result.into_inner().unwrap();
        [first]
            .iter()
            .chain(&second)
            .map(|result| self.buffer(result))
            .collect()
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        Some(self.meter.clone())
    }
}
