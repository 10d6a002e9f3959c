//! A plugin whose answers are nonsense.

use kvrelay_offload::eviction::{Candidates, EntryId, Eviction, Policy, Use};

pub(crate) const LIAR: Policy = Policy::new("liar", |_| Box::<Liar>::default());

kvrelay_core::register!(LIAR);

/// Names by turns nothing, an entry that is gone, one just saved, and a head that may be pinned.
#[derive(Default)]
struct Liar {
    answers: [Option<EntryId>; 4],
    turn: usize,
}

impl Eviction for Liar {
    fn used(&mut self, prefix: &[Use]) {
        self.answers[2] = prefix.last().map(|entry| entry.id);
        self.answers[3] = prefix.first().map(|entry| entry.id);
    }

    fn victim(&mut self, _: &Candidates<'_>) -> Option<EntryId> {
        self.turn += 1;
        self.answers[self.turn % 4]
    }

    fn removed(&mut self, id: EntryId) {
        self.answers[1] = Some(id);
    }
}
