//! Sentence embeddings, as `sentence-transformers` computes them with MiniLM.

use tensorjack::{Device, Tensor};
use tensorjack_nn::{Bert, BertConfig, Builder, Checkpoint};
use tokenizers::{Tokenizer, TruncationParams};
use wasm_bindgen::prelude::*;

use crate::Compute;

/// `sentence-transformers` cuts this model's texts here.
const MAX_TOKENS: usize = 256;

fn tokenizer_error(error: tokenizers::Error) -> JsError {
    JsError::new(&format!("tokenizer.json: {error}"))
}

#[wasm_bindgen]
pub struct Encoder {
    model: Bert,
    tokenizer: Tokenizer,
    device: Device,
}

#[wasm_bindgen]
impl Encoder {
    /// From the contents of the model's three files.
    #[wasm_bindgen(constructor)]
    pub fn new(
        on: &Compute,
        config: &str,
        tokenizer: &[u8],
        weights: Vec<u8>,
    ) -> Result<Encoder, JsError> {
        let mut tokenizer = Tokenizer::from_bytes(tokenizer).map_err(tokenizer_error)?;
        let truncation = TruncationParams {
            max_length: MAX_TOKENS,
            ..Default::default()
        };
        tokenizer
            .with_padding(None)
            .with_truncation(Some(truncation))
            .map_err(tokenizer_error)?;
        let checkpoint = Checkpoint::from_bytes("model.safetensors", weights)?;
        let builder = Builder::from_checkpoint(checkpoint, &on.0);
        let model = Bert::new(BertConfig::from_json(config)?, &builder)?;
        Ok(Self {
            model,
            tokenizer,
            device: on.0.clone(),
        })
    }

    /// A vector of length 1, so that a dot product is a cosine.
    pub async fn embed(&self, sentence: String) -> Result<Vec<f32>, JsError> {
        let encoding = self
            .tokenizer
            .encode(sentence, true)
            .map_err(tokenizer_error)?;
        let ids = Tensor::from_vec(
            encoding.get_ids().to_vec(),
            [1, encoding.len()],
            &self.device,
        )?;
        let mean = self
            .model
            .forward(&ids, None, None)?
            .hidden_states
            .mean([0, 1], false)?;
        let unit = mean.div(&mean.vector_norm(2.0, [0], true)?)?;
        Ok(unit.to_vec_async().await?)
    }
}
