//! Parses JSON into an arena under a memory limit, and prints it again with no white space.
//!
//! ```sh
//! cargo run --release --example json -- FILE.json --memory 16MiB
//! cargo run --release --example json -- --lines < FILE.jsonl
//! ```
//!
//! The input and its values are both within the limit. Input that is too large or too deep ends in
//! a message, as malformed input does.

mod parser;
#[cfg(test)]
mod tests;

use std::{
    error::Error,
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::PathBuf,
    process::ExitCode,
    str,
};

use bytesize::ByteSize;
use clap::Parser;
use memctx::{
    Account, Bump, Context, Family, Limit, Root, VecExt,
    allocator_api2::alloc::Allocator,
    collections::{Vec, Writer},
};
use parser::Value;

/// Parses JSON into an arena under a memory limit, and prints it again with no white space.
#[derive(Parser)]
struct Options {
    /// The file to read, in UTF-8. The default is standard input.
    file: Option<PathBuf>,
    /// The limit on the input and its values together.
    #[arg(long, default_value = "64MiB")]
    memory: ByteSize,
    /// The deepest nesting to accept, up to 1000.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(..=1000))]
    max_depth: u16,
    /// Read a document from each line. A line that fails is reported and left out.
    #[arg(long)]
    lines: bool,
}

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Names what the branch for a line returns.
struct Document;

impl Family for Document {
    type Of<'a, A: Allocator + Copy + 'a> = Value<A>;
}

fn main() -> ExitCode {
    let options = Options::parse();
    let mut failures = 0;
    let mut complain = |message: &str| {
        failures += 1;
        eprintln!("json: {message}");
    };
    let output = &mut BufWriter::new(io::stdout().lock());
    let outcome = open(&options).and_then(|input| run(&options, input, output, &mut complain));
    match outcome {
        Ok(peak) => eprintln!("at most {} held", ByteSize(peak as u64)),
        Err(error) => complain(&error.to_string()),
    }
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The input, and its size in bytes if that is known.
struct Input<R>(R, usize);

fn open(options: &Options) -> Outcome<Input<Box<dyn Read>>> {
    let Some(path) = &options.file else { return Ok(Input(Box::new(io::stdin().lock()), 0)) };
    let file = File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let size = usize::try_from(file.metadata()?.len())?;
    Ok(Input(Box::new(file), size))
}

/// Copies the documents of `input` to `output`, and returns the most memory that was held.
fn run(
    options: &Options,
    input: Input<impl Read>,
    output: &mut impl Write,
    complain: &mut impl FnMut(&str),
) -> Outcome<usize> {
    let limit = usize::try_from(options.memory.as_u64()).unwrap_or(usize::MAX);
    let account = Account::new("--memory", Limit::hard(limit));
    let cx = Root::builder("json", Bump::new()).account(&account).build()?;
    let (text, max_depth) = (read(&cx, input)?, options.max_depth.into());

    if options.lines {
        let mut documents = Vec::new_in(&cx);
        for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            // A line that fails gives back all that it took, which leaves room for the next.
            match cx.try_branch::<Document, _>(|cx| parser::parse(line, max_depth, cx)) {
                Ok(document) => documents.try_push(document)?,
                Err(error) => complain(&describe(&error, line, index + 1)),
            }
        }
        documents.iter().try_for_each(|document| print_line(document, output))?;
    } else {
        let document =
            parser::parse(text, max_depth, &cx).map_err(|error| describe(&error, text, 1))?;
        print_line(&document, output)?;
    }
    output.flush()?;
    Ok(account.peak())
}

/// Reads all of the input into the arena, and leaves out a byte order mark.
fn read(cx: &Context<Bump>, Input(mut reader, size): Input<impl Read>) -> Outcome<&str> {
    let too_large = |refusal: &dyn Error| format!("too large: {refusal}");
    let mut bytes = Vec::new_in(cx);
    bytes.try_reserve_exact(size).map_err(|error| too_large(&memctx::OutOfMemory::from(error)))?;
    let mut writer = Writer::from(bytes);
    io::copy(&mut reader, &mut writer).map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory => too_large(&error),
        _ => format!("cannot read the input: {error}"),
    })?;
    let text = str::from_utf8(writer.into_bytes().leak())
        .map_err(|error| format!("the input is not UTF-8: {error}"))?;
    Ok(text.strip_prefix('\u{FEFF}').unwrap_or(text))
}

/// The message for an error in `text`, which starts at `first_line`.
fn describe(error: &parser::Error, text: &str, first_line: usize) -> String {
    let before = &text[..error.offset];
    let line = first_line + before.matches('\n').count();
    let column = 1 + before.chars().rev().take_while(|&character| character != '\n').count();
    format!("line {line}, column {column}: {}", error.problem)
}

fn print_line(value: &Value<impl Allocator>, output: &mut impl Write) -> io::Result<()> {
    print(value, output)?;
    writeln!(output)
}

fn print(value: &Value<impl Allocator>, output: &mut impl Write) -> io::Result<()> {
    let separator = |index| if index == 0 { "" } else { "," };
    match value {
        Value::Null => write!(output, "null"),
        Value::Bool(truth) => write!(output, "{truth}"),
        Value::Number(number) => write!(output, "{number}"),
        Value::Text(text) => Ok(serde_json::to_writer(output, text.as_str())?),
        Value::Array(items) => {
            write!(output, "[")?;
            for (index, item) in items.iter().enumerate() {
                write!(output, "{}", separator(index))?;
                print(item, output)?;
            }
            write!(output, "]")
        }
        Value::Object(members) => {
            write!(output, "{{")?;
            for (index, (name, value)) in members.iter().enumerate() {
                write!(output, "{}", separator(index))?;
                serde_json::to_writer(&mut *output, name.as_str())?;
                write!(output, ":")?;
                print(value, output)?;
            }
            write!(output, "}}")
        }
    }
}
