//! Finding out what is installed, before CubeCL panics on what is not.

use std::ffi::c_char;
use std::path::Path;
use std::process::Command;

use cubecl_cpp::hip::arch::AMDArchitecture;
use cubecl_cpp::shared::Architecture;
use cubecl_hip_sys::{
    HIP_SUCCESS, hipDeviceProp_tR0600, hipGetDeviceCount, hipGetDevicePropertiesR0600,
    hipRuntimeGetVersion,
};
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, Result};

const HEADER: &str = "include/hip/hip_runtime.h";

pub(crate) fn gpus() -> Result<Vec<Gpu>> {
    let missing = |what: String| Err(CoreError::device_not_available(what));
    if !cubecl_hip_sys::is_available() {
        return missing(
            "the HIP libraries (amdhip64 and hiprtc) were not found: install ROCm 6 or later, or set ROCM_PATH to its folder".into(),
        );
    }
    let mut count = 0;
    // SAFETY: the library is loaded, and the pointer is live.
    let status = unsafe { hipGetDeviceCount(&mut count) };
    if status != HIP_SUCCESS || count == 0 {
        return missing(format!(
            "HIP found no AMD GPU (status {status}): it needs the amdgpu driver, and on Linux access to /dev/kfd"
        ));
    }
    let mut version = 0;
    // SAFETY: as above.
    unsafe { hipRuntimeGetVersion(&mut version) };
    // Looking up a function that came later would abort the process.
    if version < 60_000_000 {
        return missing(format!(
            "HIP has version {version}: install ROCm 6 or later"
        ));
    }
    check_headers().map_err(CoreError::device_not_available)?;
    (0..count).map(Gpu::query).collect()
}

/// Asks as CubeCL does before each compilation, which takes any message for a failure.
fn check_headers() -> Result<(), String> {
    let output = Command::new("hipconfig")
        .arg("-p")
        .output()
        .map_err(|error| {
            format!("`hipconfig` did not run ({error}): put the `bin` folder of ROCm on the PATH")
        })?;
    let [folder, complaint] =
        [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if !complaint.is_empty() {
        return Err(format!("`hipconfig -p` said: {}", complaint.trim()));
    }
    match Path::new(folder.trim()).join(HEADER) {
        header if header.is_file() => Ok(()),
        header => Err(format!(
            "the HIP headers were not found: there is no {}",
            header.display()
        )),
    }
}

/// What the driver says of a device.
pub(crate) struct Gpu {
    index: usize,
    name: String,
    /// As in `gfx90a`.
    architecture: String,
    wavefront: u32,
    bytes: u64,
}

fn text(characters: &[c_char]) -> String {
    let bytes = characters
        .iter()
        .map(|&it| it as u8)
        .take_while(|&it| it != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into()
}

impl Gpu {
    fn query(index: i32) -> Result<Self> {
        // SAFETY: the structure is plain numbers, for which zeros are valid, and the call fills it.
        let (status, about) = unsafe {
            let mut about: hipDeviceProp_tR0600 = std::mem::zeroed();
            (hipGetDevicePropertiesR0600(&mut about, index), about)
        };
        if status != HIP_SUCCESS {
            return Err(CoreError::device_not_available(format!(
                "HIP could not describe GPU {index} (status {status})"
            )));
        }
        Ok(Self {
            index: index as usize,
            name: text(&about.name),
            // Its features follow a colon.
            architecture: text(&about.gcnArchName).split(':').take(1).collect(),
            wavefront: about.warpSize as u32,
            bytes: about.totalGlobalMem as u64,
        })
    }

    pub(crate) fn check_architecture(&self) -> Result<()> {
        match AMDArchitecture::parse(&self.architecture) {
            Ok(known) if known.warp_size() == self.wavefront => Ok(()),
            _ => Err(CoreError::device_not_available(format!(
                "CubeCL 0.10 has no support for {}; it has gfx908, gfx90a, gfx94x and gfx10 to gfx12",
                self.architecture
            ))),
        }
    }

    pub(crate) fn info(&self) -> DeviceInfo {
        let Self {
            name,
            architecture,
            bytes,
            ..
        } = self;
        DeviceInfo::new("rocm", self.index, DeviceKind::Gpu)
            .with_description(format!("{name}, {architecture}, {} GiB", bytes >> 30))
            .with_memory_bytes(Some(*bytes))
    }
}
