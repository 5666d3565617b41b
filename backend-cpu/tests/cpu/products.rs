//! Products at sizes that cross this backend's own blocks and tasks, on any number of threads.

use tensorjack::op::Activations;
use tensorjack::quant::QuantFormat;
use tensorjack::{AttentionOptions, ConvOptions, DType, Quantize, Result, Tensor};
use tensorjack_cpu::{device, set_threads, threads};

fn random<const RANK: usize>(shape: [usize; RANK], seed: u64) -> Tensor {
    Tensor::randn(shape, seed, DType::F32, &device().unwrap()).unwrap()
}

fn wide(x: &Tensor) -> Tensor {
    x.cast(DType::F64).unwrap()
}

/// Holds `op` to `expected`, which is in `f64` and so took none of the `f32` kernels, and to the
/// same bits on any number of threads.
fn check(name: &str, tolerance: f64, expected: Result<Tensor>, op: impl Fn() -> Result<Tensor>) {
    let (usual, first) = (threads(), op().unwrap());
    let worst = wide(&first)
        .sub(&expected.unwrap())
        .unwrap()
        .abs()
        .unwrap()
        .amax::<usize>([], false)
        .unwrap();
    let worst = worst.item::<f64>().unwrap();
    assert!(worst <= tolerance, "{name} is off by {worst}");
    for count in [1, 3, 7, 13, usual] {
        set_threads(count).unwrap();
        assert!(
            op().unwrap().to_bytes().unwrap() == first.to_bytes().unwrap(),
            "{name} changes on {count} threads"
        );
    }
}

#[test]
fn large_products_are_right_and_do_not_depend_on_the_threads() {
    for (rows, depth, columns) in [
        (1, 4160, 1100),
        (3, 832, 1100),
        (4, 64, 1100),
        (7, 4160, 50),
        (11, 128, 1100),
        (17, 64, 1100),
        (131, 832, 301),
        (700, 64, 20),
    ] {
        let name = format!("{rows}x{depth}x{columns}");
        let (x, weight) = (
            random([rows, depth], 1),
            random([columns, depth], 2).cast(DType::BF16).unwrap(),
        );
        check(&name, 1e-3, wide(&x).linear(&weight, None), || {
            x.linear(&weight, None)
        });
        // Where there is AVX-512 BF16, this has a kernel of its own. The result's rounding sets the tolerance.
        let half = x.div(depth as f64).unwrap().cast(DType::BF16).unwrap();
        check(&name, 3e-3, wide(&half).linear(&weight, None), || {
            half.linear(&weight, None)
        });
        let right = random([depth, columns], 3);
        check(&name, 1e-3, wide(&x).matmul(&wide(&right)), || {
            x.matmul(&right)
        });

        // Whole numbers up to 127 in each run are what rounding to 8 bits leaves unchanged.
        let mut runs = x
            .mul(30.0)
            .unwrap()
            .round()
            .unwrap()
            .clamp(-127, 127)
            .unwrap()
            .reshape([-1, 32])
            .unwrap();
        runs.slice_assign(&runs.narrow(1, 0, 1).unwrap().full_like(127).unwrap(), 1, 0)
            .unwrap();
        let (x, gradient) = (
            runs.div(128.0).unwrap().reshape([rows, depth]).unwrap(),
            random([rows, columns], 4),
        );
        for format in [QuantFormat::Q8_0, QuantFormat::Q4_0, QuantFormat::Nf4] {
            let packed = format.quantize(&weight, x.device()).unwrap();
            let (name, unpacked) = (
                format!("{name} in {format}"),
                wide(&packed.dequantize().unwrap()),
            );
            check(&name, 1e-3, wide(&gradient).matmul(&unpacked), || {
                packed.left_multiply(&gradient)
            });
            for activations in [Activations::Exact, Activations::Int8] {
                let packed = packed.clone().with_activations(activations);
                check(&name, 1e-3, wide(&x).linear(&unpacked, None), || {
                    x.linear(&packed, None)
                });
            }
        }
    }
    for (queries, width, value_width) in [(1, 32, 80), (3, 32, 80), (2, 24, 72), (77, 24, 72)] {
        let (q, k, v) = (
            random([2, 4, queries, width], 5),
            random([2, 2, 600, width], 6),
            random([2, 2, 600, value_width], 7),
        );
        let causal = AttentionOptions::new().with_causal(true);
        check(
            "attention",
            1e-5,
            wide(&q).attention(&wide(&k), &wide(&v), causal),
            || q.attention(&k, &v, causal),
        );
    }
    // Whole spans and blocks of keys are hidden, before and after those that are seen.
    let seen = (0..1700).map(|key| (600..900).contains(&key)).collect();
    let mask = Tensor::from_vec(seen, [1700], &device().unwrap()).unwrap();
    let masked = AttentionOptions::new().with_mask(&mask);
    for queries in [1, 30] {
        let (q, kv) = (random([1, 6, queries, 16], 5), random([1, 2, 1700, 16], 6));
        let expected = wide(&q).attention(&wide(&kv), &wide(&kv), masked);
        check("masked attention", 1e-5, expected, || {
            q.attention(&kv, &kv, masked)
        });
    }
    let (x, weight) = (random([2, 96, 41, 37], 8), random([26, 48, 3, 3], 9));
    let options = ConvOptions::new()
        .with_padding([2, 1])
        .with_stride([1, 2])
        .with_dilation([2, 1])
        .with_groups(2);
    check(
        "conv2d",
        1e-3,
        wide(&x).conv2d(&wide(&weight), None, options),
        || x.conv2d(&weight, None, options),
    );
}
