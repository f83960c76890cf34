//! A decoded model: its graph, the signatures to convert, and access to its variables and assets.

use super::checkpoint::{Checkpoint, Checksums};
use super::library::Library;
use super::proto::{self, MetaGraph};
use super::restore::{self, Bindings};
use super::signature::{self, Names};
use super::{Function, Located, Node, Port, Shape, Signature, raise};
use crate::error::{error, listed, suggestion};
use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::{cell::RefCell, collections::BTreeSet, path::Path, path::PathBuf};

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
    pub warnings: Vec<String>,
    folder: PathBuf,
    bindings: Bindings,
    checkpoint: RefCell<Option<Checkpoint>>,
}

impl Program {
    pub fn load(located: &Located, selection: &Selection) -> Result<Program> {
        let (meta, root, library) = open_graph(located, &selection.tags)?;
        let versions = meta.graph_def.as_ref().and_then(|graph| graph.versions);
        let names = Names::new(&root, versions.map_or(0, |versions| versions.producer));

        let restore_op = meta
            .saver_def
            .as_ref()
            .and_then(|saver| names.find(&saver.restore_op_name));
        let bindings = restore_op
            .map(|port| restore::bindings(&root, port.node, &library))
            .transpose()
            .with_context(|| invalid(located))?;
        // A frozen graph names no init op, but usually keeps the one that TF1 makes for tables.
        let init = init_name(&meta)
            .map(String::as_str)
            .or((!located.is_saved_model).then_some("init_all_tables"));
        let init = init.and_then(|name| names.find(name)).map(|port| port.node);
        let asset = |asset: proto::AssetFile| {
            Some((names.find(&asset.tensor_info?.name)?.node, asset.filename))
        };
        let assets = asset_files(&meta).filter_map(asset).collect();
        let mut warnings = Vec::new();
        let signatures = signature::select(
            &meta.signature_def,
            &names,
            &library,
            selection,
            &mut warnings,
        )?;
        Ok(Program {
            signatures,
            init,
            assets,
            warnings,
            root,
            library,
            folder: located.folder().into(),
            bindings: bindings.unwrap_or_default(),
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
        if raise::has_dataflow_control(&root) {
            raise::raise(
                root.to_mut(),
                roots,
                &|port| fed.contains_key(&port),
                &self.library,
            )?;
        }
        Ok(root)
    }

    /// Reads a file that the model names. Only its own folder is searched, whatever the path says.
    pub fn asset(&self, path: &str) -> Result<Bytes> {
        let (folder, name) = (
            self.folder.canonicalize()?,
            Path::new(path).file_name().unwrap_or_default(),
        );
        let places = [
            folder.join("assets").join(path),
            folder.join("assets").join(name),
            folder.join(path),
            folder.join(name),
        ];
        let inside = places
            .iter()
            .filter_map(|place| place.canonicalize().ok())
            .find(|place| place.starts_with(&folder) && place.is_file());
        crate::files::map(&inside.with_context(|| {
            format!(
                "'{path}' is not in the model's folder\ncopy it into {}",
                self.folder.join("assets").display()
            )
        })?)
    }

    /// The saved value of the variable that `node` stands for, if the checkpoint has one.
    pub fn saved_value(&self, node: &Node) -> Result<Option<Tensor>> {
        let Some(saved) = self.bindings.get(&node.resource_name()) else {
            return Ok(None);
        };
        let mut slot = self.checkpoint.borrow_mut();
        let checkpoint = match &mut *slot {
            Some(checkpoint) => checkpoint,
            None => slot.insert(Checkpoint::open(self.folder.join("variables"))?),
        };
        let mut value = saved.select(checkpoint.tensor(&saved.key)?)?;
        let declared = node
            .optional_attr::<Shape>("shape")?
            .unwrap_or_default()
            .with_dtype(node.attr("dtype")?);
        if let Some(shape) = declared
            .shape()
            .filter(|_| declared.count() == Some(value.len()))
        {
            value = value.reshaped(&shape);
        }
        let castable =
            value.dtype() == declared.dtype || value.dtype().size().min(declared.dtype.size()) > 0;
        ensure!(
            castable,
            "it is declared {declared}, but the checkpoint holds {}",
            value.dtype()
        );
        Ok(Some(value.cast(declared.dtype)))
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

fn invalid(located: &Located) -> String {
    format!("{} is not a valid model", located.file.display())
}

/// The graph with the given tags. Its nodes and functions move out of the meta graph.
pub(super) fn open_graph(
    located: &Located,
    tags: &[String],
) -> Result<(MetaGraph, Function, Library)> {
    let mut meta = decode(located, tags)?;
    let op_list = meta
        .meta_info_def
        .take()
        .and_then(|info| info.stripped_op_list)
        .unwrap_or_default();
    let graph = meta.graph_def.get_or_insert_default();
    let library = Library::new(
        graph.library.take().unwrap_or_default().function,
        op_list.op,
    )
    .with_context(|| invalid(located))?;
    let root = Function::from_graph(std::mem::take(&mut graph.node), &library)
        .with_context(|| invalid(located))?;
    Ok((meta, root, library))
}

/// A frozen graph is treated as a SavedModel that has nothing but a graph.
fn decode(located: &Located, tags: &[String]) -> Result<MetaGraph> {
    let file = located.file.display();
    let damaged = |_| {
        anyhow::anyhow!(
            "{file} is cut short, damaged or not a TensorFlow model\nexport or download it again"
        )
    };
    let metas = if located.is_saved_model {
        proto::SavedModel::decode(located.bytes.clone())
            .map_err(damaged)?
            .meta_graphs
    } else {
        vec![MetaGraph {
            graph_def: Some(Message::decode(located.bytes.clone()).map_err(damaged)?),
            ..MetaGraph::default()
        }]
    };
    if metas.iter().all(|meta| {
        meta.graph_def
            .as_ref()
            .is_none_or(|graph| graph.node.is_empty())
    }) {
        bail!("{file} holds no TensorFlow graph\ngive a SavedModel or a frozen graph");
    }
    choose_by_tags(metas, tags)
}

fn choose_by_tags(mut metas: Vec<MetaGraph>, tags: &[String]) -> Result<MetaGraph> {
    let tag_set = |meta: &MetaGraph| {
        meta.meta_info_def
            .iter()
            .flat_map(|info| info.tags.clone())
            .collect::<BTreeSet<_>>()
    };
    let wanted: BTreeSet<_> = if tags.is_empty() {
        ["serve".into()].into()
    } else {
        tags.iter().cloned().collect()
    };
    let only = (tags.is_empty() && metas.len() == 1).then_some(0);
    let Some(index) = only.or_else(|| metas.iter().position(|meta| tag_set(meta) == wanted)) else {
        let joined = |set: BTreeSet<String>| Vec::from_iter(set).join(",");
        let sets: Vec<_> = metas
            .iter()
            .map(tag_set)
            .filter(|set| !set.is_empty())
            .map(joined)
            .collect();
        let wanted = joined(wanted);
        bail!(error!(
            InvalidOptions,
            "the model has no graph tagged '{wanted}'\nthe choices for --tags are: {}{}",
            listed(&sets),
            suggestion(&wanted, sets.iter().map(String::as_str))
        ));
    };
    Ok(metas.swap_remove(index))
}

fn collection<'a>(meta: &'a MetaGraph, key: &str) -> Option<&'a proto::Collection> {
    meta.collection_def
        .iter()
        .find(|entry| entry.key == key)?
        .value
        .as_ref()
}

fn init_name(meta: &MetaGraph) -> Option<&String> {
    let signature = meta
        .signature_def
        .iter()
        .find(|entry| entry.key == "__saved_model_init_op");
    let from_signature = signature
        .and_then(|entry| Some(&entry.value.as_ref()?.outputs.first()?.value.as_ref()?.name));
    let from_collection = |key| collection(meta, key)?.node_list.as_ref()?.value.first();
    from_signature
        .or_else(|| from_collection("saved_model_main_op"))
        .or_else(|| from_collection("legacy_init_op"))
}

fn asset_files(meta: &MetaGraph) -> impl Iterator<Item = proto::AssetFile> {
    let packed = collection(meta, "saved_model_assets")
        .into_iter()
        .flat_map(|list| &list.any_list)
        .flat_map(|list| &list.value);
    meta.asset_file_def
        .iter()
        .cloned()
        .chain(packed.filter_map(|any| Message::decode(any.value.clone()).ok()))
}
