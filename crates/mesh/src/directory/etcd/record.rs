//! What is stored in etcd, and where.

use baton_protocol::Member;
use serde::{Deserialize, Serialize};

/// Rises only with a change that an older reader cannot skip over. A new field is not such a change.
const FORMAT: u64 = 1;

#[derive(Serialize)]
struct Record<'a> {
    format: u64,
    #[serde(flatten)]
    member: &'a Member,
}

/// Ends in a slash, so that `/baton` and `/baton2` share no keys.
pub(super) fn folder(prefix: &str) -> String {
    format!("{}/workers/", prefix.trim_end_matches('/'))
}

/// Holds, under no lease, the record of a worker with each model folder's latest update.
pub(super) fn updates_folder(prefix: &str) -> String {
    format!("{}/updates/", prefix.trim_end_matches('/'))
}

/// Ids are short enough to collide. With the boot id in the key, no process overwrites another's record.
pub(super) fn key(prefix: &str, member: &Member) -> String {
    format!("{}{}.{:016x}", folder(prefix), member.id, member.peer.boot.0)
}

pub(super) fn encode(member: &Member) -> String {
    serde_json::to_string(&Record { format: FORMAT, member }).expect("a member is plain data")
}

pub(super) fn decode(record: &[u8]) -> Result<Member, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u64,
    }
    let junk = |error| format!("it is not a worker's record: {error}");
    match serde_json::from_slice(record).map_err(junk)? {
        Header { format: FORMAT } => serde_json::from_slice(record).map_err(junk),
        Header { format } => Err(format!("it has format {format}, and this version of baton reads format {FORMAT}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use baton_protocol::{BootId, Role};

    /// Running routers read this form. If it has to change, so does `FORMAT`.
    const STORED: &str = concat!(
        r#"{"format":1,"id":"decode-3f2a","role":"decode","#,
        r#""peer":{"boot":18446744073709551614,"address":"[fd00::7]:7000"},"fingerprint":{"model":{"#,
        r#""weights":"1111111111111111111111111111111111111111111111111111111111111111","#,
        r#""tokenizer":"2222222222222222222222222222222222222222222222222222222222222222","#,
        r#""config":"3333333333333333333333333333333333333333333333333333333333333333"},"kv_cache_dtype":"bf16","#,
        r#""layout":"4444444444444444444444444444444444444444444444444444444444444444"},"#,
        r#""limits":{"max_model_len":8192,"max_num_seqs":64,"pages":512}}"#,
    );

    #[test]
    fn the_stored_form_of_format_1_is_fixed() {
        let member = decode(STORED.as_bytes()).unwrap();
        assert_eq!((member.role, member.peer.boot, member.limits.pages), (Role::Decode, BootId(u64::MAX - 1), 512));
        assert_eq!(encode(&member), STORED);
        for prefix in ["/baton", "/baton/"] {
            assert_eq!(key(prefix, &member), "/baton/workers/decode-3f2a.fffffffffffffffe");
        }
    }

    #[test]
    fn a_new_field_is_skipped_but_a_new_format_is_not_read() {
        let extended = STORED.replace(r#""role""#, r#""zone":{"rack":7},"role""#);
        assert_eq!(decode(extended.as_bytes()), decode(STORED.as_bytes()));
        let newer = STORED.replace(r#""format":1"#, r#""format":2"#);
        assert!(decode(newer.as_bytes()).unwrap_err().contains("format 2"));
    }
}
