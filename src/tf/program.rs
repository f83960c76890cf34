//! A decoded model: its graph, the signatures to convert, and access to its variables and assets.

use super::checkpoint::{Checkpoint, Checksums};
use super::library::Library;
use super::meta_graph::{self, Opened};
use super::names::Names;
use super::proto::MetaGraph;
use super::restore::{self, Bindings};
use super::shapes::ShapeTrust;
use super::{Function, Located, Node, Port, Shape, Signature, raise, signature};
use crate::diagnostic::Diagnostic;
use crate::ir::Type;
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::cell::RefCell;
use std::path::{Path, PathBuf};

/// Which part of a model to convert. Empty lists mean the defaults.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub tags: Vec<String>,
    pub signatures: Vec<String>,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub shapes: Vec<(String, Vec<i64>)>,
}

pub struct Program {
    pub root: Function,
    pub library: Library,
    pub signatures: Vec<Signature>,
    /// The node that sets up tables before the first call.
    pub init: Option<usize>,
    /// The nodes that stand for the path of an asset, and its file name.
    pub assets: FxHashMap<usize, String>,
    pub warnings: Vec<Diagnostic>,
    /// The least that any input leaves of the recorded shapes.
    pub shape_trust: ShapeTrust,
    folder: PathBuf,
    is_made_of_links: bool,
    has_dataflow_control: bool,

    bindings: Bindings,
    checkpoint: RefCell<Option<Checkpoint>>,
}

impl Program {
    pub fn load(located: &Located, selection: &Selection) -> Result<Program> {
        let Opened {
            meta,
            root,
            library,
        } = meta_graph::open(located, &selection.tags)?;
        let versions = meta.graph_def.as_ref().and_then(|graph| graph.versions);
        let names = Names::new(&root, versions.map_or(0, |versions| versions.producer));

        let restore_op = meta
            .saver_def
            .as_ref()
            .and_then(|saver| names.find(&saver.restore_op_name));
        let bindings = match restore_op {
            Some(port) => restore::bindings(&root, port.node, &library)
                .with_context(|| meta_graph::invalid(located))?,
            None => Bindings::default(),
        };
        let mut warnings = Vec::new();
        let stored = &meta.signature_def;
        let signatures = signature::select(stored, &names, &library, selection, &mut warnings)?;
        let feeds = signatures.iter().flat_map(|signature| &signature.inputs);
        let shape_trust = feeds.map(|feed| feed.shape_trust).min();
        Ok(Program {
            signatures,
            shape_trust: shape_trust.unwrap_or(ShapeTrust::Sizes),
            init: init_node(&meta, &names, located.is_saved_model),
            assets: asset_nodes(&meta, &names),
            warnings,
            has_dataflow_control: raise::has_dataflow_control(&root),
            root,
            library,
            folder: located.folder().into(),
            is_made_of_links: located.file.is_symlink(),
            bindings,
            checkpoint: RefCell::default(),
        })
    }

    /// The top-level graph, with the TF1 control flow that `roots` need raised. The edges in `fed` are cut.
    pub fn root_for<T>(
        &self,
        roots: &[usize],
        fed: &FxHashMap<Port, T>,
    ) -> Result<Cow<'_, Function>> {
        let mut root = Cow::Borrowed(&self.root);
        if self.has_dataflow_control {
            raise::raise(
                root.to_mut(),
                roots,
                &|port| fed.contains_key(&port),
                &self.library,
            )?;
        }
        Ok(root)
    }

    /// The types of a node's results, as far as the model declares them and they hold for the inputs' present shapes.
    pub fn declared_types(&self, node: &Node) -> Option<Vec<Type>> {
        let recorded = self.library.declared_types(node)?.into_iter();
        Some(recorded.map(|ty| self.shape_trust.applied_to(ty)).collect())
    }

    /// Reads a file that the model names. Only its own folder is searched, whatever the path says. A link may lead out of
    /// it only if the graph's own file is one too, as in the stores of Bazel, DVC and Hugging Face.
    pub fn asset(&self, path: &str) -> Result<Bytes> {
        let folder = self.folder.canonicalize()?;
        let assets = folder.join("assets");
        let name = Path::new(path).file_name().unwrap_or_default();
        let places = [
            assets.join(path),
            assets.join(name),
            folder.join(path),
            folder.join(name),
        ];

        let mut existing = places.iter().filter_map(|place| place.canonicalize().ok());
        let inside = existing.find(|place| place.starts_with(&folder) && place.is_file());
        let linked = Some(assets.join(name)).filter(|link| self.is_made_of_links && link.is_file());
        let missing = || {
            format!(
                "'{path}' is not in the model's folder\ncopy it into {}",
                self.folder.join("assets").display()
            )
        };
        crate::files::map(&inside.or(linked).with_context(missing)?)
    }

    /// The saved value of the variable that `node` stands for, if the checkpoint has one.
    pub fn saved_value(&self, node: &Node) -> Result<Option<Tensor>> {
        self.saved_tensor(&node.resource_name())?
            .map(|value| fitted(value, node))
            .transpose()
    }

    /// The saved keys and values of the table that `node` stands for.
    pub fn saved_table(&self, node: &Node) -> Result<Option<[Tensor; 2]>> {
        let [keys, values] =
            restore::TABLE_PARTS.map(|part| self.saved_tensor(&(node.resource_name() + part)));
        Ok(keys?.zip(values?).map(Into::into))
    }

    fn saved_tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(saved) = self.bindings.get(name) else {
            return Ok(None);
        };
        let mut slot = self.checkpoint.borrow_mut();
        let checkpoint = match &mut *slot {
            Some(checkpoint) => checkpoint,
            None => slot.insert(Checkpoint::open(self.folder.join("variables"))?),
        };
        saved.select(checkpoint.tensor(&saved.key)?).map(Some)
    }

    /// The checks that remain to be run on the values handed out so far.
    pub fn take_checksums(&self) -> Checksums {
        self.checkpoint
            .borrow_mut()
            .as_mut()
            .map(|checkpoint| std::mem::take(&mut checkpoint.unverified))
            .unwrap_or_default()
    }
}

fn init_node(meta: &MetaGraph, names: &Names, is_saved_model: bool) -> Option<usize> {
    let name = match meta_graph::init_name(meta) {
        Some(name) => name,
        None if is_saved_model => return None,
        // A frozen graph names no init op, but usually keeps the one that TF1 makes for tables.
        None => "init_all_tables",
    };
    Some(names.find(name)?.node)
}

fn asset_nodes(meta: &MetaGraph, names: &Names) -> FxHashMap<usize, String> {
    let mut nodes = FxHashMap::default();
    for asset in meta_graph::asset_files(meta) {
        if let Some(port) = asset
            .tensor_info
            .and_then(|tensor| names.find(&tensor.name))
        {
            nodes.insert(port.node, asset.filename);
        }
    }
    nodes
}

/// Gives a saved value the dtype and the shape of its variable, as the restore op would.
fn fitted(mut value: Tensor, variable: &Node) -> Result<Tensor> {
    let shape: Shape = variable.optional_attr("shape")?.unwrap_or_default();
    let declared = shape.with_dtype(variable.attr("dtype")?);
    if let Some(shape) = declared.shape()
        && declared.count() == Some(value.len())
    {
        value = value.reshaped(&shape);
    }
    let are_numbers = value.dtype().size() > 0 && declared.dtype.size() > 0;
    ensure!(
        value.dtype() == declared.dtype || are_numbers,
        "it is declared {declared}, but the checkpoint holds {}",
        value.dtype()
    );
    Ok(value.cast(declared.dtype))
}
