//! What openchia itself writes for a person.

mod escape;
mod progress;

use std::{
    io::{self, Write},
    time::Instant,
};

pub use escape::{ColoursOnly, escape, escape_json, escape_lines};
pub use progress::{Meter, Ticker, bar};

/// Text that is already escaped, on stderr. A closed stderr must not end a run.
pub fn aside(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn note(text: impl AsRef<str>) {
    aside(format_args!("openchia: {}", escape(text.as_ref())));
}

/// For what many sandboxes may say at once. Lines that differ only in their numbers are written once in a while.
pub fn note_rarely(text: String) {
    static SAID: std::sync::Mutex<Vec<(String, Instant)>> = std::sync::Mutex::new(Vec::new());
    let (gist, mut said) = (text.replace(|character: char| character.is_ascii_digit(), ""), crate::lock(&SAID));
    said.retain(|(_, when)| when.elapsed().as_secs() < 30);
    if said.iter().all(|(earlier, _)| *earlier != gist) {
        said.push((gist, Instant::now()));
        note(text);
    }
}
