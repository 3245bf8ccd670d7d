//! What pip is told of a requirement is one line that holds no option, and means what was read.
#![no_main]

use openchia::dependencies::Requirement;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(requirement) = text.parse::<Requirement>() else { return };
    let line = requirement.to_string();
    assert!(!line.contains(['\n', '\r', '@', '/', '\\', '#', '$']) && !line.split_whitespace().any(|word| word.starts_with('-')), "{line:?}");
    assert_eq!(line.parse(), Ok(Requirement { hashes: Vec::new(), ..requirement }));
});
