//! Encrypts the secrets of a team's channel with AES-256-GCM.

use std::collections::BTreeMap;

use openssl::{
    base64,
    error::ErrorStack,
    rand::rand_bytes,
    sha::sha256,
    symm::{Cipher, decrypt_aead, encrypt_aead},
};
use secrecy::{ExposeSecret, SecretString};

/// Names the algorithm and the layout: the Base64 of the nonce, the tag and the ciphertext.
const FORMAT_PREFIX: &str = "v1:";
const NONCE_BYTES: usize = 12;
const TAG_BYTES: usize = 16;
const MIN_KEY_CHARACTERS: usize = 32;

/// The secret keys of a `[channels.NAME]` section, with their values.
pub type Secrets = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct SecretKey(SecretString);

impl SecretKey {
    /// The error does not quote `text`.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().len() < MIN_KEY_CHARACTERS {
            return Err(format!(
                "the key must have at least {MIN_KEY_CHARACTERS} characters; create one with `openssl rand -base64 32`"
            ));
        }
        Ok(Self(text.trim().into()))
    }

    /// The text is random and not a password, so one hash suffices to give it the cipher's key length.
    fn derive_key(&self) -> [u8; 32] {
        sha256(self.0.expose_secret().as_bytes())
    }

    /// `channel_name` is authenticated, so that the result cannot be copied to another channel's row.
    pub fn encrypt_secrets(&self, channel_name: &str, secrets: &Secrets) -> Result<String, ErrorStack> {
        let mut nonce = [0; NONCE_BYTES];
        rand_bytes(&mut nonce)?;
        let mut tag = [0; TAG_BYTES];
        let plaintext = serde_json::json!(secrets).to_string();
        let ciphertext = encrypt_aead(
            Cipher::aes_256_gcm(),
            &self.derive_key(),
            Some(&nonce),
            channel_name.as_bytes(),
            plaintext.as_bytes(),
            &mut tag,
        )?;
        Ok(format!("{FORMAT_PREFIX}{}", base64::encode_block(&[&nonce[..], &tag[..], &ciphertext[..]].concat())))
    }

    /// Returns `None` if `encrypted` has been altered, or was encrypted with another key or for another channel.
    pub fn decrypt_secrets(&self, channel_name: &str, encrypted: &str) -> Option<Secrets> {
        let bytes = base64::decode_block(encrypted.strip_prefix(FORMAT_PREFIX)?).ok()?;
        let (nonce, remainder) = bytes.split_at_checked(NONCE_BYTES)?;
        let (tag, ciphertext) = remainder.split_at_checked(TAG_BYTES)?;
        let key = self.derive_key();
        let plaintext =
            decrypt_aead(Cipher::aes_256_gcm(), &key, Some(nonce), channel_name.as_bytes(), ciphertext, tag).ok()?;
        serde_json::from_slice(&plaintext).ok()
    }
}
