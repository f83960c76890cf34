//! Writes a flexbuffer. Options are tiny, so one width serves the whole buffer.

use super::{Flex, kind, pack_type};

pub fn encode(value: &Flex) -> Vec<u8> {
    let mut encoder = Encoder {
        out: Vec::new(),
        width: if needs_64_bits(value) { 8 } else { 4 },
    };
    let root = encoder.value(value);

    encoder.align();
    encoder.put(root);
    encoder.put_type(root);
    encoder.out.push(encoder.width as u8);
    encoder.out
}

fn needs_64_bits(value: &Flex) -> bool {
    let is_wide_int = |value: &i64| i32::try_from(*value).is_err();
    let is_wide_float = |value: &f64| f64::from(*value as f32) != *value;
    match value {
        Flex::Int(value) => is_wide_int(value),
        Flex::Float(value) => is_wide_float(value),
        Flex::Ints(values) => values.iter().any(is_wide_int),
        Flex::Floats(values) => values.iter().any(is_wide_float),
        Flex::Vector(items) => items.iter().any(needs_64_bits),
        Flex::Map(entries) => entries.values().any(needs_64_bits),
        Flex::Null | Flex::Bool(_) | Flex::String(_) => false,
    }
}

/// What a parent stores for a value.
#[derive(Clone, Copy)]
enum Slot {
    Integer {
        kind: u8,
        value: i64,
    },
    Float(f64),
    /// `target` is the position of data that was written earlier.
    Offset {
        kind: u8,
        target: usize,
    },
}

impl Slot {
    fn int(value: i64) -> Slot {
        Slot::Integer {
            kind: kind::INT,
            value,
        }
    }
}

struct Encoder {
    out: Vec<u8>,
    /// In bytes.
    width: usize,
}

impl Encoder {
    /// Writes what does not fit in the value's slot.
    fn value(&mut self, value: &Flex) -> Slot {
        match value {
            Flex::Null => Slot::Integer {
                kind: kind::NULL,
                value: 0,
            },
            Flex::Bool(flag) => Slot::Integer {
                kind: kind::BOOL,
                value: (*flag).into(),
            },
            Flex::Int(value) => Slot::int(*value),
            Flex::Float(value) => Slot::Float(*value),
            Flex::String(bytes) => {
                self.align();
                self.put(Slot::int(bytes.len() as i64));
                self.terminated(kind::STRING, bytes)
            }
            Flex::Ints(values) => {
                let slots = values.iter().copied().map(Slot::int).collect();
                self.vector(kind::INTS, &[], slots)
            }
            Flex::Floats(values) => {
                let slots = values.iter().copied().map(Slot::Float).collect();
                self.vector(kind::FLOATS, &[], slots)
            }
            Flex::Vector(items) => {
                let slots = items.iter().map(|item| self.value(item)).collect();
                self.vector(kind::VECTOR, &[], slots)
            }
            Flex::Map(entries) => {
                let keys = self.keys(entries.keys());
                let key_width = Slot::int(self.width as i64);
                let slots = entries.values().map(|item| self.value(item)).collect();
                self.vector(kind::MAP, &[keys, key_width], slots)
            }
        }
    }

    fn keys<'a>(&mut self, keys: impl Iterator<Item = &'a String>) -> Slot {
        let mut slots = Vec::new();
        for key in keys {
            slots.push(self.terminated(kind::KEY, key.as_bytes()));
        }
        self.vector(kind::KEYS, &[], slots)
    }

    fn terminated(&mut self, kind: u8, bytes: &[u8]) -> Slot {
        let target = self.out.len();
        self.out.extend(bytes);
        self.out.push(0);
        Slot::Offset { kind, target }
    }

    fn vector(&mut self, kind: u8, header: &[Slot], slots: Vec<Slot>) -> Slot {
        self.align();
        for &slot in header {
            self.put(slot);
        }
        self.put(Slot::int(slots.len() as i64));

        let target = self.out.len();
        for &slot in &slots {
            self.put(slot);
        }
        if matches!(kind, kind::VECTOR | kind::MAP) {
            for &slot in &slots {
                self.put_type(slot);
            }
        }
        Slot::Offset { kind, target }
    }

    fn put(&mut self, slot: Slot) {
        let bits = match slot {
            Slot::Integer { value, .. } => value as u64,
            Slot::Float(value) if self.width == 4 => (value as f32).to_bits().into(),
            Slot::Float(value) => value.to_bits(),
            Slot::Offset { target, .. } => (self.out.len() - target) as u64,
        };
        self.out.extend(&bits.to_le_bytes()[..self.width]);
    }

    fn put_type(&mut self, slot: Slot) {
        let kind = match slot {
            Slot::Integer { kind, .. } | Slot::Offset { kind, .. } => kind,
            Slot::Float(_) => kind::FLOAT,
        };
        self.out.push(pack_type(kind, self.width));
    }

    fn align(&mut self) {
        let len = self.out.len().next_multiple_of(self.width);
        self.out.resize(len, 0);
    }
}
