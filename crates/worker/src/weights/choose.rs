//! Which weights a starting worker should have. There is no I/O here.

use std::cmp::Reverse;

use baton_pages::Digest;
use baton_protocol::{Listing, Member, Provenance};

/// A worker remembers this many names of the weights that it and its sources were started with.
const ORIGINS_MAX: usize = 16;

/// What a worker was started with.
pub(crate) struct Own {
    pub tokenizer: Digest,
    pub config: Digest,
    /// Its `files` is `None` if the model's folder has no weights.
    pub provenance: Provenance,
}

impl Own {
    /// The names of its own weights: their files' and, once they have been read, their digest. `--weight-version` is
    /// part of each, so a new name there escapes an update.
    fn origins(&self, digest: Option<Digest>) -> impl Iterator<Item = Digest> {
        let version = self.provenance.version.as_deref().unwrap_or_default();
        self.provenance.files.into_iter().chain(digest).map(|id| Digest::of([id.as_bytes(), version.as_bytes()]))
    }

    /// Stands for `--weight-version` among a worker's origins, which outlast an update. The version itself does not.
    fn version_origin(&self) -> Option<Digest> {
        self.provenance.version.as_ref().map(|version| Digest::of([version]))
    }

    /// The worker whose weights to take, if any. `digest` is that of our own files, if they have been read.
    pub(super) fn leader<'a>(&self, digest: Option<Digest>, listing: &'a Listing) -> Option<&'a Member> {
        let Provenance { folder, files, version, .. } = &self.provenance;
        let fits = |member: &&Member| {
            let model = member.fingerprint.model;
            let has_other_name =
                version.is_some() && member.provenance.version.is_some() && member.provenance.version != *version;
            (model.tokenizer, model.config) == (self.tokenizer, self.config)
                && !member.provenance.dummy
                && !has_other_name
        };
        let live = listing.live.iter().filter(fits);
        if files.is_none() {
            // With nothing to go by, it follows the routers' rule for which weights are the mesh's.
            let remembered = listing.updated.iter().filter(fits).filter(|member| member.provenance.folder == *folder);
            let is_meant =
                |member: &&Member| self.version_origin().is_none_or(|it| member.provenance.origins.contains(&it));
            return live.chain(remembered).filter(is_meant).min_by_key(|member| {
                let theirs = &member.provenance;
                let is_renamed = version.is_some() && theirs.version != *version;
                (is_renamed, theirs.folder != *folder, Reverse(theirs.updated_us()), theirs.started_us)
            });
        }
        let has_ours =
            |member: &&Member| member.provenance.files == *files || Some(member.fingerprint.model.weights) == digest;
        let succeeds_ours = |member: &&Member| {
            let Some(update) = &member.provenance.update else { return false };
            let replaces_ours = version.is_none() && digest.is_some_and(|digest| update.replaces.contains(&digest));
            replaces_ours || self.origins(digest).any(|origin| member.provenance.origins.contains(&origin))
        };
        let all = live.chain(listing.updated.iter().filter(fits));
        all.filter(|member| has_ours(member) || succeeds_ours(member))
            .max_by_key(|member| member.provenance.updated_us())
    }

    /// What to tell the directory of weights that are the leader's, or else our own.
    pub(super) fn provenance(&self, digest: Option<Digest>, leader: Option<&Member>) -> Provenance {
        let origins_with = |digest| Vec::from_iter(self.origins(digest).chain(self.version_origin()));
        let mut ours = Provenance { origins: origins_with(digest), ..self.provenance.clone() };
        let Some(Member { provenance: theirs, fingerprint, .. }) = leader else { return ours };
        if theirs.update.is_none() && ours.files.is_some() {
            ours.origins = origins_with(Some(fingerprint.model.weights));
            return ours;
        }
        let mut origins = theirs.origins.clone();
        origins.extend(ours.origins.iter().filter(|origin| !theirs.origins.contains(origin)));
        origins.truncate(ORIGINS_MAX);
        let Provenance { files, ref version, ref update, .. } = *theirs;
        Provenance { files, origins, dummy: false, version: version.clone(), update: update.clone(), ..ours }
    }
}

#[cfg(test)]
mod tests {
    use baton_pages::{CacheDtype, Fingerprint, ModelId};
    use baton_protocol::{BootId, Limits, ModelSource, Peer, Role, WeightUpdate};

    use super::*;

    fn id(name: &str) -> Digest {
        Digest::of([name])
    }

    fn own(files: Option<&str>, version: Option<&str>) -> Own {
        let (files, version) = (files.map(id), version.map(String::from));
        let provenance = Provenance { folder: Some(id("folder")), files, version, ..Provenance::default() };
        Own { tokenizer: id("same"), config: id("same"), provenance }
    }

    /// It was started at `started_us` with `weights`, from the files called so.
    fn member(started_us: u64, files: &str, weights: &str) -> Member {
        let model = ModelId { weights: id(weights), tokenizer: id("same"), config: id("same") };
        Member {
            id: weights.into(),
            followers: Vec::new(),
            role: Role::Decode,
            peer: Peer { boot: BootId(started_us), address: ([127, 0, 0, 1], 1).into() },
            fingerprint: Fingerprint {
                model,
                kv_cache_dtype: CacheDtype::Bf16,
                layout: id("same"),
                draft_layer: false,
            },
            limits: Limits { max_model_len: 1, max_num_seqs: 1, pages: 1, state_slots: 0 },
            provenance: Provenance { started_us, ..own(Some(files), None).provenance(Some(id(weights)), None) },
        }
    }

    fn updated(mut member: Member, at_us: u64, weights: &str) -> Member {
        let (source, files) =
            (ModelSource { model: weights.into(), revision: None }, Some(id(&format!("{weights} files"))));
        let replaces = vec![std::mem::replace(&mut member.fingerprint.model.weights, id(weights))];
        member.provenance.update = Some(WeightUpdate { at_us, source, weights: id(weights), files, replaces });
        Member { id: weights.into(), provenance: Provenance { files, ..member.provenance }, ..member }
    }

    fn takes(own: &Own, digest: Option<&str>, live: &[Member], updated: &[Member]) -> Option<String> {
        let listing = Listing { live: live.to_vec(), updated: updated.to_vec() };
        own.leader(digest.map(id), &listing).map(|member| member.id.clone())
    }

    #[test]
    fn a_peer_stands_in_only_for_the_same_files_or_for_none() {
        let live = [member(2, "stray files", "stray"), member(1, "a files", "a")];
        assert_eq!(takes(&own(Some("a files"), None), None, &live, &[]).unwrap(), "a");
        assert_eq!(takes(&own(Some("other files"), None), None, &live, &[]), None);
        assert_eq!(takes(&own(None, None), None, &live, &[]).unwrap(), "a");
        assert_eq!(takes(&Own { config: id("other"), ..own(None, None) }, None, &live, &[]), None);
    }

    #[test]
    fn a_version_is_taken_only_from_its_own_workers_even_after_their_update() {
        let named = Member {
            provenance: own(Some("b files"), Some("v1")).provenance(Some(id("b")), None),
            ..member(2, "b files", "b")
        };
        let after = [updated(
            Member { provenance: Provenance { version: None, ..named.provenance.clone() }, ..named.clone() },
            10,
            "c",
        )];
        let before = [member(1, "a files", "a"), named];
        assert_eq!(takes(&own(None, Some("v1")), None, &before, &[]).unwrap(), "b");
        assert_eq!(takes(&own(None, Some("v1")), None, &after, &[]).unwrap(), "c");
        for live in [&before[..], &after[..]] {
            assert_eq!(takes(&own(None, Some("v2")), None, live, &[]), None);
            assert_eq!(takes(&own(Some("b files"), Some("v2")), None, live, &[]), None);
        }
    }

    #[test]
    fn the_latest_update_of_a_workers_own_weights_replaces_them_even_if_nobody_has_it_now() {
        let a = member(1, "a files", "a");
        let b = updated(a.clone(), 10, "b");
        let c = updated(b.clone(), 20, "c");
        for (live, remembered) in [(&[a, c.clone(), b][..], &[][..]), (&[], &[c])] {
            let takes = |files, version, digest| takes(&own(files, version), digest, live, remembered);
            assert_eq!(takes(Some("a files"), None, None).unwrap(), "c");
            assert_eq!(takes(None, None, None).unwrap(), "c");
            assert_eq!(takes(Some("a copy"), None, None), None);
            assert_eq!(takes(Some("a copy"), None, Some("a")).unwrap(), "c");
            assert_eq!(takes(Some("a copy"), None, Some("b")).unwrap(), "c");
            assert_eq!(takes(Some("d files"), None, Some("d")), None);
            assert_ne!(takes(Some("a files"), Some("back"), Some("a")).as_deref(), Some("c"));
        }
    }
}
