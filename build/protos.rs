//! Emits the field tables that drive the text-proto transcoder.

use prost_types::{FileDescriptorProto, field_descriptor_proto::Type};

pub fn descriptors(file: &FileDescriptorProto) -> String {
    let mut code = String::new();
    for message in &file.message_type {
        let mut fields = String::new();
        for field in &message.field {
            let kind = match field.r#type() {
                // Encoded in the declaration so that it decodes lazily, but an ordinary message in text.
                Type::Bytes if message.name() == "Library" => "Message(&FUNCTION)".into(),
                Type::Message => format!(
                    "Message(&{})",
                    field.type_name().replace(".tensorflow.", "").to_uppercase()
                ),
                Type::Enum => "DataType".into(),
                Type::String | Type::Bytes => "Bytes".into(),
                Type::Float | Type::Double | Type::Bool | Type::Fixed32 => {
                    format!("{:?}", field.r#type())
                }
                _ => "Integer".into(),
            };
            fields += &format!("({:?}, {}, Kind::{kind}), ", field.name(), field.number());
        }
        code += &format!(
            "pub static {}: Descriptor = Descriptor(&[{fields}]);\n",
            message.name().to_uppercase()
        );
    }
    code
}
