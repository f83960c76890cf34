//! What the metadata says of one tensor: first what the source file said, to which the request then adds.

use serde_json::{Value, json};

/// A `TensorMetadata` table as JSON. A null stands for a field that is not set.
#[derive(Clone, Default)]
pub struct Description(pub Value);

impl Description {
    pub fn name(&self) -> Option<&str> {
        self.0["name"].as_str()
    }

    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.0[field] = value.into();
    }

    /// Sets a field unless the source file has.
    pub fn fill(&mut self, field: &str, value: impl Into<Value>) {
        if self.0[field].is_null() {
            self.set(field, value);
        }
    }

    /// Such as `ImageProperties`.
    pub fn content_kind(&self) -> Option<&str> {
        self.0["content"]["content_properties_type"].as_str()
    }

    /// Says what kind of content the tensor has. Its properties stay if the kind does.
    pub fn set_content_kind(&mut self, kind: &str) {
        if self.content_kind() != Some(kind) {
            self.0["content"]["content_properties_type"] = kind.into();
            self.0["content"]["content_properties"] = json!({});
        }
    }

    pub fn content(&mut self) -> &mut Value {
        &mut self.0["content"]
    }

    pub fn property(&mut self, name: &str) -> &mut Value {
        &mut self.0["content"]["content_properties"][name]
    }

    /// The options of the processing step of this kind, such as `NormalizationOptions`.
    pub fn step(&self, kind: &str) -> Option<&Value> {
        let steps = self.0["process_units"].as_array()?;
        let step = steps.iter().find(|step| step["options_type"] == kind)?;
        Some(&step["options"])
    }

    /// Adds a processing step, in place of any other of its kind.
    pub fn set_step(&mut self, kind: &str, options: Value) {
        let steps = self.list("process_units");
        match steps.iter_mut().find(|step| step["options_type"] == kind) {
            Some(step) => step["options"] = options,
            None => steps.push(json!({ "options_type": kind, "options": options })),
        }
    }

    /// The label files among the associated ones. Readers take the first for the labels proper.
    pub fn label_files(&mut self) -> impl Iterator<Item = &mut Value> {
        let files = self.0["associated_files"].as_array_mut();
        files
            .into_iter()
            .flatten()
            .filter(|file| is_label_file(file))
    }

    pub fn add_file(&mut self, file: Value) {
        self.list("associated_files").push(file);
    }

    fn list(&mut self, field: &str) -> &mut Vec<Value> {
        self.fill(field, json!([]));
        self.0[field]
            .as_array_mut()
            .expect("the schema makes it a list")
    }
}

pub fn is_label_file(file: &Value) -> bool {
    file["type"] == "TENSOR_AXIS_LABELS" || file["type"] == "TENSOR_VALUE_LABELS"
}
