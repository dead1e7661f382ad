use std::pin::pin;

use futures_util::FutureExt;

use super::*;

const MIB: usize = 1 << 20;

fn account(budget: &Arc<Budget>, tenant: &str) -> Account {
    budget.open(&Tenant::named(tenant))
}

/// Takes charges of `bytes`, each for a new request, until one is refused.
fn fill(budget: &Arc<Budget>, tenant: &str, bytes: usize) -> Vec<Charge> {
    std::iter::from_fn(|| account(budget, tenant).try_charge(bytes).ok()).collect()
}

#[test]
fn every_byte_comes_back() {
    let budget = Budget::new(64 * MIB);
    let mut charge = account(&budget, "a").try_charge(100).unwrap();
    charge.try_grow(50).unwrap();
    assert_eq!(budget.used(), 150);
    charge.shrink_to(30);
    let tail = charge.attach(vec![0; 30]).slice(20..);
    assert_eq!(budget.used(), 30);
    drop(tail);
    assert_eq!((budget.used(), budget.lock().by_tenant.len()), (0, 0));
}

#[test]
fn a_request_has_half_at_most_over_all_its_charges() {
    let request = account(&Budget::new(64 * MIB), "a");
    let _half = request.try_charge(32 * MIB).unwrap();
    assert_eq!(request.try_charge(1).err(), Some(OverBudget::TooLarge(32 * MIB)));
    assert_eq!(request.try_charge(usize::MAX).err(), Some(OverBudget::TooLarge(32 * MIB)));
}

#[test]
fn large_requests_leave_room_for_small_ones_and_a_tenant_for_others() {
    let budget = Budget::new(64 * MIB);
    let _large = fill(&budget, "a", 2 * MIB);
    assert_eq!(budget.used(), 40 * MIB);
    assert!(account(&budget, "b").try_charge(8 * MIB).is_ok());
    let _small = fill(&budget, "a", MIB);
    assert_eq!(account(&budget, "a").try_charge(1).err(), Some(OverBudget::TenantFull));
    let _others = fill(&budget, "b", MIB);
    assert_eq!(budget.used(), 64 * MIB);
    assert_eq!(account(&budget, "c").try_charge(1).err(), Some(OverBudget::Full));
}

#[tokio::test]
async fn the_smallest_waiter_goes_first_and_one_that_leaves_is_forgotten() {
    let budget = Budget::new(64 * MIB);
    let mut held = fill(&budget, "a", 4 * MIB);
    let (first, second) = (account(&budget, "a"), account(&budget, "a"));
    let (mut large, mut smaller) = (Box::pin(first.charge(4 * MIB)), pin!(second.charge(2 * MIB)));
    assert!(large.as_mut().now_or_never().is_none() && smaller.as_mut().now_or_never().is_none());
    held.pop();
    let granted = smaller.await.unwrap();
    assert!(large.as_mut().now_or_never().is_none());
    // It is granted, and leaves before it has looked.
    drop((granted, held));
    drop(large);
    assert_eq!((budget.used(), budget.waiting()), (0, 0));
}

#[tokio::test]
async fn requests_that_would_wait_for_each_other_do_not_both_wait() {
    let budget = Budget::new(64 * MIB);
    let mut modest = account(&budget, "a").try_charge(8 * MIB).unwrap();
    let mut greedy = account(&budget, "a").try_charge(28 * MIB).unwrap();
    let mut waiting = pin!(modest.grow(24 * MIB));
    assert!(waiting.as_mut().now_or_never().is_none());
    let _rest = account(&budget, "a").try_charge(2 * MIB).unwrap();
    assert_eq!(greedy.grow(4 * MIB).now_or_never(), Some(Err(OverBudget::TenantFull)));
    drop(greedy);
    assert_eq!(waiting.await, Ok(()));
}

#[test]
fn a_tenants_uploads_leave_room_for_anothers() {
    let budget = Budget::new(64 * MIB);
    let upload = |tenant| {
        let mut body = account(&budget, tenant).empty_body();
        body.try_grow(2 * MIB).is_ok().then_some(body)
    };
    let held = Vec::from_iter(std::iter::from_fn(|| upload("a")));
    assert_eq!((held.len(), upload("b").is_some()), (6, true));
}
