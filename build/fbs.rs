//! Parses the subset of the FlatBuffers schema language that `schema/` uses.
//!
//! Braces do not nest there, so splitting at punctuation is enough: the source into declarations, and those into members.

const SLOT_BYTES: usize = 2;
/// A vtable starts with its own size and the table's.
const FIRST_SLOT: usize = 2 * SLOT_BYTES;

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
        let (_, value) = self.attributes.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    /// The type without a vector's brackets.
    pub fn element_type(&self) -> &str {
        self.ty.trim_matches(['[', ']'])
    }

    pub fn is_vector(&self) -> bool {
        self.element_type() != self.ty
    }
}

impl Declaration {
    pub fn member_names(&self) -> Vec<&str> {
        self.members
            .iter()
            .map(|member| member.name.as_str())
            .collect()
    }
}

pub fn find<'a>(all: &'a [Declaration], name: &str) -> Option<&'a Declaration> {
    all.iter().find(|declaration| declaration.name == name)
}

/// A table's fields in use, with their vtable offsets.
pub fn placed_fields<'a>(all: &[Declaration], fields: &'a [Member]) -> Vec<(usize, &'a Member)> {
    let mut placed = Vec::new();
    let mut slot = FIRST_SLOT;
    for field in fields {
        // A union's type tag takes the slot before its value.
        if find(all, &field.ty).is_some_and(|ty| ty.keyword == "union") {
            slot += SLOT_BYTES;
        }
        if field.attribute("deprecated").is_none() {
            placed.push((slot, field));
        }
        slot += SLOT_BYTES;
    }
    placed
}

pub fn parse(source: &str) -> Vec<Declaration> {
    let mut declarations = Vec::new();
    for block in without_comments(source).split('}') {
        if let Some((before, body)) = block.split_once('{') {
            // Statements such as `namespace x;` may come first.
            let head = before.rsplit(';').next().unwrap_or(before);
            declarations.push(declaration(head, body));
        }
    }
    declarations
}

/// All on one line.
fn without_comments(source: &str) -> String {
    let mut code = String::new();
    for line in source.lines() {
        code += line.split("//").next().unwrap_or("");
        code += " ";
    }
    code
}

/// `head` is `keyword name`, and for an enum `: base`.
fn declaration(head: &str, body: &str) -> Declaration {
    let mut words = head.split([' ', ':']).filter(|word| !word.is_empty());
    let mut next_word = || words.next().unwrap_or_default().to_string();
    Declaration {
        keyword: next_word(),
        name: next_word(),
        base: next_word(),
        members: members(body),
    }
}

fn members(body: &str) -> Vec<Member> {
    // A comma between attributes does not end the member.
    let mut in_parentheses = false;
    let is_separator = |c| {
        match c {
            '(' => in_parentheses = true,
            ')' => in_parentheses = false,
            _ => {}
        }
        !in_parentheses && matches!(c, ',' | ';')
    };

    let texts = body.split(is_separator);
    texts
        .filter(|text| !text.trim().is_empty())
        .map(member)
        .collect()
}

fn member(text: &str) -> Member {
    let (text, list) = split(text, '(');
    let (text, value) = split(&text, '=');
    let (name, ty) = split(&text, ':');
    Member {
        name,
        ty: ty.unwrap_or_default(),
        value,
        attributes: list.as_deref().map(attributes).unwrap_or_default(),
    }
}

/// `list` is what follows the opening parenthesis.
fn attributes(list: &str) -> Vec<(String, String)> {
    let mut attributes = Vec::new();
    for attribute in list.trim_end_matches(')').split(',') {
        let (key, value) = split(attribute, ':');
        attributes.push((key, value.unwrap_or_default().replace('"', "")));
    }
    attributes
}

fn split(text: &str, at: char) -> (String, Option<String>) {
    match text.split_once(at) {
        Some((before, after)) => (before.trim().into(), Some(after.trim().into())),
        None => (text.trim().into(), None),
    }
}
