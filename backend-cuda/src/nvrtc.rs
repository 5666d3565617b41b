//! NVIDIA's compiler, found when the program runs.
//!
//! cudarc has bindings too, but looks for the names of only the version that it was built for.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

const HEADER: &str = "include/cuda_runtime.h";
const USUAL_TOOLKITS: [&str; 3] = ["/usr/local/cuda", "/opt/cuda", "/usr"];

type Program = *mut c_void;
type Text = *const c_char;

/// The library, and the headers that kernels include.
#[derive(Debug)]
pub(crate) struct Nvrtc {
    library: Library,
    toolkit: PathBuf,
}

impl Nvrtc {
    /// Says which part is missing, if one is.
    pub(crate) fn find() -> Result<Self, String> {
        let toolkit = toolkit(std::env::var_os("CUDA_PATH").map(PathBuf::from))?;
        let library = candidates(cfg!(windows), &toolkit)
            .into_iter()
            // SAFETY: these are NVIDIA's libraries, whose initializers may run at any time.
            .find_map(|path| unsafe { Library::new(path) }.ok())
            .ok_or("the NVRTC library was not found: install the CUDA toolkit, and put its libraries on the search path")?;
        Ok(Self { library, toolkit })
    }

    /// Where the toolkit's cuBLAS may be.
    pub(crate) fn cublas_candidates(&self) -> Vec<PathBuf> {
        let names: &[&str] = if cfg!(windows) {
            &["cublas64_13.dll", "cublas64_12.dll", "cublas64_11.dll"]
        } else {
            &[
                "libcublas.so",
                "libcublas.so.13",
                "libcublas.so.12",
                "libcublas.so.11",
            ]
        };
        places(names, cfg!(windows), &self.toolkit)
    }

    /// Calls a function that returns a status.
    ///
    /// # Safety
    ///
    /// `F` must be the type of the function `name`.
    unsafe fn call<F: Copy>(
        &self,
        name: &str,
        call: impl FnOnce(F) -> c_int,
    ) -> Result<(), String> {
        // SAFETY: the caller gives the right type, and the library outlives the call.
        let function = unsafe { self.library.get::<F>(name) };
        match call(*function.map_err(|_| format!("NVRTC has no {name}: it is too old"))?) {
            0 => Ok(()),
            status => Err(format!("{name} failed with status {status}")),
        }
    }

    pub(crate) fn version(&self) -> Result<String, String> {
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is that in `nvrtc.h`, and both pointers are live.
        unsafe { self.call("nvrtcVersion", |f: Version| f(&mut major, &mut minor)) }?;
        Ok(format!("{major}.{minor}"))
    }

    /// The options for a compute capability such as 80. They are those of CubeCL's own runtime.
    pub(crate) fn options(&self, capability: u32) -> Vec<String> {
        let specific = if capability >= 90 { "a" } else { "" };
        let mut options = vec![
            format!("--gpu-architecture=sm_{capability}{specific}"),
            "-lineinfo".into(),
        ];
        let folders = ["include", "include/cccl"].map(|folder| self.toolkit.join(folder));
        let folders = folders.iter().filter(|folder| folder.is_dir());
        options.extend(folders.map(|folder| format!("--include-path={}", folder.display())));
        options
    }

    /// Gives machine code, or the compiler's messages.
    pub(crate) fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>, String> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            Text,
            Text,
            c_int,
            *const Text,
            *const Text,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let terminated = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = terminated(source)?;
        let options = options
            .iter()
            .map(|option| terminated(option))
            .collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the types are those in `nvrtc.h`. The strings end in zeros and outlive the program,
        // which is live until the last call.
        unsafe {
            self.call("nvrtcCreateProgram", |f: Create| {
                f(&mut program, source.as_ptr(), null(), 0, null(), null())
            })?;
            let compiled = self.call("nvrtcCompileProgram", |f: Compile| {
                f(program, options.len() as c_int, options.as_ptr())
            });
            let result = match compiled {
                Ok(()) => self.output(program, "nvrtcGetCUBIN"),
                Err(status) => {
                    let log = self
                        .output(program, "nvrtcGetProgramLog")
                        .unwrap_or_default();
                    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                    Err(format!("{status}: {}", log.to_string_lossy()))
                }
            };
            self.call("nvrtcDestroyProgram", |f: Destroy| f(&mut program))?;
            result
        }
    }

    /// # Safety
    ///
    /// `program` must be live, and `getter` one of the functions that copy out a part of it.
    unsafe fn output(&self, program: Program, getter: &str) -> Result<Vec<u8>, String> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: the types are those in `nvrtc.h`, and the buffer has the size that NVRTC asks for.
        unsafe {
            self.call(&format!("{getter}Size"), |f: Size| f(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.call(getter, |f: Get| f(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

fn toolkit(chosen: Option<PathBuf>) -> Result<PathBuf, String> {
    let has_headers = |folder: &PathBuf| folder.join(HEADER).is_file();
    match chosen.filter(|folder| !folder.as_os_str().is_empty()) {
        Some(folder) if has_headers(&folder) => Ok(folder),
        Some(folder) => Err(format!(
            "the CUDA headers were not found: {} has no {HEADER}; set CUDA_PATH to the toolkit's folder",
            folder.display()
        )),
        None => USUAL_TOOLKITS.map(PathBuf::from).into_iter().find(has_headers).ok_or_else(|| {
            "the CUDA headers were not found: install the CUDA toolkit, or set CUDA_PATH to its folder".into()
        }),
    }
}

/// The library's names from CUDA 13 back to 11.2.
fn candidates(on_windows: bool, toolkit: &Path) -> Vec<PathBuf> {
    let names: &[&str] = if on_windows {
        &[
            "nvrtc64_130_0.dll",
            "nvrtc64_120_0.dll",
            "nvrtc64_112_0.dll",
        ]
    } else {
        &[
            "libnvrtc.so",
            "libnvrtc.so.13",
            "libnvrtc.so.12",
            "libnvrtc.so.11.2",
        ]
    };
    places(names, on_windows, toolkit)
}

/// Each of `names` on the search path, and then in the toolkit.
fn places(names: &[&str], on_windows: bool, toolkit: &Path) -> Vec<PathBuf> {
    let folders: &[&str] = if on_windows {
        &["bin", "bin/x64", "bin/x86_64"]
    } else {
        &["lib64", "lib"]
    };
    std::iter::once(PathBuf::new())
        .chain(folders.iter().map(|folder| toolkit.join(folder)))
        .flat_map(|folder| names.iter().map(move |name| folder.join(name)))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::{HEADER, candidates, toolkit};

    #[test]
    fn a_toolkit_without_headers_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let found = || toolkit(Some(folder.path().into()));
        assert!(
            found()
                .unwrap_err()
                .contains(&*folder.path().to_string_lossy())
        );
        std::fs::create_dir(folder.path().join("include")).unwrap();
        std::fs::write(folder.path().join(HEADER), "").unwrap();
        assert_eq!(found().unwrap(), folder.path());
    }

    #[test]
    fn cuda_12_and_13_are_both_looked_for() {
        for (on_windows, path) in [
            (true, "nvrtc64_120_0.dll"),
            (true, "cuda/bin/nvrtc64_120_0.dll"),
            (true, "cuda/bin/x64/nvrtc64_130_0.dll"),
            (false, "libnvrtc.so.12"),
            (false, "cuda/lib64/libnvrtc.so.13"),
        ] {
            assert!(
                candidates(on_windows, Path::new("cuda")).contains(&path.into()),
                "{path}"
            );
        }
    }
}
