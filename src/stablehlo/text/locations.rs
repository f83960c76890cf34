//! `loc(...)`: where in the user's program an op comes from.

use super::scanner::Scanner;
use crate::stablehlo::program::Location;
use anyhow::Result;
use rustc_hash::FxHashMap;

pub type Aliases<'a> = FxHashMap<&'a str, Location>;

/// Most are defined after the ops that use them, so they are read first. The parser reports any that is malformed.
pub fn aliases(text: &str) -> Aliases<'_> {
    let mut aliases = Aliases::default();
    for (name, definition) in text
        .lines()
        .filter_map(|line| line.strip_prefix('#')?.split_once('='))
    {
        if let Ok(location) = optional(&mut Scanner::new(definition), &aliases) {
            aliases.insert(name.trim(), location);
        }
    }
    aliases
}

pub fn optional(s: &mut Scanner, aliases: &Aliases) -> Result<Location> {
    if !s.eat("loc(") {
        return Ok(Location::default());
    }
    let location = content(s, aliases)?;
    s.expect(")")?;
    Ok(location)
}

fn content(s: &mut Scanner, aliases: &Aliases) -> Result<Location> {
    s.descend()?;
    let location = if s.eat("#") {
        aliases.get(s.word()?).cloned().unwrap_or_default()
    } else if s.eat("callsite") {
        let mut callee = s.clone();
        callee.expect("(")?;
        s.skip_brackets()?;
        content(&mut callee, aliases)?
    } else if s.eat("fused") {
        if s.is_at("<") {
            s.skip_brackets()?;
        }
        let mut first = s.clone();
        first.expect("[")?;
        s.skip_brackets()?;
        content(&mut first, aliases).unwrap_or_default()
    } else if s.eat("unknown") {
        Location::default()
    } else {
        named(s, aliases)?
    };
    s.ascend();
    Ok(location)
}

/// `"file":line:column to :column`, `"name"(location)` or `"name"`
fn named(s: &mut Scanner, aliases: &Aliases) -> Result<Location> {
    let name = s.string()?;
    if s.eat(":") {
        let line = s.number()?;
        s.take_while(|c| c.is_ascii_digit() || ": to".contains(c));
        return Ok(Location::at(&name, line));
    }
    let mut place = None;
    if s.eat("(") {
        place = content(s, aliases)?.place;
        s.expect(")")?;
    }
    Ok(Location {
        name: Some(name.into()),
        place,
        line: None,
    })
}
