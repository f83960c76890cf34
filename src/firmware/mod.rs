//! A model as C++ source for a microcontroller.

mod arena;
mod cpp;
mod kernels;
mod plan;

use crate::error::{Error, error, printable, unsupported};
use crate::ir::{DETECTION, Graph, Module, Value};
use crate::target::{Platform, Target};
use crate::tensor::DType;
use crate::{files, tflite};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

/// Micro keeps sizes and offsets in an `int`.
pub const MOST_BYTES: u64 = 1 << 31;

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
    pub warnings: Vec<String>,
    prefix: String,
    header: String,
    model: Bytes,
}

impl CArray {
    pub(crate) fn new(model: Bytes, path: &Path) -> Result<CArray> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let Some(stem) = path.file_stem().filter(|_| {
            !["c", "h", "hpp", "tflite"]
                .iter()
                .any(|other| extension == *other)
        }) else {
            return Err(error!(
                InvalidOptions,
                "--c-array: {} is no name for C++ source; give one like model.cc",
                path.display()
            ));
        };
        // The file itself is read back, so that all figures are about what the device gets.
        let module = tflite::read(model.clone())?.module;
        admit(&module)?;
        let (prefix, arena_bytes) = (
            cpp::prefix(&stem.to_string_lossy()),
            arena::arena_bytes(&module)?,
        );
        let ops: Vec<_> = tflite::op_versions(&module)?.into_keys().collect();
        let unregistered = ops
            .iter()
            .filter(|(code, name)| cpp::method(*code, name).is_none());
        let warning = |name| {
            format!(
                "the app must add the custom op '{name}' to the resolver, and its memory to the arena"
            )
        };
        let warnings = unregistered
            .map(|(_, name)| warning(printable(name)))
            .collect();
        let variables = arena::variables(&module).len();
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
        Err(Error::from_internal(error!(
            InvalidOptions,
            "--c-array: its header would replace {}, which tf2lite did not write\ngive the array another name, or move that file",
            self.header_path.display()
        )))
    }

    /// Writes both files. Neither appears until both are complete. A header that tf2lite did not write is never replaced.
    pub fn save(&self) -> Result<(), Error> {
        self.check_header_path()?;
        let [source_failed, header_failed] = [&self.source_path, &self.header_path]
            .map(|path| move |cause| files::cannot_write(path, cause));
        let source = files::stage(&self.source_path, |file| self.write_source(file))
            .map_err(source_failed)?;
        let header = files::stage(&self.header_path, |mut file| {
            file.write_all(self.header.as_bytes())
        })
        .map_err(header_failed)?;
        source.commit().map_err(source_failed)?;
        header.commit().map_err(header_failed)
    }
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
    obstacles.iter().for_each(|obstacle| {
        by_reason
            .entry(&obstacle.reason)
            .or_default()
            .push(obstacle.op.as_str())
    });
    let lines: String = by_reason
        .iter()
        .map(|(reason, ops)| format!("{}: {reason}\n", ops.join(", ")))
        .collect();
    unsupported!(
        "--c-array: TFLite Micro cannot run the model as it is\n{lines}pass --target micro, which rewrites what it can and names a fix for the rest"
    )
}

/// How many elements a tensor has in the file, where an open size is 1.
fn count(graph: &Graph, value: Value) -> u64 {
    let sizes = graph.ty(value).sizes().into_iter().flatten();
    sizes.fold(1, |count, size| {
        size.unsigned_abs().saturating_mul(count).min(MOST_BYTES)
    })
}

/// A resource's handle is an `int`.
fn stored_bytes(graph: &Graph, value: Value) -> u64 {
    let dtype = graph.dtype(value);
    count(graph, value)
        * if dtype == DType::Resource {
            4
        } else {
            dtype.size() as u64
        }
}
