//! The format of the files in `policies/`: a key and its words on a line, then `#` and the reason.

/// Each entry's key and words.
pub fn entries(policy: &str) -> impl Iterator<Item = (&str, std::str::SplitWhitespace<'_>)> {
    policy.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        Some((words.next()?, words))
    })
}

/// The words of every entry with this key.
pub fn words<'a>(policy: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    entries(policy).filter(move |(found, _)| *found == key).flat_map(|(_, words)| words)
}
