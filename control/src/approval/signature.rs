//! SSH signatures, as git uses them: `ssh-keygen` makes them, so key files, agents and security keys all work.

use std::{
    fmt,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    str::FromStr,
};

use ed25519_dalek::{SigningKey, VerifyingKey};
use openchia_protocol::{evidence::Approval, keywords, serde_as_text, text::Invalid};
use ssh_key::{
    HashAlg, LineEnding, PrivateKey, PublicKey, SshSig,
    private::Ed25519Keypair,
    public::{Ed25519PublicKey, KeyData},
};

use crate::{Error, Result, store::key, yaml};

keywords!(
    /// The signature's namespace, so that one made for anything else is worth nothing here.
    Purpose, "a purpose" { Approval = "openchia-approval", Build = "openchia-build" }
);

/// A public key, whatever its comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SshKey(KeyData);

impl SshKey {
    pub fn of(key: &VerifyingKey) -> Self {
        Self(Ed25519PublicKey::from(key).into())
    }

    /// The key itself, or a file with it in SSH's form or as `openchia key` prints it.
    pub fn named(name: &str) -> Result<Self> {
        if let Ok(key) = name.parse() {
            return Ok(key);
        }
        match yaml::read_text(name.as_ref())?.trim_start_matches('\u{feff}').trim() {
            text if text.starts_with("-----BEGIN PUBLIC") => Ok(Self::of(&key::read_public(name.as_ref())?[0])),
            text => text
                .parse()
                .map_err(|_| Error::input(format_args!("{name} is not a public key")).next("name a .pub file")),
        }
    }

    /// The key that made this signature of this message, if it is true.
    pub fn behind(purpose: Purpose, message: &str, signature: &str) -> Option<Self> {
        let signature = SshSig::from_pem(signature).ok()?;
        PublicKey::from(signature.public_key().clone())
            .verify(purpose.as_str(), message.as_bytes(), &signature)
            .ok()?;
        Some(Self(signature.public_key().clone()))
    }

    pub fn fingerprint(&self) -> String {
        self.0.fingerprint(HashAlg::Sha256).to_string()
    }
}

impl FromStr for SshKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // Only the start is quoted, in case a private key was pasted.
        let invalid =
            |_| Invalid::new(text.get(..24).unwrap_or(text), "an SSH public key", "paste the line of a .pub file");
        PublicKey::from_openssh(text).map(|key| Self(key.into())).map_err(invalid)
    }
}

impl fmt::Display for SshKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&PublicKey::from(self.0.clone()).to_openssh().map_err(|_| fmt::Error)?)
    }
}

serde_as_text!(SshKey);

pub fn signer_of(approval: &Approval) -> Option<SshKey> {
    SshKey::behind(Purpose::Approval, &approval.statement(), approval.signature.as_ref()?)
}

pub enum Signer<'a> {
    Home(&'a SigningKey),
    /// A private key, or the public half of one that an agent holds.
    File(PathBuf),
}

impl Signer<'_> {
    pub fn sign(&self, purpose: Purpose, message: &str) -> Result<(String, SshKey)> {
        let signature = match self {
            Self::Home(key) => PrivateKey::from(Ed25519Keypair::from(*key))
                .sign(purpose.as_str(), HashAlg::Sha512, message.as_bytes())
                .and_then(|signature| signature.to_pem(LineEnding::LF))
                .map_err(Error::input)?,
            Self::File(file) => sign_with_ssh(file, purpose, message)?,
        };
        let unknown =
            || Error::input("openchia cannot check this kind of key").next("use an Ed25519, P-256 or RSA key");
        SshKey::behind(purpose, message, &signature).ok_or_else(unknown).map(|key| (signature, key))
    }
}

fn sign_with_ssh(file: &Path, purpose: Purpose, message: &str) -> Result<String> {
    let mut command = Command::new("ssh-keygen");
    command
        .args(["-q", "-Y", "sign", "-n", purpose.as_str(), "-f"])
        .arg(file)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut signing = command.spawn().map_err(|error| {
        Error::input(format_args!("cannot start ssh-keygen: {error}")).next("install OpenSSH 8.2 or later")
    })?;
    // If it has given up already, its status says so.
    let _ = signing.stdin.take().expect("it is piped").write_all(message.as_bytes());
    let signed = signing.wait_with_output()?;
    if !signed.status.success() {
        return Err(Error::input(format_args!("ssh-keygen could not sign with {}", file.display()))
            .next("name a private key, or the .pub file of one that `ssh-add -l` lists"));
    }
    Ok(String::from_utf8_lossy(&signed.stdout).into())
}
