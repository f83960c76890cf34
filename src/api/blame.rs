//! Tells a damaged `.tflite` file from a fault in tf2lite.
//!
//! The passes trust what a file declares. Where that is false they may come upon it only later, and it then looks as if
//! one of them had broken the graph.

use crate::check::{self, Comparison, Data, Reference};
use crate::error::{ErrorKind, error, kind_of};
use crate::eval::Runtime;
use crate::ir::Module;
use crate::ops;

/// `cause` is an internal error of converting `file`. It stands, unless the file is at fault even as it is.
pub fn blame_file(cause: anyhow::Error, file: &Module) -> anyhow::Error {
    match ops::first_contradiction(file).or_else(|| failure_to_run(file)) {
        Some(fault) => error!(InvalidModel, "{fault}\nconvert or download the model again"),
        None => cause,
    }
}

fn failure_to_run(file: &Module) -> Option<String> {
    let seeded = Data {
        batches: &[],
        uses_expected_outputs: false,
        shapes: &[],
        feedback: &[],
        runtime: Runtime::default(),
        ranks_layers: false,
    };
    let outcome = check::compare_results(
        &Reference::fixed(file),
        file,
        &seeded,
        &mut Comparison::default(),
    );
    let failure = outcome
        .err()
        .filter(|error| kind_of(error) == ErrorKind::InvalidModel)?;
    Some(format!(
        "the model does not run as it is: {}",
        failure.root_cause()
    ))
}
