//! The wgpu backend of tensorjack: Vulkan, Metal and DirectX
