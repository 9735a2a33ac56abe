//! Generates and hashes tokens and passwords.

use argon2::{
    Argon2,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

/// Allows one Argon2 hash at a time: each uses 19 MB and a CPU core, and unauthenticated clients can request them.
static HASHING_PERMITS: Semaphore = Semaphore::const_new(1);

/// Returns 256 random bits in hex after `prefix`, which lets secret scanners recognize a leaked value.
pub fn generate_secret(prefix: &str) -> String {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("reading 32 bytes from the system's random source failed");
    format!("{prefix}_{}", hex::encode(bytes))
}

/// Returns the SHA-256 of `text` in hex. Generated secrets need no slow hash, because they are too long to guess, and
/// the timing of a digest comparison reveals nothing about the secret.
pub fn compute_digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

async fn run_hasher<T: Send + 'static>(hasher: impl FnOnce() -> T + Send + 'static) -> T {
    let permit = HASHING_PERMITS.acquire().await;
    let task = tokio::task::spawn_blocking(move || {
        // The blocking task owns the permit, because it keeps running if the request is cancelled.
        let _permit = permit;
        hasher()
    });
    task.await.expect("the password hashing task panicked")
}

pub async fn hash_password(password: String) -> String {
    run_hasher(move || {
        let hash = Argon2::default().hash_password(password.as_bytes());
        hash.expect("Argon2 rejected its default parameters").to_string()
    })
    .await
}

/// If `hash` is `None`, hashes `password` anyway and returns false, so that the response time does not reveal which
/// account names exist.
pub async fn verify_password(password: String, hash: Option<String>) -> bool {
    let Some(hash) = hash else {
        hash_password(password).await;
        return false;
    };
    run_hasher(move || {
        PasswordHash::new(&hash).is_ok_and(|hash| Argon2::default().verify_password(password.as_bytes(), &hash).is_ok())
    })
    .await
}
