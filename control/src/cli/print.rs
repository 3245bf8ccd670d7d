//! How reports reach stdout. Every value in a table is escaped here, so no caller can forget to.

use std::{
    fmt::Display,
    fs::File,
    io::{self, IsTerminal, Write},
    path::Path,
    time::Duration,
};

use jiff::Timestamp;
use openchia::{
    OnFile, Result,
    terminal::{escape, escape_json, escape_lines},
};
use serde::Serialize;

use super::Exit;

/// A reader that has gone away, as `head` does, is no failure.
pub fn unless_closed(result: io::Result<()>) -> Exit {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

pub fn text(text: impl AsRef<[u8]>) -> Exit {
    let mut stdout = io::stdout().lock();
    unless_closed(stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()))
}

pub fn line(line: impl Display) -> Exit {
    text(escape(&line.to_string()) + "\n")
}

pub fn json(value: &impl Serialize) -> Exit {
    let json = serde_json::to_string_pretty(value).map_err(io::Error::from)? + "\n";
    text(if io::stdout().is_terminal() { escape_json(&json) } else { json })
}

/// JSON or one line, as the user asked.
pub fn either(as_json: bool, value: &impl Serialize, for_people: impl Display) -> Exit {
    if as_json { json(value) } else { line(for_people) }
}

/// Rows in aligned columns.
#[derive(Default)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        self.0.push(cells.into_iter().map(|cell| escape(&cell.to_string())).collect());
    }

    pub fn field(&mut self, label: &str, value: impl Display) {
        self.row([label, &value.to_string()]);
    }

    /// The label stands beside the first line only.
    pub fn section(&mut self, label: &str, lines: impl IntoIterator<Item: Display>) {
        lines.into_iter().enumerate().for_each(|(index, line)| self.field(if index == 0 { label } else { "" }, line));
    }

    pub fn rows(&self) -> &[Vec<String>] {
        &self.0
    }

    pub fn render(&self) -> String {
        let width = |column: usize| {
            self.0.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.0.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
        let render = |row: &Vec<String>| {
            let padding = |column: usize| if column + 1 == row.len() { 0 } else { widths[column].min(200) };
            let cells: Vec<_> =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", padding(column))).collect();
            cells.join("  ").trim_end().to_owned() + "\n"
        };
        self.0.iter().map(render).collect()
    }
}

pub fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{} ms", duration.as_millis()),
        1..120 => format!("{:.1} s", duration.as_secs_f64()),
        seconds => format!("{} min {} s", seconds / 60, seconds % 60),
    }
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Words as a shell would need them, so that their edges show.
pub fn command(words: impl IntoIterator<Item: AsRef<str>>) -> String {
    let quote =
        |word: &str| match !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./:=,@+".contains(c)) {
            true => word.to_owned(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// The first few lines, and how many more there are.
pub fn some(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    const MAX_LINES: usize = 8;
    let more = lines.len().saturating_sub(MAX_LINES);
    lines.take(MAX_LINES).chain((more > 0).then(|| format!("and {more} more; --json has all")))
}

/// The margin keeps a run's or a package's text from passing for ours.
pub fn quoted(text: &str) -> String {
    escape_lines(text).lines().map(|line| format!("  | {line}\n")).collect()
}

pub fn has_a_person() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks on the terminal. `None` where there is no person to ask.
pub fn ask(question: &str) -> io::Result<Option<String>> {
    if !has_a_person() {
        return Ok(None);
    }
    // What was typed before the question was shown is no answer to it.
    let _ = nix::sys::termios::tcflush(io::stdin(), nix::sys::termios::FlushArg::TCIFLUSH);
    io::stderr().write_all(question.as_bytes())?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(Some(answer.trim().to_lowercase()))
}

/// The file appears whole or not at all, and is private, since it may hold what a run saw.
pub fn write_file<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    if path == Path::new("-") {
        return write(&mut io::stdout().lock());
    }
    // A device or a pipe must not be replaced by a file.
    if path.exists() && !path.is_file() {
        return write(&mut File::create(path).on("write", path)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(".")).on("write", path)?;
    let written = write(&mut file)?;
    file.persist(path).map_err(io::Error::from).on("write", path).map(|_| written)
}
