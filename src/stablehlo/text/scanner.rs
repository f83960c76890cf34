//! The tokens of MLIR's text. `//` starts a comment.

use crate::error::printable;
use crate::stablehlo::program::MOST_NESTING;
use anyhow::{Context, Result, bail, ensure};
use std::str::FromStr;

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
    /// No token but white space holds a line break, so they are counted as that is skipped.
    line: usize,
    depth: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Scanner {
            text,
            rest: text,
            line: 1,
            depth: 0,
        }
    }

    /// Of the next token.
    pub fn line(&mut self) -> usize {
        self.upcoming();
        self.line
    }

    /// Where it has come to, for an error.
    pub fn position(&self) -> String {
        let read = &self.text[..self.text.len() - self.rest.len()];
        format!(
            "line {}, column {}",
            self.line,
            read.rsplit('\n').next().map_or(0, str::len) + 1
        )
    }

    pub fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        ensure!(
            self.depth <= MOST_NESTING,
            "it nests past the limit of {MOST_NESTING} levels"
        );
        Ok(())
    }

    pub fn ascend(&mut self) {
        self.depth -= 1;
    }

    /// The text from the next token on.
    pub fn upcoming(&mut self) -> &'a str {
        loop {
            let token = self.rest.trim_ascii_start();
            self.line += self.rest[..self.rest.len() - token.len()]
                .bytes()
                .filter(|&byte| byte == b'\n')
                .count();
            self.rest = token;
            if !token.starts_with("//") {
                return token;
            }
            self.rest = &token[token.find('\n').unwrap_or(token.len())..];
        }
    }

    pub fn is_at(&mut self, token: &str) -> bool {
        self.upcoming().starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.upcoming()
            .strip_prefix(token)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), "expected '{token}'");
        Ok(())
    }

    pub fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let text = self.upcoming();
        let (taken, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.rest = rest;
        taken
    }

    pub fn word(&mut self) -> Result<&'a str> {
        let word = self.take_while(|c| c.is_ascii_alphanumeric() || "_.$".contains(c));
        ensure!(!word.is_empty(), "expected a name");
        Ok(word)
    }

    /// A number, `true` or `false`, as it is written.
    pub fn literal(&mut self) -> Result<&'a str> {
        let literal = self.take_while(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
        ensure!(!literal.is_empty(), "expected a number");
        Ok(literal)
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T> {
        let literal = self.literal()?;
        literal
            .parse()
            .ok()
            .with_context(|| format!("'{}' is not a valid number here", printable(literal)))
    }

    /// What stands between the quotes, with its escapes.
    pub fn quoted(&mut self) -> Result<&'a str> {
        self.expect("\"")?;
        let mut end = 0;
        loop {
            end += self.rest[end..]
                .find('"')
                .context("a string is not closed")?;
            let backslashes = self.rest[..end]
                .bytes()
                .rev()
                .take_while(|&byte| byte == b'\\')
                .count();
            if backslashes.is_multiple_of(2) {
                break;
            }
            end += 1;
        }
        let content = &self.rest[..end];
        ensure!(!content.contains('\n'), "a string is not closed");
        self.rest = &self.rest[end + 1..];
        Ok(content)
    }

    pub fn string(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        let mut rest = self.quoted()?.as_bytes();
        while !rest.is_empty() {
            let (byte, len) = match *rest {
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', escaped @ (b'"' | b'\\'), ..] => (escaped, 2),
                [b'\\', high, low, ..] => (
                    hex::decode([high, low]).context("a string has an unknown escape")?[0],
                    3,
                ),
                _ => (rest[0], 1),
            };
            bytes.push(byte);
            rest = &rest[len..];
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// A word, or a string where a word would not do.
    pub fn name(&mut self) -> Result<String> {
        if self.is_at("\"") {
            self.string()
        } else {
            self.word().map(String::from)
        }
    }

    /// Reads past an opening bracket and all up to the one that closes it.
    pub fn skip_brackets(&mut self) -> Result<()> {
        let mut open = 0usize;
        loop {
            match self.upcoming().chars().next() {
                None => bail!("a bracket is not closed"),
                Some('"') => drop(self.quoted()?),
                Some(_) if self.eat("->") => {}
                Some(next) => {
                    self.rest = &self.rest[next.len_utf8()..];
                    open = (open + usize::from("<([{".contains(next)))
                        .saturating_sub(usize::from(">)]}".contains(next)));
                }
            }
            if open == 0 {
                return Ok(());
            }
        }
    }
}
