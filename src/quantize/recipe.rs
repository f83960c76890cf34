//! A recipe: the precision of each op, as JSON. Everything else about a plan is computed from it and the samples.

use super::Quantize;
use super::precisions::{OpMode, Precisions};
use super::sites::{OpSite, Place, sites};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, printable};
use crate::ir::Module;
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const FLOAT: &str = "float";

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RecipeFile {
    format: u32,
    /// The mode of the whole model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Word>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<usize>,
    #[serde(default)]
    pub rules: Vec<Rule>,
}

/// It applies to the ops that have all of its traits. The last rule that applies to an op counts.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The name of a TFLite op.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    op: Option<String>,
    /// A node's whole path, in which `*` stands for anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// Picks one of the ops that the other two match, counting from 0. One node may become several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nth: Option<usize>,
    pub precision: Word,
}

/// A mode, which the JSON has as its name.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct Word(pub OpMode);

impl TryFrom<String> for Word {
    type Error = String;

    fn try_from(word: String) -> Result<Word, String> {
        let modes = Quantize::ALL.iter().copied().map(Some).chain([None]);
        let mut words = modes.map(Word);
        let known = listed(words.clone().map(<&str>::from));
        let found = words.find(|&own| <&str>::from(own) == word);
        found.ok_or_else(|| format!("'{}' is none of {known}", printable(&word)))
    }
}

impl From<Word> for &'static str {
    fn from(word: Word) -> &'static str {
        word.0.map_or(FLOAT, Quantize::name)
    }
}

impl RecipeFile {
    pub fn parse(json: &str) -> Result<RecipeFile> {
        /// A later format may have fields that this one would take for mistakes.
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let invalid =
            |cause: serde_json::Error| error!(InvalidOptions, "{}", printable(&cause.to_string()));

        let Versioned { format } = serde_json::from_str(json).map_err(invalid)?;
        ensure!(
            format == FORMAT,
            error!(
                InvalidOptions,
                "it has format {format}, and this tf2lite reads format {FORMAT}\nuse a newer tf2lite"
            )
        );
        serde_json::from_str(json).map_err(invalid)
    }

    /// Its first rule covers every op, so that no search departs from it.
    pub(super) fn of(
        module: &Module,
        precisions: &Precisions,
        mode: OpMode,
        block_size: Option<usize>,
    ) -> RecipeFile {
        let mut rules = vec![Rule {
            op: None,
            name: None,
            nth: None,
            precision: Word(mode),
        }];
        let named = named_sites(module);
        let mut namesakes = FxHashMap::<_, Vec<Place>>::default();
        for own in &named {
            let all = namesakes.entry((&own.op, &own.path)).or_default();
            all.push(own.place);
        }

        for own in named.iter().filter(|own| precisions.of(own.place) != mode) {
            let all = &namesakes[&(&own.op, &own.path)];
            let nth = all.iter().position(|&place| place == own.place);
            rules.push(Rule {
                op: Some(own.op.clone()),
                name: Some(own.path.clone()),
                nth: nth.filter(|_| all.len() > 1),
                precision: Word(precisions.of(own.place)),
            });
        }
        RecipeFile {
            format: FORMAT,
            quantize: Some(Word(mode)),
            block_size,
            rules,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }
}

struct Named {
    place: Place,
    op: String,
    path: String,
}

fn named_sites(module: &Module) -> Vec<Named> {
    let named = |site: OpSite| Named {
        place: site.place(),
        op: site.op.name(),
        path: site.op.origin.path(),
    };
    sites(module).map(named).collect()
}

/// The mode of each op that a rule applies to, in the rules' order.
pub fn modes_by_rules(
    module: &Module,
    rules: &[Rule],
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<(Place, OpMode)> {
    if rules.is_empty() {
        return Vec::new();
    }
    let named = named_sites(module);
    let mut modes = Vec::new();
    for (position, rule) in rules.iter().enumerate() {
        let matching = named.iter().filter(|own| rule.matches(own));
        let count = rule.nth.map_or(usize::MAX, |_| 1);
        let picked = matching.skip(rule.nth.unwrap_or(0)).take(count);

        let before = modes.len();
        modes.extend(picked.map(|own| (own.place, rule.precision.0)));
        if modes.len() == before {
            let number = position + 1;
            let idle = diagnostic!(NoEffect, "--recipe: rule {number} matches no op");
            diagnostics.push(idle.remedy("a name is a node's whole path; * stands for anything"));
        }
    }
    modes
}

impl Rule {
    fn matches(&self, named: &Named) -> bool {
        let is_op = |op: &String| op.eq_ignore_ascii_case(&named.op);
        let is_name = |pattern: &String| matches_whole(pattern, &named.path);
        self.op.as_ref().is_none_or(is_op) && self.name.as_ref().is_none_or(is_name)
    }
}

fn matches_whole(pattern: &str, path: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == path;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = path
        .strip_prefix(start)
        .and_then(|own| own.strip_suffix(end));
    inner.is_some_and(|inner| has_in_order(inner, middle))
}

/// Whether `text` has the parts of `pattern` that lie between its stars, in their order.
pub fn has_in_order(text: &str, pattern: &str) -> bool {
    let mut parts = pattern.split('*');
    parts
        .try_fold(text, |rest, part| Some(rest.split_once(part)?.1))
        .is_some()
}
