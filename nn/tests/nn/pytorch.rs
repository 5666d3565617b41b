//! The files of `torch.save`.

use std::fs;

use tempfile::NamedTempFile;
use tensorjack::{DType, Result};
use tensorjack_nn::Checkpoint;

use crate::support::*;

const FILES: [&str; 2] = ["archive.pt", "legacy.bin"];

fn bytes_of(file: &str) -> Vec<u8> {
    fs::read(tiny_llama().with_file_name(file)).unwrap()
}

fn read(bytes: &[u8], name: &str) -> Result<(Vec<usize>, Vec<f32>)> {
    let file = NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let tensor = Checkpoint::open(&file)?.tensor(name, &device())?;
    Ok((tensor.shape().into(), tensor.cast(DType::F32)?.to_vec()?))
}

#[test]
fn both_formats_give_views_parameters_and_scalars() -> Result<()> {
    let permuted = (0..24).map(|index| (index % 6 * 4 + index / 6) as f32);
    for bytes in FILES.map(bytes_of) {
        assert_eq!(
            read(&bytes, "whole")?,
            (vec![2, 3, 4], (0..24).map(|it| it as f32).collect())
        );
        assert_eq!(
            read(&bytes, "permuted")?,
            (vec![4, 2, 3], permuted.clone().collect())
        );
        assert_eq!(
            read(&bytes, "slice")?,
            (vec![2, 2], vec![16.0, 18.0, 20.0, 22.0])
        );
        assert_eq!(read(&bytes, "half")?, (vec![2], vec![1.5, -2.0]));
        assert_eq!(read(&bytes, "count")?, (vec![], vec![7.0]));
        assert_refused(read(&bytes, "expanded"), "expanded view");
        assert_refused(read(&bytes, "short"), "unsupported type ShortStorage");
    }
    Ok(())
}

#[test]
fn a_pickle_that_names_other_code_is_refused_by_name() {
    let (old, new) = (b"collections\nOrderedDict", b"subprocess\ncheck_output");
    for mut bytes in FILES.map(bytes_of) {
        let at = bytes.windows(old.len()).position(|it| it == old).unwrap();
        bytes[at..][..new.len()].copy_from_slice(new);
        assert_refused(read(&bytes, "whole"), "needs subprocess.check_output");
    }
}

#[test]
fn a_file_that_is_cut_says_so_and_a_damaged_one_never_panics() {
    for bytes in FILES.map(bytes_of) {
        for len in (16..bytes.len()).step_by(7) {
            assert_refused(read(&bytes[..len], "whole"), "cut off");
        }
        let damaged = (0..1500).map(|seed| damaged(&bytes, bytes.len() - 8, seed));
        let refused = damaged.filter(|it| read(it, "permuted").is_err()).count();
        assert!((1..1500).contains(&refused), "{refused}");
    }
}
