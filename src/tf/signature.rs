//! Decides what a model's inputs and outputs are, from its signatures, the options or the graph itself.

use super::equivalence::compute_alike;
use super::function::split_tensor_name;
use super::library::Library;
use super::proto::{self, SignatureEntry, TensorInfoEntry};
use super::{Function, Node, Port, Selection, Shape, tensor};
use crate::error::{error, listed, printable, suggestion, unsupported};
use crate::tensor::DType;
use anyhow::{Context, Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// Up to this version of GraphDef, a placeholder's empty shape means an unknown rank.
const LAST_AMBIGUOUS_SCALAR_VERSION: i32 = 21;

#[derive(Clone)]
pub struct Signature {
    /// `None` where the inputs and outputs come from the options or the graph.
    pub key: Option<String>,
    pub inputs: Vec<Feed>,
    pub outputs: Vec<(String, Port)>,
    /// Those outputs that name a node inside a function. Their port is only a result of the call that holds them.
    pub inner_outputs: Vec<String>,
}

/// A tensor that the app supplies.
#[derive(Clone)]
pub struct Feed {
    pub name: String,
    pub port: Port,
    /// `None` at an inner tensor whose type only the nodes before it can tell.
    pub dtype: Option<DType>,
    pub shape: Option<Shape>,
}

/// Looks up the tensors of a top-level graph by name.
pub struct Names<'a> {
    graph: &'a Function,
    indices: FxHashMap<&'a str, usize>,
    version: i32,
}

impl<'a> Names<'a> {
    pub fn new(graph: &'a Function, version: i32) -> Self {
        Names {
            graph,
            indices: graph
                .nodes
                .iter()
                .enumerate()
                .map(|(index, node)| (&*node.name, index))
                .collect(),
            version,
        }
    }

    pub fn find(&self, name: &str) -> Option<Port> {
        let (node, output) = split_tensor_name(name);
        Some(Port {
            node: *self.indices.get(node)?,
            output,
        })
    }

    fn port(&self, name: &str) -> Result<Port> {
        let node = split_tensor_name(name).0;
        self.find(name).with_context(|| {
            format!(
                "the graph has no node '{}'{}",
                printable(node),
                suggestion(node, self.indices.keys().copied())
            )
        })
    }

    fn flag_port(&self, flag: &str, name: &str) -> Result<Port> {
        let advice = "`tf2lite inspect` lists the model's inputs and outputs";
        self.port(name)
            .map_err(|cause| error!(InvalidOptions, "{flag}: {cause}\n{advice}"))
    }

    fn feed(&self, name: &str, port: Port) -> Result<Feed> {
        let node = &self.graph.nodes[port.node];
        let mut feed = Feed {
            name: name.into(),
            port,
            dtype: None,
            shape: None,
        };
        if node.op.starts_with("Placeholder") {
            let in_node = || format!("input '{}'", printable(&node.name));
            let shape: Shape = node
                .optional_attr("shape")
                .with_context(in_node)?
                .unwrap_or_default();
            let ambiguous = (1..=LAST_AMBIGUOUS_SCALAR_VERSION).contains(&self.version)
                && shape.0 == Some(vec![]);
            feed.shape = Some(if ambiguous { Shape(None) } else { shape });
            feed.dtype = Some(node.attr("dtype").with_context(in_node)?);
        }
        Ok(feed)
    }
}

pub fn select(
    stored: &[SignatureEntry],
    names: &Names,
    library: &Library,
    selection: &Selection,
    warnings: &mut Vec<String>,
) -> Result<Vec<Signature>> {
    let chosen = choose(stored, &selection.signatures)?;
    let cuts = !selection.inputs.is_empty() || !selection.outputs.is_empty();
    let mut signatures = if chosen.is_empty() || cuts {
        let base = chosen
            .first()
            .map(|(key, signature)| from_stored(key, signature, names))
            .transpose()?;
        vec![from_options(base, names, selection)?]
    } else {
        let mut signatures = Vec::new();
        for (key, signature) in &chosen {
            let signature = from_stored(key, signature, names)
                .with_context(|| format!("signature '{}'", printable(key)))?;
            // Estimators add signatures that take serialized examples, which only a server can use.
            if selection.signatures.is_empty()
                && chosen.len() > 1
                && parses_examples(&signature, names.graph)
            {
                warnings.push(format!(
                    "signature '{key}' parses tf.Example records, so it is left out; --signature asks for it"
                ));
            } else {
                signatures.push(signature);
            }
        }
        if selection.signatures.is_empty() {
            drop_duplicate_serve(&mut signatures, names.graph, library);
        }
        if signatures.is_empty() {
            unsupported!(
                "every signature parses tf.Example records\nname the parsed tensors with --inputs"
            );
        }
        signatures
    };
    for (name, sizes) in &selection.shapes {
        override_shape(&mut signatures, names, (name, sizes), warnings)?;
    }
    Ok(signatures)
}

/// The default signature comes first, since an app that ignores signatures gets the first one.
fn choose<'a>(
    stored: &'a [SignatureEntry],
    keys: &[String],
) -> Result<Vec<(&'a str, &'a proto::Signature)>> {
    let usable = stored
        .iter()
        .filter(|entry| !entry.key.starts_with("__saved_model_"));
    let mut all: Vec<_> = usable
        .filter_map(|entry| Some((entry.key.as_str(), entry.value.as_ref()?)))
        .collect();
    all.sort_by_key(|(key, _)| (*key != "serving_default", natural_order(key)));
    if keys.is_empty() {
        return Ok(all);
    }
    let mut seen = FxHashSet::default();
    let find = |key: &String| {
        let known = || all.iter().map(|(key, _)| *key);
        all.iter()
            .find(|(candidate, _)| candidate == key)
            .copied()
            .ok_or_else(|| {
                error!(
                    InvalidOptions,
                    "--signature: the model has no '{key}'; it has {}{}",
                    listed(known()),
                    suggestion(key, known())
                )
            })
    };
    keys.iter()
        .filter(|key| seen.insert(*key))
        .map(find)
        .collect()
}

fn sorted(entries: &[TensorInfoEntry]) -> Vec<(&str, proto::TensorInfo)> {
    let mut entries: Vec<_> = entries
        .iter()
        .map(|entry| (&*entry.key, entry.value.clone().unwrap_or_default()))
        .collect();
    entries.sort_by_cached_key(|(key, _)| natural_order(key));
    entries
}

/// Keras exports one function under both `serving_default` and `serve`.
fn drop_duplicate_serve(signatures: &mut Vec<Signature>, root: &Function, library: &Library) {
    let position = |key: &str| {
        signatures
            .iter()
            .position(|signature| signature.key.as_deref() == Some(key))
    };
    if let (Some(default), Some(serve)) = (position("serving_default"), position("serve"))
        && compute_alike(&signatures[default], &signatures[serve], root, library)
    {
        signatures.remove(serve);
    }
}

/// A sort key that puts `output_2` before `output_10`.
fn natural_order(name: &str) -> Vec<Vec<u8>> {
    let runs = name
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let padded = |run: &[u8]| {
        [
            &b"0".repeat(if run[0].is_ascii_digit() {
                20usize.saturating_sub(run.len())
            } else {
                0
            }),
            run,
        ]
        .concat()
    };
    runs.map(padded).chain([Vec::new(), name.into()]).collect()
}

fn from_stored(key: &str, stored: &proto::Signature, names: &Names) -> Result<Signature> {
    let port = |name: &str, info: &proto::TensorInfo| {
        if info.name.is_empty() {
            unsupported!(
                "'{name}' is a sparse or ragged tensor\nexport a signature with dense tensors only"
            );
        }
        names.port(&info.name)
    };
    let input = |(name, info): (&str, proto::TensorInfo)| {
        // Old exporters wrote wrong shapes into signatures, so a placeholder's own shape comes first.
        let mut feed = names.feed(name, port(name, &info)?)?;
        feed.dtype = feed.dtype.or_else(|| tensor::dtype(info.dtype).ok());
        feed.shape = feed
            .shape
            .or_else(|| info.tensor_shape.as_ref().map(Shape::from));
        Ok(feed)
    };
    let output = |(name, info): (&str, _)| Ok((name.into(), port(name, &info)?));
    Ok(Signature {
        inner_outputs: Vec::new(),
        key: Some(key.into()),
        inputs: sorted(&stored.inputs)
            .into_iter()
            .map(input)
            .collect::<Result<_>>()?,
        outputs: sorted(&stored.outputs)
            .into_iter()
            .map(output)
            .collect::<Result<_>>()?,
    })
}

fn needed_nodes<'a>(
    signature: &Signature,
    graph: &'a Function,
) -> impl Iterator<Item = (usize, &'a Node)> + use<'a> {
    let fed: FxHashSet<_> = signature.inputs.iter().map(|feed| feed.port).collect();
    let roots = signature
        .outputs
        .iter()
        .filter(|(_, port)| !fed.contains(port))
        .map(|(_, port)| port.node);
    let needed = graph.reachable(roots, |port| fed.contains(&port));
    graph
        .nodes
        .iter()
        .enumerate()
        .filter(move |(index, _)| needed[*index])
}

fn parses_examples(signature: &Signature, graph: &Function) -> bool {
    needed_nodes(signature, graph).any(|(_, node)| node.op.starts_with("ParseExample"))
}

/// `base` is the stored signature, whose names the options may use and which supplies what they leave out.
fn from_options(
    base: Option<Signature>,
    names: &Names,
    selection: &Selection,
) -> Result<Signature> {
    let base = base.unwrap_or(Signature {
        key: None,
        inputs: Vec::new(),
        outputs: Vec::new(),
        inner_outputs: Vec::new(),
    });
    let stored = |name: &String| base.outputs.iter().find(|output| output.0 == *name);
    let call = base
        .outputs
        .iter()
        .map(|output| output.1)
        .find(|port| names.graph.nodes[port.node].op.ends_with("PartitionedCall"));
    let is_inner =
        |name: &String| call.is_some() && stored(name).is_none() && names.find(name).is_none();
    let output = |name: &String| match (stored(name), call.filter(|_| is_inner(name))) {
        (Some(output), _) => Ok(output.clone()),
        (None, Some(call)) => Ok((name.clone(), call)),
        (None, None) => Ok((name.clone(), names.flag_port("--outputs", name)?)),
    };
    let input = |name: &String| match base.inputs.iter().find(|feed| feed.name == *name) {
        Some(feed) => Ok(feed.clone()),
        None => names.feed(name, names.flag_port("--inputs", name)?),
    };
    let outputs = match &selection.outputs[..] {
        [] if base.outputs.is_empty() => vec![only_output(names.graph)?],
        [] => base.outputs.clone(),
        listed => listed.iter().map(output).collect::<Result<_>>()?,
    };
    let inputs: Vec<_> = selection.inputs.iter().map(input).collect::<Result<_>>()?;
    let mut seen = FxHashSet::default();
    if let Some(repeated) = inputs.iter().find(|feed| !seen.insert(feed.port)) {
        bail!(error!(
            InvalidOptions,
            "--inputs names '{}' twice", repeated.name
        ));
    }
    let inner_outputs = selection
        .outputs
        .iter()
        .filter(|name| is_inner(name))
        .cloned()
        .collect();
    let mut signature = Signature {
        key: base.key.clone(),
        inputs,
        outputs,
        inner_outputs,
    };
    if signature.inputs.is_empty() {
        let placeholders =
            needed_nodes(&signature, names.graph).filter(|(_, node)| node.is_placeholder());
        let feed = |(index, node): (usize, &Node)| match base
            .inputs
            .iter()
            .find(|feed| feed.port.node == index)
        {
            Some(feed) => Ok(feed.clone()),
            None => names.feed(&node.name, Port::first(index)),
        };
        signature.inputs = placeholders.map(feed).collect::<Result<_>>()?;
    }
    Ok(signature)
}

/// The nodes that nothing reads, leaving aside those that compute no result.
pub fn final_nodes(graph: &Function) -> Vec<(usize, &Node)> {
    const NOT_RESULTS: [&str; 10] = [
        "NoOp",
        "Const",
        "Placeholder",
        "Assert",
        "Assign",
        "Save",
        "Var",
        "Exit",
        "Switch",
        "IsVariable",
    ];
    let mut is_read = vec![false; graph.nodes.len()];
    graph
        .nodes
        .iter()
        .flat_map(Node::predecessors)
        .for_each(|index| is_read[index] = true);
    let is_result = |node: &Node| {
        !NOT_RESULTS.iter().any(|prefix| node.op.starts_with(prefix))
            && !node.op.ends_with("Summary")
    };
    graph
        .nodes
        .iter()
        .enumerate()
        .filter(|(index, node)| !is_read[*index] && is_result(node))
        .collect()
}

fn only_output(graph: &Function) -> Result<(String, Port)> {
    let ends = final_nodes(graph);
    match ends[..] {
        [(index, node)] => Ok((node.name.to_string(), Port::first(index))),
        _ => bail!(error!(
            InvalidOptions,
            "it is not clear what the graph's outputs are\nname them with --outputs; the candidates are {}",
            listed(ends.iter().map(|(_, node)| &node.name))
        )),
    }
}

/// An empty name means the only input.
fn override_shape(
    signatures: &mut [Signature],
    names: &Names,
    (name, sizes): (&str, &[i64]),
    warnings: &mut Vec<String>,
) -> Result<()> {
    let known: BTreeSet<_> = signatures
        .iter()
        .flat_map(|signature| &signature.inputs)
        .map(|feed| feed.name.clone())
        .collect();
    let name = known
        .first()
        .filter(|_| name.is_empty() && known.len() == 1)
        .map_or(name, String::as_str);
    let is_meant = |feed: &&mut Feed| {
        if known.contains(name) {
            feed.name == name
        } else {
            Some(feed.port) == names.find(name)
        }
    };
    let feeds: Vec<_> = signatures
        .iter_mut()
        .flat_map(|signature| &mut signature.inputs)
        .filter(is_meant)
        .collect();
    if feeds.is_empty() {
        let hint = suggestion(name, known.iter().map(String::as_str));
        bail!(match name {
            "" => error!(
                InvalidOptions,
                "--shape: write NAME=SIZES to say which of {} is meant",
                listed(&known)
            ),
            _ => error!(
                InvalidOptions,
                "--shape: '{name}' is not among the inputs {}{hint}",
                listed(&known)
            ),
        });
    }
    for feed in feeds {
        let declared = feed
            .shape
            .replace(Shape(Some(sizes.to_vec())))
            .and_then(|shape| shape.0)
            .unwrap_or_default();
        // Other batches and image sizes are common. Other channels are a slip, which may pass for a grouped convolution.
        if let ([_, .., old], [.., new]) = (&declared[..], sizes)
            && *old >= 0
            && old != new
        {
            warnings.push(format!(
                "--shape changes the last size of '{}', which the model fixes at {old}",
                feed.name
            ));
        }
    }
    Ok(())
}
