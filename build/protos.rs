//! Emits the field tables that drive the text-proto transcoder.

use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto};

/// One `static` for each message, named after it in capitals.
pub fn descriptors(file: &FileDescriptorProto) -> String {
    file.message_type.iter().map(descriptor).collect()
}

fn descriptor(message: &DescriptorProto) -> String {
    let mut fields = String::new();
    for field in &message.field {
        let name = field.name();
        let number = field.number();
        let kind = kind(message, field);
        fields += &format!("Field {{ name: {name:?}, number: {number}, kind: Kind::{kind} }}, ");
    }

    let name = message.name().to_uppercase();
    let unused = &message.reserved_name;
    format!(
        "pub static {name}: Descriptor = Descriptor {{ fields: &[{fields}], unused: &{unused:?} }};\n"
    )
}

fn kind(message: &DescriptorProto, field: &FieldDescriptorProto) -> String {
    match field.r#type() {
        // Declared as bytes so that it decodes lazily, but an ordinary message in text.
        Type::Bytes if message.name() == "Library" => "Message(&FUNCTION)".into(),
        Type::Message => {
            let name = field.type_name().replace(".tensorflow.", "");
            format!("Message(&{})", name.to_uppercase())
        }
        Type::Enum => "DataType".into(),
        Type::String | Type::Bytes => "Bytes".into(),
        Type::Float | Type::Double | Type::Bool | Type::Fixed32 => format!("{:?}", field.r#type()),
        _ => "Integer".into(),
    }
}
