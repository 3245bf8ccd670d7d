use std::{fmt::Display, io, path::Path};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Who can put it right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A manifest, a config or an argument.
    Input,
    /// A person has to approve.
    Approval,
    /// This machine cannot give a launcher what it needs. `auto` goes on to the next.
    Machine,
    /// The sandbox was taken away, as when its pod is evicted. Another may do.
    Lost,
    /// A file could not be read or written.
    Storage,
    /// Evidence is not what its seal says.
    Evidence,
}

/// What happened, and what to do next.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    pub fault: Fault,
    pub cause: String,
    pub next_step: Option<String>,
}

impl Error {
    pub fn new(fault: Fault, cause: impl Display) -> Self {
        Self { fault, cause: cause.to_string(), next_step: None }
    }

    pub fn input(cause: impl Display) -> Self {
        Self::new(Fault::Input, cause)
    }

    pub fn machine(cause: impl Display) -> Self {
        Self::new(Fault::Machine, cause)
    }

    pub fn evidence(cause: impl Display) -> Self {
        Self::new(Fault::Evidence, cause)
    }

    pub fn next(self, step: impl Display) -> Self {
        Self { next_step: Some(step.to_string()), ..self }
    }

    /// The cause and the next step as one sentence, for a record.
    pub fn in_full(&self) -> String {
        self.next_step.as_ref().map_or_else(|| self.cause.clone(), |step| format!("{}: {step}", self.cause))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let next_step = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Some("free some disk space, and try again"),
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                Some("check its owner and permissions")
            }
            io::ErrorKind::NotFound => Some("check the path"),
            _ => None,
        };
        Self { fault: Fault::Storage, cause: error.to_string(), next_step: next_step.map(Into::into) }
    }
}

/// Names the file in an I/O error.
pub trait OnFile<T> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> OnFile<T> for io::Result<T> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Error {
            cause: format!("cannot {action} {}: {error}", path.as_ref().display()),
            ..error.into()
        })
    }
}
