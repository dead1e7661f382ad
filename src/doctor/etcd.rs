//! Each etcd server that `--etcd` names.

use baton_mesh::directory::{DirectoryError, Etcd};
use futures_util::future::join_all;

use super::{Finding, Verdict};
use crate::flags::MeshFlags;

pub(super) async fn check(mesh: &MeshFlags) -> Vec<Finding> {
    let Some(cluster) = mesh.cluster() else { return Vec::new() };
    let count_workers = async |url: &String| {
        let listed = Etcd { urls: vec![url.clone()], ..cluster.clone() }.watch().await;
        (url.clone(), listed.map(|members| members.borrow().len()))
    };
    judge(&join_all(cluster.urls.iter().map(count_workers)).await, &cluster.prefix)
}

/// One server that answers is enough to run on, but a malformed URL or a refused password stops a start.
fn judge(servers: &[(String, Result<usize, DirectoryError>)], prefix: &str) -> Vec<Finding> {
    let all_are_down = servers.iter().all(|(_, workers)| workers.is_err());
    let judge_one = |(url, workers): &(String, Result<usize, DirectoryError>)| match workers {
        Ok(count) => Verdict::Ok.on("etcd", format!("{url} answers; workers under {prefix}: {count}")),
        Err(error @ DirectoryError::Unreachable { .. }) => Verdict::for_missing(all_are_down).on("etcd", error),
        Err(error) => Verdict::Failure.on("etcd", error),
    };
    servers.iter().map(judge_one).collect()
}

#[cfg(test)]
mod tests {
    use baton_mesh::directory::Location;

    use super::*;

    #[test]
    fn a_silent_server_is_a_failure_only_if_no_other_answers() {
        let silent = || {
            let location = Location::Etcd(Etcd { urls: vec!["b".into()], ..Etcd::default() });
            ("b".into(), Err(DirectoryError::Unreachable { location: location.into(), cause: "refused".into() }))
        };
        let malformed = ("c".into(), Err(DirectoryError::Url { url: "c".into(), problem: "is malformed" }));
        let findings = judge(&[("a".into(), Ok(2)), silent(), malformed], "/p");
        findings[0].assert(Verdict::Ok, "a answers; workers under /p: 2");
        findings[1].assert(Verdict::Warning, "etcd at b");
        findings[2].assert(Verdict::Failure, "is malformed");
        judge(&[silent()], "/p")[0].assert(Verdict::Failure, "refused");
    }
}
