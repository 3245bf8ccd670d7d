//! Keeps text from packages and runs from driving the operator's terminal.

use std::{
    fmt::Write as _,
    io::{self, Write},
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
