//! The suite on each transport, and ranks that fail.

use std::sync::Barrier;
use std::time::Duration;

use tensorjack::{CoreError, DType, Result, Tensor};
use tensorjack_collective::{Communicator, check, run_threads};

const PATIENT: Duration = Duration::from_secs(300);

fn ones(len: usize) -> Tensor {
    Tensor::ones([len], DType::F32, &tensorjack_cpu::device().unwrap()).unwrap()
}

#[test]
fn threads_pass_the_suite() {
    for size in [2, 3, 5] {
        run_threads(size, PATIENT, |ranks| {
            check(&ranks, &tensorjack_cpu::device()?)
        })
        .unwrap();
    }
}

#[test]
fn a_rank_alone_gets_its_own_values() {
    let alone = Communicator::default();
    assert_eq!(alone.all_gather(&ones(2)).unwrap().shape(), [1, 2]);
    assert_eq!(
        alone.all_reduce(&ones(2)).unwrap().to_vec::<f32>().unwrap(),
        [1.0; 2]
    );
    assert!(alone.send(&ones(2), 1).is_err() && alone.broadcast(&ones(2), 1).is_err());
}

#[test]
fn the_first_failure_ends_every_rank() {
    let ended = run_threads(3, PATIENT, |ranks| match ranks.rank() {
        2 => Err(CoreError::oom("full")),
        _ => {
            let error = ranks.all_reduce(&ones(2)).unwrap_err();
            assert!(
                error
                    .to_string()
                    .contains("rank 2 failed: out of memory: full")
            );
            Err::<(), _>(error)
        }
    });
    assert_eq!(ended.unwrap_err().to_string(), "out of memory: full");
}

#[test]
fn a_rank_that_leaves_early_or_stalls_is_named() {
    let left = run_threads(2, PATIENT, |ranks| match ranks.rank() {
        0 => ranks.barrier(),
        _ => Ok(()),
    });
    assert!(left.unwrap_err().to_string().contains("`its end`"));

    let gave_up = Barrier::new(2);
    let stalled = run_threads(2, Duration::from_millis(50), |ranks| -> Result<()> {
        let waited = if ranks.rank() == 0 {
            ranks.barrier()
        } else {
            Ok(())
        };
        gave_up.wait();
        if let Err(error) = &waited {
            assert!(error.to_string().contains("rank 0 has waited for rank 1"));
        }
        assert_eq!(waited.is_err(), ranks.rank() == 0);
        waited
    });
    assert!(stalled.is_err());
}

#[cfg(feature = "mpi")]
mod mpi {
    use std::process::Command;

    use tensorjack_collective::run_mpi;

    use super::*;

    /// Runs the calling test again under `mpirun`, where it runs `work`. Gives the job's status and log.
    fn job(
        size: &str,
        timeout: Duration,
        work: impl FnOnce(Communicator) -> Result<()>,
    ) -> (Option<i32>, String) {
        if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
            run_mpi(timeout, work).unwrap();
            println!("rank passed");
            std::process::exit(0);
        }
        let output = Command::new("mpirun")
            .args([
                "--allow-run-as-root",
                "--oversubscribe",
                "--mca",
                "btl",
                "self,tcp",
                "--mca",
                "btl_tcp_if_include",
                "lo",
                "-n",
                size,
            ])
            .arg(std::env::current_exe().unwrap())
            .args([
                "--exact",
                std::thread::current().name().unwrap(),
                "--nocapture",
            ])
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        )
    }

    #[test]
    fn processes_pass_the_suite() {
        let (status, log) = job("3", PATIENT, |ranks| {
            check(&ranks, &tensorjack_cpu::device()?)
        });
        assert!(
            status == Some(0) && log.matches("rank passed").count() == 3,
            "{log}"
        );
    }

    #[test]
    fn a_failure_ends_the_job() {
        let (status, log) = job("2", PATIENT, |ranks| match ranks.rank() {
            0 => ranks.barrier(),
            _ => Err(CoreError::oom("full")),
        });
        assert!(
            status == Some(2) && log.contains("rank 1: out of memory: full"),
            "{log}"
        );
    }

    #[test]
    fn a_stall_ends_the_job() {
        let (status, log) = job("2", Duration::from_millis(100), |ranks| {
            if ranks.rank() == 1 {
                std::thread::sleep(PATIENT);
            }
            ranks.barrier()
        });
        assert!(
            status == Some(2) && log.contains("rank 0 has waited"),
            "{log}"
        );
    }
}
