//! Compiles the syscall policy, so that no run spends time on it, and the pod's stub.

use std::{env, fmt::Write, fs, path::PathBuf};

mod filter;
mod policy;
mod stub;

fn main() {
    println!("cargo::rerun-if-changed=build");
    let architecture = match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("x86_64") => policy::Architecture::X86_64,
        Ok("aarch64") => policy::Architecture::Aarch64,
        other => panic!("the worker runs on x86_64 and aarch64, not {other:?}"),
    };
    let mut source = String::from("&[\n");
    for filter::Instruction { code, jt, jf, k } in filter::compile(&policy::Policy::load(architecture)) {
        writeln!(source, "seccompiler::sock_filter {{ code: {code}, jt: {jt}, jf: {jf}, k: {k} }},").unwrap();
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    fs::write(out.join("filter.rs"), source + "]").unwrap();
    stub::compile(&out.join("stub"));
}
