//! What tokens cost, in whole billionths of a dollar.

use openchia_protocol::{evidence::Tokens, units::Usd};
use serde::{Deserialize, Serialize};

/// Dollars for a million tokens. What is left out takes the dearest usual value.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input_per_mtok: Usd,
    pub output_per_mtok: Usd,
    pub cached_input_per_mtok: Option<Usd>,
    pub cache_write_per_mtok: Option<Usd>,
    pub cache_write_1h_per_mtok: Option<Usd>,
    pub reasoning_per_mtok: Option<Usd>,
}

/// The cost of some counts at their rates for a million, rounded up.
pub(super) fn cost(items: &[(u64, u64)]) -> u64 {
    let total =
        items.iter().fold(0, |total: u128, (count, rate)| total.saturating_add(u128::from(*count) * u128::from(*rate)));
    total.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

impl Price {
    fn cached_input(&self) -> u64 {
        self.cached_input_per_mtok.unwrap_or(self.input_per_mtok).0
    }

    fn cache_write(&self) -> u64 {
        self.cache_write_per_mtok.map_or(self.input_per_mtok.0.saturating_mul(5) / 4, |rate| rate.0)
    }

    fn cache_write_1h(&self) -> u64 {
        self.cache_write_1h_per_mtok.map_or(self.input_per_mtok.0.saturating_mul(2), |rate| rate.0)
    }

    fn reasoning(&self) -> u64 {
        self.reasoning_per_mtok.unwrap_or(self.output_per_mtok).0
    }

    pub(super) fn of(&self, tokens: &Tokens) -> Usd {
        Usd(cost(&[
            (tokens.input, self.input_per_mtok.0),
            (tokens.cached_input, self.cached_input()),
            (tokens.cache_write, self.cache_write()),
            (tokens.cache_write_1h, self.cache_write_1h()),
            (tokens.output, self.output_per_mtok.0),
            (tokens.reasoning, self.reasoning()),
        ]))
    }

    /// The dearest rates at which a request's input and output can be billed.
    pub(super) fn worst_rates(&self, long_cache: bool) -> (u64, u64) {
        let long = if long_cache { self.cache_write_1h() } else { 0 };
        (
            self.input_per_mtok.0.max(self.cached_input()).max(self.cache_write()).max(long),
            self.output_per_mtok.0.max(self.reasoning()),
        )
    }
}
