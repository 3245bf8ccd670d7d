//! Keeps text from packages and runs from driving the operator's terminal.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Instant,
};

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};
use unicode_general_category::{GeneralCategory, get_general_category};

/// One line in which every control, invisible and direction-changing character shows as an escape.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_hidden(character) { escaped.extend(character.escape_default()) } else { escaped.push(character) }
    }
    escaped
}

fn is_hidden(character: char) -> bool {
    use GeneralCategory::*;
    matches!(get_general_category(character), Control | Format | LineSeparator | ParagraphSeparator)
}

/// The same JSON, with the hidden characters that JSON allows in strings written as escapes.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character > '~' && is_hidden(character) {
            escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Like [`escape`], for text whose line breaks are meant.
pub fn escape_lines(text: &str) -> String {
    text.lines().map(|line| escape(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}

/// Passes text and colours, and drops every other escape sequence.
pub struct ColoursOnly<W: Write> {
    terminal: W,
    parser: Parser<DefaultCharAccumulator>,
    kept: Kept,
}

#[derive(Default)]
struct Kept {
    text: String,
    has_coloured: bool,
}

impl<W: Write> ColoursOnly<W> {
    pub fn new(terminal: W) -> Self {
        Self { terminal, parser: Parser::default(), kept: Kept::default() }
    }
}

impl Perform for Kept {
    fn print(&mut self, character: char) {
        self.text.extend(Some(character).filter(|character| !character.is_control()));
    }

    fn execute(&mut self, byte: u8) {
        self.text.extend(b"\n\r\t".contains(&byte).then_some(char::from(byte)));
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], ignored: bool, action: u8) {
        if action == b'm' && intermediates.is_empty() && !ignored {
            let join = |group: &[u16]| group.iter().map(u16::to_string).collect::<Vec<_>>().join(":");
            let _ = write!(self.text, "\x1b[{}m", parameters.iter().map(join).collect::<Vec<_>>().join(";"));
            self.has_coloured = true;
        }
    }
}

impl<W: Write> Write for ColoursOnly<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.iter().for_each(|byte| self.parser.advance(&mut self.kept, *byte));
        self.terminal.write_all(std::mem::take(&mut self.kept.text).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.terminal.flush()
    }
}

/// A colour left on could hide the receipt.
impl<W: Write> Drop for ColoursOnly<W> {
    fn drop(&mut self) {
        if self.kept.has_coloured {
            let _ = self.terminal.write_all(b"\x1b[0m");
        }
    }
}

/// A bar on a terminal's stderr, for work that has already taken a noticeable time.
pub struct Meter {
    label: String,
    began: Instant,
    bar: Option<indicatif::ProgressBar>,
}

impl Meter {
    pub fn new(label: impl Into<String>) -> Self {
        Self { label: label.into(), began: Instant::now(), bar: None }
    }

    pub fn show(&mut self, done: u64, total: Option<u64>) {
        if self.bar.is_none() && self.began.elapsed().as_millis() < 500 {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let template = if total.is_some() { "{msg} [{bar:30}] {bytes} of {total_bytes}" } else { "{msg}: {bytes}" };
            let style = indicatif::ProgressStyle::with_template(template).expect("the template is well formed");
            let bar = indicatif::ProgressBar::no_length().with_style(style.progress_chars("=> "));
            bar.with_message(escape(&self.label)).with_finish(indicatif::ProgressFinish::AndClear)
        });
        total.inspect(|total| bar.set_length(*total));
        bar.set_position(done);
    }
}

/// Shows a tool's latest line beside a spinner, and remembers its last few for an error.
#[derive(Clone)]
pub struct Ticker {
    bar: indicatif::ProgressBar,
    tail: std::sync::Arc<std::sync::Mutex<Vec<u8>>>,
}

impl Ticker {
    const TAIL_BYTES: usize = 16 << 10;
    const TAIL_LINES: usize = 16;

    pub fn new(label: String) -> Self {
        let style = indicatif::ProgressStyle::with_template("{spinner} {prefix} ({elapsed}): {wide_msg}");
        let bar = indicatif::ProgressBar::new_spinner().with_style(style.expect("the template is well formed"));
        let bar = bar.with_prefix(label).with_finish(indicatif::ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(std::time::Duration::from_millis(200));
        }
        Self { bar, tail: Default::default() }
    }

    /// With a margin, so that they cannot pass for ours.
    pub fn last_lines(&self) -> String {
        let text = String::from_utf8_lossy(&crate::lock(&self.tail)).into_owned();
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let shown = |line: &&str| format!("  | {}", line.chars().take(300).collect::<String>());
        lines[lines.len().saturating_sub(Self::TAIL_LINES)..].iter().map(shown).collect::<Vec<_>>().join("\n")
    }
}

impl Write for Ticker {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bar.set_message(escape(String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default()));
        let mut tail = crate::lock(&self.tail);
        tail.extend(bytes);
        let excess = tail.len().saturating_sub(Self::TAIL_BYTES);
        tail.drain(..excess);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A line of ours on stderr. A closed stderr must not end a run.
pub fn note(text: impl AsRef<str>) {
    let _ = io::stderr().write_all(format!("openchia: {}\n", escape(text.as_ref())).as_bytes());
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
