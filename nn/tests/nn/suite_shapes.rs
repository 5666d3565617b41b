//! The conformance suite has the calls that real models make, as they are recorded here.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand, Support};
use tensorjack::op::{Op, Primitive};
use tensorjack::{DType, Device, HostBytes, Result, Spec, Tensor};
use tensorjack_conformance::Suite;
use tensorjack_nn::{Bert, BertConfig, Builder, KvCache, Llama, LlamaConfig, ResNet, ResNetConfig};

/// Takes every op, computes nothing, and notes each call that has operands.
#[derive(Default)]
struct Recorder(Mutex<BTreeSet<String>>);

impl Backend for Recorder {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("recorder", 0, DeviceKind::Gpu)
    }

    fn supports_dtype(&self, _dtype: DType) -> bool {
        true
    }

    fn upload(&self, _bytes: HostBytes, _dtype: DType) -> Result<Buffer> {
        Ok(Buffer::new(()))
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        Ok(vec![0; operand.layout().numel() * operand.dtype().size()])
    }

    fn support(&self, _op: &Op, _inputs: &[Operand]) -> Support {
        Support::Strided
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.run_composite(&op.clone().into(), inputs, outputs)
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let operand = |x: &Operand| {
            (
                x.dtype(),
                Vec::from_iter(x.layout().dims().filter(|dim| dim.0 > 1)),
            )
        };
        if !inputs.is_empty() {
            let operands: Vec<_> = inputs.iter().map(operand).collect();
            self.0
                .lock()
                .unwrap()
                .insert(format!("{} {operands:?}", op.name()));
        }
        Ok(vec![Buffer::new(()); outputs.len()])
    }
}

/// Checks that the suite's cases of `name` make each call that the model's `run` does.
fn assert_covered<M>(
    name: &str,
    build: impl Fn(&Builder) -> Result<M>,
    run: impl Fn(&M, &Device) -> Result<()>,
) -> Result<()> {
    let recorder = Arc::new(Recorder::default());
    let (device, take) = (Device::new(recorder.clone()), || {
        std::mem::take(&mut *recorder.0.lock().unwrap())
    });
    let model = build(&Builder::seeded(0, &device))?;
    take();
    run(&model, &device)?;
    let recorded = take();
    assert!(Suite::new().with_filter(name).launch(&device).is_empty());
    assert!(recorded.len() > 10);
    assert_eq!(Vec::from_iter(recorded.difference(&take())), [""; 0]);
    Ok(())
}

#[test]
fn a_decoder_at_prefill_and_decode() -> Result<()> {
    let config = LlamaConfig::from_json(
        r#"{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1,
            "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}"#,
    )?;
    assert_covered(
        "/smollm2-135m-",
        |builder| Llama::new(config.clone(), builder),
        |model, device| {
            let mut cache = KvCache::with_capacity(2048);
            for tokens in [131, 1] {
                let ids = Tensor::zeros([1, tokens], DType::U32, device)?;
                model.next_logits(&ids, &mut cache)?.argmax(-1, false)?;
            }
            Ok(())
        },
    )
}

#[test]
fn an_encoder() -> Result<()> {
    let config = BertConfig::from_json(r#"{"model_type": "bert", "num_hidden_layers": 1}"#)?;
    assert_covered(
        "/bert-base-",
        |builder| Bert::new(config.clone(), builder),
        |model, device| {
            let [ids, mask] =
                [DType::U32, DType::Bool].map(|dtype| Tensor::ones([2, 27], dtype, device));
            model.forward(&ids?, None, Some(&mask?)).map(drop)
        },
    )
}

#[test]
fn a_convolutional_net() -> Result<()> {
    let config = ResNetConfig::from_json(r#"{"model_type": "resnet", "num_labels": 1000}"#)?;
    assert_covered(
        "/resnet-50-",
        |builder| ResNet::new(config.clone(), builder),
        |model, device| {
            model
                .forward(&Tensor::zeros([1, 3, 224, 224], DType::F32, device)?)
                .map(drop)
        },
    )
}
