//! `policies/pod-seccomp.json` is the syscall policy, plus the calls with which the worker confines itself.
//!
//! With `UPDATE=1` this writes the file.

#[path = "../../protocol/src/policy.rs"]
mod policy;

use nix::libc;
use serde_json::{Value, json};

const POLICY: &str = include_str!("../../policies/syscalls.policy");
const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../policies/pod-seccomp.json");

fn allow(comment: &str, names: &[&str], arguments: &[Value]) -> Value {
    json!({"comment": comment, "names": names, "action": "SCMP_ACT_ALLOW", "args": arguments})
}

fn profile() -> Value {
    let without_refused = |call: &str| {
        let mut lines = policy::entries(POLICY).map(|(key, words)| (key, words.collect::<Vec<_>>()));
        let (_, words) = lines.find(|(key, words)| *key == "refuse" && words[0] == call).unwrap();
        let bits = u32::from_str_radix(words[4].trim_start_matches("0x"), 16).unwrap();
        [json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": bits, "valueTwo": 0})]
    };
    let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    let plain: Vec<_> = policy::words(POLICY, "allow").filter(|name| !["clone", "unshare"].contains(name)).collect();
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": libc::ENOSYS,
        "syscalls": [
            allow("what syscalls.policy allows; the worker's own filter narrows it", &plain, &[]),
            allow("threads and processes, with no new namespace", &["clone"], &without_refused("clone")),
            allow("likewise", &["unshare"], &without_refused("unshare")),
            allow(
                "how the worker leaves the pod's network: new user, network, IPC and UTS namespaces",
                &["unshare"],
                &[json!({"index": 0, "op": "SCMP_CMP_EQ", "value": namespaces})],
            ),
            allow("the worker, before it loads its own filter", &["sethostname", "sched_setaffinity"], &[]),
        ],
    })
}

#[test]
fn the_shipped_profile_follows_the_policy() {
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(FILE, format!("{:#}\n", profile())).unwrap();
    }
    let shipped: Value = serde_json::from_slice(&std::fs::read(FILE).unwrap()).unwrap();
    assert!(shipped == profile(), "run `UPDATE=1 cargo test -p openchia-worker`");
}
