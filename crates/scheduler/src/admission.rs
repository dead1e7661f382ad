//! A worker's sequences or fills, and which of those that wait may start. Both roles admit by these rules.
//!
//! Jobs start in [fair turns](crate::FairQueue), and only when all of their pages can be reserved, so none stalls half
//! way. One that finds no room holds up those behind it, or it might never find any. One whose next page is about to be
//! cached waits for that and lets others pass, so a prefix is computed once.

use std::collections::BTreeMap;

use baton_cache::PageTable;
use baton_pages::Reserved;
use baton_protocol::Load;

use crate::{Claim, Context, FairQueue, JobId, Owner};

/// What admission needs to know of a sequence or a fill.
pub trait Admissible {
    fn owner(&self) -> Owner;

    fn table(&mut self) -> &mut PageTable;

    /// Whether it can use cached pages. A prompt that is to be scored cannot, since a page holds no logits.
    fn uses_cache(&self) -> bool;

    /// Whether this running job is about to cache the next page that `waiting` lacks.
    fn leads(&self, waiting: &Self) -> bool;

    /// The pages that it needs to start, beyond those in its table.
    fn missing_pages(&self) -> usize;

    /// The free pages that admission should leave for this running job to grow into.
    fn headroom(&self) -> usize {
        0
    }
}

pub enum Admission {
    /// The job is now running, and these are the rest of its pages.
    Admitted(JobId, Vec<Reserved>),
    /// It is this job's turn, but there is no seat or there are too few pages.
    NoRoom(JobId),
    NobodyDue,
}

pub struct Jobs<Job> {
    waiting: BTreeMap<JobId, Job>,
    /// In the order of their admission.
    running: Vec<(JobId, Job)>,
    turns: FairQueue<JobId>,
}

impl<Job> Default for Jobs<Job> {
    fn default() -> Self {
        Self { waiting: BTreeMap::new(), running: Vec::new(), turns: FairQueue::default() }
    }
}

impl<Job: Admissible> Jobs<Job> {
    pub fn push_waiting(&mut self, id: JobId, job: Job) {
        self.turns.push(id, job.owner());
        self.waiting.insert(id, job);
    }

    /// The waiting job whose turn comes last. It is the one to refuse when too many wait, so that a queue which one
    /// client has filled still takes another's job.
    pub fn last_in_line(&self) -> Option<JobId> {
        let cursors = std::iter::successors(self.turns.next(None), |&cursor| self.turns.next(Some(cursor)));
        cursors.last().map(|cursor| cursor.id)
    }

    /// For a job that does not wait its turn, and has found its own pages.
    pub fn push_running(&mut self, id: JobId, job: Job) {
        self.turns.push(id, job.owner());
        self.turns.seat(id);
        self.running.push((id, job));
    }

    /// Admits the next job, if it can. `is_due` may have a job wait, given those that run, and let others pass it.
    pub fn admit(&mut self, context: &Context, mut is_due: impl FnMut(&mut Job, &[(JobId, Job)]) -> bool) -> Admission {
        let mut after = None;
        while let Some(cursor) = self.turns.next(after) {
            let id = cursor.id;
            after = Some(cursor);
            if self.running.len() >= context.capacity.max_num_seqs {
                return Admission::NoRoom(id);
            }
            let Some(mut job) = self.waiting.remove(&id) else { continue };
            if job.uses_cache() {
                job.table().pin_cached();
            }
            let follows = job.uses_cache() && self.running.iter().any(|(_, running)| running.leads(&job));
            let has_turn = !follows && is_due(&mut job, &self.running);
            if has_turn
                && job.table().reserve_state()
                && let Some(pages) = self.reserve(context, job.missing_pages())
            {
                self.turns.seat(id);
                self.running.push((id, job));
                return Admission::Admitted(id, pages);
            }
            job.table().clear();
            self.waiting.insert(id, job);
            if has_turn {
                return Admission::NoRoom(id);
            }
        }
        Admission::NobodyDue
    }

    /// Reserves pages for one more job, if there is a seat and that leaves the others room to grow.
    pub fn reserve(&self, context: &Context, pages: usize) -> Option<Vec<Reserved>> {
        let headroom: usize = self.running().map(|(_, job)| job.headroom()).sum();
        if self.running.len() >= context.capacity.max_num_seqs || pages + headroom > context.pages.usage().available() {
            return None;
        }
        context.pages.reserve(pages)
    }

    pub fn remove(&mut self, id: JobId) {
        self.waiting.remove(&id);
        self.running.retain(|&(other, _)| other != id);
        self.turns.remove(id);
    }

    /// Removes the running jobs that have a last message, and returns those.
    pub fn retire<Last>(&mut self, mut last: impl FnMut(&mut Job) -> Option<Last>) -> Vec<(JobId, Last)> {
        let mut ended = Vec::new();
        self.running.retain_mut(|(id, job)| {
            let Some(last) = last(job) else { return true };
            self.turns.remove(*id);
            ended.push((*id, last));
            false
        });
        ended
    }

    /// A running job.
    pub fn get(&mut self, id: JobId) -> Option<&mut Job> {
        self.running.iter_mut().find(|(other, _)| *other == id).map(|(_, job)| job)
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = (JobId, &Job)> {
        self.running.iter().map(|(id, job)| (*id, job))
    }

    pub fn running_mut(&mut self) -> impl Iterator<Item = (JobId, &mut Job)> {
        self.running.iter_mut().map(|(id, job)| (*id, job))
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = (JobId, &Job)> {
        self.waiting.iter().map(|(id, job)| (*id, job))
    }

    pub fn turns(&self) -> &FairQueue<JobId> {
        &self.turns
    }

    /// The part of a load report that is the same in both roles.
    pub fn load(&self, context: &Context) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: context.pages.usage().in_use,
            beyond_first_of_tenant: self.turns.claimable(Claim::Tenant),
            beyond_first_of_request: self.turns.claimable(Claim::Request),
            ..Load::default()
        }
    }
}
