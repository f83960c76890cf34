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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Entry;
    use crate::text;

    /// The kind and the message of the error for a file with this graph.
    fn blamed(graph: &str) -> (ErrorKind, String) {
        let mut file = text::parse(graph).unwrap();
        file.entries.push(Entry {
            key: None,
            graph: 0,
            inputs: vec!["x".into()],
            outputs: vec!["y".into()],
        });
        let verdict = blame_file(error!(Internal, "a pass broke the graph"), &file);
        (kind_of(&verdict), verdict.to_string())
    }

    #[test]
    fn a_sound_file_is_not_blamed() {
        let (kind, _) = blamed(r#"graph "main"(%x: float32[3]) { %y = NEG(%x) return %y }"#);
        assert_eq!(kind, ErrorKind::Internal);
    }

    #[test]
    fn a_file_that_contradicts_itself_is_blamed() {
        let (kind, message) =
            blamed(r#"graph "main"(%x: float32[3]) { %y: float32[4] = NEG(%x) return %y }"#);
        assert_eq!(kind, ErrorKind::InvalidModel);
        assert!(message.contains("float32[4]"), "{message}");
    }

    #[test]
    fn a_file_that_does_not_run_is_blamed() {
        let (kind, message) = blamed(
            r#"graph "main"(%x: float32[?n,3]) { %y = RESHAPE(%x, int32[2]{7, 0}) return %y }"#,
        );
        assert_eq!(kind, ErrorKind::InvalidModel);
        assert!(message.contains("does not run as it is"), "{message}");
    }
}
