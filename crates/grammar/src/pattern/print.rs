//! Writes an automaton as a pattern, by taking its states out one at a time.

use std::collections::BTreeMap;

use regex_syntax::hir::{Class, ClassUnicode, Hir};

use super::automaton::Dfa;
use super::{Fuel, Obstacle, TOO_COMPLEX};
use crate::limits::PATTERN_BYTES_MAX;

/// From one state to another in the string's own direction, the alternatives that lead there.
type Edges = BTreeMap<(usize, usize), Vec<String>>;

pub(super) fn pattern(dfa: &Dfa, fuel: &mut Fuel) -> Result<String, Obstacle> {
    let (start, end) = (dfa.next.len(), dfa.next.len() + 1);
    let mut edges = Edges::from([((0, end), vec![String::new()])]);
    for (state, row) in dfa.next.iter().enumerate() {
        let mut classes: BTreeMap<usize, ClassUnicode> = BTreeMap::new();
        for (symbol, &next) in dfa.symbols.iter().zip(row) {
            fuel.burn(symbol.ranges().len())?;
            classes.entry(next).or_insert_with(ClassUnicode::empty).union(symbol);
        }
        for (next, class) in classes {
            edges.insert((next, state), vec![Hir::class(Class::Unicode(class)).to_string()]);
        }
        if dfa.accepts[state] {
            edges.insert((start, state), vec![String::new()]);
        }
    }
    let mut left: Vec<usize> = (0..start).collect();
    while !left.is_empty() {
        fuel.burn(4 * edges.len())?;
        let growth = growth(&edges, end + 1);
        let cheapest = (0..left.len()).min_by_key(|&at| growth[left[at]]).unwrap_or(0);
        remove(&mut edges, left.swap_remove(cheapest), fuel)?;
    }
    Ok(match edges.get(&(start, end)) {
        Some(alternatives) => format!("^{}$", group(alternatives)),
        None => r"[^\s\S]".into(),
    })
}

/// By how many bytes taking out each state would lengthen the rest.
fn growth(edges: &Edges, states: usize) -> Vec<isize> {
    // The number of edges and their bytes.
    let (mut into, mut out_of, mut loops) = (vec![(0, 0); states], vec![(0, 0); states], vec![0; states]);
    for (&(from, to), alternatives) in edges {
        let bytes = alternatives.iter().map(|text| text.len() as isize + 1).sum::<isize>();
        if from == to {
            loops[from] = bytes;
        } else {
            into[to] = (into[to].0 + 1, into[to].1 + bytes);
            out_of[from] = (out_of[from].0 + 1, out_of[from].1 + bytes);
        }
    }
    let of = |state: usize| {
        let ((ins, in_bytes), (outs, out_bytes)) = (into[state], out_of[state]);
        in_bytes * (outs - 1) + out_bytes * (ins - 1) + loops[state] * (ins * outs - 1)
    };
    (0..states).map(of).collect()
}

fn remove(edges: &mut Edges, state: usize, fuel: &mut Fuel) -> Result<(), Obstacle> {
    let repeated = edges.remove(&(state, state)).map_or(String::new(), |body| format!("(?:{})*", body.join("|")));
    let into: Vec<_> = edges.extract_if(.., |&(_, to), _| to == state).collect();
    let out_of: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
    for ((from, _), before) in &into {
        for ((_, to), after) in &out_of {
            let through = [group(before), repeated.clone(), group(after)].concat();
            fuel.burn(through.len() + 1)?;
            if through.len() > PATTERN_BYTES_MAX {
                return Err(TOO_COMPLEX);
            }
            edges.entry((*from, *to)).or_default().push(through);
        }
    }
    Ok(())
}

fn group(alternatives: &[String]) -> String {
    match alternatives {
        [only] => only.clone(),
        _ => format!("(?:{})", alternatives.join("|")),
    }
}
