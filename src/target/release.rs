//! Releases of the runtime: the op versions that each has, and the limits of old kernels that no version shows.

use super::kernel::{Kernel, Lack};
use super::usage::Usage;
use crate::error::error;
use crate::schema::Code::{self, *};
use anyhow::{Result, ensure};
use std::fmt;

/// Major, minor and patch, as TensorFlow counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release([u32; 3]);

const LAST_OF_FIRST_SERIES: u32 = 15;

/// The limits that 2.14 has and the newest release has not. When each was lifted is not recorded, so they hold for all
/// releases but the newest.
const OLD_KERNELS: &[Kernel] = &[Kernel::any(&[Add])];

impl Release {
    pub fn parse(text: &str) -> Result<Release> {
        let (oldest, newest) = Release::known();
        let number = |part: &str| part.parse().ok().filter(|_| part.bytes().all(|byte| byte.is_ascii_digit()));
        let release = match text.split('.').map(number).collect::<Option<Vec<u32>>>().as_deref() {
            Some(&[major, minor]) => Some(Release([major, minor, 0])),
            Some(&[major, minor, patch]) => Some(Release([major, minor, patch])),
            _ => None,
        };
        let exists = |&Release([major, minor, _]): &Release| {
            (oldest..=newest).contains(&Release([major, minor, 0])) && (major > 1 || minor <= LAST_OF_FIRST_SERIES)
        };
        let release = release.filter(exists);
        ensure!(
            release.is_some(),
            error!(
                InvalidOptions,
                "--min-runtime: '{text}' is not a release from {oldest} to 1.{LAST_OF_FIRST_SERIES} or from 2.0 to {newest}\ngive TensorFlow's number for it, such as 2.14"
            )
        );
        Ok(release.unwrap_or(newest))
    }

    /// The first and the last release in the schema's table.
    fn known() -> (Release, Release) {
        let oldest = Code::all().filter_map(|code| code.since(1)).min();
        let newest = Code::all().filter_map(|code| code.since(u32::MAX)).max();
        (Release(oldest.unwrap_or_default()), Release(newest.unwrap_or_default()))
    }

    pub fn has(self, code: Code, version: u32) -> bool {
        code.since(version).is_some_and(|since| Release(since) <= self)
    }

    pub(super) fn lack(self, usage: &Usage) -> Option<Lack> {
        static NEWEST: std::sync::LazyLock<Release> = std::sync::LazyLock::new(|| Release::known().1);
        let (code, version) = (usage.op.code, usage.version());
        if code != Custom && !self.has(code, version) {
            return Some(Lack::TooNew(version, code.since(version).map(Release)));
        }
        OLD_KERNELS.iter().filter(|kernel| self < *NEWEST && kernel.serves(code)).find_map(|kernel| kernel.lack(usage))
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
