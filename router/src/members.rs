//! Shares one directory's workers out among a router's models.

use std::sync::Arc;

use baton_mesh::Members;
use baton_models::Pretrained;
use baton_protocol::Member;
use tokio::sync::watch;

use crate::placement::Identity;

/// A router loads no weights, so it tells models apart by their configs and tokenizers.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0} and {1} have the same config and tokenizer, so one router cannot tell their workers apart; give each its own \
     router"
)]
pub struct IndistinctModels(String, String);

/// The workers of each checkpoint. One that belongs to none goes with the first, where it shows as mismatched.
pub fn members_by_model(all: Members, checkpoints: &[Pretrained]) -> Result<Vec<Members>, IndistinctModels> {
    let identities: Vec<Identity> = checkpoints.iter().map(crate::identity).collect();
    let folder = |index: usize| checkpoints[index].folder().display().to_string();
    for (index, identity) in identities.iter().enumerate() {
        let is_same = |other: &Identity| (other.config, other.tokenizer) == (identity.config, identity.tokenizer);
        if let Some(earlier) = identities[..index].iter().position(is_same) {
            return Err(IndistinctModels(folder(earlier), folder(index)));
        }
    }
    Ok((0..identities.len()).map(|index| only_of(index, identities.clone(), all.clone())).collect())
}

fn only_of(index: usize, identities: Vec<Identity>, mut all: Members) -> Members {
    let is_ours = move |member: &&Member| {
        identities.iter().position(|identity| identity.differences(&member.fingerprint).is_empty()).unwrap_or(0)
            == index
    };
    let select = move |all: &mut Members| Arc::new(all.borrow_and_update().iter().filter(&is_ours).cloned().collect());
    let (ours, members) = watch::channel(select(&mut all));
    tokio::spawn(async move { while all.changed().await.is_ok() && ours.send(select(&mut all)).is_ok() {} });
    members
}
