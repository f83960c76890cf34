//! Reads a table's keys and values from a text file among the model's assets, such as a vocabulary.

use crate::legalize::node::Node;
use crate::tensor::{DType, Tensor};
use crate::tf::Program;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::str::FromStr;

/// The two values of `key_index` and `value_index` that name no column.
const LINE_NUMBER: i64 = -1;
const WHOLE_LINE: i64 = -2;

pub struct TextFile {
    path: String,
    lines: Vec<Bytes>,
    delimiter: Option<u8>,
    /// The number that the first line has as a key or a value.
    offset: i64,
}

impl TextFile {
    /// Reads the asset at `path` as the attributes of `n`, an InitializeTableFromTextFile, say.
    pub fn read(program: &Program, path: String, n: &Node) -> Result<TextFile> {
        let text = program.asset(&path)?;
        let mut lines: Vec<_> = text
            .split_inclusive(|&byte| byte == b'\n')
            .map(without_line_breaks)
            .collect();

        // A negative size asks for all lines.
        if let Ok(size) = usize::try_from(n.attr_or("vocab_size", -1)?) {
            ensure!(
                size <= lines.len(),
                "'{path}' has {} lines, not {size}",
                lines.len()
            );
            lines.truncate(size);
        }

        Ok(TextFile {
            path,
            lines,
            delimiter: n.text_or("delimiter", "\t")?.bytes().next(),
            offset: n.attr_or("offset", 0)?,
        })
    }

    /// A vector with an entry for each line. `index` is a column, [`LINE_NUMBER`] or [`WHOLE_LINE`].
    pub fn column(&self, index: i64, dtype: DType) -> Result<Tensor> {
        self.fields(index)
            .and_then(|fields| to_tensor(fields, dtype))
            .with_context(|| format!("asset '{}'", self.path))
    }

    fn fields(&self, index: i64) -> Result<Vec<Bytes>> {
        let mut fields = Vec::new();
        for (number, line) in (0i64..).zip(&self.lines) {
            let field = match index {
                LINE_NUMBER => number.saturating_add(self.offset).to_string().into(),
                WHOLE_LINE => line.clone(),
                _ => {
                    let field = line
                        .split(|&byte| Some(byte) == self.delimiter)
                        .nth(index as usize)
                        .with_context(|| format!("line {} has no column {index}", number + 1))?;
                    line.slice_ref(field)
                }
            };
            fields.push(field);
        }
        Ok(fields)
    }
}

fn without_line_breaks(line: &[u8]) -> Bytes {
    line.iter()
        .copied()
        .filter(|byte| !b"\r\n".contains(byte))
        .collect()
}

fn to_tensor(fields: Vec<Bytes>, dtype: DType) -> Result<Tensor> {
    if dtype == DType::String {
        return Ok(Tensor::from_strings(&[fields.len()], fields));
    }
    let numbers = if dtype.is_float() {
        Tensor::vector(parse_numbers::<f64>(&fields)?)
    } else {
        Tensor::vector(parse_numbers::<i64>(&fields)?)
    };
    Ok(numbers.cast(dtype))
}

fn parse_numbers<T: FromStr>(fields: &[Bytes]) -> Result<Vec<T>> {
    let mut numbers = Vec::new();
    for (line, field) in fields.iter().enumerate() {
        let text = str::from_utf8(field).ok();
        let number = text.and_then(|text| text.trim().parse().ok());
        numbers.push(number.with_context(|| format!("line {} has no number", line + 1))?);
    }
    Ok(numbers)
}
