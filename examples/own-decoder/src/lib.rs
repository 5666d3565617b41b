//! A decoder that tensorjack does not ship: attention and the MLP read one layer norm, side by
//! side, and rotary embeddings pair neighbouring elements, as in GPT-J.

use tensorjack::{AttentionOptions, Device, Result, Tensor};
use tensorjack_nn::{
    Builder, CausalLm, Embedding, KvCache, LayerNorm, Linear, Rotary, impl_module,
};

const LAYERS: usize = 2;
const HEADS: usize = 4;
const HEAD_DIM: usize = 8;
const WIDTH: usize = HEADS * HEAD_DIM;
const CONTEXT: usize = 64;

pub struct Decoder {
    vocab_size: usize,
    rotary: Rotary,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}
impl_module!(Decoder {
    embedding,
    blocks,
    norm,
    head
});

impl Decoder {
    pub fn new(builder: &Builder, vocab_size: usize) -> Result<Self> {
        let block = |index| Block::new(&builder.child("blocks").child(index));
        Ok(Self {
            vocab_size,
            rotary: Rotary::new(HEAD_DIM, 10_000.0),
            embedding: Embedding::new(&builder.child("embedding"), vocab_size, WIDTH)?,
            blocks: (0..LAYERS).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(&builder.child("norm"), WIDTH, 1e-5)?,
            head: Linear::new(&builder.child("head"), WIDTH, vocab_size, false)?,
        })
    }
}

impl CausalLm for Decoder {
    fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    fn context_length(&self) -> usize {
        CONTEXT
    }

    fn device(&self) -> &Device {
        self.embedding.weight().value().device()
    }

    fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let mut x = self.embedding.forward(ids)?;
        let (cos, sin) = cache.rotary(&self.rotary, ids.size(1)?, x.dtype(), self.device())?;
        for (layer, block) in self.blocks.iter().enumerate() {
            let normed = block.norm.forward(&x)?;
            let heads = |projection: &Linear| {
                let [batch, positions, _] = normed.sizes()?;
                let all = projection.forward(&normed)?;
                all.reshape([batch, positions, HEADS, HEAD_DIM])?
                    .transpose(1, 2)
            };
            let q = heads(&block.query)?.rope(&cos, &sin, true)?;
            let k = heads(&block.key)?.rope(&cos, &sin, true)?;
            let attended =
                cache.attend(layer, None, [&q, &k, &heads(&block.value)?], |q, k, v| {
                    q.attention(k, v, AttentionOptions::new().with_causal(true))
                })?;
            let attended = block
                .out
                .forward(&attended.transpose(1, 2)?.flatten(2, 3)?)?;
            let mixed = block.down.forward(&block.up.forward(&normed)?.gelu()?)?;
            x = x.add(&attended)?.add(&mixed)?;
        }
        self.norm.forward(&x)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.forward(hidden)
    }
}

struct Block {
    norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
}
impl_module!(Block {
    norm,
    query,
    key,
    value,
    out,
    up,
    down
});

impl Block {
    fn new(builder: &Builder) -> Result<Self> {
        let linear =
            |name, inputs, outputs| Linear::new(&builder.child(name), inputs, outputs, true);
        Ok(Self {
            norm: LayerNorm::new(&builder.child("norm"), WIDTH, 1e-5)?,
            query: linear("query", WIDTH, WIDTH)?,
            key: linear("key", WIDTH, WIDTH)?,
            value: linear("value", WIDTH, WIDTH)?,
            out: linear("out", WIDTH, WIDTH)?,
            up: linear("up", WIDTH, 4 * WIDTH)?,
            down: linear("down", 4 * WIDTH, WIDTH)?,
        })
    }
}
