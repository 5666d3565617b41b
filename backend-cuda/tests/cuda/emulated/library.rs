//! Which products go to cuBLAS, and that their operands reach it as they lie. Its stand-in checks each call.

use tensorjack::op::{Activations, Precision};
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Device, Quantize, Result, Tensor};
use tensorjack_cubecl::unfused;

use super::tensor_cores::{multiplier, random};
use super::{emulated, open};

/// Small whole numbers, whose products are exact in every dtype and by every kernel.
fn digits(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    random(shape, DType::F32, device)
        .round()?
        .clamp(-1, 1)?
        .cast(dtype)
}

/// `x @ w`, by the integer kernel.
fn exact(x: &Tensor, w: &Tensor) -> Result<Vec<i32>> {
    x.cast(DType::I32)?.matmul(&w.cast(DType::I32)?)?.to_vec()
}

#[test]
fn each_layout_reaches_the_library_or_else_our_kernel() {
    let check = |device: &Device| -> Result<()> {
        let (x, w) = (
            digits(&[2, 301, 140], DType::F32, device)?,
            digits(&[2, 140, 270], DType::F32, device)?,
        );
        let turned = |x: &Tensor| x.transpose(1, 2)?.contiguous()?.transpose(1, 2);
        let (inner_x, inner_w) = (
            x.narrow(2, 3, 133)?,
            w.narrow(1, 7, 133)?.narrow(2, 1, 263)?,
        );
        for (name, x, w) in [
            ("cublas", &x, &w),
            ("cublas", &turned(&x)?, &turned(&w)?),
            ("cublas", &inner_x, &inner_w),
            ("cublas", &x, &w.narrow(0, 1, 1)?),
            ("cublas", &x.narrow(0, 1, 1)?, &w),
            ("tiles", &x.narrow(1, 0, 1)?.expand(x.shape())?, &w),
            ("tiles", &x.narrow(1, 0, 100)?, &w),
        ] {
            assert_eq!(multiplier(device, || x.matmul(w)), name, "{x:?} {w:?}");
            assert!(
                x.matmul(w)?.cast(DType::I32)?.to_vec::<i32>()? == exact(x, w)?,
                "{x:?} {w:?}"
            );
        }
        assert_eq!(
            multiplier(device, || x.matmul_with(&w, Precision::Tf32)),
            "tensor-cores-tf32-cublas"
        );
        Ok(())
    };
    emulated(&[], || check(&open().unwrap()).unwrap());
}

#[test]
fn weights_are_widened_and_a_bias_is_added() {
    let check = |device: &Device| -> Result<()> {
        // Two slabs in f32.
        for (rows, dtype, name) in [
            (8200, DType::F32, "cublas"),
            (136, DType::BF16, "tensor-cores-bf16-cublas"),
        ] {
            let (x, bias) = (
                digits(&[128, 1024], dtype, device)?,
                digits(&[rows], dtype, device)?,
            );
            let weight = digits(&[rows, 1024], DType::BF16, device)?;
            assert_eq!(multiplier(device, || x.linear(&weight, Some(&bias))), name);
            let y = x
                .linear(&weight, Some(&bias))?
                .sub(&bias)?
                .narrow(0, 126, 2)?;
            assert!(
                y.cast(DType::I32)?.to_vec::<i32>()?
                    == exact(&x.narrow(0, 126, 2)?, &weight.transpose(0, 1)?)?
            );
        }
        let x = random(&[128, 1024], DType::BF16, device);
        let packed =
            QuantFormat::Q8_0.quantize(&random(&[136, 1024], DType::F32, device), device)?;
        // The library would round the weights.
        assert_eq!(
            multiplier(device, || x.linear(&packed, None)),
            "tensor-cores-bf16"
        );
        let packed = packed.with_activations(Activations::Int8);
        assert_eq!(
            multiplier(device, || x.linear(&packed, None)),
            "tensor-cores-bf16-cublas"
        );
        Ok(())
    };
    emulated(&[], || check(&open().unwrap()).unwrap());
}

#[test]
fn fusion_changes_no_bit() {
    emulated(&[], || {
        let device = open().unwrap();
        let [fused, separate] = [device.clone(), unfused(&device).unwrap()].map(|device| {
            // So few columns that our own kernel would compute `x` as it read it.
            let [x, w] = [[2048, 256], [256, 32]].map(|shape| random(&shape, DType::F32, &device));
            x.neg()
                .and_then(|x| x.matmul(&w)?.relu()?.to_bytes())
                .unwrap()
        });
        assert!(fused == separate);
    });
}

#[test]
fn without_the_library_our_kernels_multiply() {
    for setting in [("TENSORJACK_CUBLAS", "off"), ("EMULATOR_FAIL", "cublas")] {
        let is_outer = emulated(&[setting], || {
            let device = open().unwrap();
            let x = random(&[256, 256], DType::F32, &device);
            assert!(multiplier(&device, || x.matmul(&x)).starts_with("tiles"));
        });
        if !is_outer {
            return;
        }
    }
}
