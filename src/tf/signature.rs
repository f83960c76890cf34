//! Decides what a model's inputs and outputs are, from its signatures, the options or the graph itself.

use super::equivalence::compute_alike;
use super::library::Library;
use super::names::Names;
use super::proto::{self, SignatureEntry, TensorInfoEntry};
use super::shapes::{ShapeTrust, override_shape};
use super::{Function, Node, Port, Selection, Shape, tensor};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, printable, suggestion, unsupported};
use crate::tensor::DType;
use anyhow::{Context, Result, bail};
use rustc_hash::FxHashSet;

#[derive(Clone, Default)]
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
    /// What is left of the recorded shapes behind it, now that it has this one.
    pub shape_trust: ShapeTrust,
}

pub fn select(
    stored: &[SignatureEntry],
    names: &Names,
    library: &Library,
    selection: &Selection,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Signature>> {
    let chosen = choose(stored, &selection.signatures)?;
    let is_cut = !selection.inputs.is_empty() || !selection.outputs.is_empty();
    let mut signatures = Vec::new();
    match chosen.first() {
        None => signatures.push(from_options(&Signature::default(), names, selection)?),
        Some((key, first)) if is_cut => signatures.push(from_options(
            &from_stored(key, first, names)?,
            names,
            selection,
        )?),
        Some(_) => {
            for (key, signature) in &chosen {
                signatures.push(
                    from_stored(key, signature, names)
                        .with_context(|| format!("signature '{}'", printable(key)))?,
                );
            }
        }
    }
    if selection.signatures.is_empty() && signatures.len() > 1 {
        drop_example_parsers(&mut signatures, names.graph, warnings)?;
        drop_duplicate_serve(&mut signatures, names.graph, library);
    }
    for (name, sizes) in &selection.shapes {
        override_shape(&mut signatures, names, name, sizes, warnings)?;
    }
    Ok(signatures)
}

/// Estimators add signatures that take serialized examples, which only a server can use.
fn drop_example_parsers(
    signatures: &mut Vec<Signature>,
    graph: &Function,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    if !graph.nodes.iter().any(is_example_parser) {
        return Ok(());
    }
    for dropped in signatures.extract_if(.., |signature| parses_examples(signature, graph)) {
        let key = dropped.key.unwrap_or_default();
        let warning = diagnostic!(
            SignatureLeftOut,
            "signature '{key}' parses tf.Example records, so it is left out"
        );
        warnings.push(warning.about(key).remedy("--signature asks for it"));
    }
    if signatures.is_empty() {
        unsupported!(
            "every signature parses tf.Example records\nname the parsed tensors with --inputs"
        );
    }
    Ok(())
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
    all.sort_by_cached_key(|(key, _)| (*key != "serving_default", natural_order(key)));
    if keys.is_empty() {
        return Ok(all);
    }

    let known: Vec<_> = all.iter().map(|&(key, _)| key).collect();
    let mut chosen = Vec::new();
    let mut seen = FxHashSet::default();
    for key in keys.iter().filter(|&key| seen.insert(key)) {
        let Some(position) = known.iter().position(|own| own == key) else {
            bail!(error!(
                InvalidOptions,
                "--signature: the model has no '{key}'; it has {}{}",
                listed(&known),
                suggestion(key, known.clone())
            ));
        };
        chosen.push(all[position]);
    }
    Ok(chosen)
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
    const DIGITS: usize = 20;
    let padded = |run: &[u8]| {
        let zeros = if run[0].is_ascii_digit() {
            DIGITS.saturating_sub(run.len())
        } else {
            0
        };
        [&b"0".repeat(zeros), run].concat()
    };
    let runs = name
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    // The name itself settles a tie between `1` and `01`.
    runs.map(padded).chain([Vec::new(), name.into()]).collect()
}

fn from_stored(key: &str, stored: &proto::Signature, names: &Names) -> Result<Signature> {
    let mut signature = Signature {
        key: Some(key.into()),
        ..Signature::default()
    };
    for (name, info) in sorted(&stored.inputs) {
        // Old exporters wrote wrong shapes into signatures, so a placeholder's own shape comes first.
        let mut feed = names.feed(name, dense_port(name, &info, names)?)?;
        feed.dtype = feed.dtype.or_else(|| tensor::dtype(info.dtype).ok());
        feed.shape = feed
            .shape
            .or_else(|| info.tensor_shape.as_ref().map(Shape::from));
        signature.inputs.push(feed);
    }
    for (name, info) in sorted(&stored.outputs) {
        signature
            .outputs
            .push((name.into(), dense_port(name, &info, names)?));
    }
    Ok(signature)
}

fn dense_port(name: &str, info: &proto::TensorInfo, names: &Names) -> Result<Port> {
    if info.name.is_empty() {
        unsupported!(
            "'{name}' is a sparse or ragged tensor\nexport a signature with dense tensors only"
        );
    }
    names.port(&info.name)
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
    needed_nodes(signature, graph).any(|(_, node)| is_example_parser(node))
}

fn is_example_parser(node: &Node) -> bool {
    node.op.starts_with("ParseExample")
}

/// `base` is the stored signature, whose names the options may use and which supplies what they leave out.
fn from_options(base: &Signature, names: &Names, selection: &Selection) -> Result<Signature> {
    let mut signature = Signature {
        key: base.key.clone(),
        ..Signature::default()
    };
    for name in &selection.outputs {
        add_output(&mut signature, name, base, names)?;
    }
    if selection.outputs.is_empty() {
        signature.outputs = if base.outputs.is_empty() {
            vec![only_output(names.graph)?]
        } else {
            base.outputs.clone()
        };
    }
    signature.inputs = if selection.inputs.is_empty() {
        needed_inputs(&signature, base, names)?
    } else {
        named_inputs(&selection.inputs, base, names)?
    };
    Ok(signature)
}

fn add_output(
    signature: &mut Signature,
    name: &str,
    base: &Signature,
    names: &Names,
) -> Result<()> {
    let is_call = |port: &Port| names.graph.nodes[port.node].op.ends_with("PartitionedCall");
    let stored = base.outputs.iter().find(|(own, _)| own == name);
    let call = base.outputs.iter().map(|&(_, port)| port).find(is_call);
    let port = match (stored, call) {
        (Some(&(_, port)), _) => port,
        (None, Some(call)) if names.find(name).is_none() => {
            signature.inner_outputs.push(name.into());
            call
        }
        (None, _) => names.flag_port("--outputs", name)?,
    };
    signature.outputs.push((name.into(), port));
    Ok(())
}

fn named_inputs(wanted: &[String], base: &Signature, names: &Names) -> Result<Vec<Feed>> {
    let feed = |name: &String| match base.inputs.iter().find(|feed| feed.name == *name) {
        Some(feed) => Ok(feed.clone()),
        None => names.feed(name, names.flag_port("--inputs", name)?),
    };
    let inputs: Vec<_> = wanted.iter().map(feed).collect::<Result<_>>()?;
    let mut seen = FxHashSet::default();
    if let Some(repeated) = inputs.iter().find(|feed| !seen.insert(feed.port)) {
        bail!(error!(
            InvalidOptions,
            "--inputs names '{}' twice", repeated.name
        ));
    }
    Ok(inputs)
}

/// The placeholders that the outputs depend on.
fn needed_inputs(signature: &Signature, base: &Signature, names: &Names) -> Result<Vec<Feed>> {
    let placeholders =
        needed_nodes(signature, names.graph).filter(|(_, node)| node.is_placeholder());
    let feed = |(index, node): (usize, &Node)| match base
        .inputs
        .iter()
        .find(|feed| feed.port.node == index)
    {
        Some(feed) => Ok(feed.clone()),
        None => names.feed(&node.name, Port::first(index)),
    };
    placeholders.map(feed).collect()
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
    for index in graph.nodes.iter().flat_map(Node::predecessors) {
        is_read[index] = true;
    }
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
