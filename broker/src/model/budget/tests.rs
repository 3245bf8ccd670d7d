use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const RATES: (u64, u64) = (3_000_000_000, 15_000_000_000);

fn demand(input_tokens: u64, output_cap: u64) -> Demand {
    Demand {
        is_new_call: true,
        is_free: false,
        input_tokens,
        output_cap,
        least_output_cap: output_cap.min(16),
        choices: 1,
        rates: Some(RATES),
    }
}

#[derive(Clone, Debug)]
enum Step {
    Call {
        slot: usize,
        input: u64,
        cap: u64,
        choices: u64,
    },
    /// 0 is a failure that costs nothing, and 100 a cancellation that keeps the reservation.
    End {
        which: usize,
        percent_used: u64,
    },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (0..2_usize, 1..3000_u64, 1..20_000_u64, 1..4_u64).prop_map(|(slot, input, cap, choices)| Step::Call {
            slot,
            input,
            cap,
            choices
        }),
        (any::<usize>(), prop_oneof![Just(0), Just(100), 0..100_u64])
            .prop_map(|(which, percent_used)| Step::End { which, percent_used }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_interleaving_passes_a_budget(
        steps in prop::collection::vec(step(), 1..120),
        (max_calls, max_tokens) in (1..40_u64, 1000..100_000_u64),
        caps in prop::array::uniform3(10_000_000..1_000_000_000_u64),
    ) {
        let names: [Name; 2] = ["a".parse().unwrap(), "b".parse().unwrap()];
        let slot = Slot { max_calls, max_tokens, max_usd: Some(Usd(caps[0])), aliases: Vec::new() };
        let (books, mut day) = (Books::new(Some(Usd(caps[1]))), Account::default());
        // Kept apart from the books: calls, and the most that a provider can bill in tokens and money.
        let (mut exposure, mut flying) = ([[0; 3]; 2], Vec::new());
        for step in steps {
            match step {
                Step::Call { slot: index, input, cap, choices } => {
                    let demand = Demand { choices, ..demand(input, cap) };
                    match books.reserve("main", (&names[index], &slot), &demand, Some((&mut day, Usd(caps[2])))) {
                        Decision::Granted { output_cap, reserved } => {
                            prop_assert!((demand.least_output_cap..=cap).contains(&output_cap));
                            let worst = (input + output_cap * choices, input * 3000 + output_cap * choices * 15_000);
                            let [calls, tokens, money] = exposure[index];
                            exposure[index] = [calls + 1, tokens + worst.0, money + worst.1];
                            flying.push((index, reserved, worst));
                        }
                        Decision::Wait => prop_assert!(!flying.is_empty(), "it would wait for ever"),
                        Decision::Exhausted(_) => {}
                    }
                }
                Step::End { which, percent_used } if !flying.is_empty() => {
                    let (index, reserved, worst) = flying.swap_remove(which % flying.len());
                    let charged = Charge { tokens: worst.0 * percent_used / 100, usd: Some(Usd(worst.1 * percent_used / 100)) };
                    books.settle("main", &names[index], reserved, charged);
                    day.settle_usd(reserved, charged);
                    exposure[index][1] -= worst.0 - charged.tokens;
                    exposure[index][2] -= worst.1 - nanos(charged);
                }
                Step::End { .. } => {}
            }
            for [calls, tokens, money] in exposure {
                prop_assert!(calls <= max_calls && tokens <= max_tokens && money <= caps[0]);
            }
            prop_assert!(exposure[0][2] + exposure[1][2] <= caps[1].min(caps[2]));
        }
    }
}

#[test]
fn a_cap_is_lowered_a_crowded_call_waits_and_a_hopeless_one_is_refused() {
    let (name, slot) = ("a".parse().unwrap(), Slot { max_tokens: 1000, ..Slot::default() });
    let books = Books::new(None);
    let reserve = |demand| books.reserve("main", (&name, &slot), &demand, None);
    let Decision::Granted { output_cap: 900, reserved } = reserve(demand(100, 128_000)) else { panic!("not lowered") };
    assert_eq!(reserve(demand(100, 50)), Decision::Wait);
    books.settle("main", &name, reserved, Charge { tokens: 800, usd: None });
    assert_eq!(reserve(demand(190, 50)), Decision::Exhausted(Budget::Tokens(1000)));
    assert!(matches!(reserve(demand(100, 50)), Decision::Granted { output_cap: 50, .. }));
}
