//! CubeCL kernels for a downstream crate's [`CustomOp`](tensorjack::op::CustomOp).
//!
//! Write a `#[cube]` function, call its `expand` from [`GpuKernel::define`], and [`launch`] that
//! from the op's `run_kernel`. Nothing names a runtime, so one build serves CUDA and wgpu.

use std::fmt::Debug;
use std::hash::Hash;

use cubecl::prelude::{
    AddressType, Array, CubeDim, CubePrimitive, KernelBuilder, KernelId, KernelSettings,
    NativeExpand, Scope,
};
use tensorjack::backend::{Backend, Buffer, Operand};
use tensorjack::{CoreError, Result, Spec};

use crate::call::Call;
use crate::ir::{GROUP_SIZE, U32};
use crate::state::GpuBackend;

/// A kernel, as the values that decide its code. Each distinct value is compiled once.
pub trait GpuKernel: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    /// Declares every input and then every output, in the order given to [`launch`], and expands
    /// the kernel's function on them.
    fn define(&self, kernel: &mut Definition);

    /// The threads in a workgroup, which has one axis.
    fn group_size(&self) -> u32 {
        GROUP_SIZE
    }
}

/// A kernel that is being defined.
pub struct Definition {
    builder: KernelBuilder,
    /// The inputs that came before any output.
    inputs: usize,
    buffers: usize,
}

impl Definition {
    /// The next input: its elements, viewed as an array of `T`.
    pub fn input<T: CubePrimitive>(&mut self) -> NativeExpand<Array<T>> {
        self.inputs += usize::from(self.inputs == self.buffers);
        self.buffers += 1;
        let ty = T::as_type(&self.builder.scope);
        self.builder.input_array(ty).into()
    }

    /// The next output. It holds anything at first, so the kernel must write all of it.
    pub fn output<T: CubePrimitive>(&mut self) -> NativeExpand<Array<T>> {
        self.buffers += 1;
        let ty = T::as_type(&self.builder.scope);
        self.builder.output_array(ty).into()
    }

    /// The next parameter. Pass a float as its bits, and read it with `f32::reinterpret`.
    pub fn parameter(&mut self) -> NativeExpand<u32> {
        self.builder.scalar(U32.into()).into()
    }

    /// The first argument of a `#[cube]` function's `expand`.
    pub fn scope(&mut self) -> &mut Scope {
        &mut self.builder.scope
    }
}

/// Whether [`launch`] works on `backend`.
pub fn runs_on(backend: &dyn Backend) -> bool {
    GpuBackend::downcast(backend).is_some()
}

/// Runs `kernel` on the buffers of dense `inputs`, and gives a new buffer for each of `outputs`.
///
/// At least `threads` threads run, numbered by `ABSOLUTE_POS`. Accesses out of bounds are dropped.
/// A kernel that does not compile, or that stores a type the device lacks, is an error.
pub fn launch<K: GpuKernel>(
    backend: &dyn Backend,
    kernel: K,
    threads: usize,
    inputs: &[Operand],
    parameters: &[u32],
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    let name = std::any::type_name::<K>();
    let gpu = &GpuBackend::of(backend, name)?.gpu;
    if let Some(position) = inputs.iter().position(|input| !input.layout().is_dense()) {
        let message =
            format!("input {position} is not dense; answer `Support::Dense` to have it copied");
        return Err(CoreError::invalid_argument(name, message));
    }
    let call = Call::new(gpu, inputs)?;
    let results = outputs
        .iter()
        .map(|output| gpu.empty(output.shape(), output.dtype()))
        .collect::<Result<Vec<_>>>()?;
    let buffers = call
        .arrays
        .iter()
        .chain(&results)
        .map(|array| (&*array.memory, array.layout.numel() * array.dtype.size()));

    let (group_size, input_count) = (kernel.group_size(), inputs.len());
    let key = KernelId::new::<K>().info((kernel.clone(), input_count));
    let define = move || {
        let mut definition = Definition {
            builder: KernelBuilder::new(),
            inputs: 0,
            buffers: 0,
        };
        AddressType::U32.register(definition.scope());
        kernel.define(&mut definition);
        if definition.inputs != input_count {
            let message = format!(
                "it declares {} inputs before its first output, and got {input_count}",
                definition.inputs
            );
            definition.scope().push_error(message);
        }
        let settings = KernelSettings::default().cube_dim(CubeDim::new_1d(group_size));
        definition
            .builder
            .build(settings.kernel_name("custom_kernel"))
    };
    let groups = threads.div_ceil(group_size.max(1) as usize);
    gpu.launch_foreign(
        (key, name),
        define,
        groups,
        buffers.collect(),
        parameters.to_vec(),
    )?;
    Ok(call.results(results))
}
