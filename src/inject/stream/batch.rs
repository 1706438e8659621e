//! The records of a stream that are held while we plan for them.

use crate::perfdata::reader::{Form, Item};
use crate::perfdata::recording::Session;
use crate::perfdata::recording::timeline::Origin;
use crate::perfdata::sample::Sample;

/// An item whose bytes are in [`Batch::bytes`].
#[derive(Clone, Copy)]
struct HeldItem {
    size: usize,
    form: Form,
    position: u64,
}

#[derive(Default)]
pub(super) struct Batch {
    bytes: Vec<u8>,
    items: Vec<HeldItem>,
}

impl Batch {
    pub fn push(&mut self, item: &Item<'_>) {
        self.bytes.extend(item.bytes);
        self.items.push(HeldItem {
            size: item.bytes.len(),
            form: item.form,
            position: item.position,
        });
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Moves all the items of `later` to the end of this one.
    pub fn append(&mut self, later: &mut Self) {
        if self.items.is_empty() {
            return std::mem::swap(self, later);
        }
        self.bytes.append(&mut later.bytes);
        self.items.append(&mut later.items);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.items.clear();
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let mut rest = &self.bytes[..];
        self.items.iter().filter_map(move |held| {
            Some(Item {
                bytes: rest.split_off(..held.size)?,
                form: held.form,
                position: held.position,
            })
        })
    }

    /// The place just before its first record.
    pub fn start(&self) -> Option<Origin> {
        let first = self.items().find(|item| item.record().is_some())?;
        Some(just_before(&first))
    }

    /// Its samples, each with the place just before it.
    pub fn samples<'a>(
        &'a self,
        session: &'a Session,
    ) -> impl Iterator<Item = (Sample<'a>, Origin)> {
        self.items().filter_map(|item| as_sample(&item, session))
    }
}

fn as_sample<'a>(item: &Item<'a>, session: &'a Session) -> Option<(Sample<'a>, Origin)> {
    let record = item.record()?;
    Some((
        Sample::parse(record, &session.facts.events)?,
        just_before(item),
    ))
}

fn just_before(item: &Item<'_>) -> Origin {
    Origin {
        part: 0,
        position: item.position,
        size: 0,
    }
}
