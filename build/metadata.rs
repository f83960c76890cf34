//! Emits the field lists that drive the reader and the writer of task metadata. Members are numbered in their order.

use crate::fbs::{Declaration, placed_fields};

pub fn generate(declarations: &[Declaration]) -> String {
    let emit = |table: &Declaration| {
        let fields = placed_fields(declarations, &table.members).map(|(slot, field)| {
            let (name, element) = (&field.name, field.ty.trim_matches(['[', ']']));
            let (kind, is_vector) = (kind(declarations, element), element != field.ty);
            format!("Field {{ name: {name:?}, slot: {slot}, is_vector: {is_vector}, kind: Kind::{kind} }},\n")
        });
        format!(
            "const {}: &[Field] = &[{}];\n",
            table.name.to_uppercase(),
            fields.collect::<String>()
        )
    };
    declarations
        .iter()
        .filter(|declaration| declaration.keyword == "table")
        .map(emit)
        .collect()
}

fn kind(declarations: &[Declaration], ty: &str) -> String {
    let Some(declared) = declarations
        .iter()
        .find(|declaration| declaration.name == ty)
    else {
        return ty[..1].to_uppercase() + &ty[1..];
    };
    let names = declared.members.iter().map(|member| member.name.as_str());
    match declared.keyword.as_str() {
        "enum" => format!("Enum(&{:?})", names.collect::<Vec<_>>()),
        "union" => {
            format!(
                "Union(&[{}])",
                names
                    .map(|name| format!("({name:?}, {}), ", name.to_uppercase()))
                    .collect::<String>()
            )
        }
        _ => format!("Table({})", ty.to_uppercase()),
    }
}
