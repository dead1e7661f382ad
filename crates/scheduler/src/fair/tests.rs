use super::*;

/// Each request is a tenant, a priority and a number of choices. An entry's id is its request's index and its choice.
fn queue(requests: &[(u64, i64, usize)]) -> FairQueue<(usize, usize)> {
    let mut queue = FairQueue::default();
    for (index, &(tenant, priority, choices)) in requests.iter().enumerate() {
        for choice in 0..choices {
            queue.push((index, choice), Owner { tenant, priority, arrival_us: index as u64 });
        }
    }
    queue
}

/// The requests in the order that they are served, when there are this many seats and the first taken frees first.
fn served(mut queue: FairQueue<(usize, usize)>, seats: usize) -> Vec<usize> {
    let mut order = Vec::new();
    while let Some(cursor) = queue.next(None) {
        queue.seat(cursor.id);
        order.push(cursor.id);
        if order.len() >= seats {
            queue.remove(order[order.len() - seats]);
        }
    }
    order.iter().for_each(|&id| queue.remove(id));
    assert!(queue.tenants.is_empty() && queue.line.is_empty() && queue.requests == 0);
    order.into_iter().map(|(request, _)| request).collect()
}

#[test]
fn tenants_take_turns_however_much_each_has_queued() {
    let requests = [(1, 0, 1), (1, 0, 1), (1, 0, 1), (1, 0, 1), (2, 0, 1), (2, 0, 1)];
    for seats in [1, 2, 8] {
        assert_eq!(served(queue(&requests), seats), [0, 4, 1, 5, 2, 3], "{seats} seats");
    }
}

#[test]
fn a_tenants_requests_take_turns_however_many_choices_each_has() {
    for seats in [1, 8] {
        assert_eq!(served(queue(&[(1, 0, 4), (1, 0, 2), (1, 0, 1)]), seats), [0, 1, 2, 0, 1, 0, 0], "{seats} seats");
    }
}

#[test]
fn priority_orders_one_tenants_requests_and_buys_nothing_from_another() {
    assert_eq!(served(queue(&[(1, 5, 1), (1, 0, 1), (2, -9, 1), (2, -9, 1), (1, -1, 1)]), 1), [4, 2, 1, 3, 0]);
}

#[test]
fn a_walk_visits_every_entry_once_or_skips_the_rest_of_a_request() {
    let queue = queue(&[(1, 0, 2), (2, 0, 2), (1, 0, 1)]);
    let walk = |skips: bool| {
        let (mut ids, mut after) = (Vec::new(), None);
        while let Some(mut cursor) = queue.next(after) {
            ids.push(cursor.id);
            cursor.skips_request = skips;
            after = Some(cursor);
        }
        ids
    };
    assert_eq!(walk(false), [(0, 0), (0, 1), (2, 0), (1, 0), (1, 1)]);
    assert_eq!(walk(true), [(0, 0), (2, 0), (1, 0)]);
}

#[test]
fn only_a_first_seat_is_taken_from_another_and_only_from_one_that_has_several() {
    // The last request waits, and all others are seated.
    let victim = |requests: &[(u64, i64, usize)]| {
        let (mut queue, last) = (queue(requests), requests.len() - 1);
        let seated: Vec<_> = queue.owners.keys().copied().filter(|id| id.0 < last).collect();
        seated.into_iter().for_each(|id| queue.seat(id));
        queue.victim_for((last, 0))
    };
    assert_eq!(victim(&[(1, -5, 3), (1, 0, 1), (1, 0, 1)]), Some((0, 2)), "a request's last choice");
    assert_eq!(victim(&[(1, 0, 1), (1, 0, 1), (1, -5, 1)]), None, "priority takes no seat");
    assert_eq!(victim(&[(1, 0, 1), (1, 7, 1), (1, 0, 1), (2, 0, 1)]), Some((1, 0)), "a tenant's least urgent");
    assert_eq!(victim(&[(1, 7, 1), (1, 0, 1), (2, 0, 1)]), Some((1, 0)), "never the oldest");
    assert_eq!(victim(&[(1, 0, 1), (2, 0, 1), (3, 0, 1)]), None, "a tenant's only seat");
    assert_eq!(victim(&[(1, 0, 2), (2, 0, 1), (2, 0, 1)]), None, "a tenant that is hardly ahead");
    assert_eq!(victim(&[(1, 0, 3), (2, 0, 1), (2, 0, 1)]), Some((0, 2)), "a tenant that is well ahead");
}
