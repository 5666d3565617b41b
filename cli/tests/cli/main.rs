//! The binary, run as a user runs it, on tiny models that the tests make.
#![cfg(feature = "cpu")]

mod conform;
mod debugging;
mod families;
mod finetune;
mod generate;
#[cfg(feature = "wgpu")]
mod graph;
mod hub;
mod parallel;
mod perplexity;
mod quantize;
mod support;
mod tokenizer;
mod usage;
