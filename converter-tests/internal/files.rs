//! Runs the file tests in `converter-tests/files/PASS/`. A file holds cases, each of this form:
//!
//! ```text
//! ==== what the case shows
//! the input, as IR text
//! ---- becomes
//! the result, "unchanged", or an error
//! ```
//!
//! `UPDATE_SNAPSHOTS=1 cargo test` writes the results in.

use crate::ir::{Entry, Module};
use crate::{conform, ops, optimize, text};
use anyhow::Result;
use std::{fs, path::Path};

const CASE: &str = "==== ";
const RESULT: &str = "---- becomes\n";

#[test]
fn optimize() {
    check_folder("optimize", |module| {
        optimize::Optimizer::default().optimize(module);
        optimize::Optimizer::default().nest_long_loops(module);
        optimize::Optimizer::default().tidy(module);
        Ok(())
    });
}

#[test]
fn conform() {
    check_folder("conform", |module| {
        conform::conform(module, &mut Default::default())?;
        conform::finish(module, &Default::default())?;
        conform::check(module)
    });
}

#[test]
fn text_form() {
    check_folder("text", |_| Ok(()));
}

fn check_folder(name: &str, pass: fn(&mut Module) -> Result<()>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("converter-tests/files")
        .join(name);
    let mut stale = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let content = fs::read_to_string(&path).unwrap();
        let mut updated = String::new();
        for case in content.split(CASE).skip(1) {
            let (input, expected) = case.split_once(RESULT).unwrap_or((case, ""));
            let (title, source) = input.split_once('\n').unwrap();
            let result =
                outcome(source, pass).unwrap_or_else(|error| format!("error: {error:#}\n"));
            if result.trim() != expected.trim() {
                stale.push(format!(
                    "{}: {title}\nexpected:\n{expected}found:\n{result}",
                    path.display()
                ));
            }
            updated += &format!("{CASE}{}\n{RESULT}{result}\n", input.trim_end());
        }
        if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
            fs::write(&path, updated.trim_end().to_string() + "\n").unwrap();
        }
    }
    assert!(
        stale.is_empty() || std::env::var_os("UPDATE_SNAPSHOTS").is_some(),
        "{}",
        stale.join("\n")
    );
}

fn outcome(source: &str, pass: fn(&mut Module) -> Result<()>) -> Result<String> {
    let mut module = text::parse(source)?;
    let graphs = |module: &Module| {
        text::print(&Module {
            graphs: module.graphs.clone(),
            ..Module::default()
        })
    };
    if module.entries.is_empty() {
        let names = |count| (0..count).map(|index: usize| index.to_string()).collect();
        let (inputs, outputs) = (
            names(module.graphs[0].inputs.len()),
            names(module.graphs[0].outputs().len()),
        );
        module.entries.push(Entry {
            key: None,
            graph: 0,
            inputs,
            outputs,
        });
    }
    ops::verify(&module)?;
    let before = graphs(&module);
    pass(&mut module)?;
    ops::verify(&module)?;
    let printed = text::print(&module);
    // A large constant prints as its checksum, from which its values cannot be recovered.
    if !printed.contains("{...") {
        assert_eq!(
            text::print(&text::parse(&printed)?),
            printed,
            "the text form does not survive a round trip"
        );
    }
    Ok(if graphs(&module) == before {
        "unchanged\n".into()
    } else {
        graphs(&module)
    })
}
