//! From `ready` to the last word: runs the program, watches it, and ends everything with it.

use std::{io, os::fd::OwnedFd, pin::pin, time::Instant};

use bytes::BytesMut;
use nix::{
    libc,
    sys::{
        resource::{UsageWho, getrusage},
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
        time::TimeValLike,
    },
    unistd::Pid,
};
use openchia_protocol::wire::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    sync::watch,
    time::{interval, sleep_until},
};

use crate::{outputs, prepare::Prepared, sampler::Sampler, sys};

/// Returns `Finished`, or `Refused` if the program could not be executed.
pub async fn supervise(link: &mut Link, plan: &Plan, prepared: Prepared) -> Result<Control, Broken> {
    link.send(Control::Ready(prepared.confinement.clone()));
    let Event::Control(Control::Start) = link.next().await? else {
        return Err(Violation::OutOfTurn("start").into());
    };
    let (stop, stops) = watch::channel(false);
    let mut work = pin!(run(link.handle(), plan, prepared, stops));
    let (mut pulse, mut heard) = (interval(HEARTBEAT), Instant::now());
    loop {
        tokio::select! {
            biased;
            last_word = &mut work => return Ok(last_word?),
            event = link.next() => match event? {
                Event::Control(Control::Stop { force }) => drop(stop.send_replace(force)),
                _ => heard = Instant::now(),
            },
            _ = pulse.tick(), if plan.heartbeats => {
                if heard.elapsed() > SILENCE {
                    return Err(Broken::Closed);
                }
                link.send(Control::Heartbeat);
            }
        }
    }
}

async fn run(link: Handle, plan: &Plan, prepared: Prepared, stops: watch::Receiver<bool>) -> io::Result<Control> {
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    let children = SignalFd::with_flags(&children, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let children = pipe::Receiver::from_owned_fd_unchecked(children.into())?;
    let program = prepared.held.pid;
    let pipes = match prepared.held.release() {
        Ok(pipes) => pipes,
        Err(refusal) => return Ok(Control::Refused(refusal)),
    };

    let (stdout, stdin) = link.open(Opening::Stdio).await;
    let (stderr, _) = link.open(Opening::Stderr).await;
    tokio::spawn(feed(stdin, pipes.stdin.into()));
    let logs = [tokio::spawn(drain(pipes.stdout.into(), stdout)), tokio::spawn(drain(pipes.stderr.into(), stderr))];
    prepared.network.serve(link.clone())?;

    let mut sampler = Sampler::new(plan, prepared.cgroup);
    let (exit, exceeded) = watch_program(program, plan, children, &mut sampler, stops).await?;
    // The run ends with its main process, or a background child holding stdout would hang it.
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    while sys::reap(true).is_ok() {}
    for log in logs {
        log.await??;
    }
    outputs::send(&link, plan, &prepared.workspace).await?;

    let spent = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let usage = Usage {
        cpu_ms: (spent.user_time() + spent.system_time()).num_milliseconds() as u64,
        // A short peak can fall between samples, and the kernel knows the largest single process.
        peak_memory_bytes: sampler.usage.peak_memory_bytes.max(spent.max_rss() as u64 * 1024),
        ..sampler.usage
    };
    Ok(Control::Finished(Finish { exit, exceeded, usage }))
}

async fn watch_program(
    program: Pid,
    plan: &Plan,
    mut children: pipe::Receiver,
    sampler: &mut Sampler<'_>,
    mut stops: watch::Receiver<bool>,
) -> io::Result<(Exit, Option<Exceeded>)> {
    let killed = Exit::Signal(libc::SIGKILL as u8);
    let mut signal = [0; size_of::<libc::signalfd_siginfo>()];
    let deadline = Instant::now() + plan.time;
    let mut timer = pin!(sleep_until(sampler.next.min(deadline).into()));
    loop {
        tokio::select! {
            biased;
            () = &mut timer => {
                if let Some(ceiling) = sampler.sample(0).or((Instant::now() >= deadline).then_some(Exceeded::Time)) {
                    return Ok((killed, Some(ceiling)));
                }
                timer.as_mut().reset(sampler.next.min(deadline).into());
            }
            Ok(()) = stops.changed() => {
                if *stops.borrow() {
                    return Ok((killed, None));
                }
                let _ = kill(Pid::from_raw(-1), Signal::SIGTERM);
            }
            read = children.read(&mut signal) => {
                read?;
                while let Some((child, status)) = sys::reap(false)? {
                    if child == program {
                        // A program that died of a full disk or a failed fork has left the signs behind.
                        return Ok((exit_of(status), sampler.sample(1)));
                    }
                }
            }
        }
    }
}

fn exit_of(status: libc::c_int) -> Exit {
    if libc::WIFEXITED(status) {
        Exit::Code(libc::WEXITSTATUS(status) as u8)
    } else {
        Exit::Signal(libc::WTERMSIG(status) as u8)
    }
}

async fn feed(mut from: Incoming, to: OwnedFd) -> io::Result<()> {
    let mut to = pipe::Sender::from_owned_fd(to)?;
    while let Ok(Some(bytes)) = from.next().await {
        to.write_all(&bytes).await?;
    }
    Ok(())
}

async fn drain(from: OwnedFd, mut to: Outgoing) -> io::Result<()> {
    let mut from = pipe::Receiver::from_owned_fd(from)?;
    let mut buffer = BytesMut::with_capacity(64 << 10);
    while from.read_buf(&mut buffer).await? > 0 {
        // When the host stops listening it also stops the run, so the rest is only discarded.
        let _ = to.send(&buffer).await;
        buffer.clear();
    }
    to.finish();
    Ok(())
}
