use std::collections::BTreeSet;

use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use super::*;

fn tally(columns: usize) -> Tally {
    let columns = (0..columns).map(|column| format!("c{column}").parse().unwrap()).collect();
    Tally::new(Method { columns, rarefaction: Rarefaction::USUAL, continuation: Continuation::USUAL, max_units: 1000 })
}

fn add(
    tally: &mut Tally,
    outcome: UnitOutcome,
    columns: impl IntoIterator<Item: IntoIterator<Item = u64>>,
) -> Judgement {
    let ids = columns.into_iter().map(|ids| ids.into_iter().map(|id| Id::of(&id.to_string())).collect::<BTreeSet<_>>());
    let ids = tally.method.columns.iter().cloned().zip(ids).collect();
    tally.add(outcome, &ids)
}

fn run<const W: usize>(ids: impl Fn(u64) -> [std::ops::Range<u64>; W]) -> (u64, Option<End>) {
    let mut tally = tally(W);
    while tally.end.is_none() {
        let ids = ids(tally.units);
        add(&mut tally, UnitOutcome::Observed, ids);
    }
    (tally.units, tally.end)
}

#[test]
#[allow(clippy::single_range_in_vec_init, reason = "a range is one column's ids")]
fn the_reference_cases_stop_where_the_formulas_say() {
    let stop = Some(End::YieldStop);
    assert_eq!(run(|_| [0..100]), (6, stop));
    assert_eq!(run(|_| [0..1]), (299, stop));
    assert_eq!(run(|_| [0..0]), (598, stop));
    assert_eq!(run(|unit| [unit * 100..unit * 100 + 100]), (1000, Some(End::BoundHit)));
    assert_eq!(run(|_| [0..10, 0..0]), (690, stop));
}

#[test]
fn the_reference_estimate() {
    let estimate =
        Rarefaction::USUAL.estimator(1).estimate(&[Counts { distinct: 40, once: 12, twice: 6 }], 10, 2).unwrap();
    let shown =
        [estimate.total[0].value, estimate.next_yield[0].high, estimate.credit.high].map(|value| format!("{value:.6}"));
    assert_eq!(shown, ["48.485714", "3.842192", "0.087637"]);
}

#[test]
fn failed_and_excluded_units_keep_their_ids_and_add_no_incidence() {
    let mut tally = tally(1);
    let first = add(&mut tally, UnitOutcome::Failed, [[1, 2]]);
    assert_eq!((first.distinct, first.estimate), (vec![2], None));
    // One observed unit: one id seen once, so one is thought to remain.
    assert_eq!(add(&mut tally, UnitOutcome::Observed, [[1]]).estimate.unwrap().total[0].value, 3.0);
    // So many known results would stop an observed unit.
    assert_eq!(add(&mut tally, UnitOutcome::Excluded, [Vec::from_iter(0..100_000)]).decision, Decision::GoOn);
    assert_eq!(add(&mut tally, UnitOutcome::Observed, [[1]]).end, Some(End::YieldStop));
}

fn units() -> impl Strategy<Value = Vec<(UnitOutcome, [Vec<u64>; 2])>> {
    vec((select(UnitOutcome::ALL), [vec(0..30_u64, 0..20), vec(0..500_u64, 0..5)]), 1..60)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 100, ..Config::default() })]

    #[test]
    fn bands_contain_their_estimates(units in units()) {
        let mut tally = tally(2);
        for (outcome, ids) in units {
            let judgement = add(&mut tally, outcome, ids);
            prop_assert!((0.0..=1.0).contains(&judgement.realized_credit));
            let Some(estimate) = judgement.estimate else { continue };
            for band in estimate.total.iter().chain(&estimate.next_yield).chain([&estimate.credit]) {
                prop_assert!(0.0 <= band.low && band.low <= band.value && band.value <= band.high && band.high.is_finite(), "{band:?}");
            }
            prop_assert!(estimate.total.iter().zip(judgement.distinct).all(|(total, found)| total.low >= found as f64));
        }
    }

    #[test]
    fn the_order_and_the_names_of_ids_change_nothing(units in units(), shift in 1..1000_u64) {
        let (mut plain, mut other) = (tally(2), tally(2));
        for (outcome, ids) in units {
            let moved = ids.clone().map(|ids| ids.iter().rev().chain(&ids).map(|id| id + shift).collect::<Vec<_>>());
            prop_assert_eq!(add(&mut plain, outcome, ids), add(&mut other, outcome, moved));
        }
    }
}
