//! The registry: pure functions of an Episode's counts, named and versioned so that a journal can be recomputed.
//!
//! To add one, add a variant and its arms here. A released version never changes what it computes.
//! Only arithmetic, square roots and libm are used, so every machine gets the same bits.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "function", rename_all = "snake_case", deny_unknown_fields)]
pub enum Rarefaction {
    /// Estimates from the ids that were seen in exactly one unit and in exactly two.
    PairedIncidence {
        #[serde(default = "first_version")]
        version: u32,
        #[serde(default = "usual_alpha")]
        uncertainty_alpha: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "function", rename_all = "snake_case", deny_unknown_fields)]
pub enum Continuation {
    /// Stops when even a hopeful estimate of the next unit's credit is no more than the threshold.
    PredictedCreditUpperBound {
        #[serde(default = "first_version")]
        version: u32,
        #[serde(default = "usual_threshold")]
        max_predicted_marginal_hypervolume: f64,
    },
    /// Leaves the end to the program and to `max_units`.
    UntilBound {
        #[serde(default = "first_version")]
        version: u32,
    },
}

const fn first_version() -> u32 {
    1
}

const fn usual_alpha() -> f64 {
    0.05
}

const fn usual_threshold() -> f64 {
    0.01
}

/// Of one column: its distinct ids, and those seen in exactly one and two observed units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub distinct: u64,
    pub once: u64,
    pub twice: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Band {
    pub low: f64,
    pub value: f64,
    pub high: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    /// For each column, how many results there are, found or not.
    pub total: Vec<Band>,
    /// For each column, how many new ones the next unit brings.
    pub next_yield: Vec<Band>,
    /// What the next unit adds to the share that is found, over all columns together.
    pub credit: Band,
}

fn check_function(name: &str, version: u32, parameter: Option<(&str, f64)>) -> Result<(), String> {
    match parameter {
        _ if version != first_version() => Err(format!("needs version {version} of `{name}`: upgrade openchia")),
        Some((key, value)) if !(1e-9..1.0).contains(&value) => {
            Err(format!("has `{key}: {value}`: give it a value above 0 and below 1"))
        }
        _ => Ok(()),
    }
}

/// A rarefaction that is ready for a number of columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimator {
    /// The share of the uncertainty that each band gets.
    a: f64,
    z: f64,
}

impl Rarefaction {
    pub const USUAL: Self = Self::PairedIncidence { version: first_version(), uncertainty_alpha: usual_alpha() };

    pub(super) fn check(self) -> Result<(), String> {
        let Self::PairedIncidence { version, uncertainty_alpha } = self;
        check_function("paired_incidence", version, Some(("uncertainty_alpha", uncertainty_alpha)))
    }

    pub(super) fn estimator(self, columns: usize) -> Estimator {
        let Self::PairedIncidence { uncertainty_alpha, .. } = self;
        let a = uncertainty_alpha / (2 * columns + 1) as f64;
        // The normal quantile with `a` in its two tails, by bisection.
        let (z, _) = (0..64).fold((0.0, 40.0), |(low, high), _| {
            let middle: f64 = (low + high) / 2.0;
            if libm::erfc(middle / std::f64::consts::SQRT_2) > a { (middle, high) } else { (low, middle) }
        });
        Estimator { a, z }
    }
}

fn square(x: f64) -> f64 {
    x * x
}

impl Estimator {
    /// The letters are those of `docs/episodes.md`. Nothing is estimated before a unit has been observed.
    pub fn estimate(self, columns: &[Counts], observed: u64, failed: u64) -> Option<Estimate> {
        if observed == 0 || columns.is_empty() {
            return None;
        }
        let (Self { a, z }, t, tried) = (self, observed as f64, (observed + failed) as f64);
        let p = t / tried;
        let (middle, reach) =
            (p + square(z) / (2.0 * tried), z * (p * (1.0 - p) / tried + square(z / (2.0 * tried))).sqrt());
        let [p_low, p_high] = [middle - reach, middle + reach].map(|end| end / (1.0 + square(z) / tried));
        let (p_low, p_high) = (p_low.clamp(0.0, p), p_high.clamp(p, 1.0));

        let column = |counts: &Counts| {
            let (c, q1, q2) = (counts.distinct as f64, counts.once as f64, counts.twice as f64);
            let (y, m, r) = (q1 / t, (q1 + 0.5) / t, ((q1 + 0.5) / a).sqrt() / t);
            let (y_low, y_high) = (y.min(m - r).max(0.0), y.max(m + r));
            let k = (t - 1.0) / t;
            let unseen = k * q1 * (q1 - 1.0).max(0.0) / (2.0 * (q2 + 1.0));
            let variance = square(k * (2.0 * q1 - 1.0) / (2.0 * (q2 + 1.0))) * q1 + square(unseen / (q2 + 1.0)) * q2;
            let (d, remaining) = ((variance / a).sqrt(), unseen.max(y));
            let total = Band {
                low: c + remaining.min(unseen - d).max(0.0),
                value: c + remaining,
                high: c + remaining.max(unseen + d).max(y_high),
            };
            (total, Band { low: y_low * p_low, value: y * p, high: y_high * p_high })
        };
        let (total, next_yield): (Vec<_>, Vec<_>) = columns.iter().map(column).unzip();
        let credit = credit(columns, &total, &next_yield);
        Some(Estimate { total, next_yield, credit })
    }
}

/// Marginal dominated hypervolume: how much the product of the columns' shares would grow.
fn credit(columns: &[Counts], total: &[Band], next_yield: &[Band]) -> Band {
    // Each closure gives a column's share after the unit, and before it.
    let gain = |shares: &dyn Fn(f64, Band, Band) -> (f64, f64)| {
        let each = columns.iter().zip(total).zip(next_yield).map(|((counts, n), y)| {
            let c = counts.distinct as f64;
            let [low, value, high] = [n.low, n.value, n.high].map(|n| n.max(c + 1.0));
            shares(c, Band { low, value, high }, *y)
        });
        let (after, before) =
            each.fold((1.0, 1.0), |(after, before), (a, b): (f64, f64)| (after * a.min(1.0), before * b));
        after - before
    };
    let value = gain(&|c, s, y| ((c + y.value) / s.value, c / s.value));
    let high = gain(&|c, s, y| {
        let s = (c + y.high).clamp(s.low, s.high);
        ((c + y.high) / s, c / s)
    });
    let low = gain(&|c, s, y| ((c + y.low) / s.high, c / s.low)).max(0.0);
    Band { low: low.min(value), value, high: high.max(value) }
}

/// The credit that a unit did earn, measured against what was expected before it.
pub(super) fn realized(before: &[Counts], expected: Option<&Estimate>, after: &[Counts]) -> f64 {
    let scale = |column: usize| {
        expected.map_or(0.0, |estimate| estimate.total[column].value).max(after[column].distinct as f64).max(1.0)
    };
    let volume = |counts: &[Counts]| {
        counts.iter().enumerate().map(|(column, it)| it.distinct as f64 / scale(column)).product::<f64>()
    };
    volume(after) - volume(before)
}

impl Continuation {
    pub const USUAL: Self = Self::PredictedCreditUpperBound {
        version: first_version(),
        max_predicted_marginal_hypervolume: usual_threshold(),
    };
    pub const UNTIL_BOUND: Self = Self::UntilBound { version: first_version() };

    pub(super) fn check(self, columns: usize) -> Result<(), String> {
        match self {
            Self::UntilBound { version } => check_function("until_bound", version, None),
            Self::PredictedCreditUpperBound { .. } if columns == 0 => {
                Err("has no `columns` to predict from: add one, or use `continuation: {function: until_bound}`".into())
            }
            Self::PredictedCreditUpperBound { version, max_predicted_marginal_hypervolume: threshold } => {
                check_function(
                    "predicted_credit_upper_bound",
                    version,
                    Some(("max_predicted_marginal_hypervolume", threshold)),
                )
            }
        }
    }

    pub fn threshold(self) -> Option<f64> {
        match self {
            Self::PredictedCreditUpperBound { max_predicted_marginal_hypervolume, .. } => {
                Some(max_predicted_marginal_hypervolume)
            }
            Self::UntilBound { .. } => None,
        }
    }

    pub(super) fn stops(self, columns: &[Counts], estimate: &Estimate) -> bool {
        // While most ids have been seen once, the total is so large that any unit looks worthless
        // beside it, and the richest sources would stop first.
        let is_saturating = columns.iter().all(|counts| 2 * counts.once <= counts.distinct);
        is_saturating && self.threshold().is_some_and(|threshold| estimate.credit.high <= threshold)
    }
}
