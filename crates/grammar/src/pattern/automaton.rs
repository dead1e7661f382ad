//! The smallest automaton for a pattern with lookarounds.
//!
//! It reads a string from its end to its start. All that a lookahead can ask about has then been read already, so a
//! state need only say from which nodes of the pattern the rest of the string matches.

use std::collections::HashMap;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::dialect::Lookaround;
use super::{Fuel, Obstacle, TOO_COMPLEX, UNREADABLE};

const NODES_MAX: usize = 2048;
const STATES_MAX: usize = 2048;
const SYMBOLS_MAX: usize = 128;
/// The node that whatever is left of a string matches.
const ACCEPT: usize = 0;

/// Reads backwards, from state 0.
pub(super) struct Dfa {
    /// Sets of characters that the pattern never tells apart. Together they are all characters.
    pub symbols: Vec<ClassUnicode>,
    /// By state and symbol.
    pub next: Vec<Vec<usize>>,
    pub accepts: Vec<bool>,
}

/// `class` is an index into [`Nfa::classes`], and the other numbers are nodes.
#[derive(Clone, Copy)]
enum Node {
    Accept,
    Character { class: usize, next: usize },
    Either(usize, usize),
    Start { next: usize },
    End { next: usize },
    Ahead { body: usize, negated: bool, next: usize },
    Behind { class: usize, negated: bool, next: usize },
}

#[derive(Default)]
struct Nfa {
    /// Each with the number of lookaheads that it is inside.
    nodes: Vec<(Node, usize)>,
    classes: Vec<ClassUnicode>,
    depth: usize,
}

impl Nfa {
    fn push(&mut self, node: Node) -> Result<usize, Obstacle> {
        if self.nodes.len() == NODES_MAX {
            return Err(TOO_COMPLEX);
        }
        self.nodes.push((node, self.depth));
        Ok(self.nodes.len() - 1)
    }

    fn class(&mut self, class: ClassUnicode) -> usize {
        self.classes.iter().position(|known| *known == class).unwrap_or_else(|| {
            self.classes.push(class);
            self.classes.len() - 1
        })
    }

    /// The node from which `hir` matches, and then `next`.
    fn add(&mut self, hir: &Hir, mut next: usize, fuel: &mut Fuel) -> Result<usize, Obstacle> {
        fuel.burn(1)?;
        if let Some((Lookaround { behind, negated }, body)) = Lookaround::of(hir) {
            if behind {
                let class = self.class(one_character(body).ok_or("a lookbehind of more than one character")?);
                return self.push(Node::Behind { class, negated, next });
            }
            return self.lookahead(body, negated, next, fuel);
        }
        match hir.kind() {
            HirKind::Empty => Ok(next),
            HirKind::Capture(group) => self.add(&group.sub, next, fuel),
            HirKind::Class(_) => self.character(one_character(hir).ok_or(UNREADABLE)?, next),
            HirKind::Literal(bytes) => {
                let text = str::from_utf8(&bytes.0).map_err(|_| UNREADABLE)?;
                text.chars().rev().try_fold(next, |next, c| self.character(class_of(&[(c, c)]), next))
            }
            HirKind::Concat(items) => items.iter().rev().try_fold(next, |next, item| self.add(item, next, fuel)),
            HirKind::Alternation(branches) => {
                let mut any = self.add(&branches[0], next, fuel)?;
                for branch in &branches[1..] {
                    let branch = self.add(branch, next, fuel)?;
                    any = self.push(Node::Either(any, branch))?;
                }
                Ok(any)
            }
            HirKind::Repetition(repetition) => {
                let after = next;
                if repetition.max.is_none() {
                    next = self.push(Node::Accept)?;
                    self.nodes[next].0 = Node::Either(after, self.add(&repetition.sub, next, fuel)?);
                }
                for _ in repetition.min..repetition.max.unwrap_or(0) {
                    let once_more = self.add(&repetition.sub, next, fuel)?;
                    next = self.push(Node::Either(after, once_more))?;
                }
                (0..repetition.min).try_fold(next, |next, _| self.add(&repetition.sub, next, fuel))
            }
            HirKind::Look(Look::Start) => self.push(Node::Start { next }),
            HirKind::Look(Look::End) => self.push(Node::End { next }),
            HirKind::Look(Look::WordAscii) => self.word_boundary(false, next, fuel),
            HirKind::Look(Look::WordAsciiNegate) => self.word_boundary(true, next, fuel),
            HirKind::Look(_) => Err("the flag `m`"),
        }
    }

    fn character(&mut self, class: ClassUnicode, next: usize) -> Result<usize, Obstacle> {
        let class = self.class(class);
        self.push(Node::Character { class, next })
    }

    fn lookahead(&mut self, body: &Hir, negated: bool, next: usize, fuel: &mut Fuel) -> Result<usize, Obstacle> {
        self.depth += 1;
        let body = self.add(body, ACCEPT, fuel)?;
        self.depth -= 1;
        self.push(Node::Ahead { body, negated, next })
    }

    fn word_boundary(&mut self, negated: bool, next: usize, fuel: &mut Fuel) -> Result<usize, Obstacle> {
        let word = class_of(&[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')]);
        let (class, word) = (self.class(word.clone()), Hir::class(Class::Unicode(word)));
        let mut side = |after_word: bool| {
            let next = self.lookahead(&word, after_word != negated, next, fuel)?;
            self.push(Node::Behind { class, negated: !after_word, next })
        };
        let either = Node::Either(side(true)?, side(false)?);
        self.push(either)
    }

    /// Whether the rest of the string matches from each node. `state` says so for characters, and its first entry says
    /// that there is no rest. `before` says which classes the character before is in, if there is one.
    fn matches(&self, state: &[bool], before: Option<&[bool]>, fuel: &mut Fuel) -> Result<Vec<bool>, Obstacle> {
        let mut holds = vec![false; self.nodes.len()];
        holds[ACCEPT] = true;
        // A lookahead may be negated, so its body is settled first.
        let mut depth = self.nodes.iter().map(|&(_, depth)| depth).max().unwrap_or(0);
        loop {
            fuel.burn(self.nodes.len())?;
            let mut changed = false;
            for (at, &(node, node_depth)) in self.nodes.iter().enumerate() {
                if node_depth != depth || holds[at] {
                    continue;
                }
                holds[at] = match node {
                    Node::Accept => true,
                    Node::Character { .. } => state[at],
                    Node::Either(one, other) => holds[one] || holds[other],
                    Node::Start { next } => before.is_none() && holds[next],
                    Node::End { next } => state[ACCEPT] && holds[next],
                    Node::Ahead { body, negated, next } => holds[body] != negated && holds[next],
                    Node::Behind { class, negated, next } => before.is_some_and(|c| c[class]) != negated && holds[next],
                };
                changed |= holds[at];
            }
            match (changed, depth) {
                (true, _) => {}
                (false, 0) => return Ok(holds),
                (false, _) => depth -= 1,
            }
        }
    }

    /// Each symbol, with whether it is in each class.
    fn symbols(&self, fuel: &mut Fuel) -> Result<Vec<(ClassUnicode, Vec<bool>)>, Obstacle> {
        let mut symbols = vec![(class_of(&[('\0', char::MAX)]), Vec::new())];
        for class in &self.classes {
            for (symbol, memberships) in std::mem::take(&mut symbols) {
                fuel.burn(symbol.ranges().len() + class.ranges().len())?;
                let (mut inside, mut outside) = (symbol.clone(), symbol);
                inside.intersect(class);
                outside.difference(class);
                for (part, is_inside) in [(inside, true), (outside, false)] {
                    if !part.ranges().is_empty() {
                        symbols.push((part, [memberships.as_slice(), &[is_inside]].concat()));
                    }
                }
            }
            if symbols.len() > SYMBOLS_MAX {
                return Err(TOO_COMPLEX);
            }
        }
        Ok(symbols)
    }
}

impl Dfa {
    /// Accepts the strings that have a match of `hir` anywhere in them.
    pub(super) fn new(hir: &Hir, fuel: &mut Fuel) -> Result<Self, Obstacle> {
        let mut nfa = Nfa::default();
        nfa.push(Node::Accept)?;
        let (pattern, entry) = (nfa.add(hir, ACCEPT, fuel)?, nfa.push(Node::Accept)?);
        nfa.nodes[entry].0 = Node::Either(pattern, nfa.character(class_of(&[('\0', char::MAX)]), entry)?);
        let (symbols, memberships): (Vec<_>, Vec<_>) = nfa.symbols(fuel)?.into_iter().unzip();

        let mut states = vec![(0..nfa.nodes.len()).map(|node| node == ACCEPT).collect::<Vec<_>>()];
        let mut numbers = HashMap::new();
        let mut dfa = Self { symbols, next: Vec::new(), accepts: Vec::new() };
        while let Some(state) = states.get(dfa.next.len()).cloned() {
            let mut row = Vec::new();
            for classes in &memberships {
                let holds = nfa.matches(&state, Some(classes), fuel)?;
                let steps = |&(node, _): &(Node, usize)| match node {
                    Node::Character { class, next } => classes[class] && holds[next],
                    _ => false,
                };
                row.push(*numbers.entry(nfa.nodes.iter().map(steps).collect()).or_insert_with_key(|new: &Vec<_>| {
                    states.push(new.clone());
                    states.len() - 1
                }));
            }
            if states.len() > STATES_MAX {
                return Err(TOO_COMPLEX);
            }
            dfa.next.push(row);
            dfa.accepts.push(nfa.matches(&state, None, fuel)?[entry]);
        }
        dfa.minimised(fuel)
    }

    /// Moore's algorithm: splits groups of states until those in a group behave alike.
    fn minimised(self, fuel: &mut Fuel) -> Result<Self, Obstacle> {
        let (mut groups, mut count) = (vec![0; self.next.len()], 0);
        loop {
            fuel.burn(4 * self.next.len() * self.symbols.len())?;
            let (mut numbers, mut behaviours) = (HashMap::new(), Vec::new());
            let regroup = |(row, &accepts): (&Vec<usize>, &bool)| {
                let behaviour = (row.iter().map(|&next| groups[next]).collect::<Vec<_>>(), accepts);
                *numbers.entry(behaviour).or_insert_with_key(|new| {
                    behaviours.push(new.clone());
                    behaviours.len() - 1
                })
            };
            groups = self.next.iter().zip(&self.accepts).map(regroup).collect();
            if behaviours.len() == count {
                let (next, accepts) = behaviours.into_iter().unzip();
                return Ok(Self { symbols: self.symbols, next, accepts });
            }
            count = behaviours.len();
        }
    }
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

fn one_character(hir: &Hir) -> Option<ClassUnicode> {
    match hir.kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class.clone()),
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class(),
        HirKind::Literal(bytes) => {
            let c = str::from_utf8(&bytes.0).ok()?.parse().ok()?;
            Some(class_of(&[(c, c)]))
        }
        _ => None,
    }
}
