//! The signing key, and the keys whose signatures are trusted here.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ed25519_dalek::{
    SigningKey, VerifyingKey,
    pkcs8::{
        DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, KeypairBytes, spki::der::pem::LineEnding,
    },
};
use openchia_broker::Credentials;
use openchia_protocol::evidence::seal::key_id;
use secrecy::{ExposeSecret, SecretString};

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, if_present, names_in, random_bytes, write_once, write_whole},
    yaml::read_text,
};

pub fn file(home: &Home) -> PathBuf {
    home.data.join("signing-key.pem")
}

/// The public half of every key that has signed for this home.
fn known_folder(home: &Home) -> PathBuf {
    home.data.join("public-keys")
}

/// The key that the config names, or else the home's own, made on first use.
pub async fn signing_key(home: &Home, config: &Config) -> Result<SigningKey> {
    let (pem, source) = match &config.host.signing_key {
        Some(name) => (
            Credentials::default().read(&config.broker, name).await.map_err(Error::input)?,
            format!("the credential `{name}`"),
        ),
        None => (own_pem(home)?, file(home).display().to_string()),
    };
    let key = SigningKey::from_pkcs8_pem(pem.expose_secret().trim_start_matches('\u{feff}').trim()).map_err(|_| {
        Error::input(format_args!("{source} is not an Ed25519 private key in PEM"))
            .next("restore it, or make one with `openssl genpkey -algorithm ed25519`")
    })?;
    remember(home, &key.verifying_key())?;
    Ok(key)
}

fn own_pem(home: &Home) -> Result<SecretString> {
    let file = file(home);
    if let Some(pem) = if_present(fs::read_to_string(&file)).on("read", &file)? {
        return Ok(pem.into());
    }
    write_once(&file, private_pem(&generate()).expose_secret().as_bytes(), 0o600)?;
    Ok(fs::read_to_string(&file).on("read", &file)?.into())
}

pub(super) fn generate() -> SigningKey {
    SigningKey::from_bytes(&random_bytes())
}

pub(super) fn install(home: &Home, key: &SigningKey) -> Result<()> {
    remember(home, &key.verifying_key())?;
    write_whole(&file(home), private_pem(key).expose_secret().as_bytes(), 0o600)
}

/// Without the public half, which OpenSSL 3.0 cannot read.
fn private_pem(key: &SigningKey) -> SecretString {
    let pair = KeypairBytes { secret_key: key.to_bytes(), public_key: None };
    pair.to_pkcs8_pem(LineEnding::LF).expect("a key has an encoding").as_str().into()
}

fn remember(home: &Home, key: &VerifyingKey) -> Result<()> {
    let file = known_folder(home).join(format!("{}.pem", key_id(key).short()));
    if !file.exists() {
        write_once(&file, public_pem(key).as_bytes(), 0o644)?;
    }
    Ok(())
}

pub fn public_pem(key: &VerifyingKey) -> String {
    key.to_public_key_pem(LineEnding::LF).expect("a key has an encoding")
}

/// Every public key in a PEM file.
pub fn read_public(path: &Path) -> Result<Vec<VerifyingKey>> {
    let text = read_text(path)?;
    let blocks = text
        .split_inclusive("-----END PUBLIC KEY-----")
        .filter_map(|block| block.find("-----BEGIN").map(|start| &block[start..]));
    let keys = blocks
        .map(VerifyingKey::from_public_key_pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|keys| !keys.is_empty());
    keys.ok_or_else(|| {
        Error::input(format_args!("{} is not an Ed25519 public key in PEM", path.display()))
            .next("get it from the signer with `openchia key`")
    })
}

/// This home's keys, old ones too.
pub fn own_public(home: &Home) -> Result<Vec<VerifyingKey>> {
    let folder = known_folder(home);
    read_all(names_in(&folder)?.iter().map(|name| folder.join(name)))
}

/// Only the keys that the verifier names or, if none, this home's and those in its config.
pub fn trusted(home: &Home, config: &Config, named: &[PathBuf]) -> Result<Vec<VerifyingKey>> {
    match named {
        [] => Ok([own_public(home)?, read_all(&config.host.trusted_keys)?].concat()),
        named => read_all(named),
    }
}

fn read_all(files: impl IntoIterator<Item: AsRef<Path>>) -> Result<Vec<VerifyingKey>> {
    Ok(files.into_iter().map(|file| read_public(file.as_ref())).collect::<Result<Vec<_>>>()?.concat())
}
