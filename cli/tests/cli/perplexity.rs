//! `perplexity`.

use std::fs;
use std::process::Command;

use crate::support::*;

const TEXT: &str = "the heat\n\nat the théâtre, 12 times over\n";

fn perplexity(model: &TinyModel, text: &str, context: &str) -> Command {
    fs::write(model.file("text.txt"), text).unwrap();
    let mut command = model.command(&["perplexity", "--context", context]);
    command.arg("--text").arg(model.file("text.txt"));
    command
}

#[test]
fn every_token_but_the_first_of_each_window_is_scored() {
    for (model, begin) in [
        (TinyModel::new(), &[][..]),
        (TinyModel::sentencepiece(), &[0]),
    ] {
        let mut losses = Vec::new();
        for ids in model.encode(TEXT).chunks(10 - begin.len()) {
            let window = [begin, ids].concat();
            for (logits, &next) in model.logits(&window).iter().zip(&window[1..]) {
                let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
                losses.push(total.ln() - f64::from(logits[next as usize]));
            }
        }
        let expected = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
        let from_windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let result = perplexity(&model, &from_windows, "10").json();
        assert_eq!(result["tokens"], losses.len());
        assert!(
            (result["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5,
            "{result}, not {expected}"
        );
    }
}

#[test]
fn too_little_text_or_too_much_context_is_refused() {
    let model = TinyModel::new();
    perplexity(&model, "", "10").assert_refused("text.txt: the text is empty or too short");
    perplexity(&model, "x", "10").assert_refused("text.txt: the text is empty or too short");
    perplexity(&model, TEXT, "97").assert_refused("context of 96");
}
