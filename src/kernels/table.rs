//! The table of a device's or an old release's kernels. Each entry names some ops and what their kernels take.

use super::usage::{Form, Usage};
use crate::ops::Limit;
use crate::schema::Code;
use crate::tensor::DType;

/// Finds a limit that an op exceeds.
pub(super) type Check = fn(&Usage) -> Option<Limit>;

/// A limit that completes the sentence "The kernel ...", where it `applies`.
pub(super) fn when(applies: bool, limit: &'static str) -> Option<Limit> {
    applies.then_some(Limit::Other(limit))
}

/// Old quantized ADD and SUB kernels abort unless the multiplier of their result lies below one.
pub(super) fn fine_sum(u: &Usage) -> Option<Limit> {
    let scale = |value| {
        let quantization = u
            .graph
            .quantization(value)
            .filter(|_| u.is_quantized(value))?;
        quantization.scales.first().copied()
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
struct DTypes {
    plain: &'static [DType],
    quantized: &'static [DType],
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    codes: &'static [Code],
    /// `None` for any.
    dtypes: Option<DTypes>,
    takes_hybrid: bool,
    least_rank: usize,
    most_rank: usize,
    broadcast_rank: usize,
    max_version: u32,
    constants: &'static [usize],
    int32_operands: &'static [usize],
    check: Check,
    check_neighbours: Check,
}

impl Entry {
    /// Kernels without limits.
    pub const fn any(codes: &'static [Code]) -> Entry {
        Entry {
            codes,
            dtypes: None,
            takes_hybrid: true,
            least_rank: 0,
            most_rank: usize::MAX,
            broadcast_rank: usize::MAX,
            max_version: u32::MAX,
            constants: &[],
            int32_operands: &[],
            check: |_| None,
            check_neighbours: |_| None,
        }
    }

    /// Kernels for plain data of some dtypes, and for quantized data of others.
    pub const fn new(
        codes: &'static [Code],
        plain: &'static [DType],
        quantized: &'static [DType],
    ) -> Entry {
        Entry {
            dtypes: Some(DTypes { plain, quantized }),
            takes_hybrid: false,
            ..Entry::any(codes)
        }
    }

    pub const fn hybrid(self) -> Entry {
        Entry {
            takes_hybrid: true,
            ..self
        }
    }

    pub const fn ranks(self, least_rank: usize, most_rank: usize) -> Entry {
        Entry {
            least_rank,
            most_rank,
            ..self
        }
    }

    /// The highest rank at which operands may differ in shape.
    pub const fn broadcast_rank(self, broadcast_rank: usize) -> Entry {
        Entry {
            broadcast_rank,
            ..self
        }
    }

    pub const fn max_version(self, max_version: u32) -> Entry {
        Entry {
            max_version,
            ..self
        }
    }

    pub const fn constants(self, constants: &'static [usize]) -> Entry {
        Entry { constants, ..self }
    }

    pub const fn int32_operands(self, int32_operands: &'static [usize]) -> Entry {
        Entry {
            int32_operands,
            ..self
        }
    }

    /// Operands that must be int32 constants.
    pub const fn settings(self, operands: &'static [usize]) -> Entry {
        self.constants(operands).int32_operands(operands)
    }

    /// A limit that the other fields cannot express.
    pub const fn limit(self, check: Check) -> Entry {
        Entry { check, ..self }
    }

    /// A limit on the ops before or after it, which can be judged only once no op changes any more.
    pub const fn neighbours(self, check_neighbours: Check) -> Entry {
        Entry {
            check_neighbours,
            ..self
        }
    }

    pub fn serves(&self, code: Code) -> bool {
        self.codes.contains(&code)
    }

    pub fn exceeded_limit(&self, usage: &Usage) -> Option<Limit> {
        self.limit_of_data(usage)
            .or_else(|| self.limit_of_operands(usage))
            .or_else(|| self.limit_of_rank(usage))
            .or_else(|| (self.check)(usage))
            .or_else(|| {
                (usage.version() > self.max_version).then_some(Limit::Version(self.max_version))
            })
    }

    fn limit_of_data(&self, usage: &Usage) -> Option<Limit> {
        if usage.is_hybrid() {
            return (!self.takes_hybrid).then_some(Limit::Hybrid);
        }
        let dtypes = self.dtypes?;
        match usage.form_of(usage.data()?) {
            Form::Plain(dtype) if !dtypes.plain.contains(&dtype) => Some(Limit::DType(dtype)),
            Form::Quantized(dtype) if !dtypes.quantized.contains(&dtype) => {
                Some(Limit::Quantized(dtype))
            }
            _ => None,
        }
    }

    fn limit_of_operands(&self, usage: &Usage) -> Option<Limit> {
        if let Some(&operand) = self
            .constants
            .iter()
            .find(|&&operand| usage.is_computed(operand))
        {
            return Some(Limit::Computed(operand));
        }
        let is_wide = |&operand: &usize| {
            usage
                .dtype(operand)
                .is_some_and(|dtype| dtype != DType::I32)
        };
        self.int32_operands
            .iter()
            .copied()
            .find(is_wide)
            .map(Limit::IndexType)
    }

    fn limit_of_rank(&self, usage: &Usage) -> Option<Limit> {
        let most = if usage.broadcasts() {
            self.most_rank.min(self.broadcast_rank)
        } else {
            self.most_rank
        };
        if usage.rank() > most {
            return Some(Limit::Rank(most));
        }
        let data_rank = usage.graph.ty(usage.data()?).rank()?;
        (data_rank < self.least_rank).then_some(Limit::LeastRank(self.least_rank))
    }
}

/// An op that no entry names is absent.
pub(super) struct Table(pub &'static [Entry]);

impl Table {
    fn find(&self, usage: &Usage) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.serves(usage.op.code))
    }

    pub fn limit(&self, usage: &Usage) -> Option<Limit> {
        match self.find(usage) {
            Some(entry) => entry.exceeded_limit(usage),
            None => Some(Limit::Absent),
        }
    }

    pub fn limit_of_neighbours(&self, usage: &Usage) -> Option<Limit> {
        (self.find(usage)?.check_neighbours)(usage)
    }
}
