//! Validates a new or changed team channel, and encrypts its secrets.

use mqwarden_core::{glob::Glob, records::StoredChannel};
use serde_json::{Map, Value};

use super::{
    CHANNEL_KINDS, ChannelKind, FieldErrors, MISSING_KEY_MESSAGE, TeamChannelPolicy, build_field_error, cipher::Secrets,
};
use crate::{parse, rules::is_set};

const MAX_FIELD_BYTES: usize = 4000;

/// A channel as a user has entered it. It has no `Debug`, because `fields` holds secrets.
pub struct ChannelEdit {
    pub name: String,
    pub kind: String,
    pub owners: Vec<Glob>,
    /// The keys of a `[channels.NAME]` section. An empty secret means the stored one.
    pub fields: Map<String, Value>,
    /// The stored secrets to remove.
    pub removed_secrets: Vec<String>,
}

impl ChannelEdit {
    /// Returns the fields that are set: those that are not secret, and the secrets.
    fn split_fields(&self, kind: &ChannelKind) -> Result<(Map<String, Value>, Secrets), FieldErrors> {
        let mut settings = Map::new();
        let mut secrets = Secrets::new();
        for (field, value) in self.fields.iter().filter(|(_, value)| is_set(value)) {
            if value.to_string().len() > MAX_FIELD_BYTES {
                let message = format!("the value exceeds the maximum of {MAX_FIELD_BYTES} bytes");
                return Err(build_field_error(field, message));
            }
            if kind.plain_fields.contains(&field.as_str()) {
                settings.insert(field.clone(), value.clone());
            } else if let Some(text) = value.as_str().filter(|_| kind.secret_fields.contains(&field.as_str())) {
                secrets.insert(field.clone(), text.trim().to_owned());
            } else {
                return Err(build_field_error(field, format!("a channel of kind {} has no {field}", kind.name)));
            }
        }
        Ok((settings, secrets))
    }
}

fn build_reentry_errors(fields: &[&String], cause: &str) -> FieldErrors {
    fields.iter().map(|&field| (field.clone(), format!("{cause}, so enter {field} again"))).collect()
}

impl TeamChannelPolicy {
    /// Returns the record that replaces `previous`, without its author and time. It sends nothing.
    pub fn apply_edit(
        &self,
        edit: &ChannelEdit,
        previous: Option<&StoredChannel>,
    ) -> Result<StoredChannel, FieldErrors> {
        let kinds = Vec::from_iter(CHANNEL_KINDS.iter().map(|kind| (kind.name, kind)));
        let kind = parse::build_choice_parser(&kinds)(&edit.kind).map_err(|error| build_field_error("kind", error))?;
        if !kind.secret_fields.is_empty() && !self.has_key() {
            return Err(build_field_error("kind", MISSING_KEY_MESSAGE));
        }
        let (settings, mut secrets) = edit.split_fields(kind)?;
        let is_retained = |field: &&String| {
            kind.secret_fields.contains(&field.as_str())
                && !secrets.contains_key(*field)
                && !edit.removed_secrets.contains(*field)
        };
        let retained_fields =
            Vec::from_iter(previous.iter().flat_map(|stored| &stored.secret_fields).filter(is_retained));
        let secret_source = previous.filter(|_| !retained_fields.is_empty());
        if let Some(stored) = secret_source {
            if stored.kind != kind.name {
                return Err(build_reentry_errors(&retained_fields, "the kind has changed"));
            }
            let stored_secrets = self
                .decrypt_secrets(stored)
                .map_err(|_| build_reentry_errors(&retained_fields, "the stored secrets cannot be decrypted"))?;
            secrets.extend(stored_secrets.into_iter().filter(|(field, _)| retained_fields.contains(&field)));
        }
        let (_, origin) = self.build_channel(kind, &settings, &secrets)?;
        // Otherwise an owner could read a stored secret by sending it to another host.
        if secret_source.is_some_and(|stored| stored.origin != origin) {
            return Err(build_reentry_errors(&retained_fields, "the host has changed"));
        }
        Ok(StoredChannel {
            name: edit.name.clone(),
            version: previous.map_or(0, |stored| stored.version),
            kind: kind.name.to_owned(),
            owners: edit.owners.clone(),
            settings,
            origin,
            encrypted_secrets: self.encrypt_secrets(&edit.name, &secrets)?,
            secret_fields: secrets.into_keys().collect(),
            ..StoredChannel::default()
        })
    }
}
