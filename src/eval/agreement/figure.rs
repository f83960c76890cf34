//! How well an output agrees, and whether that is well enough.

use super::Noise;
use super::classes::Classes;
use crate::error::error;
use anyhow::{Result, ensure};

/// Below this ratio, an output that is no clear classifier has collapsed.
pub const COLLAPSE_DB: f64 = 16.0;
/// With a ratio this high around the rows' means, a large divergence shows only that the values are no logits.
const BEYOND_DOUBT_DB: f64 = 35.0;
/// Below this, no figure for classes excuses an output.
const HOPELESS_DB: f64 = 5.0;
/// A divergence is judged against that of guessing among the classes, up to this many of them.
const MOST_JUDGED_CLASSES: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    pub snr_db: f64,
    pub max_error: f64,
    /// For people: what the ratio is of, if not simply of all elements.
    pub detail: Option<String>,
    /// Whether the wanted values were all NaN, so that no number was compared.
    pub is_all_nan: bool,
    /// For an output that reads as classes.
    pub classes: Option<Classes>,
    /// For one that reads as embeddings.
    pub cosine: Option<f64>,
}

impl From<Noise> for Figure {
    fn from(noise: Noise) -> Figure {
        Figure {
            snr_db: noise.snr_db(),
            max_error: noise.max_error,
            detail: None,
            is_all_nan: false,
            classes: None,
            cosine: None,
        }
    }
}

/// What an output must reach.
#[derive(Clone, Copy)]
pub enum Standard {
    /// A floor that tf2lite sets: a clear classifier is judged by its divergence, and any other output by its ratio.
    Usual {
        /// As a share of the divergence of guessing.
        divergence: f64,
        embedding_db: f64,
        other_db: f64,
    },
    /// The floors that a user has stated.
    Stated {
        snr_db: Option<f64>,
        agreement: Option<f64>,
    },
}

impl Standard {
    /// Below this a model has collapsed. `least_db` is for the outputs that are judged by their ratio.
    pub fn usable(least_db: f64, has_four_bits: bool) -> Standard {
        Standard::usual(0.24, least_db, has_four_bits)
    }

    /// Below this a classifier has lost more than a few points of accuracy.
    pub fn healthy(least_db: f64, has_four_bits: bool) -> Standard {
        Standard::usual(0.07, least_db, has_four_bits)
    }

    fn usual(divergence: f64, least_db: f64, has_four_bits: bool) -> Standard {
        /// Embeddings from 4-bit weights are coarser, and still of use. This is a cosine of 0.95.
        const FOUR_BIT_EMBEDDING_DB: f64 = 10.0;
        Standard::Usual {
            divergence,
            embedding_db: if has_four_bits {
                FOUR_BIT_EMBEDDING_DB
            } else {
                least_db
            },
            other_db: least_db,
        }
    }
}

impl Figure {
    /// The share of agreeing top classes, or the cosine of embeddings.
    pub fn agreement(&self) -> Option<f64> {
        self.classes
            .map(|classes| classes.agreement)
            .or(self.cosine)
    }

    /// A floor on agreement that no output has a figure for would let everything pass.
    pub fn check_agreement_applies<'a>(
        mut figures: impl Iterator<Item = &'a Figure>,
        floor: Option<f64>,
    ) -> Result<()> {
        let is_idle = floor.is_none_or(|floor| floor <= 0.0);
        ensure!(
            is_idle || figures.any(|figure| figure.agreement().is_some()),
            error!(
                InvalidOptions,
                "--min-agreement: no output reads as classes or as an embedding\nstate the floor with --min-snr"
            )
        );
        Ok(())
    }

    /// Takes on each of the other's figures that is worse.
    pub fn lower_to_that_of(&mut self, other: &Figure) {
        if other.snr_db < self.snr_db && !other.is_all_nan {
            self.snr_db = other.snr_db;
            self.detail = other.detail.clone();
        }
        if let (Some(own), Some(other)) = (&mut self.classes, other.classes) {
            own.agreement = own.agreement.min(other.agreement);
            own.divergence = own.divergence.max(other.divergence);
            own.centered_db = own.centered_db.min(other.centered_db);
        }
        if let (Some(own), Some(other)) = (&mut self.cosine, other.cosine) {
            *own = own.min(other);
        }
    }

    /// For people: the ratio, and then the figures for the output's task.
    pub fn summary(&self) -> String {
        let mut text = ratio_text(self.snr_db);
        if let Some(detail) = &self.detail {
            text += &format!(" ({detail})");
        }
        for part in self.task_figures() {
            text += &format!(", {part}");
        }
        text
    }

    /// For people. Values that agree to the last digits of a float have only their accuracy to tell.
    pub fn task_figures(&self) -> Vec<String> {
        const AS_GOOD_AS_EQUAL_DB: f64 = 90.0;
        let mut parts = Vec::new();
        if self.snr_db < AS_GOOD_AS_EQUAL_DB {
            if let Some(classes) = self.classes {
                parts.push(format!("top-1 agreement {:.1}%", 100.0 * classes.agreement));
                parts.push(format!("KL divergence {:.4}", classes.divergence));
            }
            parts.extend(self.cosine.map(|cosine| format!("cosine {cosine:.4}")));
        }
        if let Some(shares) = self.classes.and_then(|classes| classes.accuracy) {
            let [before, after] = shares.map(|share| 100.0 * share);
            parts.push(format!("accuracy {before:.1}% -> {after:.1}%"));
        }
        parts
    }

    /// One number that grows smoothly with the harm, and roughly adds up over its causes.
    pub fn loss(&self) -> f64 {
        let clear = self
            .classes
            .filter(|classes| classes.centered_db < BEYOND_DOUBT_DB);
        power_ratio(-self.snr_db) + clear.map_or(0.0, |classes| classes.divergence)
    }

    /// How many times as much loss it has as `standard` allows. It passes at 1 or less.
    pub fn excess(&self, standard: Standard) -> f64 {
        let below = |least_db: f64| {
            if self.snr_db >= least_db {
                power_ratio(least_db - self.snr_db).min(1.0)
            } else {
                power_ratio(least_db - self.snr_db).max(1.0 + f64::EPSILON)
            }
        };
        match standard {
            Standard::Stated { snr_db, agreement } => {
                let by_agreement = match (agreement.filter(|&least| least > 0.0), self.agreement())
                {
                    (Some(least), Some(own)) if self.snr_db > f64::NEG_INFINITY => {
                        disagreement_excess(own, least)
                    }
                    // An output that the floor says nothing about still must not collapse.
                    (Some(_), _) if snr_db.is_none() => below(COLLAPSE_DB),
                    _ => 0.0,
                };
                by_agreement.max(snr_db.map_or(0.0, below))
            }
            Standard::Usual {
                divergence,
                embedding_db,
                other_db,
            } => match self.classes {
                Some(classes) if classes.is_clear && self.detail.is_none() => {
                    let guessing = libm::log(classes.count.min(MOST_JUDGED_CLASSES) as f64);
                    let by_divergence = classes.divergence / (divergence * guessing);
                    let by_divergence =
                        by_divergence.min(power_ratio(BEYOND_DOUBT_DB - classes.centered_db));
                    by_divergence.max(below(HOPELESS_DB))
                }
                None if self.cosine.is_some() && self.detail.is_none() => below(embedding_db),
                _ => below(other_db),
            },
        }
    }
}

fn disagreement_excess(agreement: f64, least: f64) -> f64 {
    if agreement >= least {
        return 0.0;
    }
    ((1.0 - agreement) / (1.0 - least)).max(1.0 + f64::EPSILON)
}

fn power_ratio(db: f64) -> f64 {
    libm::pow(10.0, db / 10.0)
}

/// Such as `41.2 dB` or `equal`.
pub fn ratio_text(snr_db: f64) -> String {
    match snr_db {
        f64::INFINITY => "equal".into(),
        f64::NEG_INFINITY => "unrelated".into(),
        ratio => format!("{ratio:.1} dB"),
    }
}
