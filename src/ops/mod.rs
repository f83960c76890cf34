//! What each TFLite op means: one [`Row`] per op, in its family's file, and a [`Builder`] that emits through them.
//!
//! In the IR an op is *ideal*: it takes any rank and dtype. A row also says what the real kernel accepts.

mod adopt;
mod arithmetic_cost;
mod builder;
mod control;
mod convolution;
mod creation;
mod detection;
mod elementwise;
mod emit;
mod fold;
mod gather;
mod join;
mod limit;
mod matmul;
mod neural;
mod operands;
mod quantized;
mod random;
mod readers;
mod real;
mod recurrent;
mod reduce;
mod replace;
mod resample;
mod reshape;
mod roles;
mod row;
mod scatter;
mod search;
mod shapes;
mod signal;
mod site;
mod slice;
mod state;
mod verify;
mod work;

pub use adopt::{adopt, check_operand_counts};
pub use arithmetic_cost::multiply_adds;
pub use builder::Builder;
pub use control::Effects;
pub use convolution::{Taps, Window, prepared_filter};
pub use elementwise::{MAX_EXTREMUM_RANK, activate};
pub use fold::{evaluate, result_shape};
pub use join::concat;
pub use limit::Limit;
pub use matmul::{Matrix, add_product, multiply};
pub use quantized::Grid;
pub use readers::{readers_keep, readers_stay_valid};
pub use real::RealOp;
pub use recurrent::lstm;
pub use roles::{LayerRoles, Roles};
pub use row::{Class, Purity, Row};
pub use scatter::updated_slice;
pub use shapes::{axis_index, broadcast_dims};
pub use site::Site;
pub use slice::{Step, piece_count, slice_steps};
pub use verify::{check_against_row, first_contradiction, verify};
pub use work::Work;

use crate::error::unsupported;
use crate::schema::Code;
use anyhow::Result;
use std::sync::LazyLock;

const FAMILIES: &[fn() -> Vec<Row>] = &[
    control::rows,
    convolution::rows,
    creation::rows,
    elementwise::rows,
    gather::rows,
    join::rows,
    matmul::rows,
    neural::rows,
    reduce::rows,
    reshape::rows,
    signal::rows,
    random::rows,
    search::rows,
    scatter::rows,
    resample::rows,
    detection::rows,
    slice::rows,
    state::rows,
    quantized::rows,
    recurrent::rows,
];

/// Indexed by code.
static ROWS: LazyLock<Vec<Option<Row>>> = LazyLock::new(|| {
    let mut rows: Vec<_> = Code::all().map(|_| None).collect();
    for row in FAMILIES.iter().flat_map(|family| family()) {
        let code = row.code;
        assert!(
            rows[code as usize].replace(row).is_none(),
            "{code} has two rows"
        );
    }
    rows
});

/// `None` for a builtin that only a file can hold.
pub fn known_row(code: Code) -> Option<&'static Row> {
    ROWS[code as usize].as_ref()
}

pub fn row(code: Code) -> Result<&'static Row> {
    match known_row(code) {
        Some(row) => Ok(row),
        None => unsupported!("tf2lite does not know the op {code}"),
    }
}

/// Whether every element of the op's results is a copy of an operand's.
pub fn only_moves(code: Code) -> bool {
    known_row(code).is_some_and(|row| matches!(row.class, Class::View | Class::Move))
}

/// The dtypes that rows list most often.
mod dtypes {
    use crate::tensor::DType::{self, *};

    pub const FIXED_SIZE: &[DType] = &[
        F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, C64, C128,
    ];
    /// What nearly every kernel that only moves elements takes.
    pub const MOVABLE: &[DType] = &[F32, I8, I16, I32, I64, U8, Bool];
    pub const MOVABLE_AND_STRING: &[DType] = &[F32, I8, I16, I32, I64, U8, Bool, String];
    pub const ARITHMETIC: &[DType] = &[F32, I32, I64];
}
