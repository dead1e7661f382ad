//! The state slots, as a step's kernels find them.

use baton_pages::{PAGE_TOKENS, PageId, Pool};
use baton_protocol::Step;

use super::{
    batch::Batch,
    core::Core,
    driver::{Address, Argument},
};
use crate::{Error, Result};

/// It mirrors the kernels' `States`.
#[repr(C)]
pub(super) struct States {
    base: Address,
    stride: usize,
    runs: Address,
}

impl Argument for States {}

impl Core {
    fn slot_address(&self, slot: PageId) -> Result<Address> {
        let first = self.pool.as_ref().and_then(|pool| pool.state_buffers().first());
        Ok(first.ok_or_else(|| Error::Unsupported("the pool has no state slots".into()))?.span(slot, 1).address)
    }

    fn backlog_address(&self, slot: PageId) -> Result<Address> {
        let all = self.backlogs.as_ref().ok_or_else(|| Error::Unsupported("the device has no pool".into()))?;
        Ok(all.address + (slot as usize * self.setup.spec.backlog_bytes()) as u64)
    }

    /// A delta layer's part of every slot's backlog.
    pub(super) fn backlogs(&self, batch: &Batch, layer: usize) -> Result<States> {
        let base = self.backlog_address(0)? + self.setup.spec.backlog_offset(layer) as u64;
        Ok(States { base, stride: self.setup.spec.backlog_bytes(), runs: batch.runs })
    }

    /// Copies the state of a sequence that stands at `position`.
    fn copy_state(&self, from: PageId, to: PageId, position: usize) -> Result<()> {
        self.stream.queue_copy(self.slot_address(to)?, self.slot_address(from)?, self.state.bytes)?;
        let bytes = self.setup.spec.backlog_bytes();
        if bytes == 0 || position.is_multiple_of(PAGE_TOKENS) {
            return Ok(());
        }
        self.stream.queue_copy(self.backlog_address(to)?, self.backlog_address(from)?, bytes)
    }

    /// A layer's part of every slot. Without state it is null.
    pub(super) fn states(&self, batch: &Batch, layer: usize) -> Result<States> {
        let base = match self.state.layers.get(layer).and_then(|parts| parts.first()) {
            Some(first) => self.slot_address(0)? + first.offset as u64,
            None => 0,
        };
        Ok(States { base, stride: self.state.bytes, runs: batch.runs })
    }

    /// Queues the clearing, restoring and saving of slots that a checked step asks for. No kernel may overlap these, since
    /// delta layers use their slots before they wait.
    pub(super) fn copy_states(&self, step: &Step) -> Result<()> {
        for sequence in &step.sequences {
            let Some(slots) = sequence.state else { continue };
            let copy = |from, to| self.copy_state(from, to, sequence.start);
            if slots.clear {
                self.stream.zero(self.slot_address(slots.working)?, self.state.bytes)?;
            }
            slots.restore.map_or(Ok(()), |snapshot| copy(snapshot, slots.working))?;
            slots.save.map_or(Ok(()), |snapshot| copy(slots.working, snapshot))?;
        }
        Ok(())
    }
}
