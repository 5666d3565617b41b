//! Finding out what is installed, through calls that do not panic when it is not.

use std::path::PathBuf;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::{CudaContext, DriverError, result::device};
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, Result};

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    // SAFETY: these only try to load NVIDIA's libraries, whose initializers may run at any time.
    let (has_driver, has_nvrtc) = unsafe {
        (
            cudarc::driver::sys::is_culib_present(),
            cudarc::nvrtc::sys::is_culib_present(),
        )
    };
    if let Some(missing) = first_missing(has_driver, has_nvrtc, cubecl_cuda::install::cuda_path()) {
        return Err(CoreError::device_not_available(missing));
    }
    let listed = CudaContext::device_count()
        .and_then(|count| (0..count).map(describe).collect::<Result<Vec<_>, _>>());
    match listed {
        Ok(devices) if devices.is_empty() => Err(CoreError::device_not_available(
            "NVIDIA's driver found no GPU",
        )),
        Ok(devices) => Ok(devices),
        Err(error) => Err(CoreError::device_not_available(format!(
            "NVIDIA's driver found no usable GPU: {error}"
        ))),
    }
}

fn first_missing(has_driver: bool, has_nvrtc: bool, toolkit: Option<PathBuf>) -> Option<String> {
    const HEADER: &str = "include/cuda_runtime.h";
    Some(match toolkit {
        _ if !has_driver => "NVIDIA's driver (libcuda) was not found".into(),
        _ if !has_nvrtc => "the NVRTC library was not found: install the CUDA toolkit, and put its libraries on the search path".into(),
        None => "the CUDA headers were not found: install the CUDA toolkit, or set CUDA_PATH to its folder".into(),
        Some(folder) if !folder.join(HEADER).is_file() => {
            format!("the CUDA headers were not found: {} has no {HEADER}; set CUDA_PATH to the toolkit's folder", folder.display())
        }
        Some(_) => return None,
    })
}

fn describe(ordinal: i32) -> Result<DeviceInfo, DriverError> {
    let gpu = device::get(ordinal)?;
    // SAFETY: the driver has just returned `gpu`.
    let (bytes, major, minor) = unsafe {
        let attribute = |which| device::get_attribute(gpu, which);
        (
            device::total_mem(gpu)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        )
    };
    let description = format!(
        "{}, sm_{major}{minor}, {} GiB",
        device::get_name(gpu)?,
        bytes >> 30
    );
    // CubeCL's largest page is a quarter of the memory.
    Ok(DeviceInfo::new("cuda", ordinal as usize, DeviceKind::Gpu)
        .with_description(description)
        .with_max_buffer_bytes(bytes as u64 / 4))
}

#[cfg(test)]
mod tests {
    use super::first_missing;

    #[test]
    fn the_missing_part_is_named() {
        let toolkit = tempfile::tempdir().unwrap();
        let missing = |driver, nvrtc| first_missing(driver, nvrtc, Some(toolkit.path().into()));
        assert!(missing(false, false).unwrap().contains("driver"));
        assert!(missing(true, false).unwrap().contains("NVRTC"));
        assert!(
            missing(true, true)
                .unwrap()
                .contains(&*toolkit.path().to_string_lossy())
        );
        assert!(
            first_missing(true, true, None)
                .unwrap()
                .contains("CUDA_PATH")
        );

        std::fs::create_dir(toolkit.path().join("include")).unwrap();
        std::fs::write(toolkit.path().join("include/cuda_runtime.h"), "").unwrap();
        assert_eq!(missing(true, true), None);
    }
}
