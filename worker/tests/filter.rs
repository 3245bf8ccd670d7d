//! The compiled filter, run by an interpreter, gives the policy's answer for every call.

#[path = "../build/filter.rs"]
mod filter;
#[path = "../build/policy.rs"]
mod policy;

use filter::*;
use policy::*;

fn interpret(program: &[Instruction], audit: u32, number: u32, arguments: [u32; 6]) -> u32 {
    let (mut next, mut register) = (0, 0);
    loop {
        let Instruction { code, jt, jf, k } = program[next];
        let branch = |taken| usize::from(if taken { jt } else { jf });
        next += 1 + match code {
            RETURN => return k,
            JUMP_EQUAL => branch(register == k),
            JUMP_AT_LEAST => branch(register >= k),
            JUMP_ANY_BIT => branch(register & k != 0),
            LOAD => {
                register = match k {
                    0 => number,
                    4 => audit,
                    _ => arguments[(k as usize - 16) / 8],
                };
                0
            }
            _ => panic!("unknown instruction {code}"),
        };
    }
}

fn expected(verdict: &Verdict, arguments: [u32; 6]) -> u32 {
    let applies = |refusal: &&Refusal| {
        let value = arguments[refusal.argument as usize];
        match refusal.test {
            Test::Is => refusal.values.contains(&value),
            Test::Not => !refusal.values.contains(&value),
            Test::Has => refusal.values.iter().any(|bits| bits & value != 0),
        }
    };
    match verdict {
        Verdict::Fail(errno) => ERRNO | errno,
        Verdict::Allow(refusals) => refusals.iter().find(applies).map_or(ALLOW, |refusal| ERRNO | refusal.errno),
    }
}

#[test]
fn filter_equals_policy_for_every_number() {
    let values = [0, 1, 2, 3, 6, 16, 40, 0x80, 0x5412, 0x1000_0000, u32::MAX];
    for architecture in [Architecture::X86_64, Architecture::Aarch64] {
        let policy = Policy::load(architecture);
        let program = compile(&policy);
        for number in (0..1024).chain(0x4000_0000..0x4000_0400).chain([u32::MAX]) {
            for (first, rest) in values.into_iter().flat_map(|first| values.map(|rest| (first, rest))) {
                let arguments = [first, rest, rest, 0, 0, 0];
                let found = interpret(&program, architecture.audit(), number, arguments);
                assert_eq!(
                    found,
                    expected(policy.verdict(number), arguments),
                    "{architecture:?} {number} {arguments:?}"
                );
            }
            let i386 = 0x4000_0003;
            assert_eq!(interpret(&program, i386, number, [0; 6]), ERRNO | ENOSYS);
        }
    }
}

#[test]
fn both_architectures_allow_the_basics_and_deny_mounts() {
    for (architecture, fstatat, mount) in [(Architecture::X86_64, 262, 165), (Architecture::Aarch64, 79, 40)] {
        let policy = Policy::load(architecture);
        assert_eq!(policy.verdict(fstatat), &Verdict::Allow(Vec::new()));
        assert_eq!(policy.verdict(mount), &Verdict::Fail(EPERM));
    }
}
