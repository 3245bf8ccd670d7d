//! Every reader of a journal bears any records, in any order. The chain is left out, since no mutation would pass it.
#![no_main]

use openchia_protocol::evidence::{Audit, Exchanges, Record, Summary};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut audit, mut summary, mut exchanges) = (Some(Audit::default()), Summary::default(), Exchanges::default());
    for record in bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Record>(line).ok()) {
        audit.take_if(|audit| audit.check(&record).is_err());
        exchanges.add(&record);
        summary.add(record);
    }
    exchanges.0.values().for_each(|exchange| _ = exchange.charge());
    drop((summary.carried().total(), openchia::review::overview(&summary)));
});
