//! Releases of the runtime: the op versions that each has, and the limits of old kernels that no version shows.

use super::table::{Entry, fine_sum, when};
use super::usage::{Usage, usages};
use crate::error::error;
use crate::ir::{Dim, Module};
use crate::ops::{Limit, Window};
use crate::schema::Code::{self, *};
use crate::schema::Padding;
use crate::schema::keys::{ADJ_X, NARROW_RANGE};
use crate::tensor::DType::{self, Bool, F32, I8, I16, I32, I64, U8};
use anyhow::Result;
use std::fmt;
use std::sync::LazyLock;

/// Major, minor and patch, as TensorFlow counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release([u32; 3]);

const LAST_OF_FIRST_SERIES: u32 = 15;

/// The one old release whose kernels have been tried.
const TRIED: Release = Release([2, 14, 0]);
/// The first and the last release in the schema's table.
static OLDEST: LazyLock<Release> = LazyLock::new(|| {
    Code::all()
        .filter_map(|code| Release::first_with(code, 1))
        .min()
        .unwrap_or(TRIED)
});
static NEWEST: LazyLock<Release> = LazyLock::new(|| {
    Code::all()
        .filter_map(|code| Release::first_with(code, u32::MAX))
        .max()
        .unwrap_or(TRIED)
});

/// The limits that 2.14 has and the newest release has not. When each was lifted is not recorded, so they hold for all
/// releases but the newest.
const OLD_KERNELS: &[Entry] = &[
    Entry::any(&[Mul]).broadcast_rank(4),
    Entry::any(&[Add, Sub, Div]).broadcast_rank(5),
    Entry::any(&[Add, Sub]).limit(fine_sum),
    Entry::new(&[Div], &[F32, I32], &[U8]),
    Entry::new(&[Sum], &[F32, I32, I64], &[I8, U8]),
    Entry::new(&[Split], &[F32, I8, I16, I32, U8], &[I8, I16, U8]),
    Entry::new(
        &[Tile],
        &[F32, I8, I32, I64, U8, Bool, DType::String],
        &[I8, U8],
    ),
    Entry::new(&[TransposeConv], &[F32], &[I8, I16, U8]),
    Entry::any(&[Conv2d, DepthwiseConv2d]).limit(skipping_window),
    Entry::any(&[Conv2d]).limit(|u| {
        when(
            u.is_hybrid() && u.dtype(1)? == DType::I4,
            "misreads int4 weights beside floats",
        )
    }),
    Entry::any(&[FullyConnected]).limit(|u| {
        let is_stack = u.dtype(0)? == I16 && u.result_sizes().len() != 2;
        when(
            is_stack && u.quantization(1)?.is_per_channel(),
            "takes a scale for each channel only for a matrix of int16",
        )
    }),
    // The newest has none either, but there the quantizer is left to remove the op.
    Entry::any(&[FakeQuant]).limit(|u| when(u.attr(NARROW_RANGE), "has no narrow range")),
    Entry::any(&[Softmax])
        .limit(|u| (u.dtype(0)? == I16 && u.rank() > 4).then_some(Limit::Rank(4))),
    Entry::any(&[BatchMatmul]).limit(|u| {
        let batch = |operand| {
            u.graph
                .ty(u.operand(operand)?)
                .dims
                .as_deref()
                .map(|dims| &dims[..dims.len().saturating_sub(2)])
        };
        when(
            u.attr(ADJ_X) && batch(0) != batch(1),
            "transposes its first operand wrongly if the batches broadcast",
        )
    }),
    Entry::any(&[ReverseV2]).limit(|u| when(u.sizes(1) != [1], "reverses only one axis")),
];

/// What 2.14 takes without a version to show since when, and so is not counted on before it.
const OLDER_KERNELS: &[Entry] = &[
    Entry::any(&[Add, SelectV2]).broadcast_rank(4),
    Entry::any(&[FullyConnected]).limit(|u| {
        when(
            u.quantization(1)?.is_per_channel(),
            "is not known to take a scale for each channel",
        )
    }),
];

/// Other converters understate the versions of some quantized ops.
fn true_version(u: &Usage) -> u32 {
    let least = match (u.op.code, u.dtype(0)) {
        (Rsqrt, Some(I16)) => 3,
        (Rsqrt | Sqrt | Log | Exp, Some(I8 | I16)) => 2,
        _ => 1,
    };
    u.version().max(least)
}

/// XNNPACK lets the padding go negative. A filter of one pixel takes another path.
fn skipping_window(u: &Usage) -> Option<Limit> {
    let height_and_width = |operand| u.graph.ty(u.operand(operand)?).dims.as_ref()?.get(1..3);
    let image = height_and_width(0)?;
    let filter = height_and_width(1)?;
    if filter.iter().all(|size| size.is(1)) {
        return None;
    }

    let skips = |(window, size): (Window, &Dim)| {
        let last_step = size
            .value()
            .and_then(|size| (size - 1).checked_rem(window.stride));
        let pixels_left = last_step.unwrap_or(window.stride - 1);
        window.padding == Padding::Same && window.reach().is_some_and(|reach| reach <= pixels_left)
    };
    let windows = Window::per_axis(&u.op.attrs, filter);
    windows
        .into_iter()
        .zip(image)
        .any(skips)
        .then_some(Limit::SkippingWindow)
}

impl Release {
    pub fn parse(text: &str) -> Result<Release> {
        let numbers: Option<Vec<_>> = text.split('.').map(plain_number).collect();
        let release = match numbers.as_deref() {
            Some(&[major, minor]) => Some(Release([major, minor, 0])),
            Some(&[major, minor, patch]) => Some(Release([major, minor, patch])),
            _ => None,
        };
        release.filter(Release::exists).ok_or_else(|| {
            let known = format!("from {} to 1.{LAST_OF_FIRST_SERIES} or from 2.0 to {}", *OLDEST, *NEWEST);
            error!(InvalidOptions, "--min-runtime: '{text}' is not a release {known}\ngive TensorFlow's number, such as 2.14")
        })
    }

    fn exists(&self) -> bool {
        let Release([major, minor, _]) = *self;
        (*OLDEST..=*NEWEST).contains(&Release([major, minor, 0]))
            && (major > 1 || minor <= LAST_OF_FIRST_SERIES)
    }

    /// The first that has this version of an op.
    pub fn first_with(code: Code, version: u32) -> Option<Release> {
        code.since(version).map(Release)
    }

    /// The first that has every op at its version, and none of the limits that the module exceeds. `None` without builtins.
    pub fn oldest_for(module: &Module) -> Option<Release> {
        usages(module).filter_map(Release::oldest_for_op).max()
    }

    fn oldest_for_op(usage: Usage) -> Option<Release> {
        let by_version = Release::first_with(usage.op.code, true_version(&usage))?;
        let suffices = |release: &Release| release.kernel_limit(&usage).is_none();
        let candidates = [by_version, TRIED.max(by_version)];
        Some(candidates.into_iter().find(suffices).unwrap_or(*NEWEST))
    }

    /// With its patch number, even if that is zero.
    pub fn in_full(self) -> String {
        let Release([major, minor, patch]) = self;
        format!("{major}.{minor}.{patch}")
    }

    pub fn is_old(self) -> bool {
        self < *NEWEST
    }

    pub fn has(self, code: Code, version: u32) -> bool {
        Release::first_with(code, version).is_some_and(|since| since <= self)
    }

    pub(super) fn limit(self, usage: &Usage) -> Option<Limit> {
        let version = true_version(usage);
        if usage.op.code != Custom && !self.has(usage.op.code, version) {
            return Some(Limit::TooNew(version));
        }
        self.kernel_limit(usage)
    }

    fn kernel_limit(self, usage: &Usage) -> Option<Limit> {
        let old = if self.is_old() { OLD_KERNELS } else { &[] };
        let older = if self < TRIED { OLDER_KERNELS } else { &[] };
        let mut entries = old
            .iter()
            .chain(older)
            .filter(|entry| entry.serves(usage.op.code));
        entries.find_map(|entry| entry.exceeded_limit(usage))
    }
}

/// Without a sign, which `parse` would allow.
fn plain_number(text: &str) -> Option<u32> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            [major, minor, 0] => write!(f, "{major}.{minor}"),
            [major, minor, patch] => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}
