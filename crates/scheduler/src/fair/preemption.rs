//! Who gives up a seat, and to whom.
//!
//! A seat is held for a whole answer, which may take minutes. So a tenant that has none does not wait for one that has
//! several, and neither does a request. Beyond that first seat, shares even out only as seats come free, because
//! preemption wastes work.

use super::{FairQueue, Owner};

/// The ground on which a waiting entry may take another's seat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Its tenant has no seat.
    Tenant,
    /// Its request has none.
    Request,
}

impl<Id: Copy + Ord> FairQueue<Id> {
    pub fn claim(&self, waiting: Id) -> Option<Claim> {
        match self.seats(self.owner(waiting)?) {
            (0, _) => Some(Claim::Tenant),
            (_, 0) => Some(Claim::Request),
            _ => None,
        }
    }

    /// How many entries there are beyond each tenant's first, or each request's: those that `claim` could displace.
    pub fn claimable(&self, claim: Claim) -> usize {
        match claim {
            Claim::Tenant => self.owners.len() - self.tenants.len(),
            Claim::Request => self.owners.len() - self.requests,
        }
    }

    /// Whether any request of this tenant holds more than one seat.
    pub fn has_extra_choices(&self, tenant: u64) -> bool {
        self.tenants.get(&tenant).is_some_and(|tenant| tenant.rank.seats > tenant.seated_requests)
    }

    /// The seated entry that must give way to `waiting`, if there is one. It is never the oldest.
    pub fn victim_for(&self, waiting: Id) -> Option<Id> {
        let (claim, claimant) = (self.claim(waiting)?, self.owner(waiting)?);
        if self.claimable(claim) == 0 {
            return None;
        }
        let (claimant_seats, _) = self.seats(claimant);
        let gives_way = |id: &Id| {
            let owner = self.owners[id];
            let (tenant_seats, request_seats) = self.seats(owner);
            // With a lead of only one, the two tenants would merely change places.
            let tenant_leads = tenant_seats >= claimant_seats + 2;
            match claim {
                Claim::Tenant => tenant_leads,
                Claim::Request => request_seats >= 2 && (owner.tenant == claimant.tenant || tenant_leads),
            }
        };
        self.by_seniority().into_iter().skip(1).rfind(gives_way)
    }

    /// The seated entries, those with the best right to their pages first.
    ///
    /// The oldest leads whatever its share, so that it can always finish. The rest follow in the order of fair turns.
    pub fn by_seniority(&self) -> Vec<Id> {
        let mut all = Vec::new();
        for tenant in self.tenants.values() {
            let mut own = Vec::new();
            for (&(priority, arrival_us), request) in &tenant.requests {
                let seats = request.seated.iter().enumerate();
                own.extend(seats.map(|(seat, &id)| (seat > 0, priority, seat, arrival_us, id)));
            }
            own.sort_unstable();
            all.extend(own.into_iter().enumerate().map(|(seat, (.., arrival_us, id))| (seat, arrival_us, id)));
        }
        let oldest = all.iter().map(|&(_, arrival_us, id)| (arrival_us, id)).min();
        all.sort_unstable_by_key(|&(seat, arrival_us, id)| (Some((arrival_us, id)) != oldest, seat, arrival_us, id));
        all.into_iter().map(|(.., id)| id).collect()
    }

    /// The seats of an entry's tenant, and of its request.
    fn seats(&self, owner: Owner) -> (usize, usize) {
        let tenant = &self.tenants[&owner.tenant];
        (tenant.rank.seats, tenant.requests[&owner.request()].seated.len())
    }
}
