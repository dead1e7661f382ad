//! Experts that are spread over ranks. A row goes once to each rank that runs any of its experts.
//!
//! Each expert's result comes back apart, and the row's own rank adds them up as one rank alone would. So between
//! replicas no bit of an answer depends on where an expert ran.

use std::mem;

use baton_weights::Weight;

use super::Cpu;
use super::batch::Batch;
use super::collectives::{out_of_step, push_floats, to_floats};
use super::experts::{Choice, Expert, Experts};
use super::grid::{Grid, GridMut};
use super::norm::add_scaled;
use crate::expert_map::cell;
use crate::{ExpertMap, Mlp, Peers, Result, Team};

/// One layer's rows, between the three operations.
#[derive(Default)]
pub(super) struct Dispatched {
    /// By the rank that runs them, in the order in which their results come back.
    choices: Vec<Vec<Choice>>,
    /// What this rank has last posted to itself.
    own: Vec<u8>,
}

/// A count, that many pairs of an expert and a row, and then those rows.
fn encode(choices: &[Choice], x: Grid) -> Vec<u8> {
    let (mut words, mut rows) = (vec![choices.len()], Vec::new());
    for (index, of_row) in choices.chunk_by(|a, b| a.row == b.row).enumerate() {
        words.extend(of_row.iter().flat_map(|choice| [choice.expert, index]));
        push_floats(&mut rows, x.row(of_row[0].row));
    }
    words.into_iter().flat_map(|word| (word as u32).to_le_bytes()).chain(rows).collect()
}

/// Each pair's expert and the bytes of its row.
fn decode(message: &[u8], hidden: usize) -> Option<Vec<(usize, &[u8])>> {
    let word = |index: usize| Some(u32::from_le_bytes(*message.as_chunks().0.get(index)?) as usize);
    let count = word(0)?;
    let rows = message.get(4 + 8 * count..)?;
    (0..count)
        .map(|pair| Some((word(1 + 2 * pair)?, rows.chunks_exact(4 * hidden).nth(word(2 + 2 * pair)?)?)))
        .collect()
}

impl Cpu {
    /// The ranks that send each other rows. The tensor ranks of a lone replica all have every row already.
    fn exchange(&self) -> Option<(&dyn Peers, Team)> {
        let peers = self.ranks.peers.as_deref().filter(|_| self.ranks.rank.sizes.replicas() > 1)?;
        Some((peers, self.ranks.rank.expert_team()))
    }

    /// Returns our own part.
    fn post(&self, mut part: impl FnMut(usize) -> Vec<u8>) -> Vec<u8> {
        let Some((peers, team)) = self.exchange() else { return part(self.ranks.rank.expert_rank()) };
        team.post(peers, |place| {
            let bytes = part(place);
            peers.count_expert_bytes(if place == team.place { 0 } else { bytes.len() });
            bytes
        })
    }

    /// Every rank's part, by its place.
    fn collect(&mut self) -> Result<Vec<(usize, Vec<u8>)>> {
        let own = mem::take(&mut self.dispatched.own);
        Ok(match self.exchange() {
            Some((peers, team)) => team.collect(peers, own)?.into_iter().enumerate().collect(),
            None => vec![(self.ranks.rank.expert_rank(), own)],
        })
    }

    pub(super) fn dispatch_rows(&mut self, batch: &Batch, experts: &Experts, x: Grid) -> Result<()> {
        let rank = self.ranks.rank;
        let own = if rank.sizes.replicas() > 1 { rank.rows(batch.len()) } else { 0..batch.len() };
        let tokens = &batch.tokens()[own.clone()];
        let (chosen, _) = self.moe.route(&mut self.context, experts, tokens, x.slice_rows(own.clone()))?;
        let mut choices = vec![Vec::new(); rank.sizes.experts];
        for choice in chosen {
            let row = own.start + choice.row;
            let cell = cell(choice.expert, batch.rows[row].position, row);
            experts.loads[cell].update(|load| load.wrapping_add(1));
            choices[experts.map.rank_of(cell)].push(Choice { row, ..choice });
        }
        self.dispatched = Dispatched { own: self.post(|place| encode(&choices[place], x)), choices };
        Ok(())
    }

    pub(super) fn multiply_rows(&mut self, experts: &Experts) -> Result<()> {
        let (messages, hidden) = (self.collect()?, experts.hidden());
        let (mut pairs, mut results) = (Vec::new(), vec![Vec::new(); self.ranks.rank.sizes.experts]);
        for (place, message) in &messages {
            let theirs = decode(message, hidden).ok_or_else(out_of_step)?;
            results[*place] = vec![Vec::new(); theirs.len()];
            pairs.extend(theirs.into_iter().enumerate().map(|(index, (expert, row))| (expert, row, *place, index)));
        }
        pairs.sort_by_key(|&(expert, ..)| expert);
        // In blocks, so that the scratch need not grow with the group.
        for block in pairs.chunk_by(|a, b| a.0 == b.0).flat_map(|of_expert| of_expert.chunks(self.limits.rows)) {
            let expert = experts.held(self.ranks.rank.expert_rank(), block[0].0).ok_or_else(out_of_step)?;
            let inputs = Vec::from_iter(block.iter().map(|(_, row, ..)| to_floats(row)));
            let outputs = self.moe.apply(&mut self.context, experts, expert, inputs.iter().map(Vec::as_slice))?;
            for (output, &(_, _, place, index)) in outputs.into_rows().zip(block) {
                push_floats(&mut results[place][index], output);
            }
        }
        self.dispatched.own = self.post(|place| results[place].concat());
        Ok(())
    }

    pub(super) fn combine_rows(&mut self, mut x: GridMut) -> Result<()> {
        let (messages, row_bytes, mut terms) = (self.collect()?, 4 * x.columns(), Vec::new());
        for (place, results) in &messages {
            let choices = &self.dispatched.choices[*place];
            if results.len() != choices.len() * row_bytes {
                return Err(out_of_step());
            }
            terms.extend(choices.iter().zip(results.chunks(row_bytes)));
        }
        terms.sort_by_key(|(choice, _)| choice.expert);
        x.clear();
        terms.into_iter().for_each(|(choice, result)| add_scaled(x.row(choice.row), choice.weight, &to_floats(result)));
        Ok(())
    }

    pub(super) fn move_to(&mut self, experts: &mut Experts, map: &ExpertMap) -> Result<()> {
        let Some(peers) = self.ranks.peers.clone() else { return Ok(()) };
        let (team, moves) = (self.ranks.rank.expert_team(), map.moves_from(&experts.map));
        for sent in moves.iter().filter(|it| it.from == team.place) {
            let Mlp { gate, up, down } = &experts.held(team.place, sent.expert).ok_or_else(out_of_step)?.weights;
            peers.send(team.ranks[sent.to], Weight::encode(&[gate, up, down]));
        }
        for taken in moves.iter().filter(|it| it.to == team.place) {
            let weights = Weight::decode(&peers.receive(team.ranks[taken.from])?).and_then(|all| all.try_into().ok());
            let [gate, up, down]: [Weight; 3] = weights.ok_or_else(out_of_step)?;
            let copy = Expert::load(&mut self.context, &experts.moe, &Mlp { gate, up, down })?;
            experts.spares[taken.spare] = Some(copy.with_biases(&experts.moe, experts.biases.as_ref(), taken.expert));
        }
        experts.map = map.clone();
        Ok(())
    }
}
