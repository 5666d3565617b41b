//! The conformance suite on an AMD GPU, and what can be checked without one.

use tensorjack::{Device, DeviceConfig, Result, get_device};
use tensorjack_rocm as _;

fn open() -> Result<Device> {
    get_device(&DeviceConfig::new().with_backend("rocm"))
}

tensorjack_conformance::conformance_tests!(open());

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod emulated {
    use std::process::Command;

    use tensorjack_conformance::Suite;

    use super::open;

    /// Runs the calling test again on the emulator as `architecture`, through `wrapper`. There, runs `body`.
    fn emulated(architecture: &str, wrapper: &[&str], body: impl FnOnce()) {
        if std::env::var_os("EMULATOR_GFX").is_some() {
            return body();
        }
        let script = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../backend-cuda/scripts/emulated"
        );
        let output = Command::new(script)
            .args(wrapper)
            .arg(std::env::current_exe().unwrap())
            .args([
                "--exact",
                std::thread::current().name().unwrap(),
                "--nocapture",
            ])
            .envs([("EMULATOR_GFX", architecture), ("TENSORJACK_CACHE", "off")])
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(
            log.contains(" 1 passed") && !log.contains("panicked"),
            "{log}"
        );
    }

    fn assert_refused(cause: &str) {
        let error = open().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn planes_of_64_reduce_rightly() {
        emulated("90a", &[], || {
            let device = open().unwrap();
            for op in ["sum", "argmax", "softmax", "attention"] {
                let suite = Suite::new().with_filter(format!("/{op}/f32/contiguous/"));
                let large = ["grown/", "models/", "limits/", "history/", "giant"];
                let report = large.into_iter().fold(suite, Suite::with_skip).run(&device);
                assert!(report.passed() && report.passed_count() > 3, "{report}");
            }
            let counters = device.counters();
            let shuffles = counters
                .variants()
                .iter()
                .find(|it| it.name == "plane-shuffles");
            assert!(shuffles.unwrap().launches > 0);
        });
    }

    #[test]
    fn an_unknown_architecture_is_named() {
        emulated("906", &[], || assert_refused("no support for gfx906"));
    }

    #[test]
    fn a_missing_hipconfig_is_named() {
        emulated("90a", &["env", "PATH=/nowhere"], || {
            assert_refused("`hipconfig` did not run")
        });
    }

    /// `scripts/compile-kernels` runs this where each kernel's source is recorded.
    #[test]
    #[ignore = "a part of a script"]
    fn launch_the_suite() {
        let failures = Suite::new().launch(&open().unwrap());
        assert!(failures.is_empty(), "{failures:#?}");
    }
}
