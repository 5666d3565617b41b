//! The oracle against answers that come from outside the project.

use std::io::Write;
use std::path::Path;

use crate::CaseFile;

#[test]
fn agrees_with_the_shared_cases() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/cases");
    if !folder.is_dir() {
        // The test harness hides `eprintln!` when a test passes.
        writeln!(
            std::io::stderr(),
            "skipped: no ../shared/cases to check the oracle with"
        )
        .unwrap();
        return;
    }
    let mut faults = Vec::new();
    for name in [
        "core",
        "transformer",
        "vision",
        "edges",
        "reported",
        "onnx",
        "extended",
    ] {
        for case in CaseFile::open(folder.join(format!("{name}.jsonl")))
            .unwrap()
            .cases()
        {
            let case = case.unwrap().0;
            if case.steps.iter().any(|step| step.op == "grad") {
                continue;
            }
            let (expected, tolerance) = (case.expect.as_ref().unwrap(), case.tolerance.unwrap());
            for (output, estimate) in case.outputs.iter().zip(super::evaluate(&case).unwrap()) {
                if let Err(fault) = tolerance.compare(&estimate.rounded(), &expected[output].array)
                {
                    faults.push(format!("{}: {output} {fault}", case.name));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
