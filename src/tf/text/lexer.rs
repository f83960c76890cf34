//! The tokens of protobuf's text format.

use anyhow::{Context, Result, bail, ensure};

pub struct Lexer<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Lexer { text, at: 0 }
    }

    pub fn line(&self) -> usize {
        1 + self.text[..self.at]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count()
    }

    /// The first byte of the next token.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            self.take_while(usize::MAX, |byte| byte.is_ascii_whitespace());
            match self.text.get(self.at) {
                Some(b'#') => self.take_while(usize::MAX, |byte| !b"\r\n".contains(&byte)),
                next => return next.copied(),
            };
        }
    }

    pub fn eat(&mut self, symbol: u8) -> bool {
        let found = self.peek() == Some(symbol);
        self.at += usize::from(found);
        found
    }

    /// An identifier or a number.
    pub fn word(&mut self) -> Result<&'a [u8]> {
        let first = self.peek().context("the text ends too early")?;
        let word = self.take_while(usize::MAX, |byte| {
            byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte)
        });
        ensure!(!word.is_empty(), "unexpected '{}'", first.escape_ascii());
        Ok(word)
    }

    /// A plain name, or the bracketed one of an extension or an expanded `Any`.
    pub fn field_name(&mut self) -> Result<&'a [u8]> {
        if !self.eat(b'[') {
            return self.word();
        }
        let name = self.take_while(usize::MAX, |byte| byte != b']');
        ensure!(self.eat(b']'), "expected ']'");
        Ok(name)
    }

    /// Adjacent quoted parts, joined.
    pub fn string(&mut self) -> Result<Vec<u8>> {
        ensure!(
            matches!(self.peek(), Some(b'"' | b'\'')),
            "expected a quoted string"
        );
        let mut bytes = Vec::new();
        while let Some(quote @ (b'"' | b'\'')) = self.peek() {
            self.at += 1;
            loop {
                let plain =
                    self.take_while(usize::MAX, |byte| ![quote, b'\\', b'\n'].contains(&byte));
                // Decoding has replaced any bytes that are not Unicode. That is harmless only in a comment.
                ensure!(
                    !String::from_utf8_lossy(plain).contains(char::REPLACEMENT_CHARACTER),
                    "a string is not Unicode text; save the file as UTF-8"
                );
                bytes.extend(plain);
                match self.take_while(1, |byte| byte != b'\n') {
                    b"\\" => self.escape(&mut bytes)?,
                    [] => bail!("a string is not closed"),
                    _ => break,
                }
            }
        }
        Ok(bytes)
    }

    /// Reads what follows a backslash.
    fn escape(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        if let Some(octal) = self.digits(8, 3) {
            bytes.push(octal as u8);
            return Ok(());
        }
        match self.take_while(1, |_| true) {
            b"x" | b"X" => bytes.push(self.digits(16, 2).context("\\x needs a hex digit")? as u8),
            b"u" => bytes.extend(self.character(4)?.bytes()),
            b"U" => bytes.extend(self.character(8)?.bytes()),
            b"a" => bytes.push(0x07),
            b"b" => bytes.push(0x08),
            b"f" => bytes.push(0x0c),
            b"n" => bytes.push(b'\n'),
            b"r" => bytes.push(b'\r'),
            b"t" => bytes.push(b'\t'),
            b"v" => bytes.push(0x0b),
            itself @ (b"\\" | b"'" | b"\"" | b"?") => bytes.extend(itself),
            _ => bail!("an unknown escape"),
        }
        Ok(())
    }

    fn character(&mut self, hex_digits: usize) -> Result<String> {
        let character = self.digits(16, hex_digits).and_then(char::from_u32);
        Ok(character.context("an invalid Unicode escape")?.into())
    }

    fn digits(&mut self, radix: u32, most: usize) -> Option<u32> {
        let digits = self.take_while(most, |byte| char::from(byte).is_digit(radix));
        digits
            .iter()
            .filter_map(|&byte| char::from(byte).to_digit(radix))
            .reduce(|value, digit| value * radix + digit)
    }

    fn take_while(&mut self, most: usize, wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = &self.text[self.at..];
        let len = rest
            .iter()
            .take(most)
            .take_while(|&&byte| wanted(byte))
            .count();
        self.at += len;
        &rest[..len]
    }
}
