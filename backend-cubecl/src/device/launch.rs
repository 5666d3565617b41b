//! Compiling each kernel once, and launching it.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use cubecl::hash::StableHasher;
use cubecl::ir::{ElemType, StorageType};
use cubecl::prelude::{
    AddressType, CubeCount, CubeKernel, KernelDefinition, KernelId, KernelMetadata,
};
use cubecl::server::{KernelArguments, MetadataBindingInfo};
use tensorjack::backend::KernelVariant;
use tensorjack::{CoreError, Result};
use web_time::Instant;

use super::client::{Dispatch, panic_message};
use super::usage::lasting;
use super::variants::TENSOR_CORES;
use super::{Gpu, MAX_ELEMENTS, Memory, Target, Variant, lock};
use crate::ir::{GROUP_SIZE, record};

/// Everything that decides a kernel's code. Sizes are parameters, and do not belong here.
pub(crate) trait Kernel: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    const NAME: &'static str;

    /// Issues the kernel's instructions, declaring buffers and parameters in the order in which
    /// its launch gives them.
    fn write(&self);

    /// Its name in the counters, if it is one of several ways to multiply.
    fn variant(&self) -> Option<String> {
        None
    }
}

/// The buffers and the parameters of a launch.
pub(crate) struct Arguments<'a> {
    buffers: Vec<&'a Memory>,
    words: Vec<u32>,
    /// For the counters.
    pub(crate) multiply_adds: u64,
}

impl<'a> Arguments<'a> {
    /// For one of our kernels, on `groups` workgroups.
    pub(crate) fn for_groups(groups: usize) -> Self {
        let mut words = Vec::with_capacity(64);
        words.extend([0, u32::try_from(groups).unwrap_or(u32::MAX)]);
        Self {
            buffers: Vec::with_capacity(8),
            words,
            multiply_adds: 0,
        }
    }

    /// For one of our kernels, on at least `threads` threads.
    pub(crate) fn for_threads(threads: usize) -> Self {
        Self::for_groups(threads.div_ceil(GROUP_SIZE as usize))
    }

    pub(crate) fn buffer(&mut self, memory: &'a Memory) {
        self.buffers.push(memory);
    }

    /// Adds sizes or positions, which are all within [`MAX_ELEMENTS`].
    pub(crate) fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) {
        self.words.extend(sizes.into_iter().map(|size| size as u32));
    }

    pub(crate) fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        self.words.extend(words);
    }
}

/// Gives a kernel's definition for a target, and the variants that went into it.
type Define = dyn Fn(Target) -> (KernelDefinition, Vec<Variant>) + Send + Sync;

/// A kernel as CubeCL takes it.
#[derive(Clone)]
pub(crate) struct Task(Arc<Compiled>);

struct Compiled {
    id: KernelId,
    name: &'static str,
    define: Box<Define>,
    target: Target,
    checks_bounds: bool,
    /// The bytes in one item of each buffer.
    item_sizes: Vec<usize>,
    parameters: usize,
    /// What a launch counts toward: the kernel's own variant, if any, and then those within it.
    variants: Vec<KernelVariant>,
}

impl Task {
    pub(super) fn label(&self) -> String {
        format!("the kernel `{}`", self.0.name)
    }

    pub(super) fn checks_bounds(&self) -> bool {
        self.0.checks_bounds
    }
}

impl KernelMetadata for Task {
    fn name(&self) -> &'static str {
        self.0.name
    }

    fn id(&self) -> KernelId {
        self.0.id.clone()
    }

    fn address_type(&self) -> StorageType {
        AddressType::U32.unsigned_type()
    }
}

impl CubeKernel for Task {
    fn define(&self) -> KernelDefinition {
        (self.0.define)(self.0.target).0
    }
}

/// The kernels that have run on a device.
#[derive(Default)]
pub(crate) struct Kernels(Mutex<HashMap<(KernelId, Option<Target>), Task>>);

/// A kernel that may not have been compiled yet.
struct Source<'a> {
    key: KernelId,
    name: &'static str,
    checks_bounds: bool,
    define: &'a dyn Fn() -> Box<Define>,
    variant: &'a dyn Fn() -> Option<String>,
    multiply_adds: u64,
}

impl Gpu {
    pub(crate) fn launch<K: Kernel>(&self, kernel: K, arguments: Arguments<'_>) -> Result<()> {
        let groups = arguments.words[1] as usize;
        let kernel = Arc::new(kernel);
        let define = || -> Box<Define> {
            let kernel = kernel.clone();
            Box::new(move |target| record(K::NAME, target, || kernel.write()))
        };
        let key = KernelId::new::<K>().info(kernel.clone());
        let buffers = arguments
            .buffers
            .iter()
            .map(|memory| (*memory, memory.bytes()))
            .collect();
        self.dispatch(
            Source {
                key,
                name: K::NAME,
                checks_bounds: false,
                define: &define,
                variant: &|| kernel.variant(),
                multiply_adds: arguments.multiply_adds,
            },
            groups,
            buffers,
            arguments.words,
        )
    }

    /// Launches another crate's kernel, with bounds checks. Each buffer comes with its length in bytes.
    pub(crate) fn launch_foreign(
        &self,
        (key, name): (KernelId, &'static str),
        define: impl Fn() -> KernelDefinition + Clone + Send + Sync + 'static,
        groups: usize,
        buffers: Vec<(&Memory, usize)>,
        parameters: Vec<u32>,
    ) -> Result<()> {
        let define = || -> Box<Define> {
            let define = define.clone();
            Box::new(move |_| (define(), Vec::new()))
        };
        self.dispatch(
            Source {
                key,
                name,
                checks_bounds: true,
                define: &define,
                variant: &|| None,
                multiply_adds: 0,
            },
            groups,
            buffers,
            parameters,
        )
    }

    fn dispatch(
        &self,
        source: Source<'_>,
        groups: usize,
        buffers: Vec<(&Memory, usize)>,
        mut words: Vec<u32>,
    ) -> Result<()> {
        let key = (source.key.clone(), self.trial);
        let known = lock(&self.kernels.0).get(&key).cloned();
        let task = known.clone().map_or_else(|| self.prepare(&source), Ok)?;
        let (given, wanted) = (
            (buffers.len(), words.len()),
            (task.0.item_sizes.len(), task.0.parameters),
        );
        if given != wanted {
            let name = task.label();
            return Err(CoreError::kernel(format!(
                "{name} takes {wanted:?} buffers and parameters, and got {given:?}"
            )));
        }

        // CubeCL expects the parameters, padded to eight bytes, then two lengths for each buffer.
        words.resize(words.len().next_multiple_of(2), 0);
        let lengths = buffers
            .iter()
            .zip(&task.0.item_sizes)
            .map(|((_, bytes), size)| (bytes / size) as u32);
        words.extend(lengths.clone().chain(lengths));
        let data: Vec<u64> = words
            .chunks_exact(2)
            .map(|pair| u64::from(pair[0]) | u64::from(pair[1]) << 32)
            .collect();
        let arguments = KernelArguments::new()
            .with_buffers(
                buffers
                    .iter()
                    .map(|(memory, _)| memory.handle().binding())
                    .collect(),
            )
            .with_info(MetadataBindingInfo {
                dynamic_metadata_offset: data.len(),
                data,
            });
        let dispatch = Dispatch {
            task: task.clone(),
            count: self.grid(&task, groups)?,
            arguments,
        };

        if known.is_some() {
            self.client.launch_again(dispatch);
        } else {
            let start = Instant::now();
            self.client.launch_first(dispatch)?;
            tracing::debug!(
                kernel = source.name,
                seconds = start.elapsed().as_secs_f32(),
                "compiled"
            );
            tracing::trace!(kernel = ?source.key, "compiled");
            self.meter.count_compilation();
            lock(&self.kernels.0).insert(key, task.clone());
        }
        self.count_launch(&task.0.variants, source.multiply_adds);
        Ok(())
    }

    pub(crate) fn count_launch(&self, variants: &[KernelVariant], multiply_adds: u64) {
        self.meter.count_launch();
        if self.is_counted {
            self.usage.count(variants, multiply_adds);
        }
    }

    /// Folds workgroups into two axes, since one holds as few as 65,535.
    fn grid(&self, task: &Task, groups: usize) -> Result<CubeCount> {
        let (widest, tallest, _) = self.properties.hardware.max_cube_count;
        let limit = (widest as usize)
            .saturating_mul(tallest as usize)
            .min(MAX_ELEMENTS / 2);
        if !(1..=limit).contains(&groups) {
            let name = task.label();
            return Err(CoreError::kernel(format!(
                "{name} needs {groups} workgroups, and the device runs 1 to {limit}"
            )));
        }
        let height = groups.div_ceil(widest as usize);
        Ok(CubeCount::Static(
            groups.div_ceil(height) as u32,
            height as u32,
            1,
        ))
    }

    /// Settles which variants the kernel gets, and checks what would panic CubeCL's thread.
    fn prepare(&self, source: &Source<'_>) -> Result<Task> {
        let (name, define) = (source.name, (source.define)());
        let fail = |cause: String| CoreError::kernel(format!("the kernel `{name}` {cause}"));
        let mut target = self.trial.unwrap_or(self.variants.offered());
        let (definition, variants) =
            catch_unwind(AssertUnwindSafe(|| define(target))).map_err(|panic| {
                fail(format!(
                    "panicked while it was defined: {}",
                    panic_message(&*panic)
                ))
            })?;
        let mut names = Vec::from_iter((source.variant)());
        for variant in variants {
            match self.trusts(variant)? {
                true => names.push(variant.to_string()),
                false => target = target.without(variant),
            }
        }
        let counted = |name: &String| {
            let mut variant = KernelVariant::new(lasting(name));
            variant.tensor_cores = name.starts_with(TENSOR_CORES);
            variant
        };

        let types = definition.buffers.iter().map(|buffer| buffer.ty);
        let is_storable =
            |element: ElemType| element != ElemType::Bool && self.properties.supports_type(element);
        if let Some(ty) = types.clone().find(|ty| !is_storable(ty.elem_type())) {
            return Err(fail(format!(
                "has a buffer of {ty}, a type that this device's kernels cannot store"
            )));
        }
        let (count, limit) = (types.len(), self.max_buffers());
        if count > limit {
            return Err(fail(format!(
                "has {count} buffers, and the device allows {limit}"
            )));
        }
        // Quick to compare, and still safe as the key of CubeCL's optional cache on disk.
        let code = StableHasher::hash_one(&definition.body);
        let fingerprint = (source.key.stable_hash(), target, code);
        Ok(Task(Arc::new(Compiled {
            id: KernelId::new::<Task>()
                .cube_dim(definition.cube_dim)
                .info(fingerprint),
            name,
            target,
            checks_bounds: source.checks_bounds,
            item_sizes: types.map(|ty| ty.size()).collect(),
            parameters: definition.scalars.iter().map(|scalar| scalar.count).sum(),
            variants: names.iter().map(counted).collect(),
            define,
        })))
    }
}
