//! Points an approver to what deserves a look. It is advice: the sandbox is the boundary.

use std::{fs::File, io::Read};

use openchia_protocol::{
    Digest, policy,
    receipt::{Finding, Scan, Severity},
};
use regex::bytes::{Regex, RegexBuilder};

use super::Package;
use crate::{OnFile, Result, terminal::Meter};

const POLICY: &str = include_str!("../../../policies/scan.policy");
const MAX_FILE_BYTES: u64 = 16 << 20;
/// Of warnings. Every critical finding is kept, since each must be waived.
const MAX_WARNINGS: usize = 1000;

struct Rule {
    severity: Severity,
    name: &'static str,
    what: &'static str,
    pattern: Regex,
    except: Option<Regex>,
}

fn rules() -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for line in POLICY.lines() {
        let Some((key, mut words)) = policy::entries(line).next() else { continue };
        let what = line.split_once('#').map_or("", |(_, reason)| reason.trim());
        let (name, pattern) = words.next().zip(words.next()).expect("a rule has a name and a pattern");
        let pattern = RegexBuilder::new(pattern).unicode(false).build().expect("the policy's patterns are well formed");
        match key.parse() {
            Ok(severity) => rules.push(Rule { severity, name, what, pattern, except: None }),
            Err(_) => {
                rules.iter_mut().find(|rule| rule.name == name).expect("it follows its rule").except = Some(pattern)
            }
        }
    }
    rules
}

pub fn rules_digest() -> Digest {
    Digest::of(POLICY)
}

pub fn scan(package: &Package) -> Result<Scan> {
    let (rules, mut findings, mut content) = (rules(), Vec::new(), Vec::new());
    let mut meter = Meter::of_bytes("scanning", None);
    for (name, _) in package.tree.files() {
        let (path, file) = (package.folder.join(name), name.to_string_lossy());
        content.clear();
        File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)).on("read", &path)?;
        meter.add(content.len() as u64);
        let mut found = |severity, rule: &str, at: usize, what: &str| {
            let line = content[..at].iter().filter(|byte| **byte == b'\n').count() as u64 + 1;
            findings.push(Finding { severity, rule: rule.into(), file: file.to_string(), line, what: what.into() });
        };
        // Any pattern turns up in enough compressed or compiled bytes. A stray NUL must not excuse a script.
        let is_binary = content.contains(&0) && str::from_utf8(&content).is_err();
        if is_binary && content.starts_with(b"\x7fELF") {
            found(Severity::Warning, "unscanned", 0, "compiled code, which the scan cannot read");
        } else if !is_binary && content.len() as u64 > MAX_FILE_BYTES {
            found(Severity::Warning, "unscanned", 0, "text over 16MiB, of which the scan read only the start");
        }
        for rule in rules.iter().filter(|_| !is_binary) {
            let is_excepted = |text: &[u8]| rule.except.as_ref().is_some_and(|except| except.is_match(text));
            if let Some(hit) = rule.pattern.find_iter(&content).find(|hit| !is_excepted(hit.as_bytes())) {
                // A match may begin with the line break before what it is about.
                found(rule.severity, rule.name, hit.start() + usize::from(content[hit.start()] == b'\n'), rule.what);
            }
        }
    }
    findings.sort();
    findings.truncate(findings.partition_point(|finding| finding.severity == Severity::Critical) + MAX_WARNINGS);
    Ok(Scan { rules: rules_digest(), findings })
}
