//! The suite as ordinary `cargo test` tests.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tensorjack::Device;

use crate::{Case, CaseFile, Error, Suite};

const REPLAY: &str = "TENSORJACK_REPLAY";
const PASSED: &str = "no replayed case failed";
const FAILED: &str = "a replayed case failed";

/// Defines a test for each family of ops, on the device that an expression gives.
///
/// The tests are in a module named `conformance`, so that a family added later clashes with no name
/// of yours.
///
/// The expression is a `Result<Device, impl Display>`. If it is an error, the tests print it and are
/// skipped; with `TENSORJACK_REQUIRE_BACKENDS=1` they fail instead. `TENSORJACK_THOROUGH=1` adds the
/// [thorough](Suite::with_thorough) cases.
///
/// ```no_run
/// use tensorjack::{DeviceConfig, get_device};
///
/// tensorjack_conformance::conformance_tests!(get_device(&DeviceConfig::new().with_backend("mine")));
/// ```
///
/// `suite = SUITE` may follow, with a [`Suite`] that has [known failures](Suite::with_known_failures)
/// or [skips](Suite::with_skip) some cases. One more test, `replay`, is ignored unless asked for, and
/// runs the case file that `TENSORJACK_REPLAY` names.
#[macro_export]
macro_rules! conformance_tests {
    ($device:expr $(,)?) => {
        $crate::conformance_tests!($device, suite = $crate::Suite::new());
    };
    ($device:expr, suite = $suite:expr $(,)?) => {
        // Outside the module, so that the expressions' paths mean what they do where they are written.
        #[cfg(test)]
        fn __conformance(test: &str) {
            let scratch = ::core::option_env!("CARGO_TARGET_TMPDIR");
            $crate::__run_test(test, $device, $suite, ::core::module_path!(), scratch);
        }

        #[cfg(test)]
        mod conformance {
            $crate::__family_tests!(
                movement elementwise reduction indexing product transformer vision quantized fusion extended grown models limits history contracts
            );

            #[test]
            #[ignore = "runs the case file that TENSORJACK_REPLAY names"]
            fn replay() {
                super::__conformance("replay");
            }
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
pub fn __run_test(
    test: &str,
    device: Result<Device, impl Display>,
    suite: Suite,
    module: &'static str,
    scratch: Option<&str>,
) {
    let device = match device {
        Ok(device) => device,
        Err(error) => {
            let required = is_set("TENSORJACK_REQUIRE_BACKENDS");
            assert!(
                !required,
                "TENSORJACK_REQUIRE_BACKENDS is set, and the device is missing: {error}"
            );
            return skip(test, error);
        }
    };
    if test == "replay" {
        return match std::env::var_os(REPLAY) {
            Some(file) => replay(file.as_ref(), &device),
            None => skip(test, format_args!("{REPLAY} names no file")),
        };
    }
    let folder = scratch
        .map_or_else(std::env::temp_dir, PathBuf::from)
        .join("conformance-failures");
    let mut suite = suite.with_filter(format!("{test}/"));
    if is_set("TENSORJACK_THOROUGH") {
        suite = suite.with_thorough(true);
    }
    if suite.names().is_empty() {
        return skip(test, "the given suite leaves them out");
    }
    let report = suite
        .with_fresh_replay(move |file| replay_in_new_process(module, file))
        .with_failure_folder(folder)
        .run(&device);
    assert!(report.failures().next().is_none(), "\n{report}");
    let known = report.known_failures().count();
    println!("{report}");
    if known > 0 {
        say(format_args!(
            "{known} conformance cases of {test} are known to fail"
        ));
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1")
}

fn skip(test: &str, reason: impl Display) {
    say(format_args!(
        "skipped the conformance tests of {test}: {reason}"
    ));
}

/// The test harness hides `eprintln!` when a test passes.
fn say(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

fn replay(file: &Path, device: &Device) {
    let file = CaseFile::open(file).unwrap_or_else(|error| panic!("{error}"));
    let fault = |case: Result<Case, Error>| {
        let result = case
            .unwrap_or_else(|error| panic!("{error}"))
            .replay(device, None);
        Some(format!("FAIL {}: {}", result.name(), result.fault()?))
    };
    let faults: Vec<_> = file.cases().filter_map(fault).collect();
    say(if faults.is_empty() { PASSED } else { FAILED });
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

/// Runs this program's `replay` test, which is in `module` below the crate.
fn replay_in_new_process(module: &str, file: &Path) -> Option<bool> {
    let path: Vec<_> = module
        .split("::")
        .skip(1)
        .chain(["conformance", "replay"])
        .collect();
    let output = Command::new(std::env::current_exe().ok()?)
        .args(["--ignored", "--exact", &path.join("::")])
        .env(REPLAY, file)
        .output()
        .ok()?;
    let said = String::from_utf8_lossy(&output.stderr);
    [(PASSED, true), (FAILED, false)]
        .into_iter()
        .find_map(|(words, passed)| said.contains(words).then_some(passed))
}
