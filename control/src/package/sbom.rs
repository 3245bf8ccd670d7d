//! A package's receipt as a CycloneDX 1.6 bill of materials.

use openchia_protocol::{
    Digest,
    dependencies::{Component, Ecosystem},
    evidence::Runtime,
    receipt::Receipt,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

/// What a package URL writes as it is.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~').remove(b'/');
const ALGORITHMS: [(&str, &str, usize); 4] =
    [("sha1", "SHA-1", 40), ("sha256", "SHA-256", 64), ("sha384", "SHA-384", 96), ("sha512", "SHA-512", 128)];

fn hashes(digest: Digest) -> Value {
    json!([{"alg": "SHA-256", "content": digest.hex()}])
}

fn package_url(component: &Component) -> String {
    let kind = if component.ecosystem == Ecosystem::Python { "pypi" } else { "npm" };
    format!(
        "pkg:{kind}/{}@{}",
        utf8_percent_encode(&component.name, ESCAPED),
        utf8_percent_encode(&component.version, ESCAPED)
    )
}

fn library(component: &Component) -> Value {
    let hashes = component.hashes.iter().filter_map(|hash| {
        let (kind, content) = hash.split_once(':')?;
        let (_, name, _) = ALGORITHMS.iter().find(|(known, _, digits)| (*known, *digits) == (kind, content.len()))?;
        Some(json!({"alg": name, "content": content}))
    });
    let (url, hashes) = (package_url(component), hashes.collect::<Vec<_>>());
    json!({"type": "library", "bom-ref": url, "name": component.name, "version": component.version, "purl": url, "hashes": hashes})
}

pub fn cyclonedx(receipt: &Receipt) -> Value {
    let mut libraries: Vec<_> = receipt.components.iter().collect();
    libraries.dedup_by_key(|component| package_url(component));
    let image = receipt.runtime.iter().filter_map(|runtime| match runtime {
        Runtime::Image { reference, digest } => {
            Some(json!({"type": "container", "name": reference, "hashes": hashes(*digest)}))
        }
        Runtime::Host { .. } => None,
    });
    let files =
        receipt.files.iter().map(|(path, digest)| json!({"type": "file", "name": path, "hashes": hashes(*digest)}));
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "timestamp": receipt.built,
            "tools": {"components": [{"type": "application", "name": "openchia", "version": receipt.openchia}]},
            "component": {"type": "application", "bom-ref": receipt.package, "name": receipt.name, "hashes": hashes(receipt.package)},
        },
        "components": libraries.iter().copied().map(library).chain(image).chain(files).collect::<Vec<_>>(),
        "dependencies": [{"ref": receipt.package, "dependsOn": libraries.iter().copied().map(package_url).collect::<Vec<_>>()}],
    })
}
