//! `tf2lite inspect`

use super::flags::SourceFlags;
use super::summary;
use super::terminal::say;
use crate::{Error, Format, Inspection, Memory, Obstacle, OpCost, Source};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, a Keras file, StableHLO, a frozen graph or a .tflite file
    model: PathBuf,
    /// Print every op, as text that also suits `git diff`
    #[arg(long)]
    graph: bool,
    /// Print the description as JSON
    #[arg(long, conflicts_with = "graph")]
    pub json: bool,
    /// With --target micro: also write a page that shows the arena over time
    #[arg(long, value_name = "FILE.html", conflicts_with = "graph")]
    html: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
}

pub fn run(arguments: &Arguments, threads: Option<usize>) -> Result<(), Error> {
    let source = Source::open(&arguments.model)?;
    let options = arguments.source.options(threads);
    if arguments.graph {
        say(&source.graph_text(&options)?);
        return Ok(());
    }
    let inspection = source.inspect(&options)?;
    if let Some(page) = &arguments.html {
        source.save_memory_page(&inspection, page)?;
    }
    say(&if arguments.json {
        inspection.to_json() + "\n"
    } else {
        as_text(&inspection)
    });
    Ok(())
}

fn as_text(inspection: &Inspection) -> String {
    let mut text = source_outline(inspection);
    let report = match &inspection.model {
        Ok(report) => report,
        Err(error) => {
            let reason = error.to_string().replace('\n', "\n  ");
            return format!("{text}it does not convert:\n  {reason}\n");
        }
    };
    let verb = if inspection.format == Format::Tflite {
        "has"
    } else {
        "converts to"
    };
    text += &format!("it {verb} {}\n", summary::totals(report));
    text += &format!("{}\n", summary::interface(report));
    text += &cost_table(&inspection.costs);
    if let Some(obstacles) = &inspection.obstacles {
        text += &target_verdict(obstacles);
    }
    text.extend(inspection.memory.as_ref().map(memory_text));
    for warning in &report.warnings {
        text += &format!("warning: {warning}\n");
    }
    text
}

fn source_outline(inspection: &Inspection) -> String {
    let counted_ops: Vec<_> = inspection
        .tensorflow_ops
        .iter()
        .map(|(op, count)| format!("{op} {count}"))
        .collect();
    let lists = [
        ("signatures", &inspection.signature_keys),
        ("likely inputs", &inspection.likely_inputs),
        ("likely outputs", &inspection.likely_outputs),
        (
            match inspection.format {
                Format::Keras => "layers",
                Format::StableHlo => "StableHLO ops",
                _ => "TensorFlow ops",
            },
            &counted_ops,
        ),
    ];
    let mut text = format!("format: {}\n", inspection.format.name());
    for (title, names) in lists {
        if !names.is_empty() {
            text += &format!("{title}: {}\n", names.join(", ").escape_debug());
        }
    }
    text
}

fn cost_table(costs: &[OpCost]) -> String {
    let mut text = format!(
        "{:32}{:>7}{:>12}{:>16}\n",
        "op", "count", "constants", "multiply-adds"
    );
    for cost in costs {
        let name = cost.name.escape_debug().to_string();
        let constants = summary::size(cost.bytes);
        text += &format!(
            "{name:32}{:>7}{constants:>12}{:>16}\n",
            cost.count, cost.multiply_adds
        );
    }
    text
}

fn target_verdict(obstacles: &[Obstacle]) -> String {
    if obstacles.is_empty() {
        return "it runs on the target\n".into();
    }
    let lines: String = obstacles
        .iter()
        .map(|obstacle| format!("  {obstacle}\n"))
        .collect();
    format!("it does not run on the target:\n{lines}")
}

fn memory_text(memory: &Memory) -> String {
    const SHOWN_TENSORS: usize = 5;
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    const MOST_BARS: usize = 72;

    let mut text = memory.summary();
    for tensor in memory.peak.iter().take(SHOWN_TENSORS) {
        text += &format!("  {:>9}  {}\n", tensor.bytes, tensor.name.escape_debug());
    }
    let top = memory.peak_step().map_or(0, |step| step.bytes) + 1;
    let bars = memory
        .highest_steps(MOST_BARS)
        .into_iter()
        .map(|step| BARS[(step.bytes * BARS.len() as u64 / top) as usize]);
    text + &format!("over time: {}\n", String::from_iter(bars))
}
