//! Takes an existing `.tflite` file through the passes, and keeps what apps know of it.

use super::Job;
use super::front_ends::check_signature_count;
use super::passes::{Until, run_until};
use crate::diagnostic::Diagnostic;
use crate::error::{ErrorKind, error, listed, unsupported};
use crate::ir::{ETHOS_U, Graph, Module, Value};
use crate::schema::Code;
use crate::tflite::Contents;
use crate::{conform, ops};
use anyhow::{Result, ensure};
use std::sync::Arc;

pub fn from_tflite(contents: Contents, job: &mut Job, until: Until) -> Result<Module> {
    let options = job.options;
    check_all_is_read(&contents)?;
    let mut module = contents.module;
    ensure!(
        options.inputs.is_empty() && options.outputs.is_empty() && options.tags.is_empty(),
        error!(
            InvalidOptions,
            "--inputs, --outputs and --tags do not apply to a .tflite file"
        )
    );
    select_signatures(&mut module, &options.signatures)?;
    check_signature_count(
        module.entries.iter().map(|entry| &entry.key).collect(),
        &job.platform,
    )?;

    job.diagnostics = contents.warnings;
    if is_compiled_by_vela(&module) {
        return as_compiled(module, job);
    }
    let names = PortNames::of(&module);
    for graph in &mut module.graphs {
        graph.arena_offsets.clear();
    }
    ops::check_operand_counts(&module)?;

    ops::adopt(&mut module);
    conform::fix_sizes(
        &mut module,
        &options.shapes,
        &job.platform,
        &mut job.diagnostics,
    )?;
    job.timings.lap("read");

    run_until(&mut module, job, until)?;
    names.restore(&mut module);
    Ok(module)
}

fn check_all_is_read(contents: &Contents) -> Result<()> {
    let Some(first) = contents.unread.first() else {
        return Ok(());
    };
    let problem = Diagnostic {
        message: format!("{first}, and converting would lose it"),
        ..first.clone()
    };
    let remedy = "use a newer tf2lite, or convert the model that this file was made from";
    Err(problem.remedy(remedy).error(ErrorKind::Unsupported).into())
}

fn is_compiled_by_vela(module: &Module) -> bool {
    let mut ops = module.graphs.iter().flat_map(Graph::ops);
    ops.any(|op| op.code == Code::Custom && op.name() == ETHOS_U)
}

/// Vela's output holds only with its ops and its memory plan as they are.
fn as_compiled(mut module: Module, job: &Job) -> Result<Module> {
    let options = job.options;
    let changes_numbers = options.quantize.is_some()
        || options.input_type.is_some()
        || options.output_type.is_some()
        || options.sparse;
    if changes_numbers || options.arena_goal().is_some() || !options.shapes.is_empty() {
        unsupported!(
            "Vela has compiled the model, so its ops, sizes and memory cannot change\nconvert the file that Vela was given"
        );
    }
    job.platform.check(&module, |_| true)?;
    module.omits_names = options.strip_names;
    Ok(module)
}

fn select_signatures(module: &mut Module, wanted: &[String]) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    let keys: Vec<_> = module
        .entries
        .iter()
        .filter_map(|entry| entry.key.clone())
        .collect();
    if let Some(missing) = wanted.iter().find(|key| !keys.contains(key)) {
        return Err(error!(
            InvalidOptions,
            "--signature: the model has no '{missing}'; it has {}",
            listed(keys)
        ));
    }
    module
        .entries
        .retain(|entry| entry.key.as_ref().is_some_and(|key| wanted.contains(key)));
    Ok(())
}

/// By entry: the tensor names of its inputs and outputs. Apps may know those, and rewriting would lose them.
struct PortNames(Vec<Vec<Option<Arc<str>>>>);

impl PortNames {
    fn of(module: &Module) -> PortNames {
        let names = |entry: usize| {
            let graph = &module.graphs[module.entries[entry].graph];
            ports(module, entry)
                .into_iter()
                .map(|port| graph.value_name(port).map(Into::into))
                .collect()
        };
        PortNames((0..module.entries.len()).map(names).collect())
    }

    fn restore(self, module: &mut Module) {
        for (entry, names) in self.0.into_iter().enumerate() {
            let index = module.entries[entry].graph;
            // Where ports have come to share a tensor, the first name is set last, and stays.
            for (port, name) in ports(module, entry).into_iter().zip(names).rev() {
                if let Some(name) = name {
                    module.graphs[index].set_value_name(port, name);
                }
            }
        }
    }
}

fn ports(module: &Module, entry: usize) -> Vec<Value> {
    let graph = &module.graphs[module.entries[entry].graph];
    [&graph.inputs, graph.outputs()].concat()
}
