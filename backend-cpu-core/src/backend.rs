//! The backend: transfers, and which kernel runs each primitive.

use std::sync::Arc;

use tensorjack::backend::{
    AddressSpace, Backend, Buffer, DeviceInfo, DeviceKind, Loan, Meter, Operand, Support,
};
use tensorjack::op::{Op, Primitive};
use tensorjack::{CoreError, DType, HostBytes, Result, Spec};

use crate::composites;
use crate::cpu::Cpu;
use crate::input::Input;
use crate::kernels::{copy, create, elementwise, index, order, product, reduce, scan};
use crate::memory::reserve;
use crate::parallel::caught;
use crate::storage::{Bytes, Data, Storage};

impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("cpu", 0, DeviceKind::Cpu)
            .with_description(format!("{} with {}", std::env::consts::ARCH, self.level))
            .with_memory_bytes(crate::memory::installed_bytes())
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        use DType::*;
        matches!(dtype, Bool | U8 | U32 | I32 | I64 | F16 | BF16 | F32 | F64)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        if bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            let reservation = self.meter.reserve(bytes.len())?;
            return Ok(Storage::buffer(Data::Host(bytes), reservation));
        }
        self.filled(bytes.len(), |aligned| {
            aligned.copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        let (input, len) = (
            Input::new(operand)?,
            operand.layout().numel() * operand.dtype().size(),
        );
        let mut bytes = Vec::new();
        reserve(&mut bytes, len)?;
        bytes.extend_from_slice(&input.all()[..len]);
        Ok(bytes)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.meter.count_launch();
        let output = &outputs[0];
        caught(|| {
            Ok(vec![match *op {
                Primitive::Fill { value, .. } => create::fill(self, value, output),
                Primitive::Iota { len } => create::iota(self, len),
                Primitive::RandomBits { len, seed } => create::random_bits(self, len, seed),
                Primitive::Copy | Primitive::Bitcast { .. } => copy::dense(self, &inputs[0]),
                Primitive::Cast { dtype } => copy::cast(self, &inputs[0], dtype),
                Primitive::WriteSlice { dim, start } => copy::write_slice(self, inputs, dim, start),
                Primitive::Unary(op) => elementwise::unary(self, op, inputs, output),
                Primitive::Binary(op) => elementwise::binary(self, op, inputs, output),
                Primitive::Compare(op) => elementwise::compare(self, op, inputs, output),
                Primitive::Select => elementwise::select(self, inputs, output),
                Primitive::Reduce { op, dim } => {
                    reduce::reduce(self, op, &inputs[0], dim..dim + 1, output)
                }
                Primitive::Scan { dim } => scan::scan(self, &inputs[0], dim, output),
                Primitive::ArgReduce { op, dim } => {
                    order::arg_reduce(self, op, &inputs[0], dim, output)
                }
                Primitive::Sort { dim, descending } => {
                    return order::sort(self, &inputs[0], dim, descending);
                }
                Primitive::Gather { dim, ref origin } => {
                    index::gather(self, origin, inputs, dim, output)
                }
                Primitive::Scatter {
                    dim,
                    mode,
                    ref origin,
                } => index::scatter(self, origin, mode, inputs, dim),
                Primitive::Matmul { .. } => product::matmul(self, &inputs[0], &inputs[1], output),
            }?])
        })
    }

    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        if matches!(op, Op::Primitive(_)) || composites::select(op, inputs, |_, _| ()).is_some() {
            Support::Strided
        } else {
            Support::Declined
        }
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.meter.count_launch();
        let result =
            composites::select(op, inputs, |x, kernel| caught(|| kernel(self, x, outputs)));
        let missing = || CoreError::not_implemented(format!("a CPU kernel for {}", op.name()));
        result.ok_or_else(missing)?
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        Some(self.meter.clone())
    }

    fn lend(&self, operand: &Operand) -> Option<Result<Loan>> {
        let buffer = operand.buffer();
        let lend = |storage: &Storage| {
            // candle may write to its own at any time.
            let Bytes::Plain(bytes) = storage.bytes() else {
                let message = "this memory is candle's; copy the tensor with `from_candle`";
                return Err(CoreError::invalid_argument("lend", message));
            };
            // SAFETY: the clone keeps the bytes alive, and nothing writes to a buffer that is shared.
            Ok(unsafe {
                Loan::new(
                    AddressSpace::Host,
                    bytes.as_ptr(),
                    bytes.len(),
                    buffer.clone(),
                )
            })
        };
        Some(buffer.get().and_then(lend))
    }

    fn adopt(&self, loan: Loan, dtype: DType) -> Option<Result<(Buffer, usize)>> {
        struct OnHost(Loan);
        impl AsRef<[u8]> for OnHost {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: a loan in the host's space is readable and unchanged while it lives.
                unsafe { std::slice::from_raw_parts(self.0.start(), self.0.bytes()) }
            }
        }
        if loan.space() != AddressSpace::Host {
            let message = format!("the CPU cannot read {loan:?}");
            return Some(Err(CoreError::invalid_argument("from_loan", message)));
        }
        let whole = loan.bytes() / dtype.size() * dtype.size();
        let bytes = HostBytes::new(OnHost(loan)).slice(0..whole)?;
        Some(self.upload(bytes, dtype).map(|buffer| (buffer, 0)))
    }
}
