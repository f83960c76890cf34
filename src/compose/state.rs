//! A variable that lives in the runtime, behind VAR_HANDLE, READ_VARIABLE and ASSIGN_VARIABLE.

use crate::ir::{Graph, Module, OpId, Origin, Type, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

pub struct Cell {
    pub name: String,
    pub ty: Type,
}

impl Cell {
    pub fn read(&self, b: &mut Builder) -> Result<Value> {
        let handle = self.handle(b)?;
        // The kernel follows a variable's changing shape only for a result that is declared without one.
        let declared = if self.has_fixed_shape() {
            self.ty.clone()
        } else {
            Type::unranked(self.stored_dtype())
        };
        let stored = b.emit_declared(Code::ReadVariable, &[handle], attrs![], vec![declared])?[0];

        // Open extents get new symbols, since they may differ from one read to the next.
        let ty = Type::declared(self.stored_dtype(), self.ty.sizes().as_deref());
        let shaped = b.assume_type(stored, &ty)?;
        b.bitcast(shaped, self.ty.dtype)
    }

    pub fn write(&self, b: &mut Builder, mut value: Value) -> Result<()> {
        if self.has_fixed_shape() {
            value = b.assume_type(value, &self.ty)?;
        }
        let handle = self.handle(b)?;
        let stored = b.bitcast(value, self.stored_dtype())?;
        b.emit_declared(
            Code::AssignVariable,
            &[handle, stored],
            attrs![],
            Vec::new(),
        )?;
        Ok(())
    }

    fn handle(&self, b: &mut Builder) -> Result<Value> {
        let options = attrs![CONTAINER = String::new(), SHARED_NAME = self.name.clone()];
        b.emit(Code::VarHandle, &[], options)
    }

    fn has_fixed_shape(&self) -> bool {
        self.ty.shape().is_some()
    }

    /// XNNPACK takes over assignments of floats, and assumes that their shape never changes. It leaves integers alone.
    fn stored_dtype(&self) -> DType {
        match self.ty.dtype {
            DType::F32 if !self.has_fixed_shape() => DType::I32,
            DType::F16 if !self.has_fixed_shape() => DType::I16,
            dtype => dtype,
        }
    }
}

/// Makes every entry first run `graph`, once, unless that is empty.
pub fn run_first(module: &mut Module, graph: Graph) {
    if graph.ops().next().is_none() {
        return;
    }

    let init = module.add_graph(graph) as i64;
    for entry in &module.entries {
        let graph = &mut module.graphs[entry.graph];
        let first_op = graph.next(OpId::RETURN);
        graph.insert(
            first_op,
            Code::CallOnce,
            &[],
            attrs![INIT_SUBGRAPH_INDEX = init],
            Vec::new(),
            Origin::default(),
        );
    }
}
