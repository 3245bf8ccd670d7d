//! Compiles the pod's stub, which cargo cannot build beside programs that unwind.

use std::{env, path::Path, process::Command};

pub fn compile(out: &Path) {
    println!("cargo::rerun-if-changed=stub");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap());
    rustc.args(["stub/main.rs", "--edition=2024", "--target", &env::var("TARGET").unwrap(), "-o"]).arg(out);
    rustc.args(["-Cpanic=abort", "-Copt-level=2", "-Clto", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.args(["-Ctarget-feature=+crt-static", "-Clink-arg=-nostdlib"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().is_ok_and(|status| status.success()), "the stub did not build");
}
