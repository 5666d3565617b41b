//! Jinja as `transformers` sets it up, with Python's ways of writing values.

use std::fmt::Write as _;
use std::io;

use anyhow::{Result, bail};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

/// Real templates take some hundreds of steps for each message.
const STEPS: u64 = 5_000_000;
const STEPS_A_MESSAGE: u64 = 10_000;
const MAX_BYTES: usize = 256 << 20;
const MAX_DEPTH: usize = 128;

pub(super) fn render(template: &str, variables: Value, messages: usize) -> Result<String> {
    let (template, steps) = (
        without_generation_tags(template),
        STEPS + STEPS_A_MESSAGE * messages as u64,
    );
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_fuel(Some(steps));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value)?)?));
    jinja.add_filter("string", |value: &Value| python_str(value));
    jinja.add_filter("tojson", tojson);
    jinja.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    jinja.add_function("raise_exception", |message: String| {
        Err::<String, _>(invalid(message))
    });
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    let mut text = Bounded(Vec::new());
    match jinja
        .template_from_str(&template)?
        .render_captured_to(variables, &mut text)
    {
        Ok(_) => Ok(String::from_utf8(text.0)?),
        Err(error) if error.kind() == ErrorKind::OutOfFuel => {
            bail!("it is still running at the limit of {steps} steps")
        }
        Err(error) => Err(error.into()),
    }
}

fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            return Err(io::Error::other(format!(
                "its text is over the limit of {MAX_BYTES} bytes"
            )));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// These tags only mark the assistant's words, and Jinja proper does not know them.
fn without_generation_tags(template: &str) -> String {
    let pieces = template.split("{%").enumerate().map(|(index, piece)| {
        let (tag, _) = piece
            .split_once("%}")
            .filter(|_| index > 0)
            .unwrap_or_default();
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

/// How a value is written: as by Python's `json.dumps`, or by its `repr`.
struct Style {
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            is_json: false,
            is_ascii: false,
            sorts_keys: false,
            indent: None,
            comma: ", ".into(),
            colon: ": ".into(),
        }
    }
}

fn python_str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => Style::default().text(value),
    }
}

fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |key| options.get::<Option<Value>>(key);
    let indent = option("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(1 << 10)),
        None => indent.to_string(),
    });
    let mut style = Style {
        is_json: true,
        is_ascii: ensure_ascii
            .or(option("ensure_ascii")?)
            .is_some_and(|it| it.is_true()),
        sorts_keys: option("sort_keys")?.is_some_and(|it| it.is_true()),
        comma: if indent.is_some() { "," } else { ", " }.into(),
        indent,
        ..Style::default()
    };
    if let Some(pair) = option("separators")? {
        style.comma = pair.get_item_by_index(0)?.to_string();
        style.colon = pair.get_item_by_index(1)?.to_string();
    }
    options.assert_all_used()?;
    style.text(value)
}

impl Style {
    fn text(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0).map(|()| text)
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || out.len() > MAX_BYTES {
            return Err(invalid(format!(
                "a value is over the limit of {MAX_DEPTH} levels or {MAX_BYTES} bytes"
            )));
        }
        let word = |json, python| if self.is_json { json } else { python };
        match value.kind() {
            ValueKind::None => *out += word("null", "None"),
            ValueKind::Bool if value.is_true() => *out += word("true", "True"),
            ValueKind::Bool => *out += word("false", "False"),
            ValueKind::Number if value.is_integer() => write!(out, "{value}")?,
            ValueKind::Number => *out += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.quote(out, value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_items(out, value, depth)?
            }
            kind if self.is_json => {
                return Err(invalid(format!("a value that is {kind} has no JSON form")));
            }
            _ => write!(out, "{value}")?,
        }
        Ok(())
    }

    fn write_items(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sorts_keys {
            items.sort();
        }
        let line = |depth| {
            self.indent
                .as_ref()
                .map_or(String::new(), |it| format!("\n{}", it.repeat(depth)))
        };
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *out += if index > 0 { &self.comma } else { "" };
            *out += &line(depth + 1);
            if is_map {
                match item.as_str() {
                    None if self.is_json => self.quote(out, &self.text(item)?)?,
                    _ => self.write(out, item, depth + 1)?,
                }
                *out += &self.colon;
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            *out += &line(depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn quote(&self, out: &mut String, text: &str) -> std::fmt::Result {
        let is_double = self.is_json || text.contains('\'') && !text.contains('"');
        let mark = if is_double { '"' } else { '\'' };
        out.push(mark);
        for letter in text.chars() {
            match (letter, self.is_json) {
                ('\n' | '\r' | '\t' | '\\', _) => write!(out, "{}", letter.escape_default())?,
                _ if letter == mark => write!(out, "\\{mark}")?,
                ('\u{8}', true) => *out += "\\b",
                ('\u{c}', true) => *out += "\\f",
                (_, true) if letter < ' ' || self.is_ascii && letter > '~' => {
                    for unit in letter.encode_utf16(&mut [0; 2]) {
                        write!(out, "\\u{unit:04x}")?;
                    }
                }
                (_, false) if letter.is_control() => write!(out, "\\x{:02x}", u32::from(letter))?,
                _ => out.push(letter),
            }
        }
        out.write_char(mark)
    }
}

/// Python turns to exponents at the sizes that Rust does, and gives them a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
