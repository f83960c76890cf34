//! Decodes a model's main file, and picks one of its graphs.

use super::library::Library;
use super::proto::{self, MetaGraph};
use super::{Function, Located};
use crate::error::{error, listed, suggestion};
use anyhow::{Context, Result, anyhow, bail};
use prost::Message;
use std::collections::BTreeSet;

pub struct Opened {
    /// All but the nodes, the functions and the op list, which have moved to the other fields.
    pub meta: MetaGraph,
    pub root: Function,
    pub library: Library,
}

/// The graph with the given tags.
pub fn open(located: &Located, tags: &[String]) -> Result<Opened> {
    let mut meta = choose_by_tags(decode(located)?, tags)?;
    let op_list = meta
        .meta_info_def
        .take()
        .and_then(|info| info.stripped_op_list)
        .unwrap_or_default();
    let graph = meta.graph_def.get_or_insert_default();
    let functions = graph.library.take().unwrap_or_default().function;
    let nodes = std::mem::take(&mut graph.node);

    let library = Library::new(functions, op_list.op).with_context(|| invalid(located))?;
    let root = Function::from_graph(nodes, &library).with_context(|| invalid(located))?;
    Ok(Opened {
        meta,
        root,
        library,
    })
}

pub fn invalid(located: &Located) -> String {
    format!("{} is not a valid model", located.file.display())
}

/// A frozen graph is treated as a SavedModel that has nothing but a graph.
fn decode(located: &Located) -> Result<Vec<MetaGraph>> {
    let file = located.file.display();
    let damaged = |_| {
        anyhow!(
            "{file} is cut short, damaged or not a TensorFlow model\nexport or download it again"
        )
    };
    let metas = if located.is_saved_model {
        proto::SavedModel::decode(located.bytes.clone())
            .map_err(damaged)?
            .meta_graphs
    } else {
        let graph = Message::decode(located.bytes.clone()).map_err(damaged)?;
        vec![MetaGraph {
            graph_def: Some(graph),
            ..MetaGraph::default()
        }]
    };

    let is_empty = |meta: &MetaGraph| {
        meta.graph_def
            .as_ref()
            .is_none_or(|graph| graph.node.is_empty())
    };
    if metas.iter().all(is_empty) {
        bail!("{file} holds no TensorFlow graph\ngive a SavedModel or a frozen graph");
    }
    Ok(metas)
}

fn choose_by_tags(mut metas: Vec<MetaGraph>, tags: &[String]) -> Result<MetaGraph> {
    if tags.is_empty() && metas.len() == 1 {
        return Ok(metas.swap_remove(0));
    }
    let wanted = if tags.is_empty() {
        "serve".into()
    } else {
        tag_list(tags)
    };
    let tags_of = |meta: &MetaGraph| {
        meta.meta_info_def
            .as_ref()
            .map_or(String::new(), |info| tag_list(&info.tags))
    };
    if let Some(index) = metas.iter().position(|meta| tags_of(meta) == wanted) {
        return Ok(metas.swap_remove(index));
    }
    let choices: Vec<_> = metas
        .iter()
        .map(tags_of)
        .filter(|tags| !tags.is_empty())
        .collect();
    let hint = suggestion(&wanted, choices.iter().map(String::as_str));
    Err(error!(
        InvalidOptions,
        "the model has no graph tagged '{wanted}'\nthe choices for --tags are: {}{hint}",
        listed(&choices)
    ))
}

/// The same text for the same set of tags.
fn tag_list(tags: &[String]) -> String {
    let set: BTreeSet<_> = tags.iter().map(String::as_str).collect();
    Vec::from_iter(set).join(",")
}

fn collection<'a>(meta: &'a MetaGraph, key: &str) -> Option<&'a proto::Collection> {
    meta.collection_def
        .iter()
        .find(|entry| entry.key == key)?
        .value
        .as_ref()
}

/// The name of the node that sets up tables. Each generation of exporters has its own place for it.
pub fn init_name(meta: &MetaGraph) -> Option<&String> {
    let in_signature = || {
        let entry = meta
            .signature_def
            .iter()
            .find(|entry| entry.key == "__saved_model_init_op")?;
        let output = entry.value.as_ref()?.outputs.first()?;
        Some(&output.value.as_ref()?.name)
    };
    let in_collection = |key| collection(meta, key)?.node_list.as_ref()?.value.first();
    in_signature()
        .or_else(|| in_collection("saved_model_main_op"))
        .or_else(|| in_collection("legacy_init_op"))
}

/// TF1 packs them into a collection.
pub fn asset_files(meta: &MetaGraph) -> Vec<proto::AssetFile> {
    let mut files = meta.asset_file_def.clone();
    if let Some(packed) =
        collection(meta, "saved_model_assets").and_then(|assets| assets.any_list.as_ref())
    {
        files.extend(
            packed
                .value
                .iter()
                .filter_map(|any| Message::decode(any.value.clone()).ok()),
        );
    }
    files
}
