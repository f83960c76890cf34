//! Emits the field lists that drive the reader and the writer of task metadata. Members are numbered in their order.

use crate::fbs::{Declaration, find, placed_fields};

pub fn generate(declarations: &[Declaration]) -> String {
    let mut code = String::new();
    for declaration in declarations {
        if declaration.keyword == "table" {
            code += &field_list(declarations, declaration);
        }
    }
    code
}

/// A constant that is named after the table, in capitals.
fn field_list(declarations: &[Declaration], table: &Declaration) -> String {
    let mut fields = String::new();
    for (slot, field) in placed_fields(declarations, &table.members) {
        let name = &field.name;
        let is_vector = field.is_vector();
        let kind = kind(declarations, field.element_type());
        fields += &format!(
            "Field {{ name: {name:?}, slot: {slot}, is_vector: {is_vector}, kind: Kind::{kind} }},\n"
        );
    }

    let name = table.name.to_uppercase();
    format!("const {name}: &[Field] = &[{fields}];\n")
}

fn kind(declarations: &[Declaration], ty: &str) -> String {
    let Some(declared) = find(declarations, ty) else {
        // A built-in type: `float` becomes `Float`.
        return ty[..1].to_uppercase() + &ty[1..];
    };

    match declared.keyword.as_str() {
        "enum" => format!("Enum(&{:?})", declared.member_names()),
        "union" => {
            let mut members = String::new();
            for name in declared.member_names() {
                members += &format!("({name:?}, {}), ", name.to_uppercase());
            }
            format!("Union(&[{members}])")
        }
        _ => format!("Table({})", ty.to_uppercase()),
    }
}
