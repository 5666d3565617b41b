//! Which work reaches the tensor cores of which architecture. The suite judges their values.

use tensorjack::backend::KernelVariant;
use tensorjack::op::{Activations, Precision};
use tensorjack::quant::QuantFormat;
use tensorjack::{
    AttentionOptions, ConvOptions, CoreError, DType, Device, Quantize, Result, Tensor,
};
use tensorjack_conformance::Suite;
use tensorjack_cubecl::unfused;
use tensorjack_nn::{Builder, KvCache, Llama, LlamaConfig, WeightOptions};

use super::{emulated, open};

pub(super) fn random(shape: &[usize], dtype: DType, device: &Device) -> Tensor {
    let x = Tensor::randn(shape, shape[0] as u64, dtype, device).unwrap();
    device.synchronize().unwrap();
    x
}

/// The variants that multiply for `work`. None may have been dropped.
pub(super) fn multipliers(
    device: &Device,
    work: impl FnOnce() -> Result<Tensor>,
) -> Vec<KernelVariant> {
    let before = device.counters();
    work().unwrap().to_bytes().unwrap();
    let mut variants = device.counters().variants_since(&before);
    assert!(
        variants.iter().all(|it| it.dropped.is_none()),
        "{variants:?}"
    );
    variants.retain(|it| it.multiply_adds > 0);
    variants
}

pub(super) fn multiplier(device: &Device, work: impl FnOnce() -> Result<Tensor>) -> &'static str {
    let [variant] = multipliers(device, work)[..] else {
        panic!("not one variant")
    };
    variant.name.trim_end_matches("-64x64")
}

/// For a batched product with ragged sides in f16, bf16 and f32 with TF32 allowed, and for 8-bit activations.
fn assert_cores(expected: [&str; 4]) {
    let device = open().unwrap();
    let product = |dtype| {
        let (x, w) = (
            random(&[3, 3, 21], dtype, &device),
            random(&[21, 37], dtype, &device),
        );
        multiplier(&device, || {
            x.matmul_with(
                &w,
                if dtype == DType::F32 {
                    Precision::Tf32
                } else {
                    Precision::Full
                },
            )
        })
    };
    let (x, weight) = (
        random(&[9, 64], DType::F32, &device),
        random(&[37, 64], DType::F32, &device),
    );
    let packed = QuantFormat::Q4_0.quantize(&weight, &device).unwrap();
    assert_eq!(multiplier(&device, || x.linear(&weight, None)), "tiles");
    assert_eq!(multiplier(&device, || x.linear(&packed, None)), "tiles");
    let rounding = multiplier(&device, || {
        x.linear(&packed.with_activations(Activations::Int8), None)
    });
    assert_eq!(
        [
            product(DType::F16),
            product(DType::BF16),
            product(DType::F32),
            rounding
        ],
        expected
    );
}

#[test]
fn sm_80_has_every_type() {
    emulated(&[], || {
        assert_cores([
            "tensor-cores-f16",
            "tensor-cores-bf16",
            "tensor-cores-tf32",
            "tensor-cores-int8",
        ]);
        let device = open().unwrap();
        let [x, filters] =
            [[2, 3, 9, 9], [8, 3, 3, 3]].map(|shape| random(&shape, DType::BF16, &device));
        assert_eq!(
            multiplier(&device, || x.conv2d(&filters, None, ConvOptions::new())),
            "tensor-cores-bf16"
        );
        assert_eq!(
            multiplier(&device, || x.attention(&x, &x, AttentionOptions::new())),
            "tensor-cores-attention-bf16"
        );
    });
}

#[test]
fn sm_75_keeps_f16_and_8_bits() {
    emulated(&[("EMULATOR_SM", "75")], || {
        assert_cores(["tensor-cores-f16", "tiles", "tiles", "tensor-cores-int8"]);
    });
}

#[test]
fn sm_70_keeps_f16() {
    emulated(&[("EMULATOR_SM", "70")], || {
        assert_cores(["tensor-cores-f16", "tiles", "tiles", "tiles"])
    });
}

#[test]
fn a_variant_that_fails_its_trial_is_dropped_and_fails_the_suite() {
    emulated(
        &[("EMULATOR_FAIL", "launch:1:tensor_core_product_kernel")],
        || {
            let report = Suite::new()
                .with_filter("/matmul/bf16/contiguous/64x64x64")
                .run(&open().unwrap());
            let failures: Vec<_> = report.failures().map(|it| it.name()).collect();
            assert_eq!(
                (report.passed_count(), &failures[..]),
                (1, &["variants/tensor-cores-bf16"][..])
            );
            assert!(
                report.to_string().contains("did not compile or launch"),
                "{report}"
            );
        },
    );
}

#[test]
fn a_trial_that_runs_out_of_memory_is_held_again() {
    emulated(&[("EMULATOR_MEMORY_MIB", "4")], || {
        let device = open().unwrap();
        let x = random(&[20, 32], DType::BF16, &device);
        let filler = || Tensor::from_vec(vec![0_u8; 16_000], [16_000], &device).ok();
        let mut fillers: Vec<_> = std::iter::from_fn(filler).collect();
        // Room for the product, and not for the trial's samples.
        fillers.pop();
        let error = x.linear(&x, None).unwrap().to_bytes().unwrap_err();
        assert!(matches!(error, CoreError::OutOfMemory { .. }), "{error}");
        drop(fillers);
        assert_eq!(
            multiplier(&device, || x.linear(&x, None)),
            "tensor-cores-bf16"
        );
    });
}

#[test]
fn an_epilogue_costs_no_launch_and_changes_no_bit() {
    emulated(&[], || {
        let device = open().unwrap();
        for columns in [70, 132] {
            let [fused, separate] = [device.clone(), unfused(&device).unwrap()].map(|device| {
                let shapes: [&[usize]; 4] =
                    [&[130, 40], &[columns, 40], &[columns], &[130, columns]];
                let [x, weight, bias, residual] =
                    shapes.map(|shape| random(shape, DType::BF16, &device));
                let before = device.counters().launches;
                let y = x.neg().unwrap().linear(&weight, Some(&bias)).unwrap();
                let bytes = y
                    .silu()
                    .unwrap()
                    .add(&residual)
                    .unwrap()
                    .to_bytes()
                    .unwrap();
                (device.counters().launches - before, bytes)
            });
            assert!(fused.0 == 1 && fused.1 == separate.1, "{columns} columns");
        }
    });
}

/// Timing compares each tile's results with the first's, and drops one that differs.
#[test]
fn the_tiles_of_large_products_agree() {
    emulated(&[("TENSORJACK_CUBLAS", "off")], || {
        let device = open().unwrap();
        for [m, k, n] in [[1531, 64, 1536], [40, 488, 7000]] {
            let (x, w) = (
                random(&[m, k], DType::F16, &device),
                random(&[k, n], DType::F16, &device),
            );
            assert!(multiplier(&device, || x.matmul(&w)).starts_with("tensor-cores-f16"));
        }
    });
}

#[test]
fn a_model_prefills_on_tensor_cores_and_decodes_in_seven_launches_a_layer() {
    const LAYERS: usize = 2;
    emulated(&[], || {
        let device = open().unwrap();
        let config = format!(
            r#"{{"vocab_size": 50, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": {LAYERS},
                "num_attention_heads": 2, "num_key_value_heads": 1}}"#
        );
        for weights in ["bf16", "q8_0", "q4_0"] {
            let options = WeightOptions::new()
                .with_format(weights.parse().unwrap())
                .with_dtype(DType::BF16)
                .with_activations(Activations::Int8);
            let builder = Builder::seeded(0, &device).with_options(options);
            let model = Llama::new(LlamaConfig::from_json(&config).unwrap(), &builder).unwrap();
            let mut cache = KvCache::with_capacity(32);
            let mut feed = |len: usize| {
                let ids = Tensor::from_vec(vec![3_u32; len], [1, len], &device)?;
                model.next_logits(&ids, &mut cache)?.argmax(-1, false)
            };
            device.synchronize().unwrap();
            let mut off_cores = multipliers(&device, || feed(20));
            off_cores.retain(|it| !it.tensor_cores);
            // Only the last position's logits.
            assert_eq!(
                off_cores.iter().map(|it| it.multiply_adds).sum::<u64>(),
                50 * 128,
                "{weights}"
            );

            feed(1).unwrap().to_bytes().unwrap();
            let before = device.counters().launches;
            feed(1).unwrap().to_bytes().unwrap();
            // The embedding, the logits and their argmax. A packed embedding is cast, too.
            let others = if weights == "bf16" { 3 } else { 4 };
            assert_eq!(
                device.counters().launches - before,
                7 * LAYERS + others,
                "{weights}"
            );
        }
    });
}
