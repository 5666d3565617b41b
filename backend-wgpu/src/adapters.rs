//! Finding adapters, once.

use std::collections::HashMap;
use std::sync::OnceLock;

use tensorjack::{CoreError, Result};
use tensorjack_cubecl::cubecl::future::block_on;
use wgpu::{Adapter, Backend, DeviceType, Instance, InstanceFlags};

const HOW_TO_GET_ONE: &str = if cfg!(target_os = "linux") {
    "install your GPU's Vulkan driver, or for a software one, `apt-get install mesa-vulkan-drivers libvulkan1`"
} else {
    "install or update your GPU's driver"
};

pub(crate) struct Found {
    pub(crate) instance: Instance,
    /// Best first.
    pub(crate) adapters: Vec<Adapter>,
}

pub(crate) fn found() -> Result<&'static Found> {
    static FOUND: OnceLock<Option<Found>> = OnceLock::new();
    let found = FOUND.get_or_init(|| {
        let instance = instance()?;
        let listed = block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
        let mut adapters = each_card_once(listed, |adapter| {
            let about = adapter.get_info();
            (about.backend, (about.vendor, about.device))
        });
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        (!adapters.is_empty()).then_some(Found { instance, adapters })
    });
    found.as_ref().ok_or_else(|| {
        CoreError::device_not_available(format!(
            "no Vulkan, Metal or DirectX 12 adapter was found: {HOW_TO_GET_ONE}"
        ))
    })
}

/// Windows lists a card under both Vulkan and DirectX. Each model keeps the entries of the first
/// interface that lists it, so two cards of one model stay two. wgpu lists Vulkan first.
fn each_card_once<T>(listed: Vec<T>, identify: impl Fn(&T) -> (Backend, (u32, u32))) -> Vec<T> {
    let mut interfaces = HashMap::new();
    let is_first = |adapter: &T| {
        let (interface, model) = identify(adapter);
        *interfaces.entry(model).or_insert(interface) == interface
    };
    listed.into_iter().filter(is_first).collect()
}

/// A Vulkan instance that cannot draw. Asked for Wayland, Mesa looks for a display and prints an
/// error when there is none.
#[cfg(target_os = "linux")]
fn instance() -> Option<Instance> {
    use wgpu::hal::{InstanceDescriptor, api::Vulkan, vulkan};

    let descriptor = InstanceDescriptor {
        name: "tensorjack",
        flags: InstanceFlags::empty().with_env(),
        memory_budget_thresholds: Default::default(),
        backend_options: Default::default(),
        telemetry: None,
        display: None,
    };
    let windows = [
        c"VK_KHR_wayland_surface",
        c"VK_KHR_xcb_surface",
        c"VK_KHR_xlib_surface",
    ];
    let drop_windows = move |arguments: vulkan::CreateInstanceCallbackArgs<'_, '_, '_>| {
        arguments
            .extensions
            .retain(|extension| !windows.contains(extension));
    };
    // SAFETY: wgpu needs the extensions that the callback removes only to make a surface. The
    // instance stays in this crate, which makes none.
    unsafe {
        let instance =
            vulkan::Instance::init_with_callback(&descriptor, Some(Box::new(drop_windows)));
        Some(Instance::from_hal::<Vulkan>(instance.ok()?))
    }
}

#[cfg(not(target_os = "linux"))]
fn instance() -> Option<Instance> {
    Some(Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        flags: InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    }))
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};

    use super::each_card_once;

    #[test]
    fn a_card_with_two_interfaces_is_listed_once() {
        let (twin, without_vulkan) = ((0x10de, 0x2684), (0x8086, 0x0412));
        let listed = vec![
            (Vulkan, twin),
            (Vulkan, twin),
            (Dx12, twin),
            (Dx12, without_vulkan),
            (Dx12, twin),
        ];
        assert_eq!(
            each_card_once(listed, |&adapter| adapter),
            [(Vulkan, twin), (Vulkan, twin), (Dx12, without_vulkan)]
        );
    }
}
