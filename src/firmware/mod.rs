//! A model as C++ source for a microcontroller.

mod cpp;

use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{Error, ErrorKind, error, unsupported};
use crate::files::Delivery;
use crate::ir::{DETECTION, Module};
use crate::kernels::{Platform, Target};
use crate::{files, memory, tflite};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

/// A model as a C++ array, and a header with its op resolver and the size of its arena. It comes from
/// [`Model::to_c_array`](crate::Model::to_c_array).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CArray {
    /// Where [`CArray::save`] puts the array.
    pub source_path: PathBuf,
    /// Where it puts the header.
    pub header_path: PathBuf,
    /// An arena in which TFLite Micro's reference kernels run the model.
    pub arena_bytes: u64,
    /// What the app must add.
    pub warnings: Vec<Diagnostic>,
    prefix: String,
    header: String,
    model: Bytes,
}

impl CArray {
    pub(crate) fn new(model: Bytes, path: &Path) -> Result<CArray> {
        let prefix = cpp::prefix(&source_stem(path)?);
        // The file itself is read back, so that all figures are about what the device gets.
        let module = tflite::read(model.clone())?.module;
        admit(&module)?;

        let arena_bytes = memory::arena_bytes(&module).context("--c-array")?;
        let ops: Vec<_> = tflite::op_versions(&module).into_keys().collect();
        let unregistered = ops.iter().filter(|opcode| cpp::method(opcode).is_none());
        let warnings = unregistered.map(|opcode| must_add(opcode.name())).collect();
        let variables = memory::variables(&module).len();
        let header = cpp::Header {
            prefix: &prefix,
            module: &module,
            ops: &ops,
            model_bytes: model.len(),
            arena_bytes,
            variables,
        }
        .text();
        Ok(CArray {
            source_path: path.into(),
            header_path: path.with_extension("h"),
            prefix,
            arena_bytes,
            warnings,
            header,
            model,
        })
    }

    /// The start of the C++ names: the array is `PREFIX_data`.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The text of the header.
    pub fn header(&self) -> &str {
        &self.header
    }

    /// Streams the text of the array's file to `writer`.
    pub fn write_source_to(&self, writer: impl Write) -> Result<(), Error> {
        self.write_source(writer)
            .context("cannot write the array")
            .map_err(Error::from_internal)
    }

    fn write_source(&self, writer: impl Write) -> io::Result<()> {
        cpp::write_source(&mut BufWriter::new(writer), &self.prefix, &self.model)
    }

    /// Fails if [`CArray::save`] would have to replace a header that tf2lite did not write.
    pub fn check_header_path(&self) -> Result<(), Error> {
        if !self.header_path.is_file() {
            return Ok(());
        }
        let earlier = files::map(&self.header_path).map_err(Error::from_internal)?;
        if cpp::is_own_header(&earlier) {
            return Ok(());
        }
        let header = self.header_path.display();
        let problem = diagnostic!(
            WouldReplaceFile,
            "--c-array: its header would replace {header}, which tf2lite did not write"
        );
        let problem = problem
            .about(header)
            .remedy("give the array another name, or move that file");
        Err(problem.printable().error(ErrorKind::InvalidOptions))
    }

    /// Writes both files. Neither appears until both are complete. A header that tf2lite did not write is never replaced.
    pub fn save(&self) -> Result<(), Error> {
        let mut delivery = Delivery::default();
        self.add_to(&mut delivery)?;
        delivery.commit()
    }

    pub(crate) fn add_to(&self, delivery: &mut Delivery) -> Result<(), Error> {
        self.check_header_path()?;
        let write = |file: &File| self.write_source(file);
        delivery.add(&self.source_path, write, write)?;
        delivery.add_text(&self.header_path, &self.header)
    }
}

/// The name of the array's file, without its extension.
fn source_stem(path: &Path) -> Result<String> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_other_kind = ["c", "h", "hpp", "tflite"]
        .iter()
        .any(|other| extension == *other);
    match path.file_stem() {
        Some(stem) if !is_other_kind => Ok(stem.to_string_lossy().into()),
        _ => Err(error!(
            InvalidOptions,
            "--c-array: {} is no name for C++ source; give one like model.cc",
            path.display()
        )),
    }
}

fn must_add(op: &str) -> Diagnostic {
    let warning = diagnostic!(
        ForeignOp,
        "the app must add the custom op '{op}' to the resolver, and its memory to the arena"
    );
    warning.about(op).printable()
}

/// Fails unless Micro runs the model as it is. The header leaves room for an app's custom ops.
fn admit(module: &Module) -> Result<()> {
    if module.entries.len() > 1 {
        unsupported!(
            "--c-array: TFLite Micro calls only one signature\nchoose it with --signature, and pass --target micro"
        );
    }
    let micro = Platform {
        device: Some(Target::Micro.device()),
        has_custom_ops: true,
        ..Platform::default()
    };
    let obstacles = micro.obstacles(module, |_| true);
    if obstacles.is_empty() {
        return Ok(());
    }
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for obstacle in &obstacles {
        by_reason
            .entry(&obstacle.reason)
            .or_default()
            .push(obstacle.op.as_str());
    }
    let lines: String = by_reason
        .iter()
        .map(|(reason, ops)| format!("{}: {reason}\n", ops.join(", ")))
        .collect();
    unsupported!(
        "--c-array: TFLite Micro cannot run the model as it is\n{lines}pass --target micro, which rewrites what it can and names a fix for the rest"
    )
}
