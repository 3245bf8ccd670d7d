//! A request that fits a rule is sent to that rule's host, below its prefix, however a server decodes it.
#![no_main]

use std::sync::LazyLock;

use openchia_protocol::{endpoint::Target, rule::Rule};

static RULE: LazyLock<Rule> = LazyLock::new(|| {
    serde_json::from_str(r#"{"name": "r", "host": "api.example", "path_prefix": "/v1/a", "methods": "GET"}"#).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (authority, target) = text.split_once('\n').unwrap_or(("api.example", text));
    let Ok(target) = Target::parse(authority, target) else { return };
    if RULE.fit("GET", target.endpoint(), target.path()).is_ok() {
        let url = target.url();
        assert_eq!((url.scheme(), url.host_str(), url.port(), url.username()), ("https", Some("api.example"), None, ""));
        let decoded = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
        let parts: Vec<_> = decoded.split(['/', '\\']).collect();
        assert!(parts.starts_with(&["", "v1", "a"]) && !parts.contains(&".."), "{url}");
    }
});
