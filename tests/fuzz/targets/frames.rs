//! Whatever a worker sends, the host's end of the pipe takes it or names a violation.
#![no_main]

use futures_util::FutureExt;
use openchia_protocol::wire::{Event, Link, Side};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut link = Link::new(Side::Host, std::io::Cursor::new(bytes.to_vec()), tokio::io::sink());
    let mut open = Vec::new();
    while let Some(Ok(event)) = link.next().now_or_never() {
        // Some streams are read, some are held and some are dropped.
        if let Event::Opened(_, to, from) = event {
            open.push((to, from));
            open.iter_mut().step_by(2).for_each(|(_, from)| drop(from.next().now_or_never()));
            if open.len() % 5 == 0 {
                open.swap_remove(1);
            }
        }
    }
});
