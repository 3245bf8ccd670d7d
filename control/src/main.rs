//! The `openchia` command. It parses, calls the library and prints.
#![forbid(unsafe_code)]

mod cli;

fn main() {
    // Exits at once: a thread may still be blocked on stdin, or on a stdout that nobody reads.
    std::process::exit(cli::main().into());
}
