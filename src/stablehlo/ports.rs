//! A file that holds just a StableHLO module, and the inputs and outputs of its `main`.

use super::attr::Attr;
use super::program::{Id, Op, Program, Type};
use super::{bytecode, import, text};
use crate::compose::ports::{InputPort, SIGNATURE_KEY};
use crate::compose::prelude::*;
use crate::ir::{Entry, Graph, Module, Origin};
use bytes::Bytes;
use rustc_hash::FxHashSet;
use std::path::PathBuf;

pub struct File {
    pub path: PathBuf,
    pub bytes: Bytes,
}

impl File {
    pub fn is_stablehlo(bytes: &[u8]) -> bool {
        bytes.starts_with(bytecode::MAGIC) || text::is_mlir(bytes)
    }

    pub fn load(&self) -> Result<Program> {
        Program::read(&self.bytes).with_context(|| self.path.display().to_string())
    }
}

impl Program {
    /// They have the names of the Python function's arguments, where the file holds those.
    pub fn input_ports(&self) -> Result<Vec<InputPort>> {
        let main = self.function("main")?;
        if port_text(main, "arg_attrs", 0, "jax.global_constant") == Some("_platform_index") {
            unsupported!(
                "the module is for several platforms, and does not say which is the CPU\nexport it with platforms=['cpu']"
            );
        }
        let arguments: Vec<_> = main.regions[0]
            .arguments
            .iter()
            .filter(|&&id| *self.ty(id) != Type::Token)
            .collect();
        let names = distinct_names(
            arguments.iter().map(|&&id| {
                self.name(id)
                    .or_else(|| self.name_in_callee(main, id))
                    .map(plain_name)
            }),
            "input",
        );
        let mut ports = Vec::new();
        for (name, &id) in names.into_iter().zip(arguments) {
            let (dtype, sizes) = self
                .ty(id)
                .as_tensor()
                .with_context(|| format!("input '{name}'"))?;
            if dtype.is_packed() {
                unsupported!("input '{name}' is {dtype}, which TFLite has only for weights");
            }
            ports.push(InputPort {
                name,
                dtype,
                sizes: sizes.into(),
            });
        }
        Ok(ports)
    }

    /// With symbolic sizes, `main` only checks them and passes its arguments on.
    fn name_in_callee(&self, main: &Op, argument: Id) -> Option<&str> {
        let call = self.ops_in(&main.regions[0]).last()?;
        let position = call
            .operands
            .iter()
            .position(|&operand| operand == argument)?;
        let callee = call
            .attrs
            .text("callee")
            .ok()
            .filter(|&name| name == "_wrapped_jax_export_main")?;
        self.name(
            *self.function(callee).ok()?.regions[0]
                .arguments
                .get(position)?,
        )
    }

    /// A result that is an entry of a dict has its key.
    fn output_names(&self) -> Result<Vec<String>> {
        let main = self.function("main")?;
        let results = main.regions[0]
            .results
            .iter()
            .enumerate()
            .filter(|&(_, &id)| *self.ty(id) != Type::Token);
        let name = |position| {
            port_text(main, "res_attrs", position, "jax.result_info")
                .map(|path| plain_name(path.trim_start_matches("result")))
        };
        Ok(distinct_names(
            results.map(|(position, _)| name(position)),
            "output",
        ))
    }

    pub fn import(&self, ports: &[InputPort]) -> Result<Module> {
        let mut module = Module::default();
        let mut graph = Graph::new("main");
        for port in ports {
            graph.add_input(port.ty()?);
        }
        let inputs = graph.inputs.clone();
        let results = import::inline(
            self,
            &mut Builder::new(&mut graph, Origin::default()),
            &mut module,
            &inputs,
        )?;
        ensure!(!results.is_empty(), "the model has no outputs");
        graph.set_outputs(&results);

        let graph = module.add_graph(graph);
        let inputs = ports.iter().map(|port| port.name.clone()).collect();
        module.entries.push(Entry {
            key: Some(SIGNATURE_KEY.into()),
            graph,
            inputs,
            outputs: self.output_names()?,
        });
        module.compact();
        Ok(module)
    }
}

fn port_text<'a>(function: &'a Op, list: &str, position: usize, key: &str) -> Option<&'a str> {
    match function.attrs.list(list).get(position)? {
        Attr::Dict(attrs) => attrs.text(key).ok(),
        _ => None,
    }
}

/// `batch['image'][0]` becomes `batch_image_0`.
fn plain_name(path: &str) -> String {
    let words: Vec<_> = path
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
        .collect();
    words.join("_")
}

/// All are numbered instead, unless each has a word of its own.
fn distinct_names(names: impl Iterator<Item = Option<String>>, stem: &str) -> Vec<String> {
    let names: Vec<_> = names.map(Option::unwrap_or_default).collect();
    let mut taken = FxHashSet::default();
    if names
        .iter()
        .all(|name| name.starts_with(|c: char| !c.is_ascii_digit()) && taken.insert(name))
    {
        return names;
    }
    (0..names.len())
        .map(|position| format!("{stem}_{position}"))
        .collect()
}
