//! Raises TF1 control flow, which is dataflow through Switch and Merge, to If and While nodes that call functions.
//!
//! Only the outermost constructs of a function are raised at a time; the functions cut out are then raised in turn.
//! Nodes keep their indices: a Merge or an Exit becomes an identity of the node that replaces its construct.

mod conditionals;
mod extract;
mod loops;
mod regions;

use super::library::Library;
use super::proto::AttrEntry;
use super::proto::attr_value::Value;
use super::{Function, FunctionRef, Node, Port};
use anyhow::{Result, ensure};
use regions::{Regions, Role};

/// Raising recurses once per level, and copies what is nested each time.
const MAX_NESTING: usize = 100;

pub fn has_dataflow_control(function: &Function) -> bool {
    function
        .nodes
        .iter()
        .any(|node| matches!(Role::of(node), Role::Merge | Role::Exit))
}

/// Raises what `roots` need, without following the edges that `is_cut`.
pub fn raise(
    function: &mut Function,
    roots: &[usize],
    is_cut: &dyn Fn(Port) -> bool,
    library: &Library,
) -> Result<()> {
    raise_at(function, roots, is_cut, library, 0)
}

/// Raises what a function's results and effects need.
pub fn raise_function(function: &mut Function, library: &Library) -> Result<()> {
    raise_at(function, &function.roots(), &|_| false, library, 0)
}

fn raise_at(
    function: &mut Function,
    roots: &[usize],
    is_cut: &dyn Fn(Port) -> bool,
    library: &Library,
    depth: usize,
) -> Result<()> {
    if !has_dataflow_control(function) {
        return Ok(());
    }
    ensure!(
        depth < MAX_NESTING,
        "loops and conditionals nest past the limit of {MAX_NESTING} levels"
    );
    let regions = Regions::find(function, roots, is_cut);
    let raiser = Raiser {
        function,
        regions: &regions,
        library,
        depth,
    };

    let mut constructs = Vec::new();
    for members in regions.outermost_loops(function) {
        constructs.push(loops::raise(&raiser, &members)?);
    }
    for (predicate, merges) in regions.outermost_conditionals(function) {
        constructs.push(conditionals::raise(&raiser, predicate, &merges)?);
    }
    for construct in constructs {
        construct.put_into(function);
    }
    Ok(())
}

struct Raised {
    node: Node,
    replaced: Vec<Replaced>,
}

/// A node that from now on only passes on some results of the raised one.
struct Replaced {
    node: usize,
    results: Vec<usize>,
}

impl Raised {
    fn put_into(self, function: &mut Function) {
        let index = function.nodes.len();
        function.nodes.push(self.node);
        for Replaced {
            node: reader,
            results: outputs,
        } in self.replaced
        {
            let name = function.nodes[reader].name.clone();
            let inputs = outputs
                .into_iter()
                .map(|output| Port {
                    node: index,
                    output,
                })
                .collect();
            function.nodes[reader] = Node {
                name,
                op: "IdentityN".into(),
                inputs,
                ..Node::default()
            };
        }
    }
}

struct Raiser<'a> {
    function: &'a Function,
    regions: &'a Regions,
    library: &'a Library,
    depth: usize,
}

impl Raiser<'_> {
    /// Raises what is nested in `function`, adds it to the library, and gives the attribute that names it.
    fn define(&self, attr: &str, mut function: Function) -> Result<AttrEntry> {
        let roots = function.roots();
        raise_at(
            &mut function,
            &roots,
            &|_| false,
            self.library,
            self.depth + 1,
        )?;
        let name = self.library.define_anonymous(function);
        Ok(AttrEntry::new(
            attr,
            Value::Func(FunctionRef {
                name,
                attr: Vec::new(),
            }),
        ))
    }
}

fn scope_of(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(scope, _)| scope)
}
