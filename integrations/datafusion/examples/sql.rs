//! Runs one SQL query over Parquet and CSV files, within a memory limit.
//!
//! ```sh
//! cargo run --release --example sql -- --memory 16MiB --report \
//!     "SELECT shop, sum(price) FROM sales GROUP BY shop" sales.parquet
//! ```

use std::error::Error;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Parser;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, FieldRef, Schema};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::TableReference;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{CsvReadOptions, ParquetReadOptions, SessionConfig, SessionContext};
use futures::TryStreamExt;
use memctx::{Account, Limit, Report};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs a SQL query within a memory limit, and writes the result to standard output as CSV.
#[derive(Parser)]
struct Options {
    /// The query.
    sql: String,
    /// Files that end in .parquet, .csv or .tsv, or folders of Parquet files. A table has the name
    /// of its file without the ending, unless it is given as NAME=PATH.
    tables: Vec<String>,
    /// The most memory for the query's operators, such as 64MiB.
    #[arg(long, default_value = "256MiB")]
    memory: ByteSize,
    /// Writes to standard error who held what when the query was seen to hold the most.
    #[arg(long)]
    report: bool,
    /// The character between the fields of CSV files. By default, the first of , ; tab and | that
    /// divides the header.
    #[arg(long, value_parser = one_byte)]
    delimiter: Option<u8>,
    /// Sets one of DataFusion's options, as in datafusion.optimizer.prefer_hash_join=false.
    #[arg(long, value_name = "OPTION=VALUE")]
    set: Vec<String>,
}

fn one_byte(text: &str) -> std::result::Result<u8, &'static str> {
    <[u8; 1]>::try_from(text.as_bytes())
        .map(|[byte]| byte)
        .map_err(|_| "expected one ASCII character")
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Options::parse()).await else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(options: Options) -> Result<()> {
    let mut config = SessionConfig::new();
    for setting in &options.set {
        let (name, value) = setting.split_once('=').ok_or("--set takes OPTION=VALUE")?;
        config.options_mut().set(name, value)?;
    }
    let server = Account::new("server", Limit::hard(options.memory.as_u64().try_into()?));
    let state = SessionStateBuilder::new_with_default_features().with_config(config);
    let session = memctx_datafusion::session_from(&server, state);
    for table in &options.tables {
        register(&session, table, options.delimiter)
            .await
            .map_err(|why| format!("{table}: {why}"))?;
    }

    let mut batches = session.sql(&options.sql).await?.execute_stream().await?;
    let mut output = csv::Writer::from_writer(BufWriter::new(io::stdout()));
    write_record(&mut output, batches.schema().fields().iter().map(|field| field.name()))?;

    // A query's accounts close as it ends, so the report is taken while it runs.
    let (mut fullest, mut ticks) =
        (Fullest::default(), tokio::time::interval(Duration::from_millis(1)));
    loop {
        tokio::select! {
            batch = batches.try_next() => match batch? {
                Some(batch) => write_batch(&mut output, &batch)?,
                None => break,
            },
            _ = ticks.tick(), if options.report => fullest.look_at(&server),
        }
    }
    output.flush()?;
    if options.report {
        eprintln!("{}", fullest.report.unwrap_or_else(|| server.report()));
    }
    Ok(())
}

async fn register(session: &SessionContext, table: &str, delimiter: Option<u8>) -> Result<()> {
    let (name, path) = match table.split_once('=') {
        Some((name, path)) if !Path::new(table).exists() => (Some(name), PathBuf::from(path)),
        _ => (None, PathBuf::from(table)),
    };
    let name = name.or(path.file_stem().and_then(|stem| stem.to_str())).ok_or("it has no name")?;
    // DataFusion reads a name that is not in quotes as if it were in lower case.
    let name = TableReference::bare(name.to_lowercase());
    let ending = path.extension().unwrap_or_default().to_string_lossy();
    // In a URL, characters such as `[` and `*` are part of the name and not a pattern.
    let url =
        url::Url::from_file_path(path.canonicalize()?).map_err(|()| "it is not a local path")?;

    match ending.to_lowercase().as_str() {
        _ if path.is_dir() => {
            session.register_parquet(name, format!("{url}/"), ParquetReadOptions::new()).await?
        }
        "parquet" => {
            session
                .register_parquet(name, url, ParquetReadOptions::new().file_extension(""))
                .await?
        }
        "csv" | "tsv" => {
            let delimiter = delimiter.map_or_else(|| delimiter_of(&path), Ok)?;
            register_csv(session, name, url.as_str(), delimiter).await?;
        }
        _ => return Err("its name must end in .parquet, .csv or .tsv".into()),
    }
    Ok(())
}

fn delimiter_of(path: &Path) -> Result<u8> {
    for delimiter in *b",;\t|" {
        if csv::ReaderBuilder::new().delimiter(delimiter).from_path(path)?.byte_headers()?.len() > 1
        {
            return Ok(delimiter);
        }
    }
    Ok(b',')
}

async fn register_csv(
    session: &SessionContext,
    name: TableReference,
    url: &str,
    delimiter: u8,
) -> Result<()> {
    // Types are chosen from the whole file, so that a late 1.5 among whole numbers is no error.
    let options = CsvReadOptions::new()
        .file_extension("")
        .delimiter(delimiter)
        .newlines_in_values(true)
        .schema_infer_max_records(usize::MAX);
    let found = session.read_csv(url, options.clone()).await?;
    let trim = |field: &FieldRef| Field::clone(field).with_name(field.name().trim());
    let schema = Schema::new(Vec::from_iter(found.schema().fields().iter().map(trim)));
    Ok(session.register_csv(name, url, options.schema(&schema)).await?)
}

fn write_batch(output: &mut csv::Writer<impl Write>, batch: &RecordBatch) -> Result<()> {
    let options = FormatOptions::new();
    let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
    let columns = columns.collect::<std::result::Result<Vec<_>, _>>()?;
    (0..batch.num_rows()).try_for_each(|row| {
        write_record(output, columns.iter().map(|column| column.value(row).to_string()))
    })
}

/// Unwraps an I/O error, so that a closed pipe can be told from others.
fn write_record(
    output: &mut csv::Writer<impl Write>,
    fields: impl Iterator<Item = impl AsRef<[u8]>>,
) -> Result<()> {
    output.write_record(fields).map_err(|error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => format!("{other:?}").into(),
    })
}

/// The report from the moment at which the operators held the most.
#[derive(Default)]
struct Fullest {
    held: usize,
    report: Option<Report>,
}

impl Fullest {
    fn look_at(&mut self, server: &Account) {
        // The server's own total would not do, since it includes the part of a floor that is not
        // used.
        let report = server.report();
        let queries = report.entries().iter().filter(|entry| entry.depth == 1);
        let held = queries.map(|query| query.total).sum();
        if held > self.held {
            *self = Self { held, report: Some(report) };
        }
    }
}
