//! Any file is refused or read as a bundle, and one that does not verify can still be shown.
#![no_main]

use openchia::{review::{Reviewed, report}, store::bundle};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = std::env::temp_dir().join(format!("openchia-fuzz-{}.tar", std::process::id()));
    std::fs::write(&file, bytes).unwrap();
    if let Ok(evidence) = bundle::open(&file) {
        evidence.snapshots.keys().for_each(|digest| drop(evidence.snapshot(*digest)));
        if let Ok(run) = Reviewed::of(evidence, &[]) {
            assert!(run.verdict.is_err(), "no key is trusted");
            drop((run.as_json(), report::page(&run, &[], true)));
        }
    }
    std::fs::remove_file(file).unwrap();
});
