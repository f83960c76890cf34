//! Takes a source with one entry through the passes: a Keras model or a StableHLO module.

use super::job::Job;
use super::original::load_keras;
use super::passes::{Until, run_until};
use crate::compose::ports::{InputPort, SIGNATURE_KEY};
use crate::diagnostic::diagnostic;
use crate::error::{error, listed, printable, suggestion};
use crate::ir::Module;
use crate::legalize::lower_lone_node;
use crate::{conform, keras, stablehlo};
use anyhow::{Context, Result, ensure};

/// For each input, the sizes that replace its own, if any.
pub type Sizes = [Option<Vec<i64>>];

pub fn from_keras(file: &keras::File, job: &mut Job, until: Until) -> Result<Module> {
    let mut model = load_keras(file)?;
    let checksums = std::mem::take(&mut model.checksums);
    job.timings.lap("read");

    let mut verified = Ok(());
    let outcome = rayon::in_place_scope(|scope| {
        scope.spawn(|_| {
            verified = checksums
                .verify()
                .with_context(|| file.path.display().to_string())
        });
        let mut module = import_keras(&model, job, &[])?;
        job.timings.lap("import");
        run_until(&mut module, job, until)?;
        Ok(module)
    });
    job.timings.lap("checksums");
    // Damaged weights may be what made a pass fail, so they are reported first.
    verified.and(outcome)
}

pub fn import_keras(model: &keras::Model, job: &mut Job, sizes: &Sizes) -> Result<Module> {
    let options = job.options;
    check_selection(job)?;
    let part = model.part(&options.inputs, &options.outputs)?;
    let ports = resized(part.input_ports(lower_lone_node)?, job, sizes)?;
    part.import(&ports, lower_lone_node)
}

pub fn from_stablehlo(file: &stablehlo::File, job: &mut Job, until: Until) -> Result<Module> {
    let mut module = import_stablehlo(file, job, &[])?;
    job.timings.lap("import");
    run_until(&mut module, job, until)?;
    Ok(module)
}

pub fn import_stablehlo(file: &stablehlo::File, job: &mut Job, sizes: &Sizes) -> Result<Module> {
    check_selection(job)?;
    ensure!(
        job.options.inputs.is_empty() && job.options.outputs.is_empty(),
        error!(
            InvalidOptions,
            "--inputs and --outputs do not apply to StableHLO\nexport a function that takes and returns what you need"
        )
    );
    let program = file.load()?;
    let ports = resized(program.input_ports()?, job, sizes)?;
    program.import(&ports)
}

fn check_selection(job: &Job) -> Result<()> {
    ensure!(
        job.options.tags.is_empty(),
        error!(InvalidOptions, "--tags applies only to a SavedModel")
    );
    let key = SIGNATURE_KEY;
    match job.options.signatures.iter().find(|own| *own != key) {
        Some(other) => Err(error!(
            InvalidOptions,
            "--signature: the model has no '{other}'; it has '{key}'"
        )),
        None => Ok(()),
    }
}

/// Gives the inputs the sizes that the options, the platform and `sizes` ask for, in that order.
fn resized(mut ports: Vec<InputPort>, job: &mut Job, sizes: &Sizes) -> Result<Vec<InputPort>> {
    for (name, given) in &job.options.shapes {
        let port = port_named(&mut ports, name)?;
        let shown = printable(&port.name);
        ensure!(
            given.len() == port.sizes.len(),
            error!(
                InvalidOptions,
                "--shape: input '{shown}' has {} axes, and not {}",
                port.sizes.len(),
                given.len()
            )
        );
        if port
            .sizes
            .iter()
            .zip(given)
            .skip(1)
            .any(|(&own, &given)| own >= 0 && own != given)
        {
            let warning = diagnostic!(
                SizesChanged,
                "--shape changes input '{shown}' from {:?} to {given:?}",
                port.sizes
            );
            job.diagnostics.push(warning.about(shown));
        }
        port.sizes = given.clone();
    }
    for (position, port) in ports.iter_mut().enumerate() {
        let for_device = conform::device_sizes(
            &port.name,
            Some(&port.sizes),
            &job.platform,
            &mut job.diagnostics,
        )?;
        if let Some(fixed) = sizes.get(position).cloned().flatten().or(for_device) {
            port.sizes = fixed;
        }
    }
    Ok(ports)
}

/// An empty name means the only input.
fn port_named<'a>(ports: &'a mut [InputPort], name: &str) -> Result<&'a mut InputPort> {
    let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
    match names
        .iter()
        .position(|own| *own == name || name.is_empty() && names.len() == 1)
    {
        Some(position) => Ok(&mut ports[position]),
        None => Err(error!(
            InvalidOptions,
            "--shape: write NAME=SIZES with one of the inputs {}{}",
            listed(&names),
            suggestion(name, names.iter().copied())
        )),
    }
}
