//! Prints the embedding of each argument, or else of each line of stdin, as a line of JSON.

use std::error::Error;
use std::io::{self, Write};

use tensorjack::{DeviceConfig, Tensor};
use tensorjack_cpu as _;
use tensorjack_onnx::Model;
use tensorjack_text::{Hub, Tokenizer};

const NAME: &str = "Xenova/all-MiniLM-L6-v2";
/// `sentence-transformers` cuts this model's texts here.
const MAX_TOKENS: usize = 256;

fn main() -> Result<(), Box<dyn Error>> {
    let device = tensorjack::get_device(&DeviceConfig::from_env())?;
    let hub = Hub::from_env();
    let model = Model::load(hub.fetch_file(NAME, "onnx/model.onnx")?, &device)?;
    let tokenizer =
        Tokenizer::from_folder(hub.fetch_file(NAME, "tokenizer.json")?.with_file_name(""))?;

    let mut sentences: Vec<String> = std::env::args().skip(1).collect();
    if sentences.is_empty() {
        sentences = io::stdin().lines().collect::<Result<_, _>>()?;
    }
    for sentence in sentences {
        let mut ids = tokenizer.encode(&sentence, true)?;
        // The separator at the end stays.
        ids.drain(MAX_TOKENS.min(ids.len()) - 1..ids.len() - 1);
        let ids = Tensor::from_vec(ids.clone(), [1, ids.len()], &device)?;
        let outputs = model.run([
            ("input_ids", &ids),
            ("attention_mask", &ids.full_like(1)?),
            ("token_type_ids", &ids.zeros_like()?),
        ])?;
        let mean = outputs["last_hidden_state"].mean([0, 1], false)?;
        let unit = mean.div(&mean.vector_norm(2.0, [0], true)?)?;
        writeln!(io::stdout(), "{:?}", unit.to_vec::<f32>()?)?;
    }
    Ok(())
}
