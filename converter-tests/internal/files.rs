//! Runs the file tests in `converter-tests/files/`. A folder stands for some passes. A file holds cases of this form:
//!
//! ```text
//! ==== what the case shows
//! # with target=micro quantize=int8
//! the input, as IR text
//! ---- becomes
//! the result, "unchanged", or an error; then the warnings
//! ```
//!
//! The line with the options may be left out. `UPDATE_SNAPSHOTS=1 cargo test` writes the results in.

use crate::ir::{Entry, Module};
use crate::pipeline::{Job, Rest, run_named};
use crate::{Options, Quantize, Target, ops, quantize, text};
use anyhow::Result;
use std::fs;
use std::path::Path;

const CASE: &str = "==== ";
const OPTIONS: &str = "# with ";
const RESULT: &str = "---- becomes\n";

/// Gives the result of a case as text.
type Step = fn(Module, &mut Job) -> Result<String>;

#[test]
fn optimize() {
    check_folder("optimize", |module, job| {
        after(&["simplify", "nest_loops", "tidy"], module, job)
    });
}

#[test]
fn conform() {
    check_folder("conform", |module, job| {
        after(&["expand", "finish", "check_limits"], module, job)
    });
}

#[test]
fn restrict() {
    check_folder("restrict", |module, job| {
        let passes = [
            "unroll",
            "narrow",
            "pick_dtypes",
            "expand",
            "restrict",
            "finish",
            "check_limits",
        ];
        after(&passes, module, job)
    });
}

#[test]
fn quantization_plans() {
    check_folder("plan", |module, job| {
        let context = quantize::Context {
            settings: &job.quantization,
            platform: &job.platform,
            samples: None,
            monitor: &job.monitor,
            sequel: &Rest {
                platform: &job.platform,
                settings: &job.quantization,
                is_sparse: false,
            },
        };
        quantize::plan_text(&module, &context)
    });
}

#[test]
fn text_form() {
    check_folder("text", |module, job| after(&[], module, job));
}

fn check_folder(name: &str, step: Step) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("converter-tests/files")
        .join(name);
    let files = fs::read_dir(folder).unwrap();
    let stale: Vec<_> = files
        .flat_map(|file| stale_cases(&file.unwrap().path(), step))
        .collect();
    assert!(stale.is_empty(), "{}", stale.join("\n"));
}

fn stale_cases(path: &Path, step: Step) -> Vec<String> {
    let mut stale = Vec::new();
    let mut updated = String::new();
    for case in fs::read_to_string(path).unwrap().split(CASE).skip(1) {
        let (input, expected) = case.split_once(RESULT).unwrap_or((case, ""));
        let (title, source) = input.split_once('\n').unwrap();
        let result = outcome(source, step).unwrap_or_else(|error| format!("error: {error:#}\n"));
        if result.trim() != expected.trim() {
            stale.push(format!(
                "{}: {title}\nexpected:\n{expected}found:\n{result}",
                path.display()
            ));
        }
        updated += &format!("{CASE}{}\n{RESULT}{result}\n", input.trim_end());
    }
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(path, updated.trim_end().to_string() + "\n").unwrap();
        stale.clear();
    }
    stale
}

fn outcome(source: &str, step: Step) -> Result<String> {
    let options = options_in(source);
    let mut job = Job::new(&options)?;
    let mut module = text::parse(source)?;
    if module.entries.is_empty() {
        module.entries.push(entry_of_first_graph(&module));
    }
    ops::verify(&module)?;

    let mut result = step(module, &mut job)?;
    for warning in &job.diagnostics {
        result += &format!("warning: {warning}\n");
    }
    Ok(result)
}

fn options_in(source: &str) -> Options {
    let mut options = Options::default();
    let line = source
        .lines()
        .find_map(|line| line.strip_prefix(OPTIONS))
        .unwrap_or("");
    for word in line.split_whitespace() {
        match word.split_once('=') {
            Some(("target", name)) => {
                options.target = Target::ALL
                    .iter()
                    .copied()
                    .find(|target| target.name() == name)
            }
            Some(("quantize", name)) => {
                options.quantize = Quantize::ALL
                    .iter()
                    .copied()
                    .find(|mode| mode.name() == name)
            }
            Some(("min_runtime", release)) => options.min_runtime = Some(release.into()),
            Some(("keep_float", pattern)) => options.keep_float.push(pattern.into()),
            Some(("default_range", limit)) => {
                options.default_range = limit.parse().ok().map(|limit: f32| [-limit, limit])
            }
            _ => panic!("there is no option {word}"),
        }
    }
    options
}

fn entry_of_first_graph(module: &Module) -> Entry {
    let numbered = |count: usize| (0..count).map(|index| index.to_string()).collect();
    let graph = &module.graphs[0];
    Entry {
        key: None,
        graph: 0,
        inputs: numbered(graph.inputs.len()),
        outputs: numbered(graph.outputs().len()),
    }
}

/// The graphs after these passes.
fn after(passes: &[&str], mut module: Module, job: &mut Job) -> Result<String> {
    let graphs = |module: &Module| {
        text::print(&Module {
            graphs: module.graphs.clone(),
            ..Module::default()
        })
    };
    let before = graphs(&module);
    for pass in passes {
        run_named(pass, &mut module, job)?;
    }
    check_round_trip(&module)?;
    Ok(if graphs(&module) == before {
        "unchanged\n".into()
    } else {
        graphs(&module)
    })
}

fn check_round_trip(module: &Module) -> Result<()> {
    let printed = text::print(module);
    // A large constant prints as its checksum, from which its values cannot be recovered.
    if !printed.contains("{...") {
        assert_eq!(
            text::print(&text::parse(&printed)?),
            printed,
            "the text form does not survive a round trip"
        );
    }
    Ok(())
}
