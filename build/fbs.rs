//! Parses the subset of the FlatBuffers schema language that `schema/` uses.

/// An enum, a union or a table.
pub struct Declaration {
    pub keyword: String,
    pub name: String,
    /// The integer type of an enum.
    pub base: String,
    pub members: Vec<Member>,
}

/// `name: type = value (attributes)`, each part after the name being optional.
#[derive(Default)]
pub struct Member {
    pub name: String,
    pub ty: String,
    pub value: Option<String>,
    attributes: Vec<(String, String)>,
}

impl Member {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }
}

/// A table's fields in use, with their vtable offsets. A union's type tag sits two bytes before its value.
pub fn placed_fields<'a>(
    all: &'a [Declaration],
    fields: &'a [Member],
) -> impl Iterator<Item = (usize, &'a Member)> {
    let placed = fields.iter().scan(2, |slot, field| {
        *slot += if all
            .iter()
            .any(|d| d.name == field.ty && d.keyword == "union")
        {
            4
        } else {
            2
        };
        Some((*slot, field))
    });
    placed.filter(|(_, field)| field.attribute("deprecated").is_none())
}

pub fn parse(source: &str) -> Vec<Declaration> {
    let code: String = source
        .lines()
        .flat_map(|line| [line.split("//").next().unwrap_or(""), " "])
        .collect();
    let blocks = code.split('}').filter_map(|block| block.split_once('{'));
    blocks
        .map(|(head, body)| declaration(head.rsplit(';').next().unwrap_or(head), body))
        .collect()
}

fn declaration(head: &str, body: &str) -> Declaration {
    let mut words = head
        .split([' ', ':'])
        .filter(|word| !word.is_empty())
        .map(String::from);
    let mut word = || words.next().unwrap_or_default();
    let mut in_parentheses = false;
    let separator = |c| {
        in_parentheses = c == '(' || (in_parentheses && c != ')');
        !in_parentheses && (c == ',' || c == ';')
    };
    let members = body
        .split(separator)
        .filter(|text| !text.trim().is_empty())
        .map(member)
        .collect();
    Declaration {
        keyword: word(),
        name: word(),
        base: word(),
        members,
    }
}

fn member(text: &str) -> Member {
    let (text, attributes) = split(text, '(');
    let (text, value) = split(&text, '=');
    let (name, ty) = split(&text, ':');
    let attributes = attributes
        .iter()
        .flat_map(|list| list.trim_end_matches(')').split(','))
        .map(|attribute| {
            let (key, value) = split(attribute, ':');
            (key, value.unwrap_or_default().replace('"', ""))
        });
    Member {
        name,
        ty: ty.unwrap_or_default(),
        value,
        attributes: attributes.collect(),
    }
}

fn split(text: &str, at: char) -> (String, Option<String>) {
    match text.split_once(at) {
        Some((before, after)) => (before.trim().into(), Some(after.trim().into())),
        None => (text.trim().into(), None),
    }
}
