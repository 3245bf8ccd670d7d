//! The first program of a pod, small enough for a ConfigMap. It waits for the worker, and becomes it.
//!
//! `stub MODE` waits. `stub load MODE` first reads the worker from stdin: its size in eight bytes, then itself.
//! It uses no C library, which would take most of the room and differ between distributions.
#![no_std]
#![no_main]

use core::{
    arch::{asm, naked_asm},
    ffi::CStr,
};

const WORKER: &CStr = c"/.openchia/worker/openchia-worker";
const PARTIAL: &CStr = c"/.openchia/worker/partial";
/// A pod whose host never comes ends by itself after ten minutes.
const PAUSE_NANOSECONDS: usize = 10_000_000;
const PAUSES: usize = 60_000;

const CURRENT_FOLDER: usize = -100_isize as usize;
const CREATE_NEW_FOR_WRITING: usize = 0o301;

/// The calls' numbers on x86-64 and on AArch64.
const fn number(x86_64: usize, aarch64: usize) -> usize {
    if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 }
}

const READ: usize = number(0, 63);
const WRITE: usize = number(1, 64);
const CLOSE: usize = number(3, 57);
const NANOSLEEP: usize = number(35, 101);
const EXECVE: usize = number(59, 221);
const EXIT_GROUP: usize = number(231, 94);
const OPENAT: usize = number(257, 56);
const RENAMEAT: usize = number(264, 38);

/// # Safety
/// Each pointer among the arguments must be valid for what the call does with it.
unsafe fn call(number: usize, [a, b, c, d]: [usize; 4]) -> Option<usize> {
    let result: isize;
    // SAFETY: these are the kernel's conventions, and the caller answers for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inout("x0") a => result, in("x1") b, in("x2") c, in("x3") d);
    }
    result.try_into().ok()
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rdi, rsp", "call {}", sym start);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x0, sp", "b {}", sym start);
}

/// The kernel leaves the count of arguments on the stack, then they, a null, and the environment.
extern "C" fn start(stack: &usize) -> ! {
    let (count, word) = (*stack, size_of::<usize>());
    let after = |words: usize| core::ptr::from_ref(stack) as usize + words * word;
    if count == 3 && load().is_none() {
        fail("cannot store the worker on the node\n");
    }
    for _ in 0..PAUSES {
        // SAFETY: both lists end in a null, and the path and the pause outlive the calls.
        unsafe {
            call(EXECVE, [WORKER.as_ptr() as usize, after(count - 1), after(count + 2), 0]);
            call(NANOSLEEP, [[0, PAUSE_NANOSECONDS].as_ptr() as usize, 0, 0, 0]);
        }
    }
    fail("no worker came\n")
}

/// Never reads past the worker, since what follows is for it.
fn load() -> Option<()> {
    let mut buffer = core::mem::MaybeUninit::<[u8; 1 << 16]>::uninit();
    let (at, room) = (buffer.as_mut_ptr() as usize, size_of_val(&buffer));
    let (partial, mut left) = (PARTIAL.as_ptr() as usize, 0_usize);
    // SAFETY: no call is given more room than its buffer has, and only what was read is written.
    unsafe {
        for byte in 0..size_of_val(&left) {
            call(READ, [0, (&raw mut left) as usize + byte, 1, 0]).filter(|read| *read == 1)?;
        }
        let file = call(OPENAT, [CURRENT_FOLDER, partial, CREATE_NEW_FOR_WRITING, 0o555])?;
        while left > 0 {
            let read = call(READ, [0, at, left.min(room), 0]).filter(|read| *read > 0)?;
            left -= call(WRITE, [file, at, read, 0]).filter(|written| *written == read)?;
        }
        call(CLOSE, [file, 0, 0, 0])?;
        call(RENAMEAT, [CURRENT_FOLDER, partial, CURRENT_FOLDER, WORKER.as_ptr() as usize]).map(drop)
    }
}

fn fail(message: &str) -> ! {
    loop {
        // SAFETY: the message has that length.
        unsafe {
            call(WRITE, [2, message.as_ptr() as usize, message.len(), 0]);
            call(EXIT_GROUP, [1, 0, 0, 0]);
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    fail("the stub failed\n")
}
