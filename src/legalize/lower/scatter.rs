//! Ops that write at computed indices, or reduce by segment.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![direct("ScatterNd", Code::ScatterNd), direct("XlaDynamicUpdateSlice", Code::DynamicUpdateSlice)]
}
