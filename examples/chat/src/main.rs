//! Answers each line of stdin. The argument, if any, is a model's path or Hugging Face name.

use std::error::Error;
use std::io::{self, Write};

use tensorjack::DeviceConfig;
use tensorjack_cpu as _;
use tensorjack_text::{Generator, Hub, Message, WeightOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args_os().nth(1);
    let name = name.unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let device = tensorjack::get_device(&DeviceConfig::from_env())?;
    let files = Hub::from_env().fetch(name)?;
    let model = files.load(WeightOptions::new(), &device)?;
    let tokenizer = files.tokenizer()?;
    let mut generator = Generator::new(&model, &tokenizer).with_max_tokens(512);

    let (mut messages, mut out) = (Vec::new(), io::stdout());
    eprintln!("Type a message. Ctrl-D ends the chat.");
    for line in io::stdin().lines() {
        messages.push(Message::new("user", line?));
        let mut reply = String::new();
        for token in generator.reply(&messages)? {
            let text = token?.text;
            write!(out, "{text}")?;
            out.flush()?;
            reply += &text;
        }
        writeln!(out)?;
        messages.push(Message::new("assistant", reply));
    }
    Ok(())
}
