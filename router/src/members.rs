//! Shares one directory's workers out among a router's models.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use baton_mesh::Members;
use baton_models::Pretrained;
use baton_pages::Digest;
use baton_protocol::{Member, Provenance};
use tokio::sync::watch;

use crate::placement::Identity;

#[derive(Debug, thiserror::Error)]
#[error("{} is given twice as --model", .0.display())]
pub struct RepeatedModel(PathBuf);

/// What a router, which loads no weights, knows a model's workers by.
struct Marks {
    identity: Identity,
    folder: Digest,
}

/// The workers of each checkpoint.
pub fn members_by_model(mut all: Members, checkpoints: &[Pretrained]) -> Result<Vec<Members>, RepeatedModel> {
    let mut models: Vec<Marks> = Vec::new();
    for checkpoint in checkpoints {
        let folder = Provenance::hash_folder(checkpoint.folder());
        if models.iter().any(|model| model.folder == folder) {
            return Err(RepeatedModel(checkpoint.folder().into()));
        }
        models.push(Marks { identity: crate::identity(checkpoint), folder });
    }
    if models.len() == 1 {
        return Ok(vec![all]);
    }
    let (senders, receivers): (Vec<_>, Vec<_>) = models.iter().map(|_| watch::channel(Arc::default())).unzip();
    tokio::spawn(async move {
        let mut left_out = HashSet::new();
        loop {
            let (mut lists, left_out_before) = (vec![Vec::new(); models.len()], std::mem::take(&mut left_out));
            for member in all.borrow_and_update().iter() {
                if let Some(index) = model_of(member, &models) {
                    lists[index].push(member.clone());
                } else if left_out.insert(member.peer) && !left_out_before.contains(&member.peer) {
                    tracing::warn!(
                        "{} gets no work: several models have its config and tokenizer, and none has its folder's path",
                        member.id
                    );
                }
            }
            for (sender, list) in senders.iter().zip(lists) {
                sender.send_replace(Arc::new(list));
            }
            if all.changed().await.is_err() {
                return;
            }
        }
    });
    Ok(receivers)
}

fn model_of(member: &Member, models: &[Marks]) -> Option<usize> {
    let fits = |index: &usize| models[*index].identity.differences(&member.fingerprint).is_empty();
    let fitting: Vec<usize> = (0..models.len()).filter(fits).collect();
    match fitting[..] {
        // The first model shows it as mismatched.
        [] => Some(0),
        [only] => Some(only),
        // Fine-tunes of one base model differ only in their weights.
        _ => fitting.into_iter().find(|&index| member.provenance.folder == Some(models[index].folder)),
    }
}
