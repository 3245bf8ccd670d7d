//! Shows that long work is going on.

use std::{
    io::{self, Write},
    time::Instant,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::escape;

/// A bar on a terminal's stderr, for work that has already taken a noticeable time.
pub struct Meter {
    label: String,
    template: &'static str,
    began: Instant,
    done: u64,
    total: Option<u64>,
    bar: Option<ProgressBar>,
}

impl Meter {
    pub fn of_bytes(label: impl Into<String>, total: Option<u64>) -> Self {
        let template = if total.is_some() { "{msg} [{bar:30}] {bytes} of {total_bytes}" } else { "{msg}: {bytes}" };
        Self { label: label.into(), template, began: Instant::now(), done: 0, total, bar: None }
    }

    /// Counts the items as they are taken.
    pub fn over<I: IntoIterator<IntoIter: ExactSizeIterator>>(label: &str, items: I) -> impl Iterator<Item = I::Item> {
        let items = items.into_iter();
        let mut meter =
            Self { template: "{msg} [{bar:30}] {pos} of {len}", ..Self::of_bytes(label, Some(items.len() as u64)) };
        items.inspect(move |_| meter.add(1))
    }

    pub fn add(&mut self, more: u64) {
        self.show(self.done + more, self.total);
    }

    pub fn show(&mut self, done: u64, total: Option<u64>) {
        (self.done, self.total) = (done, total);
        if self.bar.is_none() && self.began.elapsed().as_millis() < 500 {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| bar(self.template).with_message(escape(&self.label)));
        total.inspect(|total| bar.set_length(*total));
        bar.set_position(done);
    }
}

/// One that leaves nothing on the screen.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is well formed").progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Shows a tool's latest line beside a spinner, and remembers its last few for an error.
#[derive(Clone)]
pub struct Ticker {
    bar: ProgressBar,
    tail: std::sync::Arc<std::sync::Mutex<Vec<u8>>>,
}

impl Ticker {
    const TAIL_BYTES: usize = 16 << 10;
    const TAIL_LINES: usize = 16;

    pub fn new(label: String) -> Self {
        let bar = bar("{spinner} {prefix} ({elapsed}): {wide_msg}").with_prefix(label);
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
