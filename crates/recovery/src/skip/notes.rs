//! The side effects and limits that a preview or a result mentions.

use mqwarden_api::skips::RecoveryNote;
use mqwarden_brokers::admin::ResetMethod;
use mqwarden_i18n::Language;

/// The string forms are returned by the API, and each has the message `recovery-NAME`.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Note {
    MembersRemoved,
    ClientsReset,
    SelfAssigned,
    BatchCommit,
    LaterMessagesRepeat,
    NoCommit,
    RetentionReached,
    PartitionsOmitted,
    PartitionsUnreadable,
    ReadIsDelivery,
    ConnectionClosed,
    OtherConsumersClosed,
    StandbysClosed,
    HeadTaken,
    DeliveryLimit,
    ExhaustedStored,
    MessageUncertain,
    PossibleDuplicate,
}

impl Note {
    pub fn from_reset_method(method: ResetMethod) -> Option<Self> {
        match method {
            ResetMethod::RemoveMembers => Some(Self::MembersRemoved),
            ResetMethod::ResetClients => Some(Self::ClientsReset),
            ResetMethod::ResetQueue => None,
        }
    }

    pub fn with_count(self, count: u64) -> RecoveryNote {
        let code: &str = self.into();
        let note = RecoveryNote { code: code.to_owned(), count, text: String::new() };
        RecoveryNote { text: note.translate(Language::English.get_translator()), ..note }
    }
}

impl From<Note> for RecoveryNote {
    fn from(note: Note) -> Self {
        note.with_count(0)
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_note_has_a_translation() {
        for note in Note::VARIANTS.iter().map(|note| note.with_count(1)) {
            assert!(!note.text.starts_with("recovery-"), "{}", note.code);
            assert!(!note.translate(Language::Chinese.get_translator()).is_ascii(), "{}", note.code);
        }
    }
}
