//! How much of the device tensors can fill, and what transfers cost the host.

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use super::{emulated, open};

const MIB: usize = 1 << 20;
const DEVICE_BYTES: usize = 128 * MIB;
const SETTINGS: [(&str, &str); 1] = [("EMULATOR_MEMORY_MIB", "128")];

fn uploaded(bytes: usize, device: &Device) -> Result<Tensor> {
    Tensor::from_vec(vec![7_u8; bytes], [bytes], device)
}

fn computed(bytes: usize, device: &Device) -> Result<Tensor> {
    let ones = Tensor::ones([bytes / 4], DType::F32, device)?;
    device.synchronize().map(|()| ones)
}

#[test]
fn tensors_fill_nine_tenths_of_the_device() {
    emulated(&SETTINGS, || {
        let device = open().unwrap();
        // Each round takes the memory that the last one freed. The sizes round up as far as any do.
        for make in [uploaded, computed] {
            for bytes in [MIB + 4, 8 * MIB + 4, DEVICE_BYTES / 100 * 92] {
                let mut held = Vec::new();
                let error = loop {
                    match make(bytes, &device) {
                        Ok(tensor) => held.push(tensor),
                        Err(error) => break error,
                    }
                };
                assert!(matches!(error, CoreError::OutOfMemory { .. }), "{error}");
                let share = (held.len() * bytes) as f64 / DEVICE_BYTES as f64;
                assert!(
                    (0.9..=1.0).contains(&share),
                    "{share} in tensors of {bytes} bytes"
                );
            }
        }
    });
}

/// The most that this process has held, which includes the emulated device's memory.
fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "VmHWM:");
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn uploads_that_are_dropped_free_their_memory_on_both_sides() {
    emulated(&[], || {
        let device = open().unwrap();
        // No size comes twice, so no buffer is reused.
        for i in 0..40 {
            uploaded(40 * MIB + 4096 * i, &device).unwrap();
        }
        // Of 1,600 MiB, the device may keep twice its allowance of 256, and the host a few copies of one.
        assert!(peak_bytes() < 900 * MIB, "{} MiB", peak_bytes() / MIB);
    });
}

#[test]
fn a_large_upload_is_not_copied_whole_on_the_host() {
    emulated(&[], || {
        let device = open().unwrap();
        let before = peak_bytes();
        uploaded(256 * MIB, &device).unwrap();
        // The caller's bytes and the device's make 512.
        let taken = (peak_bytes() - before) / MIB;
        assert!(taken < 700, "{taken} MiB");
    });
}

#[test]
fn transfers_in_several_pieces_keep_every_bit() {
    emulated(&[], || {
        let device = open().unwrap();
        // As floats, some of these are NaNs with payloads. The last piece ends within a word.
        let words = (0..(9 << 20) + 4).map(|i: u32| i.wrapping_mul(0x9e37_79b9));
        let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
        for dtype in [DType::U8, DType::F16, DType::BF16, DType::F32, DType::F64] {
            let count = bytes.len() / dtype.size() - 1;
            let sent = &bytes[..count * dtype.size()];
            let tensor = Tensor::from_bytes(sent.to_vec(), [count], dtype, &device).unwrap();
            assert!(tensor.to_bytes().unwrap() == sent, "{dtype}");
        }
    });
}
