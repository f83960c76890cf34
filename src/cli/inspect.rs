//! `tf2lite inspect`

use super::source::SourceFlags;
use super::{Failure, say, summary};
use serde_json::{Value, json};
use std::path::PathBuf;
use tf2lite::{Format, Inspection, Obstacle, OpCost, Source};

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, a frozen graph or a .tflite file
    model: PathBuf,
    /// Print every op, as text that also suits `git diff`
    #[arg(long)]
    graph: bool,
    /// Print the description as JSON
    #[arg(long, conflicts_with = "graph")]
    pub json: bool,
    #[command(flatten)]
    source: SourceFlags,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (source, options) = (Source::open(&arguments.model)?, arguments.source.options());
    say(&match (arguments.graph, arguments.json) {
        (true, _) => source.graph_text(&options)?,
        (_, true) => format!("{:#}\n", as_json(&source.inspect(&options)?)),
        _ => as_text(&source.inspect(&options)?),
    });
    Ok(())
}

fn as_text(inspection: &Inspection) -> String {
    let mut text = format!("format: {}\n", inspection.format.name());
    let counted: Vec<_> = inspection
        .tensorflow_ops
        .iter()
        .map(|(op, count)| format!("{op} {count}"))
        .collect();
    let lists = [
        ("signatures", &inspection.signature_keys),
        ("likely inputs", &inspection.likely_inputs),
        ("likely outputs", &inspection.likely_outputs),
        ("TensorFlow ops", &counted),
    ];
    for (title, names) in lists.into_iter().filter(|(_, names)| !names.is_empty()) {
        text += &format!("{title}: {}\n", names.join(", ").escape_debug());
    }
    let report = match &inspection.model {
        Ok(report) => report,
        Err(error) => {
            return text + &format!("it does not convert:\n{error}").replace('\n', "\n  ") + "\n";
        }
    };
    text += if inspection.format == Format::Tflite {
        "it has "
    } else {
        "it converts to "
    };
    text += &format!(
        "{}\n{}\n{:32}{:>7}{:>12}{:>16}\n",
        summary::totals(report),
        summary::interface(report),
        "op",
        "count",
        "constants",
        "multiply-adds"
    );
    for OpCost {
        name,
        count,
        bytes,
        multiply_adds,
        ..
    } in &inspection.costs
    {
        text += &format!(
            "{:32}{count:>7}{:>12}{multiply_adds:>16}\n",
            name.escape_debug().to_string(),
            summary::size(*bytes)
        );
    }
    text += &match inspection.obstacles.as_deref() {
        None => String::new(),
        Some([]) => "it runs on the target\n".into(),
        Some(all) => all
            .iter()
            .fold("it does not run on the target:\n".into(), |text, one| {
                format!("{text}  {one}\n")
            }),
    };
    report
        .warnings
        .iter()
        .fold(text, |text, warning| format!("{text}warning: {warning}\n"))
}

pub fn as_json(inspection: &Inspection) -> Value {
    let cost = |cost: &OpCost| json!({ "name": cost.name, "count": cost.count, "bytes": cost.bytes, "multiply_adds": cost.multiply_adds });
    let obstacle = |Obstacle {
                        op,
                        count,
                        example,
                        reason,
                        fix,
                        ..
                    }: &Obstacle| json!({ "op": op, "count": count, "example": example, "reason": reason, "fix": fix });
    json!({
        "format": 1,
        "model_format": inspection.format.name(),
        "signature_keys": inspection.signature_keys,
        "likely_inputs": inspection.likely_inputs,
        "likely_outputs": inspection.likely_outputs,
        "tensorflow_ops": inspection.tensorflow_ops,
        "blocked_by": inspection.model.as_ref().err().map(ToString::to_string),
        "model": inspection.model.as_ref().ok().map(summary::json),
        "runs_on_target": inspection.obstacles.as_ref().map(Vec::is_empty),
        "obstacles": inspection.obstacles.iter().flatten().map(obstacle).collect::<Value>(),
        "costs": inspection.costs.iter().map(cost).collect::<Value>(),
    })
}
