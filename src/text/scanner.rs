//! The tokens of the text form. `#` starts a comment.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::str::FromStr;

pub struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Scanner { text, rest: text }
    }

    /// Where it has come to, for an error.
    pub fn position(&self) -> String {
        let read = &self.text[..self.text.len() - self.rest.len()];
        let line = read.split('\n').count();
        let column = read.rsplit('\n').next().map_or(0, str::len) + 1;
        format!("line {line}, column {column}")
    }

    /// The text from the next token on.
    pub fn upcoming(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self
                .rest
                .split_once('\n')
                .map_or("", |(_, rest)| rest)
                .trim_start();
        }
        self.rest
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let Some(rest) = self.upcoming().strip_prefix(token) else {
            return false;
        };
        self.rest = rest;
        true
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), "expected '{token}'");
        Ok(())
    }

    /// Reads up to `end`, and past it.
    pub fn until(&mut self, end: char) -> Result<&'a str> {
        let (content, rest) = self
            .rest
            .split_once(end)
            .with_context(|| format!("expected '{end}'"))?;
        self.rest = rest;
        Ok(content)
    }

    pub fn word(&mut self) -> Result<&'a str> {
        let text = self.upcoming();
        let ends_word = |c: char| !c.is_ascii_alphanumeric() && !"_.-+".contains(c);
        let (word, rest) = text.split_at(text.find(ends_word).unwrap_or(text.len()));
        ensure!(!word.is_empty(), "expected a name or a number");
        self.rest = rest;
        Ok(word)
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T> {
        let word = self.word()?;
        word.parse()
            .ok()
            .with_context(|| format!("'{word}' is not a valid number here"))
    }

    /// A backslash and two hex digits stand for a byte.
    pub fn string(&mut self) -> Result<Bytes> {
        self.expect("\"")?;
        let mut parts = self
            .until('"')
            .context("a string is not closed")?
            .split('\\');
        let mut bytes = Vec::from(parts.next().unwrap_or(""));
        for part in parts {
            let escaped = part
                .get(..2)
                .and_then(|digits| u8::from_str_radix(digits, 16).ok());
            bytes.push(escaped.context("an escape needs two hex digits")?);
            bytes.extend(part[2..].bytes());
        }
        Ok(bytes.into())
    }

    pub fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.string()?.into())?)
    }

    /// Items with commas between them.
    pub fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
