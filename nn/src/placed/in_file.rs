//! A matrix that visits its device only while it is used.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorjack::{CoreError, DType, Device, Result, Tensor, Weight};

use crate::ParameterValue;
use crate::format::Conversion;

/// The most bytes that visit at once when nobody holds the matrix.
const RUN_BYTES: usize = 32 << 20;

pub(crate) struct InFile {
    conversion: Conversion,
    /// It is empty, and tells the device.
    pub(super) stand_in: Tensor,
    held: Mutex<Option<ParameterValue>>,
}

impl InFile {
    pub(crate) fn new(conversion: Conversion) -> Result<Self> {
        let stand_in = Tensor::zeros([0], DType::F32, &conversion.device)?;
        Ok(Self {
            conversion,
            stand_in,
            held: Mutex::default(),
        })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.conversion.shape()
    }

    /// On the device.
    pub(crate) fn bytes(&self) -> usize {
        self.shape()[0] * self.conversion.row_bytes()
    }

    fn device(&self) -> &Device {
        &self.conversion.device
    }

    fn held(&self) -> MutexGuard<'_, Option<ParameterValue>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Brings it to the device until [`release`](Self::release).
    pub(crate) fn hold(&self) -> Result<()> {
        let value = self.value()?;
        // The CPU reads the file in place, so nothing else would fetch its pages yet.
        if self.device().is_cpu() {
            self.conversion.read_ahead();
        }
        *self.held() = Some(value);
        Ok(())
    }

    pub(crate) fn release(&self) {
        *self.held() = None;
    }

    pub(super) fn value(&self) -> Result<ParameterValue> {
        let held = self.held().clone();
        held.map_or_else(|| self.conversion.load(), Ok)
    }
}

impl Weight for InFile {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        if let Some(held) = &*self.held() {
            return held.project(x, bias);
        }
        let (device, rows) = (self.device(), self.shape()[0]);
        let room = device
            .memory_limit()
            .map_or(RUN_BYTES, |it| RUN_BYTES.min(it / 4));
        let room = device.info().max_buffer_bytes().min(room as u64) as usize;
        let step = (room / self.conversion.row_bytes()).max(1);
        let outputs = (0..rows).step_by(step).map(|start| {
            let count = step.min(rows - start);
            let bias = bias.map(|it| it.narrow(0, start, count)).transpose()?;
            let output = self
                .conversion
                .load_rows(start..start + count)?
                .project(x, bias.as_ref())?;
            // A device that runs late would hold every run at once.
            device.synchronize().map(|()| output)
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, -1)
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let numbers: Vec<i64> = match ids.dtype() {
            DType::I64 => ids.to_vec()?,
            _ => ids
                .cast(DType::I32)?
                .to_vec::<i32>()?
                .into_iter()
                .map(Into::into)
                .collect(),
        };
        let rows = numbers.iter().map(|&id| {
            let row = usize::try_from(id).ok().filter(|&it| it < self.shape()[0]);
            row.map(|it| it..it + 1).ok_or_else(|| {
                CoreError::index_out_of_range("embedding", Some(id), self.shape()[0])
            })
        });
        let table = self
            .conversion
            .picked(rows.collect::<Result<_>>()?)
            .load()?;
        // The device of the ids carries their capture.
        let places = Tensor::from_vec(
            (0..numbers.len() as u32).collect(),
            ids.shape(),
            ids.device(),
        )?;
        table.weight().look_up(&places, dtype)
    }
}

impl fmt::Debug for InFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InFile({:?})", self.shape())
    }
}
