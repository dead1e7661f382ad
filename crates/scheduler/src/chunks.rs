//! How a step's rows are divided among the prompts that are being computed.
//!
//! Tenants get equal shares, and what one cannot use goes to the others. Half of a tenant's share goes to its prompts in
//! the order that they started, so the longest still finishes. The rest goes by `priority` and then to the shortest, so
//! a short prompt passes a long one. Prompts of one length run one after another, which finishes most of them soonest.

use crate::Owner;

/// Takes each prompt's owner and the tokens that it has left, in the order that they started. Returns each one's rows,
/// which are all that it has left or else a multiple of `alignment`. A smaller `budget` than that counts as that.
pub fn divide_rows(budget: usize, alignment: usize, prompts: &[(Owner, usize)]) -> Vec<usize> {
    let in_runs = Vec::from_iter(prompts.iter().map(|&(owner, left)| (owner, left.div_ceil(alignment))));
    let runs = divide((budget / alignment).max(1), &in_runs);
    runs.into_iter().zip(prompts).map(|(runs, &(_, left))| left.min(runs * alignment)).collect()
}

fn divide(budget: usize, prompts: &[(Owner, usize)]) -> Vec<usize> {
    let mut tenants: Vec<Vec<usize>> = Vec::new();
    for (index, (owner, _)) in prompts.iter().enumerate().filter(|(_, (_, left))| *left > 0) {
        match tenants.iter_mut().find(|own| prompts[own[0]].0.tenant == owner.tenant) {
            Some(own) => own.push(index),
            None => tenants.push(vec![index]),
        }
    }

    let (mut rows, mut spare) = (vec![0; prompts.len()], budget);
    let mut give = |order: &[usize], offered: usize| {
        let mut given = 0;
        for &index in order {
            let more = (prompts[index].1 - rows[index]).min(offered - given);
            rows[index] += more;
            given += more;
        }
        given
    };
    // The second round hands out what the first left over.
    for share in [budget.div_ceil(tenants.len().max(1)), budget] {
        for by_start in &tenants {
            let mut by_urgency = by_start.clone();
            by_urgency.sort_by_key(|&index| (prompts[index].0.priority, prompts[index].1));
            let share = share.min(spare);
            let given = give(by_start, share.div_ceil(2));
            spare -= given + give(&by_urgency, share - given);
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each prompt is a tenant, a priority and a length.
    fn rows(budget: usize, prompts: &[(u64, i64, usize)]) -> Vec<usize> {
        aligned(budget, 1, prompts)
    }

    fn aligned(budget: usize, alignment: usize, prompts: &[(u64, i64, usize)]) -> Vec<usize> {
        let prompt = |&(tenant, priority, left)| (Owner { tenant, priority, arrival_us: 0 }, left);
        divide_rows(budget, alignment, &Vec::from_iter(prompts.iter().map(prompt)))
    }

    #[test]
    fn short_and_urgent_prompts_pass_a_long_one_but_leave_it_half() {
        assert_eq!(rows(100, &[(0, 0, 900), (0, 0, 5)]), [95, 5]);
        assert_eq!(rows(100, &[(0, 0, 900), (0, 0, 40), (0, 0, 30)]), [50, 20, 30]);
        assert_eq!(rows(100, &[(0, 0, 900), (0, 0, 30), (0, -1, 999)]), [50, 0, 50]);
    }

    #[test]
    fn aligned_prompts_are_cut_only_at_multiples_and_one_always_moves() {
        assert_eq!(aligned(300, 64, &[(0, 0, 900), (0, 0, 5)]), [192, 5]);
        assert_eq!(aligned(10, 64, &[(0, 0, 900), (0, 0, 5)]), [64, 0]);
    }

    #[test]
    fn prompts_of_one_length_run_one_after_another() {
        assert_eq!(rows(100, &[(0, 0, 30); 4]), [30, 30, 30, 10]);
    }

    #[test]
    fn tenants_get_equal_shares_and_no_row_goes_unused() {
        assert_eq!(rows(100, &[(0, -9, 900), (0, -9, 900), (1, 0, 900)]), [50, 0, 50]);
        assert_eq!(rows(100, &[(0, 0, 10), (1, 0, 900), (2, 0, 0)]), [10, 90, 0]);
        assert_eq!(rows(1, &[(0, 0, 900), (1, 0, 1), (0, -1, 1)]), [1, 0, 0]);
    }
}
