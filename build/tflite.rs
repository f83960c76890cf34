//! Emits op codes, option enums, typed attribute keys, option descriptors and vtable slots.

use crate::fbs::{Declaration, Member, find, placed_fields};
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
    fn members(&self, name: &str) -> &[Member] {
        match find(self.0, name) {
            Some(declaration) => &declaration.members,
            None => panic!("schema/ does not declare {name}"),
        }
    }

    fn fields(&self, table: &str) -> Vec<(usize, &Member)> {
        placed_fields(self.0, self.members(table))
    }

    /// The builtins come first, so that their discriminants are their numbers in a file.
    fn codes(&self) -> String {
        let builtins = self.members("BuiltinOperator");
        let mut variants = String::new();
        let mut infos = String::new();
        for op in builtins.iter().chain(self.members("InternalOperator")) {
            variants += &format!("{}, ", camel_case(&op.name));
            infos += &code_info(op);
        }

        format!(
            "#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)] pub enum Code {{ {variants} }}\n\
             pub const BUILTIN_COUNT: usize = {};\npub static CODES: &[CodeInfo] = &[{infos}];\n",
            builtins.len()
        )
    }

    fn enums(&self) -> String {
        let mut code = String::new();
        for declaration in self.0 {
            let name = &declaration.name;
            if declaration.keyword != "enum" || name.ends_with("Operator") {
                continue;
            }
            let variants: Vec<_> = declaration
                .member_names()
                .into_iter()
                .map(camel_case)
                .collect();
            code += &format!("schema_enum!({name} {{ {} }});\n", variants.join(", "));
        }
        code
    }

    /// One key per field name: tables that share a name agree on its type.
    fn keys(&self) -> String {
        let mut keys = BTreeMap::new();
        for table in self.members("BuiltinOptions") {
            for field in self.members(&table.name) {
                keys.insert(&field.name, self.key(field));
            }
        }

        let keys: String = keys.into_values().collect();
        format!("pub mod keys {{ use super::*; {keys} }}\n")
    }

    fn key(&self, field: &Member) -> String {
        let name = &field.name;
        let constant = name.to_uppercase();
        let ty = rust_type(&field.ty);
        let default = self.default(field);
        format!("pub const {constant}: Key<{ty}> = Key::new({name:?}, {default});\n")
    }

    fn descriptors(&self) -> String {
        let mut code = String::new();
        for table in self.members("BuiltinOptions") {
            code += &self.table_descriptor(table, false);
        }
        for table in self.members("BuiltinOptions2") {
            code += &self.table_descriptor(table, true);
        }
        code
    }

    fn table_descriptor(&self, table: &Member, second_union: bool) -> String {
        let mut fields = String::new();
        for (slot, field) in self.fields(&table.name) {
            fields += &self.field_descriptor(slot, field);
        }

        let name = table.name.to_uppercase();
        let id = table.value.as_deref().expect("a union id");
        format!(
            "static {name}: Table = Table {{ second_union: {second_union}, id: {id}, fields: &[{fields}] }};\n"
        )
    }

    fn field_descriptor(&self, slot: usize, field: &Member) -> String {
        let element = field.element_type();
        let declared_enum = find(self.0, element);
        let scalar = camel_case(declared_enum.map_or(element, |declared| &declared.base));
        let names = declared_enum.map_or(Vec::new(), Declaration::member_names);

        let name = &field.name;
        let is_vector = field.is_vector();
        let default = self.default(field);
        format!(
            "Field {{ name: {name:?}, slot: {slot}, scalar: Scalar::{scalar}, is_vector: {is_vector}, \
             default: {default}, value_names: &{names:?} }},\n"
        )
    }

    /// A module of constants for each table that has no descriptor.
    fn slots(&self) -> String {
        let mut code = String::new();
        for table in self.0 {
            if table.keyword != "table" || table.name.ends_with("Options") {
                continue;
            }

            let mut constants = String::new();
            for (slot, field) in self.fields(&table.name) {
                constants += &format!("pub const {}: u16 = {slot}; ", field.name.to_uppercase());
            }
            code += &format!("pub mod {} {{ {constants} }}\n", snake_case(&table.name));
        }
        format!("pub mod slot {{ {code} }}\n")
    }

    fn default(&self, field: &Member) -> i64 {
        match field.value.as_deref() {
            None | Some("false") => 0,
            Some("true") => 1,
            Some(text) => text
                .parse()
                .unwrap_or_else(|_| self.enum_value(&field.ty, text)),
        }
    }

    fn enum_value(&self, ty: &str, name: &str) -> i64 {
        let position = self
            .members(ty)
            .iter()
            .position(|member| member.name == name);
        position.expect("a known enum value") as i64
    }
}

fn code_info(op: &Member) -> String {
    let name = &op.name;
    let variant = camel_case(name);
    let since = op.attribute("since").unwrap_or("");
    let options = match op.attribute("options") {
        Some(table) => format!("Some(&{})", table.to_uppercase()),
        None => "None".into(),
    };
    format!(
        "CodeInfo {{ code: Code::{variant}, name: {name:?}, options: {options}, since: {since:?} }},\n"
    )
}

fn rust_type(schema_type: &str) -> &str {
    match schema_type {
        "int" | "uint" | "long" => "i64",
        "float" => "f32",
        "string" => "String",
        "[int]" => "Vec<i64>",
        "[float]" => "Vec<f32>",
        "TensorType" => "DType",
        other => other,
    }
}

/// `CONV_2D` becomes `Conv2d`.
fn camel_case(name: &str) -> String {
    let mut camel = String::new();
    for word in name.split('_') {
        camel += &word[..1].to_uppercase();
        camel += &word[1..].to_lowercase();
    }
    camel
}

/// `SubGraph` becomes `sub_graph`.
fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter);
    }
    snake.to_lowercase()
}
