//! From an adapter to a backend.

use std::sync::Arc;

use cubecl_wgpu::{RuntimeOptions, WgpuRuntime, WgpuSetup};
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::cubecl::Runtime;
use tensorjack_cubecl::{GpuBuilder, cache_folder};
use wgpu::{Adapter, Backend, DeviceType, Features};

const USED_FEATURES: Features = Features::SUBGROUP
    .union(Features::SHADER_INT64)
    .union(Features::SHADER_F16)
    .union(Features::SHADER_F64)
    .union(Features::SHADER_FLOAT32_ATOMIC)
    .union(Features::TIMESTAMP_QUERY);

pub(crate) fn describe((index, adapter): (usize, &Adapter)) -> DeviceInfo {
    let about = adapter.get_info();
    let kind = if about.device_type == DeviceType::Cpu {
        DeviceKind::SoftwareGpu
    } else {
        DeviceKind::Gpu
    };
    let description = match (&*about.name, about.backend) {
        ("", Backend::BrowserWebGpu) => "an adapter that the browser does not name".into(),
        (name, Backend::BrowserWebGpu) => name.into(),
        (name, interface) => format!("{name} through {interface:?}"),
    };
    DeviceInfo::new("wgpu", index, kind)
        .with_description(description)
        .with_max_buffer_bytes(adapter.limits().max_storage_buffer_binding_size)
}

pub(crate) async fn builder(
    instance: &wgpu::Instance,
    adapter: &wgpu::Adapter,
    limits: wgpu::Limits,
    info: DeviceInfo,
) -> Result<GpuBuilder<WgpuRuntime>> {
    let descriptor = wgpu::DeviceDescriptor {
        // CubeCL takes its features from the adapter, so the device must have those it may use.
        required_features: adapter.features() & USED_FEATURES,
        required_limits: limits,
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let (device, queue) = adapter.request_device(&descriptor).await.map_err(|error| {
        CoreError::device_not_available(format!(
            "{info} ({}) did not open: {error}",
            info.description()
        ))
        .with_source(error)
    })?;

    let (instance, backend) = (instance.clone(), adapter.get_info().backend);
    let setup = WgpuSetup {
        instance,
        adapter: adapter.clone(),
        device: device.clone(),
        queue,
        backend,
    };
    let options = RuntimeOptions {
        tasks_max: LAUNCHES_IN_BATCH,
        memory_config: Default::default(),
    };
    let builder = GpuBuilder::new(
        WgpuRuntime::client(&cubecl_wgpu::init_device(setup, options)),
        info,
    );
    // wgpu's own handler panics, on a thread where CubeCL would discard the panic.
    let (errors, losses) = (builder.faults(), builder.faults());
    device.on_uncaptured_error(Arc::new(move |error| {
        errors.record(one_line(&error.to_string()))
    }));
    device.set_device_lost_callback(move |_, reason| losses.record(reason));
    let about = adapter.get_info();
    let identity = format!(
        "wgpu {} {:?} {:x} {} {}",
        about.name, about.backend, about.device, about.driver, about.driver_info
    );
    Ok(builder.with_cache_folder(cache_folder(&identity)))
}

/// CubeCL stalls at a batch's 64th launch, to wait for the parameters it has written.
const LAUNCHES_IN_BATCH: usize = 32;

fn one_line(message: &str) -> String {
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use tensorjack::{DType, Device, Tensor};
    use tensorjack_cubecl::cubecl::future::block_on;

    use super::{builder, describe};
    use crate::adapters;

    fn limited(change: impl FnOnce(&mut wgpu::Limits)) -> Option<Device> {
        let found = adapters::found().ok()?;
        let adapter = &found.adapters[0];
        let (mut limits, info) = (adapter.limits(), describe((0, adapter)));
        change(&mut limits);
        let builder = block_on(builder(&found.instance, adapter, limits, info));
        Some(Device::new(builder.unwrap().build().unwrap()))
    }

    /// Metal has 31 slots, of which the parameters take one and wgpu's table of lengths another.
    /// WebGPU promises only 8.
    #[test]
    fn a_kernel_leaves_two_of_the_devices_bindings_free() {
        for bindings in [8, 31] {
            let Some(device) = limited(|limits| {
                limits.max_storage_buffers_per_shader_stage = bindings;
            }) else {
                return;
            };
            let launches = |count: u32, first: &dyn Fn(Tensor) -> Tensor| {
                let term = |i| Tensor::from_vec(vec![i as f32], [1, 1], &device).unwrap();
                let before = device.counters().launches;
                let sum = (2..=count).fold(first(term(1)), |sum, i| sum.add(&term(i)).unwrap());
                assert_eq!(sum.item::<f32>().unwrap(), (count * (count + 1) / 2) as f32);
                device.counters().launches - before
            };
            let (same, squared) = (|x| x, |x: Tensor| x.matmul(&x).unwrap());
            assert_eq!(
                [3, 2].map(|spare| launches(bindings - spare, &same)),
                [1, 2]
            );
            assert_eq!(
                [4, 3].map(|spare| launches(bindings - spare, &squared)),
                [1, 2]
            );
        }
    }

    #[test]
    fn memory_that_the_driver_refuses_is_an_error_and_the_device_lives_on() {
        // CubeCL does not know of this limit, so wgpu refuses as it would on a full device.
        let bindings = 128 << 20;
        let Some(device) = limited(|limits| {
            limits.max_buffer_size = bindings / 2;
            limits.max_storage_buffer_binding_size = bindings;
        }) else {
            return;
        };
        let kept = Tensor::from_vec(vec![1.0f32, 2.0], [2], &device).unwrap();

        let count = 20 << 20;
        for _ in 0..2 {
            let computed =
                Tensor::ones([count], DType::F32, &device).and_then(|ones| ones.cumsum(0));
            for result in [
                computed,
                Tensor::from_vec(vec![1.0f32; count], [count], &device),
            ] {
                let error = result.unwrap_err().to_string();
                assert!(
                    error.contains("out of memory") && error.contains(&(4 * count).to_string()),
                    "{error}"
                );
            }
            assert_eq!(kept.mul(2).unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0]);
        }
        // The page that CubeCL would put this in is over the limit.
        Tensor::from_vec(vec![1.0f32; count / 2], [count / 2], &device).unwrap();
        device.synchronize().unwrap();
    }
}
