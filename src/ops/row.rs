//! The description of one op: its types, its values, and what the runtime's kernel accepts.

use super::Site;
pub(super) use super::limit::Limit;
use super::roles::Roles;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::ops::{Range, RangeInclusive};

/// For an op with any number of operands.
pub const MANY: usize = usize::MAX;

#[derive(Clone, Copy)]
pub(super) enum Results<T> {
    One(fn(&Site) -> Result<T>),
    Several(fn(&Site) -> Result<Vec<T>>),
}

impl<T> Results<T> {
    pub fn compute(&self, site: &Site) -> Result<Vec<T>> {
        match self {
            Results::One(compute) => Ok(vec![compute(site)?]),
            Results::Several(compute) => compute(site),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Each result element depends on the elements at the same place in the operands, after broadcasting.
    Elementwise,
    /// Every result element is a copy of a data operand's element, and evaluating copies nothing.
    View,
    /// Every result element is a copy of a data operand's element.
    Move,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purity {
    Pure,
    /// The result may differ between two runs with equal operands. The op can be dropped, but not folded or merged.
    Reads,
    /// The op runs even if nothing uses its results.
    Writes,
}

pub(super) type Elements = Vec<Option<Dim>>;

pub struct Row {
    pub code: Code,
    /// Operands past the least number may be absent, unless all of them are data.
    pub arity: RangeInclusive<usize>,
    /// The operands that hold the data, as opposed to shapes, axes and indices. They share one dtype.
    pub data: Range<usize>,
    pub roles: Roles,
    pub class: Class,
    pub purity: Purity,
    /// Whether the kernel applies RELU, RELU6 or RELU_N1_TO_1 to its result on request.
    pub fuses_activation: bool,
    /// Whether `eval` applies that activation itself, while its results are still in the cache.
    pub(super) eval_activates: bool,
    /// The data dtypes that the kernel takes; empty for all.
    pub dtypes: &'static [DType],
    /// `None` where whoever emits the op declares its result types.
    pub(super) infer: Option<Results<Type>>,
    pub(super) eval: Option<Results<Tensor>>,
    pub(super) partial: Option<fn(&Site) -> Option<Elements>>,
    int32_operands: &'static [usize],
    max_rank: usize,
    limit: fn(&Site) -> Option<Limit>,
    dtype_versions: &'static [(DType, u32)],
    version: fn(&Site) -> u32,
}

impl Row {
    pub(super) fn declared(code: Code, arity: RangeInclusive<usize>) -> Row {
        Row {
            code,
            data: 0..usize::from(*arity.start() > 0),
            arity,
            roles: Roles::NONE,
            class: Class::Other,
            purity: Purity::Pure,
            fuses_activation: false,
            eval_activates: false,
            dtypes: &[],
            infer: None,
            eval: None,
            partial: None,
            int32_operands: &[],
            max_rank: usize::MAX,
            limit: |_| None,
            dtype_versions: &[],
            version: |_| 1,
        }
    }

    /// `infer` also validates: evaluation may rely on whatever it checks.
    pub(super) fn new(
        code: Code,
        arity: RangeInclusive<usize>,
        infer: fn(&Site) -> Result<Type>,
    ) -> Row {
        Row {
            infer: Some(Results::One(infer)),
            ..Row::declared(code, arity)
        }
    }

    pub(super) fn several(
        code: Code,
        arity: RangeInclusive<usize>,
        infer: fn(&Site) -> Result<Vec<Type>>,
    ) -> Row {
        Row {
            infer: Some(Results::Several(infer)),
            ..Row::declared(code, arity)
        }
    }

    /// An error of the kind `Unsupported` leaves the op unfolded; any other means that the model is invalid.
    pub(super) fn eval(self, eval: fn(&Site) -> Result<Tensor>) -> Row {
        Row {
            eval: Some(Results::One(eval)),
            ..self
        }
    }

    pub(super) fn eval_several(self, eval: fn(&Site) -> Result<Vec<Tensor>>) -> Row {
        Row {
            eval: Some(Results::Several(eval)),
            ..self
        }
    }

    /// What can be told of a small integer result before run time. Views and moves need none: it follows from `eval`.
    pub(super) fn partial(self, partial: fn(&Site) -> Option<Elements>) -> Row {
        Row {
            partial: Some(partial),
            ..self
        }
    }

    pub(super) fn data(self, data: Range<usize>) -> Row {
        Row { data, ..self }
    }

    pub(super) fn roles(self, roles: Roles) -> Row {
        Row { roles, ..self }
    }

    pub(super) fn class(self, class: Class) -> Row {
        Row { class, ..self }
    }

    pub(super) fn purity(self, purity: Purity) -> Row {
        Row { purity, ..self }
    }

    pub(super) fn fuses_activation(self) -> Row {
        Row {
            fuses_activation: true,
            ..self
        }
    }

    pub(super) fn activating_eval(self, eval: fn(&Site) -> Result<Tensor>) -> Row {
        Row {
            eval_activates: true,
            ..self.eval(eval)
        }
    }

    pub(super) fn dtypes(self, dtypes: &'static [DType]) -> Row {
        Row { dtypes, ..self }
    }

    pub(super) fn int32_operands(self, int32_operands: &'static [usize]) -> Row {
        Row {
            int32_operands,
            ..self
        }
    }

    /// Of the data operands and the results. For an elementwise op, it applies only where operands broadcast.
    pub(super) fn max_rank(self, max_rank: usize) -> Row {
        Row { max_rank, ..self }
    }

    /// A limit of the kernel that the other fields cannot express.
    pub(super) fn limit(self, limit: fn(&Site) -> Option<Limit>) -> Row {
        Row { limit, ..self }
    }

    /// The op version that each data dtype needs, where it is above 1.
    pub(super) fn dtype_versions(self, dtype_versions: &'static [(DType, u32)]) -> Row {
        Row {
            dtype_versions,
            ..self
        }
    }

    /// The op version that anything but the data dtype needs.
    pub(super) fn version(self, version: fn(&Site) -> u32) -> Row {
        Row { version, ..self }
    }

    /// The indices of the data operands that `site` has.
    pub fn data_operands(&self, site: &Site) -> Vec<usize> {
        (self.data.start..self.data.end.min(site.arity()))
            .filter(|&index| site.has(index))
            .collect()
    }

    fn data_dtype(&self, site: &Site) -> Option<DType> {
        (!self.data.is_empty()).then(|| site.dtype(self.data.start))
    }

    /// Checks what `infer` relies on: that the required operands are there, and that the data has one dtype.
    pub fn check_operands(&self, site: &Site) -> Result<()> {
        self.check_arity(site)?;
        let dtype = self.data_dtype(site);
        for index in self.data_operands(site) {
            ensure!(
                Some(site.dtype(index)) == dtype,
                "its operands differ in dtype: {} and {}",
                site.ty(self.data.start),
                site.ty(index)
            );
        }
        Ok(())
    }

    pub fn check_arity(&self, site: &Site) -> Result<()> {
        let count = site.arity();
        ensure!(
            self.arity.contains(&count),
            "{} cannot have {count} operands",
            self.code
        );

        let takes_a_list = self.data.end == MANY;
        let required = if takes_a_list {
            count
        } else {
            *self.arity.start()
        };
        for index in 0..required {
            ensure!(site.has(index), "{} lacks operand {index}", self.code);
        }
        Ok(())
    }

    /// The result types, or `None` for an op whose types are declared. A result is never inferred to be quantized.
    pub fn infer(&self, site: &Site) -> Result<Option<Vec<Type>>> {
        self.check_operands(site)?;
        let Some(infer) = &self.infer else {
            return Ok(None);
        };
        let mut types = infer.compute(site)?;
        for ty in &mut types {
            ty.quantization = None;
        }
        Ok(Some(types))
    }

    /// The first limit of the kernel that `site` exceeds.
    pub fn exceeded_limit(&self, site: &Site) -> Option<Limit> {
        let is_wide = |&&index: &&usize| site.has(index) && site.dtype(index) != DType::I32;
        if let Some(&index) = self.int32_operands.iter().find(is_wide) {
            return Some(Limit::IndexType(index));
        }
        if let Some(dtype) = self.data_dtype(site)
            && !self.dtypes.is_empty()
            && !self.dtypes.contains(&dtype)
        {
            return Some(Limit::DType(dtype));
        }
        // After the dtype, so that an expansion is written for the row's dtypes alone.
        if self.code.is_internal() {
            return Some(Limit::Internal);
        }
        if self.exceeds_rank(site) {
            return Some(Limit::Rank(self.max_rank));
        }
        (self.limit)(site)
    }

    fn exceeds_rank(&self, site: &Site) -> bool {
        let data = self
            .data_operands(site)
            .into_iter()
            .map(|index| site.ty(index));
        let ranks = data
            .chain(site.outputs.iter().copied())
            .filter_map(Type::rank);
        ranks.max().unwrap_or(0) > self.max_rank
            && (self.class != Class::Elementwise || site.broadcasts())
    }

    /// The lowest op version that covers `site`.
    pub fn needed_version(&self, site: &Site) -> u32 {
        let dtype = self.data_dtype(site);
        let by_dtype = self
            .dtype_versions
            .iter()
            .find(|(candidate, _)| Some(*candidate) == dtype);
        by_dtype
            .map_or(1, |(_, version)| *version)
            .max((self.version)(site))
    }
}

/// `version` if `needed`, else 1.
pub(super) fn version_if(needed: bool, version: u32) -> u32 {
    if needed { version } else { 1 }
}
