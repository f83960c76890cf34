//! `tf2lite convert`

use super::source::SourceFlags;
use super::{Failure, complain, say, summary};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::path::{Path, PathBuf};
use std::time::Instant;
use tf2lite::{Source, Stage};

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, or a frozen graph's file
    model: PathBuf,
    /// The file to write [default: the model's name with .tflite, in the current folder]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    /// Print the summary, or the error, as JSON
    #[arg(long, conflicts_with_all = ["quiet", "dump_after"])]
    pub json: bool,
    /// Print the graph as text after a stage
    #[arg(long, value_name = "STAGE", value_parser = PossibleValuesParser::new(["legalize", "optimize", "conform"]).map(stage))]
    dump_after: Option<Stage>,
    #[command(flatten)]
    source: SourceFlags,
}

fn stage(name: String) -> Stage {
    match name.as_str() {
        "legalize" => Stage::Legalize,
        "optimize" => Stage::Optimize,
        _ => Stage::Conform,
    }
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let start = Instant::now();
    let (source, options) = (Source::open(&arguments.model)?, arguments.source.options());
    let out = arguments.out.clone().unwrap_or_else(|| default_output(&arguments.model));
    if source.owns(&out) {
        return Err(Failure::usage(format!(
            "{} is part of the model being converted\ngive -o another file",
            out.display()
        )));
    }
    if let Some(stage) = arguments.dump_after {
        say(&source.dump(&options, stage)?);
    }
    let model = source.convert(&options)?;
    model.save(&out)?;

    model.report().warnings.iter().for_each(|warning| complain(&format!("warning: {warning}")));
    if arguments.json {
        say(&format!("{:#}\n", summary::json(model.report(), &out, start.elapsed())));
    } else if !arguments.quiet && arguments.dump_after.is_none() {
        say(&summary::text(model.report(), &out, start.elapsed()));
    }
    Ok(())
}

fn default_output(model: &Path) -> PathBuf {
    let model = model.canonicalize().unwrap_or_else(|_| model.into());
    let name = if model.is_dir() { model.file_name() } else { model.file_stem() };
    format!("{}.tflite", name.map_or("model".into(), |name| name.to_string_lossy())).into()
}
