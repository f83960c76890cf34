//! Emits op codes, option enums, typed attribute keys, option descriptors and vtable slots.

use crate::fbs::{Declaration, Member, placed_fields};
use std::collections::BTreeMap;

pub fn generate(declarations: &[Declaration]) -> String {
    let schema = Schema(declarations);
    [
        schema.codes(),
        schema.enums(),
        schema.keys(),
        schema.descriptors(),
        schema.slots(),
    ]
    .concat()
}

struct Schema<'a>(&'a [Declaration]);

impl Schema<'_> {
    fn find(&self, name: &str) -> Option<&Declaration> {
        self.0.iter().find(|declaration| declaration.name == name)
    }

    fn members(&self, name: &str) -> &[Member] {
        &self
            .find(name)
            .unwrap_or_else(|| panic!("schema/ does not declare {name}"))
            .members
    }

    fn codes(&self) -> String {
        let builtins = self.members("BuiltinOperator");
        let (mut variants, mut infos) = (String::new(), String::new());
        for op in builtins.iter().chain(self.members("InternalOperator")) {
            let options = op.attribute("options").map_or("None".into(), |name| {
                format!("Some(&{})", name.to_uppercase())
            });
            let (variant, name, since) = (
                camel_case(&op.name),
                &op.name,
                op.attribute("since").unwrap_or(""),
            );
            variants += &format!("{variant}, ");
            infos += &format!(
                "CodeInfo {{ code: Code::{variant}, name: {name:?}, options: {options}, since: {since:?} }},\n"
            );
        }
        format!(
            "#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)] pub enum Code {{ {variants} }}\n\
             pub const BUILTIN_COUNT: usize = {};\npub static CODES: &[CodeInfo] = &[{infos}];\n",
            builtins.len()
        )
    }

    fn enums(&self) -> String {
        let wanted = self
            .0
            .iter()
            .filter(|d| d.keyword == "enum" && !d.name.ends_with("Operator"));
        let emit = |declaration: &Declaration| {
            let variants: Vec<_> = declaration
                .members
                .iter()
                .map(|member| camel_case(&member.name))
                .collect();
            format!(
                "schema_enum!({} {{ {} }});\n",
                declaration.name,
                variants.join(", ")
            )
        };
        wanted.map(emit).collect()
    }

    /// One key per field name: tables that share a name agree on its type.
    fn keys(&self) -> String {
        let mut keys = BTreeMap::new();
        for field in self
            .members("BuiltinOptions")
            .iter()
            .flat_map(|table| self.members(&table.name))
        {
            let ty = match field.ty.as_str() {
                "int" | "uint" | "long" => "i64",
                "float" => "f32",
                "string" => "String",
                "[int]" => "Vec<i64>",
                "[float]" => "Vec<f32>",
                "TensorType" => "DType",
                other => other,
            };
            let (name, default) = (&field.name, self.default(field));
            keys.insert(
                name,
                format!(
                    "pub const {}: Key<{ty}> = Key::new({name:?}, {default});\n",
                    name.to_uppercase()
                ),
            );
        }
        format!(
            "pub mod keys {{ use super::*; {} }}\n",
            keys.into_values().collect::<String>()
        )
    }

    fn descriptors(&self) -> String {
        let mut code = String::new();
        for (union, second_union) in [("BuiltinOptions", false), ("BuiltinOptions2", true)] {
            for table in self.members(union) {
                let fields: String = self
                    .fields(&table.name)
                    .map(|(slot, field)| self.descriptor(slot, field))
                    .collect();
                let (name, id) = (
                    table.name.to_uppercase(),
                    table.value.as_deref().expect("a union id"),
                );
                code += &format!(
                    "static {name}: Table = Table {{ second_union: {second_union}, id: {id}, fields: &[{fields}] }};\n"
                );
            }
        }
        code
    }

    fn descriptor(&self, slot: usize, field: &Member) -> String {
        let element = field.ty.trim_matches(['[', ']']);
        let (scalar, names) = match self.find(element) {
            Some(declared) => (
                declared.base.as_str(),
                declared.members.iter().map(|m| m.name.as_str()).collect(),
            ),
            None => (element, vec![]),
        };
        format!(
            "Field {{ name: {:?}, slot: {slot}, scalar: Scalar::{}, is_vector: {}, default: {}, value_names: &{names:?} }},\n",
            field.name,
            camel_case(scalar),
            element != field.ty,
            self.default(field),
        )
    }

    fn slots(&self) -> String {
        let mut code = String::new();
        for table in self
            .0
            .iter()
            .filter(|d| d.keyword == "table" && !d.name.ends_with("Options"))
        {
            let constant = |(slot, field): (_, &Member)| {
                format!("pub const {}: u16 = {slot}; ", field.name.to_uppercase())
            };
            let constants: String = self.fields(&table.name).map(constant).collect();
            code += &format!("pub mod {} {{ {constants} }}\n", snake_case(&table.name));
        }
        format!("pub mod slot {{ {code} }}\n")
    }

    fn fields(&self, table: &str) -> impl Iterator<Item = (usize, &Member)> {
        placed_fields(self.0, self.members(table))
    }

    fn default(&self, field: &Member) -> i64 {
        match field.value.as_deref() {
            None | Some("false") => 0,
            Some("true") => 1,
            Some(text) => text.parse().unwrap_or_else(|_| {
                self.members(&field.ty)
                    .iter()
                    .position(|member| member.name == text)
                    .expect("a known enum value") as i64
            }),
        }
    }
}

/// `CONV_2D` becomes `Conv2d`.
fn camel_case(name: &str) -> String {
    name.split('_')
        .map(|word| word[..1].to_uppercase() + &word[1..].to_lowercase())
        .collect()
}

fn snake_case(name: &str) -> String {
    let spaced: String = name
        .chars()
        .map(|c| {
            if c.is_uppercase() {
                format!("_{c}")
            } else {
                c.into()
            }
        })
        .collect();
    spaced[1..].to_lowercase()
}
