//! How the worker gets its pipe and its files in a Kubernetes pod.
//!
//! Only `exec` gives a stream that the node does not log, and what it starts is not PID 1. So it starts the
//! courier, in a second container. That unpacks the snapshots into volumes which the sandbox's container has
//! read-only, and hands its stream to the worker.

use std::{
    ffi::OsStr,
    fs,
    io::{self, BufRead, IoSlice, IoSliceMut, Read, Write},
    os::{
        fd::{AsRawFd, RawFd},
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::{
    socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg, setsockopt, sockopt},
    time::TimeVal,
};

use crate::sys;

/// The host takes it from the worker's file, so every worker brings the stub for its own architecture.
#[allow(unsafe_code)]
#[unsafe(link_section = ".openchia.stub")]
static STUB: [u8; include_bytes!(concat!(env!("OUT_DIR"), "/stub")).len()] =
    *include_bytes!(concat!(env!("OUT_DIR"), "/stub"));

/// Abstract sockets, which the two containers share with their network.
const FOR_COURIER: &str = "openchia-courier";
const FOR_COMPANION: &str = "openchia-companion";
const PATIENCE: Duration = Duration::from_secs(60);
const STANDARD: [RawFd; 3] = [0, 1, 2];

/// Both sockets close when the worker ends, and that ends the rest of the pod.
pub struct Door {
    courier: UnixStream,
    _companion: UnixListener,
}

impl Door {
    pub fn open() -> io::Result<Self> {
        // Keeps the linker from dropping it.
        std::hint::black_box(&STUB);
        let listen = |name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
        let (_companion, listener) = (listen(FOR_COMPANION)?, listen(FOR_COURIER)?);
        setsockopt(&listener, sockopt::ReceiveTimeout, &TimeVal::new(PATIENCE.as_secs() as _, 0))?;
        let (courier, _) = listener.accept()?;
        courier.set_read_timeout(None).map(|()| Self { courier, _companion })
    }

    /// Waits until the files are in place, and makes the courier's stream this process's own.
    pub fn take_stream(&self) -> io::Result<()> {
        let (mut byte, mut room) = ([0], nix::cmsg_space!([RawFd; STANDARD.len()]));
        let mut content = [IoSliceMut::new(&mut byte)];
        let message =
            recvmsg::<()>(self.courier.as_raw_fd(), &mut content, Some(&mut room), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let Some(ControlMessageOwned::ScmRights(received)) = message.cmsgs()?.next() else {
            return Err(io::Error::other("the host left before the run began"));
        };
        received.into_iter().zip(STANDARD).try_for_each(|(from, to)| Ok(sys::replace_standard(from, to)?))
    }
}

fn reach_worker(name: &str) -> io::Result<UnixStream> {
    let (address, began) = (SocketAddr::from_abstract_name(name)?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_millis(2)),
            reached => return reached,
        }
    }
}

fn outlast(mut worker: UnixStream) {
    let _ = worker.read(&mut [0]);
}

/// PID 1 of the courier's container.
pub fn companion() -> io::Result<()> {
    reach_worker(FOR_COMPANION).map(outlast)
}

/// The runtime closes the stream when this process ends, so it stays for as long as the worker.
pub fn courier() -> io::Result<()> {
    let worker = reach_worker(FOR_COURIER)?;
    // The API does not show an image's variables.
    let (variables, mut host) = (fs::read("/proc/self/environ")?, io::stdout());
    host.write_all(&[&(variables.len() as u32).to_be_bytes(), &variables[..]].concat())?;
    host.flush()?;
    unpack(io::BufReader::with_capacity(256 << 10, io::stdin()))?;
    let stream = [ControlMessage::ScmRights(&STANDARD)];
    sendmsg::<()>(worker.as_raw_fd(), &[IoSlice::new(&[0])], &stream, MsgFlags::empty(), None)?;
    outlast(worker);
    Ok(())
}

/// Each folder's name, a NUL and a tar, until an empty name. The host then waits for `hello`, so no frame is read.
fn unpack(mut from: impl BufRead) -> io::Result<()> {
    loop {
        let mut name = Vec::new();
        from.read_until(0, &mut name)?;
        match &name[..] {
            [0] => return Ok(()),
            [folder @ .., 0] => tar::Archive::new(&mut from).unpack(OsStr::from_bytes(folder))?,
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        // The reader stops at the first of the two empty blocks that end a tar.
        from.read_exact(&mut [0; 512])?;
    }
}
