//! The steps of a skip on a partition with offsets.
//!
//! A skip stores its messages as `Pending`, moves the commit if it is unchanged, and then records the move. It keeps
//! no other state: a repeat after a crash derives its first step from the commit and from the stored messages. No step
//! deletes a message, so concurrent skips cannot lose one.

use crate::records::SkipState;

/// A skip moves the commit from `from` to `to`, and stores the messages between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SkipRange {
    pub from: i64,
    pub to: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SkipStep {
    /// Store every message of the range that is not stored yet.
    StoreMessages,
    /// Move the commit to `to` if it still equals `from`.
    MoveCommit,
    /// Set `state` on the stored messages before `end_offset`, with an audit entry, and then end with `end`.
    RecordState {
        state: SkipState,
        end_offset: i64,
        end: SkipEnd,
    },
    End(SkipEnd),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SkipEnd {
    Skipped,
    AlreadySkipped,
    /// The messages are stored and the group is past them, but no skip is known to have moved it.
    Unconfirmed,
    /// The commit is no longer `from`, so the skip is refused.
    Moved {
        commit: i64,
    },
}

impl SkipRange {
    /// `stored_state` is that of the messages that an earlier attempt stored. It is `Pending` if any of them is.
    pub fn get_first_step(self, commit: i64, stored_state: Option<SkipState>) -> SkipStep {
        match stored_state {
            _ if commit == self.from => SkipStep::StoreMessages,
            Some(SkipState::Pending) if commit >= self.to => record_unconfirmed(self.to, SkipEnd::Unconfirmed),
            Some(SkipState::Pending) => self.refuse_stored(commit),
            Some(SkipState::Skipped) if commit >= self.to => SkipStep::End(SkipEnd::AlreadySkipped),
            Some(SkipState::Unconfirmed) if commit >= self.to => SkipStep::End(SkipEnd::Unconfirmed),
            _ => SkipStep::End(SkipEnd::Moved { commit }),
        }
    }

    pub fn get_step_after_store(self) -> SkipStep {
        SkipStep::MoveCommit
    }

    /// `previous_commit` is the commit that `MoveCommit` compared with `from`.
    pub fn get_step_after_move(self, previous_commit: i64) -> SkipStep {
        if previous_commit == self.from {
            SkipStep::RecordState { state: SkipState::Skipped, end_offset: self.to, end: SkipEnd::Skipped }
        } else {
            self.refuse_stored(previous_commit)
        }
    }

    /// The messages that the group has passed are no longer pending. The others are, because it will receive them.
    fn refuse_stored(self, commit: i64) -> SkipStep {
        let end = SkipEnd::Moved { commit };
        if commit > self.from { record_unconfirmed(commit.min(self.to), end) } else { SkipStep::End(end) }
    }
}

fn record_unconfirmed(end_offset: i64, end: SkipEnd) -> SkipStep {
    SkipStep::RecordState { state: SkipState::Unconfirmed, end_offset, end }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// A partition, its consumer and the store.
    #[derive(Default)]
    struct Model {
        commit: i64,
        processed_offsets: BTreeSet<i64>,
        stored_states: BTreeMap<i64, SkipState>,
        move_count: u32,
    }

    #[derive(Clone, Debug)]
    enum Event {
        /// One of two concurrent skips starts, or executes its next step.
        Step(usize),
        /// The skip's process dies. If the flag is set, its next step has taken effect, or a part of it.
        Crash(usize, bool),
        Consume,
    }

    impl Model {
        fn start_skip(&self, range: SkipRange) -> SkipStep {
            let pending_state = self.stored_states.values().find(|state| **state == SkipState::Pending);
            range.get_first_step(self.commit, pending_state.or(self.stored_states.values().next()).copied())
        }

        fn store_messages(&mut self, offsets: std::ops::Range<i64>) {
            for offset in offsets {
                self.stored_states.entry(offset).or_insert(SkipState::Pending);
            }
        }

        fn execute_step(&mut self, range: SkipRange, step: SkipStep) -> SkipStep {
            match step {
                SkipStep::StoreMessages => {
                    self.store_messages(range.from..range.to);
                    range.get_step_after_store()
                }
                SkipStep::MoveCommit => {
                    let previous_commit = self.commit;
                    if previous_commit == range.from {
                        self.commit = range.to;
                        self.move_count += 1;
                    }
                    range.get_step_after_move(previous_commit)
                }
                SkipStep::RecordState { state, end_offset, end } => {
                    let states = self.stored_states.range_mut(..end_offset).map(|(_, state)| state);
                    states.filter(|stored| **stored != SkipState::Skipped).for_each(|stored| *stored = state);
                    SkipStep::End(end)
                }
                SkipStep::End(_) => step,
            }
        }

        fn assert_invariants(&self) {
            assert!(self.move_count <= 1);
            for offset in 0..self.commit {
                assert!(self.processed_offsets.contains(&offset) || self.stored_states.contains_key(&offset));
            }
            for (offset, state) in &self.stored_states {
                assert!(*state == SkipState::Pending || *offset < self.commit);
                assert!(*state != SkipState::Skipped || !self.processed_offsets.contains(offset));
            }
        }
    }

    fn generate_event() -> impl Strategy<Value = Event> {
        prop_oneof![
            6 => (0..2usize).prop_map(Event::Step),
            2 => (0..2usize, any::<bool>()).prop_map(|(index, has_effect)| Event::Crash(index, has_effect)),
            1 => Just(Event::Consume),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::testing::build_proptest_config() })]

        #[test]
        fn repeat_finishes_a_skip_that_crashed_at_any_step(to in 1..4i64, events in vec(generate_event(), 0..16)) {
            let range = SkipRange { from: 0, to };
            let mut model = Model::default();
            let mut steps = [None; 2];
            for event in events {
                match event {
                    Event::Step(index) => {
                        steps[index] = Some(match steps[index] {
                            Some(step) => model.execute_step(range, step),
                            None => model.start_skip(range),
                        });
                    }
                    Event::Crash(index, has_effect) => match steps[index].take().filter(|_| has_effect) {
                        Some(SkipStep::StoreMessages) => model.store_messages(0..1),
                        Some(step) => _ = model.execute_step(range, step),
                        None => {}
                    },
                    Event::Consume => {
                        model.processed_offsets.insert(model.commit);
                        model.commit += 1;
                    }
                }
                model.assert_invariants();
            }

            let was_stuck = !model.processed_offsets.contains(&0);
            let mut step = model.start_skip(range);
            for _ in 0..3 {
                step = model.execute_step(range, step);
                model.assert_invariants();
            }
            let SkipStep::End(end) = step else { panic!("the skip did not end: {step:?}") };
            prop_assert_eq!(model.move_count, u32::from(was_stuck));
            prop_assert!(!was_stuck || !matches!(end, SkipEnd::Moved { .. }), "{:?}", end);
            prop_assert!(was_stuck || !matches!(end, SkipEnd::Skipped | SkipEnd::AlreadySkipped), "{:?}", end);
            prop_assert!(model.stored_states.range(..model.commit).all(|(_, state)| *state != SkipState::Pending));
        }
    }
}
