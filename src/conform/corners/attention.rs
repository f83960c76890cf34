//! What the readers of each value could notice of its corners.
//!
//! Attention starts at ops that make something finite of an infinity or a NaN, and spreads backward through a worklist,
//! also into branches and around loops. An explicit test such as `is_inf` says that the author expects corners, so it
//! heeds every cause. Any other comparison heeds only poles. Most ops that saturate need no attention at all, because
//! the largest float does as well there as an infinity.

use super::contents::{Cause, GraphContents};
use super::{constant, copied_operands, is_layer, number, patch, producer};
use crate::ir::{Graph, Module, Op, Value};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::DType;
use rustc_hash::FxHashMap;

/// The root of the largest float. A clamped infinity that later ops have shrunk may fall short of a bound this large.
const HUGE_BOUND: f32 = 1e19;

/// Which causes a reader heeds. Each level includes those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heed {
    #[default]
    Nothing,
    Poles,
    Growth,
    AllButAccidents,
    All,
}

impl Heed {
    pub fn covers(self, cause: Cause) -> bool {
        match self {
            Heed::Nothing => false,
            Heed::Poles => cause >= Cause::Pole,
            Heed::Growth => cause >= Cause::Growth,
            Heed::AllButAccidents => cause > Cause::Accident,
            Heed::All => cause > Cause::Never,
        }
    }

    /// What is left of an explicit test behind an op that mixes values. Otherwise one test of a network's result would
    /// cost a repair in every layer.
    fn if_explicit(self) -> Heed {
        if self >= Heed::AllButAccidents {
            Heed::AllButAccidents
        } else {
            Heed::Nothing
        }
    }
}

/// What may become of an infinite element.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// It makes an output infinite or NaN.
    #[default]
    Shown,
    /// It may be left out, whatever it is.
    Dropped,
    /// It may give a finite result that a NaN would not give.
    Absorbed,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Attention {
    /// Whether an infinity could be told from a huge number.
    pub infinity: Heed,
    /// Whether a NaN could be told from a number.
    pub nan: Heed,
    pub fate: Fate,
}

impl Attention {
    fn union(self, other: Attention) -> Attention {
        Attention {
            infinity: self.infinity.max(other.infinity),
            nan: self.nan.max(other.nan),
            fate: self.fate.max(other.fate),
        }
    }

    fn heeding_infinity(self, heed: Heed) -> Attention {
        let infinity = self.infinity.max(heed);
        Attention { infinity, ..self }
    }

    fn with_fate(self, fate: Fate) -> Attention {
        let fate = self.fate.max(fate);
        Attention { fate, ..self }
    }

    /// For an operand of an op that makes NaN of some infinities, as in `inf - inf`.
    fn cancelling(self) -> Attention {
        self.heeding_infinity(self.nan.if_explicit())
    }

    /// For an operand of an op that gives the same for a huge number as for an infinity.
    fn saturating(self) -> Attention {
        Attention {
            infinity: Heed::Nothing,
            nan: self.nan,
            fate: Fate::Absorbed,
        }
    }

    /// For an operand of a layer, or of another op that mixes many elements.
    fn mixing(self) -> Attention {
        Attention {
            infinity: self.infinity.max(self.nan).if_explicit(),
            nan: self.nan.if_explicit(),
            fate: self.fate.min(Fate::Dropped),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    graph: usize,
    value: Value,
}

impl Place {
    /// Stands for what all variables hold. No op produces it.
    const VARIABLES: Place = Place {
        graph: 0,
        value: Value::ABSENT,
    };
}

/// The attention of each value, by graph.
pub fn analyze(module: &Module, contents: &[GraphContents]) -> Vec<Vec<Attention>> {
    let blank = |graph: &Graph| vec![Attention::default(); graph.value_capacity()];
    let mut spread = Spread {
        module,
        contents,
        attention: module.graphs.iter().map(blank).collect(),
        pending: Vec::new(),
        passed_on: FxHashMap::default(),
    };
    for (index, graph) in module.graphs.iter().enumerate() {
        for op in graph.ops() {
            spread.reach_operands(index, op);
        }
    }

    // A value's attention can rise only a few times, so this takes linear time.
    let sources = sources_across_borders(module);
    while let Some(place) = spread.pending.pop() {
        let attention = spread.attention[place.graph][place.value.index()];
        if let Some(op) = producer(&module.graphs[place.graph], place.value)
            && spread.tells_more(place.graph, op, attention)
        {
            spread.reach_operands(place.graph, op);
        }
        for &source in sources.get(&place).into_iter().flatten() {
            spread.raise(source, attention);
        }
    }
    spread.attention
}

struct Spread<'a> {
    module: &'a Module,
    contents: &'a [GraphContents],
    attention: Vec<Vec<Attention>>,
    /// The values whose attention has risen since it was last passed on.
    pending: Vec<Place>,
    /// For an op with several results, by the first: what their readers have made it pass on.
    passed_on: FxHashMap<Place, Attention>,
}

impl Spread<'_> {
    fn raise(&mut self, place: Place, attention: Attention) {
        let known = &mut self.attention[place.graph][place.value.index()];
        let raised = known.union(attention);
        if raised != *known {
            *known = raised;
            self.pending.push(place);
        }
    }

    /// Whether the `attention` of one result adds to that of the op's others. A long split then takes few visits.
    fn tells_more(&mut self, index: usize, op: &Op, attention: Attention) -> bool {
        if op.outputs.len() == 1 {
            return true;
        }
        let first = Place {
            graph: index,
            value: op.output(),
        };
        let known = self.passed_on.entry(first).or_default();
        let raised = known.union(attention);
        std::mem::replace(known, raised) != raised
    }

    fn reach_operands(&mut self, index: usize, op: &Op) {
        if op.is_caller() {
            return;
        }
        let graph = &self.module.graphs[index];
        let results = op.outputs.iter().map(|y| self.attention[index][y.index()]);
        let mut result = results.fold(Attention::default(), Attention::union);
        if op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None {
            result = result.with_fate(Fate::Absorbed);
        }

        let copies = copied_operands(graph, op).is_some();
        for (operand, &value) in op.inputs.iter().enumerate() {
            if value == Value::ABSENT || !graph.dtype(value).is_float() {
                continue;
            }
            let attention = if copies {
                of_copied(op.code, result)
            } else {
                of_operand(graph, &self.contents[index], op, operand, result)
            };
            let place = Place {
                graph: index,
                value,
            };
            self.raise(place, attention);
        }
    }
}

/// For each value that crosses the border of a branch, a loop or a call, the values that it may be a copy of.
fn sources_across_borders(module: &Module) -> FxHashMap<Place, Vec<Place>> {
    let mut sources = FxHashMap::<Place, Vec<Place>>::default();
    let mut link = |copies: Vec<Place>, originals: Vec<Place>| {
        // From the end, since an IF's first operand is its condition, and an assignment's is its variable.
        for (copy, original) in copies.into_iter().rev().zip(originals.into_iter().rev()) {
            sources.entry(copy).or_default().push(original);
        }
    };
    let places = |graph: usize, values: &[Value]| -> Vec<Place> {
        values.iter().map(|&value| Place { graph, value }).collect()
    };
    let inputs = |graph: usize| places(graph, &module.graphs[graph].inputs);
    let outputs = |graph: usize| places(graph, module.graphs[graph].outputs());

    for (index, graph) in module.graphs.iter().enumerate() {
        for id in graph.ops_with(&[Code::ReadVariable]) {
            link(places(index, &graph.op(id).outputs), vec![Place::VARIABLES]);
        }
        for id in graph.ops_with(&[Code::AssignVariable]) {
            link(vec![Place::VARIABLES], places(index, &graph.op(id).inputs));
        }
        for id in graph.callers() {
            let op = graph.op(id);
            if op.code == Code::While {
                let [cond, body] = op.loop_parts();
                for copies in [inputs(cond), inputs(body), places(index, &op.outputs)] {
                    link(copies.clone(), places(index, &op.inputs));
                    link(copies, outputs(body));
                }
                continue;
            }
            for (_, callee) in op.callees() {
                link(inputs(callee), places(index, &op.inputs));
                link(places(index, &op.outputs), outputs(callee));
            }
        }
    }
    sources
}

fn of_copied(code: Code, result: Attention) -> Attention {
    use Code::*;
    match code {
        Reshape | Squeeze | ExpandDims | Transpose | Concatenation | Pack | Tile | BroadcastTo => {
            result
        }
        _ => result.with_fate(Fate::Dropped),
    }
}

fn of_operand(
    graph: &Graph,
    contents: &GraphContents,
    op: &Op,
    operand: usize,
    result: Attention,
) -> Attention {
    use Code::*;
    let absorbed = result.with_fate(Fate::Absorbed);
    match op.code {
        Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual => {
            of_compared(graph, contents, op, operand)
        }
        Maximum | Minimum if is_huge_constant(graph, contents, op.inputs[1 - operand]) => {
            absorbed.heeding_infinity(Heed::Growth)
        }
        // This is how float64 is compared.
        Bitcast if graph.dtype(op.inputs[0]) == DType::F64 => {
            absorbed.heeding_infinity(Heed::Poles)
        }
        Cast if graph.dtype(op.output()) == DType::Bool => absorbed,
        // An infinity has no defined integer, but the graph may mask whatever it becomes.
        Cast if graph.dtype(op.output()).is_integer() => result.with_fate(Fate::Dropped),
        Cast | Quantize => result,
        Div | FloorDiv if operand == 1 => of_divisor(graph, op, result.cancelling()),
        Rsqrt => of_divisor(graph, op, result),
        // The logarithm of the largest float is only 88.7, and a root of it may be smaller still.
        Log if result.fate == Fate::Absorbed && !only_saturates(graph, op.output()) => {
            result.heeding_infinity(Heed::Growth)
        }
        Pow if result.fate == Fate::Absorbed && !is_at_least_one(graph, op.inputs[1]) => {
            result.heeding_infinity(Heed::Growth)
        }
        Neg | Abs | Square | Sqrt | Log | Floor | Ceil | Round | LeakyRelu | Prelu => result,
        Add | AddN | Sub | Mul | Div | FloorDiv | SquaredDifference | Sum | Mean | Cumsum
        | ReduceProd | AveragePool2d | Sin | Cos => result.cancelling(),
        Exp | Logistic | Tanh | Sign | Atan2 | Relu6 | Relu0To1 | ReluN1To1 => result.saturating(),
        Softmax => result.saturating().cancelling(),
        Maximum | Minimum | Relu | Elu | Pow | ReduceMax | ReduceMin | MaxPool2d | TopkV2
        | ArgMax | ArgMin => absorbed,
        FloorMod | LogSoftmax | Gelu | HardSwish => absorbed.cancelling(),
        Shape | Rank | ZerosLike => Attention::default().with_fate(Fate::Dropped),
        code if is_layer(code) => result.mixing(),
        _ => result.mixing().with_fate(Fate::Dropped),
    }
}

/// The reciprocal of a huge number is as good as zero, unless it is compared with zero.
fn of_divisor(graph: &Graph, op: &Op, result: Attention) -> Attention {
    let tests_sign = |reader: &Op| {
        let is_comparison = reader
            .outputs
            .iter()
            .any(|&y| graph.dtype(y) == DType::Bool);
        let has_zero = reader.inputs.iter().any(|&x| number(graph, x) == Some(0.0));
        reader.code == Code::Sign || (is_comparison && has_zero)
    };
    let absorbed = result.with_fate(Fate::Absorbed);
    if readers(graph, op.output()).into_iter().any(tests_sign) {
        absorbed.heeding_infinity(Heed::Poles)
    } else {
        absorbed
    }
}

fn of_compared(graph: &Graph, contents: &GraphContents, op: &Op, operand: usize) -> Attention {
    let other = op.inputs[1 - operand];
    let mut attention = Attention::default().with_fate(Fate::Absorbed);
    if patch::is_overflow_test(graph, op) || is_shift_of_logsumexp(graph, op) {
        return attention;
    }
    if other == op.inputs[operand] {
        attention.nan = Heed::All;
        return attention;
    }

    attention.nan = Heed::Poles;
    let meets_infinity = contents.of(graph, other).infinite == Cause::Pole;
    if meets_infinity && constant(graph, other).is_some() {
        attention.infinity = Heed::All;
        // Every number is less than infinity, so an ordering tests for NaN too.
        if !matches!(op.code, Code::Equal | Code::NotEqual) {
            attention.nan = Heed::All;
        }
    } else if meets_infinity || is_huge_constant(graph, contents, other) {
        attention.infinity = Heed::Growth;
    }
    attention
}

fn is_huge_constant(graph: &Graph, contents: &GraphContents, value: Value) -> bool {
    constant(graph, value).is_some() && contents.of(graph, value).peak >= HUGE_BOUND
}

fn is_at_least_one(graph: &Graph, value: Value) -> bool {
    number(graph, value).is_some_and(|number| number >= 1.0)
}

/// Whether 88.7 is as good as infinity to all readers, as in Mish.
fn only_saturates(graph: &Graph, value: Value) -> bool {
    let mut readers = graph.users(value).map(|id| graph.op(id).code);
    readers.all(|code| matches!(code, Code::Tanh | Code::Logistic))
}

/// `log(sum(exp(x - m))) + m` takes a zero for `m` where the maximum is not finite. Its result is the same for any `m`.
fn is_shift_of_logsumexp(graph: &Graph, test: &Op) -> bool {
    let [choice] = readers(graph, test.output())[..] else {
        return false;
    };
    if !matches!(choice.code, Code::Select | Code::SelectV2) {
        return false;
    }
    let steps = readers(graph, choice.output());
    let Some(&shifted) = steps.iter().find(|op| op.code == Code::Sub) else {
        return false;
    };
    let last = [Code::Exp, Code::Sum, Code::Log, Code::Add]
        .into_iter()
        .try_fold(shifted, |op, code| match readers(graph, op.output())[..] {
            [next] if next.code == code => Some(next),
            _ => None,
        });
    last.is_some_and(|last| steps.len() == 2 && steps.iter().any(|op| op.outputs == last.outputs))
}

/// The ops that read `value`, in whatever shape.
fn readers(graph: &Graph, value: Value) -> Vec<&Op> {
    let mut found = Vec::new();
    let mut views = vec![value];
    while let Some(view) = views.pop() {
        for op in graph.users(view).map(|id| graph.op(id)) {
            match op.code {
                Code::Reshape | Code::Squeeze => views.push(op.output()),
                Code::Shape => {}
                _ => found.push(op),
            }
        }
    }
    found
}
