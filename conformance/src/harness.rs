//! The suite as ordinary `cargo test` tests.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use tensorjack::Device;

use crate::Suite;

/// Defines a test for each family of ops, on the device that an expression gives.
///
/// The tests are in a module named `conformance`, so that a family added later clashes with no name
/// of yours.
///
/// The expression is a `Result<Device, impl Display>`. If it is an error, the tests print it and are
/// skipped; with `TENSORJACK_REQUIRE_BACKENDS=1` they fail instead.
///
/// ```no_run
/// use tensorjack::{DeviceConfig, get_device};
///
/// tensorjack_conformance::conformance_tests!(get_device(&DeviceConfig::new().with_backend("mine")));
/// ```
#[macro_export]
macro_rules! conformance_tests {
    ($device:expr $(,)?) => {
        // Outside the module, so that the expression's paths mean what they do where it is written.
        #[cfg(test)]
        fn __conformance(family: &str) {
            $crate::__run_family(family, $device, ::core::option_env!("CARGO_TARGET_TMPDIR"));
        }

        #[cfg(test)]
        mod conformance {
            $crate::__family_tests!(
                movement elementwise reduction indexing product transformer vision quantized fusion contracts
            );
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __family_tests {
    ($($family:ident)*) => {$(
        #[test]
        fn $family() {
            super::__conformance(::core::stringify!($family));
        }
    )*};
}

#[doc(hidden)]
#[track_caller]
pub fn __run_family(family: &str, device: Result<Device, impl Display>, scratch: Option<&str>) {
    let device = match device {
        Ok(device) => device,
        Err(error) => {
            let required =
                std::env::var("TENSORJACK_REQUIRE_BACKENDS").is_ok_and(|value| value == "1");
            assert!(
                !required,
                "TENSORJACK_REQUIRE_BACKENDS is set, and the device is missing: {error}"
            );
            // The test harness hides `eprintln!` when a test passes.
            let _ = writeln!(
                std::io::stderr(),
                "skipped the conformance tests of {family}: {error}"
            );
            return;
        }
    };
    let folder = scratch
        .map_or_else(std::env::temp_dir, PathBuf::from)
        .join("conformance-failures");
    let report = Suite::new()
        .with_filter(format!("{family}/"))
        .with_failure_folder(folder)
        .run(&device);
    assert!(report.failures().next().is_none(), "\n{report}");
    assert!(
        report.passed_count() + report.unsupported_count() > 0,
        "the suite has no family `{family}`"
    );
    println!("{report}");
}
