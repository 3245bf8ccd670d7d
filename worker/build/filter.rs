//! Turns the policy into a binary search over runs of numbers with the same verdict.
//!
//! seccompiler's own compiler tests numbers one by one and has a single errno. Loading that costs
//! about 2 ms a run.

use super::policy::{ENOSYS, Policy, Refusal, Test, Verdict};

pub const LOAD: u16 = 0x20;
pub const JUMP_EQUAL: u16 = 0x15;
pub const JUMP_AT_LEAST: u16 = 0x35;
pub const JUMP_ANY_BIT: u16 = 0x45;
pub const RETURN: u16 = 0x06;
pub const ALLOW: u32 = 0x7fff_0000;
pub const ERRNO: u32 = 0x0005_0000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

/// A program built from its end, so that every jump's target exists before the jump does.
#[derive(Default)]
struct Reversed(Vec<Instruction>);

/// An index into [`Reversed`].
type Label = usize;

impl Reversed {
    fn push(&mut self, code: u16, k: u32) -> Label {
        self.0.push(Instruction { code, jt: 0, jf: 0, k });
        self.0.len() - 1
    }

    fn jump(&mut self, code: u16, k: u32, yes: Label, no: Label) -> Label {
        let distance =
            |target| u8::try_from(self.0.len() - 1 - target).expect("the filter is too long for short jumps");
        self.0.push(Instruction { code, jt: distance(yes), jf: distance(no), k });
        self.0.len() - 1
    }

    fn ret(&mut self, k: u32) -> Label {
        self.0.iter().position(|known| known.code == RETURN && known.k == k).unwrap_or_else(|| self.push(RETURN, k))
    }

    fn verdict(&mut self, verdict: &Verdict) -> Label {
        match verdict {
            Verdict::Fail(errno) => self.ret(ERRNO | errno),
            Verdict::Allow(refusals) => {
                let allow = self.ret(ALLOW);
                refusals.iter().rev().fold(allow, |pass, refusal| self.refusal(refusal, pass))
            }
        }
    }

    fn refusal(&mut self, refusal: &Refusal, pass: Label) -> Label {
        let fail = self.ret(ERRNO | refusal.errno);
        let (code, found, mut rest) = match refusal.test {
            Test::Is => (JUMP_EQUAL, fail, pass),
            Test::Not => (JUMP_EQUAL, pass, fail),
            Test::Has => (JUMP_ANY_BIT, fail, pass),
        };
        for value in &refusal.values {
            rest = self.jump(code, *value, found, rest);
        }
        self.push(LOAD, 16 + 8 * refusal.argument)
    }

    fn search(&mut self, runs: &[(u32, &Verdict)]) -> Label {
        if let [(_, verdict)] = runs {
            return self.verdict(verdict);
        }
        let (low, high) = runs.split_at(runs.len() / 2);
        let (above, below) = (self.search(high), self.search(low));
        self.jump(JUMP_AT_LEAST, high[0].0, above, below)
    }
}

pub fn compile(policy: &Policy) -> Vec<Instruction> {
    // The last run is open-ended, so x32 calls, which have bit 30 set, are absent too.
    let mut runs: Vec<_> = (0..=policy.highest_number() + 1).map(|number| (number, policy.verdict(number))).collect();
    runs.dedup_by_key(|(_, verdict)| *verdict);

    let mut program = Reversed::default();
    program.search(&runs);
    let native = program.push(LOAD, 0);
    let foreign = program.ret(ERRNO | ENOSYS);
    program.jump(JUMP_EQUAL, policy.architecture.audit(), native, foreign);
    program.push(LOAD, 4);
    program.0.into_iter().rev().collect()
}
