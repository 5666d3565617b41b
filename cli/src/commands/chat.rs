//! `tensorjack chat`.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tensorjack_collective::Communicator;
use tensorjack_text::{Generation, Message};

use crate::backend::BackendArg;
use crate::generation::GenerationArgs;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs};
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::{ParallelArgs, Rank};

#[derive(clap::Args)]
pub struct Args {
    /// The system message, which begins the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// End each reply after this many tokens, if the model has not ended it before
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_tokens: usize,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    adapter: AdapterArg,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    backend: BackendArg,
    #[command(flatten)]
    parallel: ParallelArgs,
    /// Print one JSON object for each reply, in place of the text
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    args.parallel
        .launch(&args.backend, false, args.model.threads, |rank| {
            run_on(&args, rank)
        })
}

fn run_on(args: &Args, rank: &Rank) -> Result<Outcome> {
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut messages = Vec::from_iter(args.system.iter().map(|it| Message::new("system", it)));
    // Better to learn now that there is no template, or that it takes no system message.
    tokenizer.chat(
        &[&messages[..], &[Message::new("user", "Hi")]].concat(),
        true,
    )?;
    let mut model = args.model.load(&files, args.activations.get(), rank)?;
    args.adapter.attach(&mut model)?;
    let generator = args.generation.generator(&model, &tokenizer, &rank.ranks)?;
    let mut generator = generator.with_max_tokens(args.max_tokens);

    let ranks = &rank.ranks;
    let is_person = ranks.all_gather_bytes(&[io::stdin().is_terminal().into()])?[0] == [1];
    let ask = || (is_person && ranks.rank() == 0).then(|| write!(io::stderr(), "> "));
    if is_person {
        output::note("Type a message. Ctrl-D ends the chat.");
    }
    ask();
    for (number, line) in (1..).zip(lines(ranks)) {
        let line = line.with_context(|| format!("cannot read line {number} of stdin"))?;
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            messages.push(Message::new("user", line));
            match generator.reply(&messages) {
                Ok(reply) => match show(reply, args.json)? {
                    Some(text) => messages.push(Message::new("assistant", text)),
                    None => break,
                },
                // A person keeps the conversation, and can try a shorter message.
                Err(error) if is_person => {
                    output::note(format_args!("error: {error}"));
                    messages.pop();
                }
                Err(error) => return Err(error).with_context(|| format!("line {number}")),
            }
        }
        ask();
    }
    Ok(Outcome::Success)
}

/// The lines of rank 0's stdin, on every rank.
fn lines(ranks: &Communicator) -> impl Iterator<Item = Result<String>> {
    const WAITING: u8 = 0;
    const LINE: u8 = 1;
    let (sender, receiver) = mpsc::sync_channel(0);
    if ranks.rank() == 0 {
        thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.send(line)));
    }
    let next = move || -> Result<Option<String>> {
        loop {
            // A person may think for longer than a rank waits.
            let own = match receiver.recv_timeout(Duration::from_millis(500)) {
                Ok(line) => [&[LINE], line?.as_bytes()].concat(),
                Err(RecvTimeoutError::Timeout) => vec![WAITING],
                Err(RecvTimeoutError::Disconnected) => Vec::new(),
            };
            match &ranks.all_gather_bytes(&own)?[0][..] {
                [] => return Ok(None),
                [LINE, text @ ..] => return Ok(Some(str::from_utf8(text)?.into())),
                _ => {}
            }
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// Prints a reply, and gives its text unless nobody is reading any more.
fn show(mut reply: Generation<'_, '_>, as_json: bool) -> Result<Option<String>> {
    let (mut ids, mut text) = (Vec::new(), String::new());
    for token in reply.by_ref() {
        let token = token?;
        if !as_json && !output::stream(&token.text)? {
            return Ok(None);
        }
        ids.push(token.id);
        text += &token.text;
    }
    let report =
        as_json.then(|| json!({"prompt_tokens": reply.prompt(), "tokens": ids, "text": text}));
    let report = report.map(|it| it.to_string()).unwrap_or_default();
    Ok(output::stream(format_args!("{report}\n"))?.then_some(text))
}
