//! The rows of a target's table, and the ways in which an op can fall short of one.

use super::Release;
use super::usage::{Form, Usage};
use crate::schema::Code;
use crate::tensor::DType;

/// Why a platform does not run an op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lack {
    Absent,
    /// A custom op that the platform does not come with.
    Unregistered,
    OpenShape,
    Data(Form),
    Hybrid,
    /// The highest rank that the kernel takes.
    Rank(usize),
    /// The lowest.
    LeastRank(usize),
    /// This operand must be int32.
    IndexType(usize),
    /// This operand must be constant.
    Computed(usize),
    /// The result must have the scale and zero point of the operand.
    Rescaling,
    /// SAME padding, with a stride so long that the last pixels are skipped.
    SkippingWindow,
    /// The op version, and the first release that has it.
    TooNew(u32, Option<Release>),
    /// The highest op version that the device takes.
    Version(u32),
    /// Completes the sentence "It ...".
    Other(&'static str),
}

pub(super) type Limit = fn(&Usage) -> Option<Lack>;

/// `lack` where `applies`.
pub(super) fn when(applies: bool, lack: &'static str) -> Option<Lack> {
    applies.then_some(Lack::Other(lack))
}

/// Old quantized ADD and SUB kernels abort unless the multiplier of their result lies below one.
pub(super) fn fine_sum(u: &Usage) -> Option<Lack> {
    let scale = |value| {
        u.graph
            .quantization(value)
            .filter(|_| u.is_quantized(value))?
            .scales
            .first()
            .copied()
    };
    let largest = scale(u.operand(0)?)?.max(scale(u.operand(1)?)?);
    let headroom = if u.dtype(0)? == DType::I16 {
        1 << 14
    } else {
        1 << 19
    };
    when(
        largest >= scale(u.result()?)? * headroom as f32,
        "cannot reach so fine a scale for its result",
    )
}

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    codes: &'static [Code],
    /// The dtypes of plain data, then of quantized data; `None` for any.
    dtypes: Option<[&'static [DType]; 2]>,
    takes_hybrid: bool,
    ranks: [usize; 2],
    broadcast_rank: usize,
    max_version: u32,
    constants: &'static [usize],
    int32_operands: &'static [usize],
    limit: Limit,
    neighbours: Limit,
}

impl Kernel {
    /// A kernel without limits.
    pub const fn any(codes: &'static [Code]) -> Kernel {
        Kernel {
            codes,
            dtypes: None,
            takes_hybrid: true,
            ranks: [0, usize::MAX],
            broadcast_rank: usize::MAX,
            max_version: u32::MAX,
            constants: &[],
            int32_operands: &[],
            limit: |_| None,
            neighbours: |_| None,
        }
    }

    pub const fn new(
        codes: &'static [Code],
        plain: &'static [DType],
        quantized: &'static [DType],
    ) -> Kernel {
        Kernel {
            dtypes: Some([plain, quantized]),
            takes_hybrid: false,
            ..Kernel::any(codes)
        }
    }

    pub const fn hybrid(self) -> Kernel {
        Kernel {
            takes_hybrid: true,
            ..self
        }
    }

    pub const fn ranks(self, least: usize, most: usize) -> Kernel {
        Kernel {
            ranks: [least, most],
            ..self
        }
    }

    /// The highest rank at which operands may differ in shape.
    pub const fn broadcast_rank(self, broadcast_rank: usize) -> Kernel {
        Kernel {
            broadcast_rank,
            ..self
        }
    }

    pub const fn max_version(self, max_version: u32) -> Kernel {
        Kernel {
            max_version,
            ..self
        }
    }

    pub const fn constants(self, constants: &'static [usize]) -> Kernel {
        Kernel { constants, ..self }
    }

    pub const fn int32_operands(self, int32_operands: &'static [usize]) -> Kernel {
        Kernel {
            int32_operands,
            ..self
        }
    }

    /// Operands that must be int32 constants.
    pub const fn settings(self, operands: &'static [usize]) -> Kernel {
        self.constants(operands).int32_operands(operands)
    }

    /// A limit that the other fields cannot express.
    pub const fn limit(self, limit: Limit) -> Kernel {
        Kernel { limit, ..self }
    }

    /// A limit on the ops before or after it, which can be judged only once no op changes any more.
    pub const fn neighbours(self, neighbours: Limit) -> Kernel {
        Kernel { neighbours, ..self }
    }

    pub fn serves(&self, code: Code) -> bool {
        self.codes.contains(&code)
    }

    pub fn lack(&self, usage: &Usage) -> Option<Lack> {
        self.lack_of_data(usage)
            .or_else(|| self.lack_of_operands(usage))
            .or_else(|| self.lack_of_rank(usage))
            .or_else(|| (self.limit)(usage))
            .or_else(|| {
                (usage.version() > self.max_version).then_some(Lack::Version(self.max_version))
            })
    }

    fn lack_of_data(&self, usage: &Usage) -> Option<Lack> {
        if usage.is_hybrid() {
            return (!self.takes_hybrid).then_some(Lack::Hybrid);
        }
        let ([plain, quantized], form) = (self.dtypes?, usage.form_of(usage.data()?));
        let is_taken = match form {
            Form::Plain(dtype) => plain.contains(&dtype),
            Form::Quantized(dtype) => quantized.contains(&dtype),
        };
        (!is_taken).then_some(Lack::Data(form))
    }

    fn lack_of_operands(&self, usage: &Usage) -> Option<Lack> {
        let computed = self
            .constants
            .iter()
            .find(|&&index| usage.is_computed(index));
        let wide = self
            .int32_operands
            .iter()
            .find(|&&index| usage.dtype(index).is_some_and(|own| own != DType::I32));
        computed
            .copied()
            .map(Lack::Computed)
            .or(wide.copied().map(Lack::IndexType))
    }

    fn lack_of_rank(&self, usage: &Usage) -> Option<Lack> {
        let [least, most] = self.ranks;
        let most = if usage.broadcasts() {
            most.min(self.broadcast_rank)
        } else {
            most
        };
        let is_low = usage
            .data()
            .and_then(|data| usage.graph.ty(data).rank())
            .is_some_and(|rank| rank < least);
        (usage.rank() > most)
            .then_some(Lack::Rank(most))
            .or(is_low.then_some(Lack::LeastRank(least)))
    }
}

/// An op that no row names is absent.
pub(super) struct Table(pub &'static [Kernel]);

impl Table {
    fn find(&self, usage: &Usage) -> Option<&Kernel> {
        self.0.iter().find(|kernel| kernel.serves(usage.op.code))
    }

    pub fn lack(&self, usage: &Usage) -> Option<Lack> {
        self.find(usage)
            .map_or(Some(Lack::Absent), |kernel| kernel.lack(usage))
    }

    pub fn lack_of_neighbours(&self, usage: &Usage) -> Option<Lack> {
        (self.find(usage)?.neighbours)(usage)
    }
}
