//! Releases of the runtime: the op versions that each has, and the limits of old kernels that no version shows.

use super::kernel::{Kernel, Lack, fine_sum, when};
use super::usage::{Usage, usages};
use crate::error::error;
use crate::ir::{Dim, Module};
use crate::ops::Window;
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
static NEWEST: LazyLock<Release> = LazyLock::new(|| Release::known().1);

/// The limits that 2.14 has and the newest release has not. When each was lifted is not recorded, so they hold for all
/// releases but the newest.
const OLD_KERNELS: &[Kernel] = &[
    Kernel::any(&[Mul]).broadcast_rank(4),
    Kernel::any(&[Add, Sub, Div]).broadcast_rank(5),
    Kernel::any(&[Add, Sub]).limit(fine_sum),
    Kernel::new(&[Div], &[F32, I32], &[U8]),
    Kernel::new(&[Sum], &[F32, I32, I64], &[I8, U8]),
    Kernel::new(&[Split], &[F32, I8, I16, I32, U8], &[I8, I16, U8]),
    Kernel::new(
        &[Tile],
        &[F32, I8, I32, I64, U8, Bool, DType::String],
        &[I8, U8],
    ),
    Kernel::new(&[TransposeConv], &[F32], &[I8, I16, U8]),
    Kernel::any(&[Conv2d, DepthwiseConv2d]).limit(skipping_window),
    Kernel::any(&[Conv2d]).limit(|u| {
        when(
            u.is_hybrid() && u.dtype(1)? == DType::I4,
            "misreads int4 weights beside floats",
        )
    }),
    Kernel::any(&[FullyConnected]).limit(|u| {
        let is_stack = u.dtype(0)? == I16 && u.result_sizes().len() != 2;
        when(
            is_stack && u.quantization(1)?.is_per_channel(),
            "takes a scale for each channel only for a matrix of int16",
        )
    }),
    // The newest has none either, but there the quantizer is left to remove the op.
    Kernel::any(&[FakeQuant]).limit(|u| when(u.attr(NARROW_RANGE), "has no narrow range")),
    Kernel::any(&[Softmax])
        .limit(|u| (u.dtype(0)? == I16 && u.rank() > 4).then_some(Lack::Rank(4))),
    Kernel::any(&[BatchMatmul]).limit(|u| {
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
    Kernel::any(&[ReverseV2]).limit(|u| when(u.sizes(1) != [1], "reverses only one axis")),
];

/// What 2.14 takes without a version to show since when, and so is not counted on before it.
const OLDER_KERNELS: &[Kernel] = &[
    Kernel::any(&[Add, SelectV2]).broadcast_rank(4),
    Kernel::any(&[FullyConnected]).limit(|u| {
        when(
            u.quantization(1)?.is_per_channel(),
            "is not known to take a scale for each channel",
        )
    }),
];

/// Other converters understate the versions of these quantized ops.
fn least_version(u: &Usage) -> u32 {
    match (u.op.code, u.dtype(0)) {
        (Rsqrt, Some(I16)) => 3,
        (Rsqrt | Sqrt | Log | Exp, Some(I8 | I16)) => 2,
        _ => 1,
    }
}

/// XNNPACK lets the padding go negative. A filter of one pixel takes another path.
fn skipping_window(u: &Usage) -> Option<Lack> {
    let (image, filter) = (
        u.graph.ty(u.operand(0)?).dims.as_ref()?.get(1..3)?,
        u.graph.ty(u.operand(1)?).dims.as_ref()?.get(1..3)?,
    );
    let skips = |(window, size): (Window, &Dim)| {
        let last = size
            .value()
            .and_then(|size| (size - 1).checked_rem(window.stride))
            .unwrap_or(window.stride - 1);
        window.padding == Padding::Same && window.reach().is_some_and(|reach| reach <= last)
    };
    let is_point = filter.iter().all(|size| size.is(1));
    (!is_point
        && Window::per_axis(&u.op.attrs, filter)
            .into_iter()
            .zip(image)
            .any(skips))
    .then_some(Lack::SkippingWindow)
}

impl Release {
    pub fn parse(text: &str) -> Result<Release> {
        let (oldest, newest) = Release::known();
        let number = |part: &str| {
            part.parse()
                .ok()
                .filter(|_| part.bytes().all(|byte| byte.is_ascii_digit()))
        };
        let release = match text
            .split('.')
            .map(number)
            .collect::<Option<Vec<u32>>>()
            .as_deref()
        {
            Some(&[major, minor]) => Some(Release([major, minor, 0])),
            Some(&[major, minor, patch]) => Some(Release([major, minor, patch])),
            _ => None,
        };
        let exists = |&Release([major, minor, _]): &Release| {
            (oldest..=newest).contains(&Release([major, minor, 0]))
                && (major > 1 || minor <= LAST_OF_FIRST_SERIES)
        };
        let known = format!("from {oldest} to 1.{LAST_OF_FIRST_SERIES} or from 2.0 to {newest}");
        release.filter(exists).ok_or_else(|| {
            error!(
                InvalidOptions,
                "--min-runtime: '{text}' is not a release {known}\ngive TensorFlow's number, such as 2.14"
            )
        })
    }

    /// The first and the last release in the schema's table.
    fn known() -> (Release, Release) {
        let oldest = Code::all().filter_map(|code| code.since(1)).min();
        let newest = Code::all().filter_map(|code| code.since(u32::MAX)).max();
        (
            Release(oldest.unwrap_or_default()),
            Release(newest.unwrap_or_default()),
        )
    }

    /// The first that has every op at its version, and none of the limits that the module exceeds. `None` without builtins.
    pub fn oldest_for(module: &Module) -> Option<Release> {
        let since = |usage: Usage| {
            usage
                .op
                .code
                .since(usage.version().max(least_version(&usage)))
                .map(Release)
        };
        let by_versions = usages(module).filter_map(since).max()?;
        let suffices =
            |release: &Release| usages(module).all(|usage| release.kernel_lack(&usage).is_none());
        Some(
            [by_versions, TRIED.max(by_versions)]
                .into_iter()
                .find(suffices)
                .unwrap_or(*NEWEST),
        )
    }

    pub fn in_full(self) -> String {
        self.0.map(|number| number.to_string()).join(".")
    }

    pub fn is_old(self) -> bool {
        self < *NEWEST
    }

    pub fn has(self, code: Code, version: u32) -> bool {
        code.since(version)
            .is_some_and(|since| Release(since) <= self)
    }

    pub(super) fn lack(self, usage: &Usage) -> Option<Lack> {
        let (code, version) = (usage.op.code, usage.version().max(least_version(usage)));
        if code != Custom && !self.has(code, version) {
            return Some(Lack::TooNew(version, code.since(version).map(Release)));
        }
        self.kernel_lack(usage)
    }

    fn kernel_lack(self, usage: &Usage) -> Option<Lack> {
        let tables = [(self.is_old(), OLD_KERNELS), (self < TRIED, OLDER_KERNELS)];
        let kernels = tables
            .into_iter()
            .filter(|(applies, _)| *applies)
            .flat_map(|(_, kernels)| kernels);
        kernels
            .filter(|kernel| kernel.serves(usage.op.code))
            .find_map(|kernel| kernel.lack(usage))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            [major, minor, 0] => write!(f, "{major}.{minor}"),
            [major, minor, patch] => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}
