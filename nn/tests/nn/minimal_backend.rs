//! Models on a backend that has the least that the interface asks for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensorjack::DType::{self, BF16, Bool, F16, F32, I32, U8, U32};
use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand, Support};
use tensorjack::op::{Op, Primitive};
use tensorjack::quant::QuantFormat;
use tensorjack::{Device, HostBytes, Result, Spec, Tensor};
use tensorjack_nn::{KvCache, Llama, Module, WeightFormat, WeightOptions};

use crate::support::{self, assert_close, assert_refused, expected, tiny_llama};

/// The CPU's primitives alone, in four dtypes, on dense operands.
struct Minimal {
    cpu: Arc<dyn Backend>,
    stores: &'static [DType],
    bytes_allocated: AtomicUsize,
    max_buffer_bytes: u64,
}

impl Backend for Minimal {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("minimal", 0, DeviceKind::Gpu).with_max_buffer_bytes(self.max_buffer_bytes)
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        matches!(dtype, F32 | I32 | U32 | Bool)
    }

    fn stores_dtype(&self, dtype: DType) -> bool {
        self.stores.contains(&dtype)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        assert!(self.supports_dtype(dtype) || self.stores_dtype(dtype));
        self.bytes_allocated.fetch_add(bytes.len(), Relaxed);
        self.cpu.upload(bytes, dtype)
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        self.cpu.download(operand)
    }

    fn support(&self, op: &Op, _inputs: &[Operand]) -> Support {
        match op {
            Op::Primitive(_) => Support::Dense,
            _ => Support::Declined,
        }
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        use Primitive::*;
        let moves = matches!(
            op,
            Copy | Cast { .. } | Bitcast { .. } | WriteSlice { .. } | Gather { .. }
        );
        for input in &*inputs {
            assert!(*op == Copy || input.layout().is_dense(), "{op:?}");
            assert!(moves || self.supports_dtype(input.dtype()), "{op:?}");
        }
        // Only an append is counted as done in place, whatever else the CPU reuses.
        if !matches!(op, WriteSlice { .. }) || inputs[0].buffer().is_shared() {
            let bytes = outputs.iter().map(Spec::byte_len).sum();
            self.bytes_allocated.fetch_add(bytes, Relaxed);
        }
        self.cpu.run_primitive(op, inputs, outputs)
    }
}

fn minimal(stores: &'static [DType]) -> (Device, Arc<Minimal>) {
    limited(stores, u64::MAX)
}

fn limited(stores: &'static [DType], max_buffer_bytes: u64) -> (Device, Arc<Minimal>) {
    let backend = Arc::new(Minimal {
        cpu: support::device().backend().clone(),
        stores,
        bytes_allocated: AtomicUsize::new(0),
        max_buffer_bytes,
    });
    (Device::new(backend.clone()), backend)
}

fn logits(model: &Llama) -> Result<Vec<f32>> {
    let ids = expected().ids;
    let ids = Tensor::from_vec(ids.clone(), [1, ids.len()], model.device())?;
    model.forward(&ids)?.to_vec()
}

fn holds(model: &Llama, dtype: DType) -> bool {
    let is_of = |it: &&tensorjack_nn::Parameter| it.tensor().is_ok_and(|it| it.dtype() == dtype);
    model.parameters().iter().any(is_of)
}

#[test]
fn half_weights_are_widened_unless_the_device_stores_them() -> Result<()> {
    for (stores, format, stays_half) in [
        (&[][..], WeightFormat::Stored, false),
        (&[], WeightFormat::Float(F32), false),
        (&[BF16], WeightFormat::Stored, true),
    ] {
        let options = WeightOptions::new().with_format(format);
        let model = Llama::load(tiny_llama(), options, &minimal(stores).0)?;
        assert_close(&logits(&model)?, &expected().logits, (stores, format));
        assert_eq!(holds(&model, BF16), stays_half);
    }
    Ok(())
}

#[test]
fn packed_weights_need_only_storage() -> Result<()> {
    let options = WeightOptions::new().with_format(WeightFormat::Quantized(QuantFormat::Q4_0));
    let on = |device: &Device| logits(&Llama::load(tiny_llama(), options, device)?);
    assert_close(&on(&minimal(&[U8, F16]).0)?, &on(&support::device())?, "");
    assert_refused(on(&minimal(&[]).0), "is unsupported on minimal:0");
    Ok(())
}

#[test]
fn a_stored_dtype_is_refused_in_arithmetic() -> Result<()> {
    let x = Tensor::ones([2], BF16, &minimal(&[BF16]).0)?;
    assert_eq!(x.cast(F32)?.to_vec::<f32>()?, [1.0, 1.0]);
    assert_refused(x.add(&x), "add: bf16 is unsupported on minimal:0");
    assert_refused(x.argmax(0, false), "bf16 is unsupported on minimal:0");
    Ok(())
}

#[test]
fn a_product_does_not_copy_its_weight() -> Result<()> {
    let (device, backend) = minimal(&[]);
    let operands = |rows, device| {
        let random = |shape, seed| Tensor::randn(shape, seed, F32, device);
        random([rows, 48], 0).and_then(|x| Ok((x, random([200, 48], 1)?)))
    };
    let cpu = support::device();
    for (rows, elements) in [(1, 200), (3, 3 * (48 + 2 * 200))] {
        let (x, weight) = operands(rows, &device)?;
        let before = backend.bytes_allocated.load(Relaxed);
        let y = x.linear(&weight, None)?;
        assert_eq!(backend.bytes_allocated.load(Relaxed) - before, 4 * elements);
        let (x, weight) = operands(rows, &cpu)?;
        assert_close(&y.to_vec()?, &x.linear(&weight, None)?.to_vec()?, rows);
    }
    Ok(())
}

/// Greedy tokens. `fed` is called after each is chosen.
fn generate(
    model: &Llama,
    prompt: &[u32],
    count: usize,
    mut fed: impl FnMut(),
) -> Result<Vec<u32>> {
    let mut cache = KvCache::with_capacity(prompt.len() + count);
    let (mut tokens, mut ids) = (Vec::new(), prompt.to_vec());
    for _ in 0..count {
        let input = Tensor::from_vec(ids.clone(), [1, ids.len()], model.device())?;
        ids = model
            .next_logits(&input, &mut cache)?
            .argmax(-1, false)?
            .to_vec()?;
        tokens.push(ids[0]);
        fed();
    }
    Ok(tokens)
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct in the folder SMOLLM2; `.ci/run model` runs it"]
fn smollm2_generates_its_tokens_in_under_10_mib_each() -> Result<()> {
    /// "The capital of France is", and " Paris".
    const PROMPT: [u32; 5] = [504, 3575, 282, 4649, 314];
    const PARIS: u32 = 7042;
    let folder = std::env::var("SMOLLM2").expect("SMOLLM2 names the model's folder");
    let (device, backend) = minimal(&[]);
    let mut allocated = Vec::new();
    let model = Llama::load(&folder, WeightOptions::new(), &device)?;
    let tokens = generate(&model, &PROMPT, 24, || {
        allocated.push(backend.bytes_allocated.swap(0, Relaxed));
    })?;
    assert_eq!(tokens[0], PARIS);
    assert_eq!(
        tokens,
        generate(&support::load(&folder)?, &PROMPT, 24, || ())?
    );
    // The first count has the loading and the prompt.
    let most = allocated[1..].iter().max().unwrap();
    println!("at most {most} bytes a token");
    assert!(*most < 10 << 20);
    Ok(())
}

#[test]
fn a_matrix_over_the_buffer_limit_loads_in_blocks() -> Result<()> {
    let changes = serde_json::json!({"vocab_size": 5000, "tie_word_embeddings": true});
    let (folder, config) = (
        support::folder_with(&changes),
        support::config_with(&changes),
    );
    let builder = tensorjack_nn::Builder::seeded(0, &support::device());
    let whole = Llama::new(tensorjack_nn::LlamaConfig::from_json(&config)?, &builder)?;
    whole.save(&folder.path().join("model.safetensors"))?;
    let split = Llama::load(&folder, WeightOptions::new(), &limited(&[], 256 << 10).0)?;
    assert_refused(split.parameters()[0].tensor(), "too large for one buffer");
    let file = folder.path().join("model.gguf");
    split.save_gguf(&file, Default::default())?;
    let run = |model: &Llama, ids: &[u32]| {
        let ids = Tensor::from_vec(ids.to_vec(), [1, ids.len()], model.device())?;
        model.forward(&ids)?.to_vec::<f32>()
    };
    // The ends of each of the three blocks.
    let ids = [0, 1666, 1667, 3333, 3334, 4999];
    for model in [&split, &support::load(&file)?] {
        assert_close(&run(model, &ids)?, &run(&whole, &ids)?, "logits");
    }
    assert_refused(run(&split, &[5000]), "out of range");
    Ok(())
}
