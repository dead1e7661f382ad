//! Reads whose a request is, which decides the cached pages that it shares.

use baton_pages::Digest;
use baton_protocol::{Namespace, random_u64};
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, at_most, expected};
use super::generate::Incoming;

/// Room for the JSON that Claude Code sends as its `metadata.user_id`.
const USER_BYTES_MAX: usize = 1024;

/// Several names for the salt, or for the user, all count: a request shares pages only with those that agree in each.
pub(super) fn read(incoming: &Incoming, request: &Fields, sampling: &Fields) -> Result<Namespace, ApiError> {
    let mut salts = Vec::new();
    for holder in [request, sampling] {
        for name in ["cache_salt", "extra_key"] {
            add_name(&mut salts, holder, name, Namespace::SALT_BYTES_MAX)?;
        }
    }
    // llama.cpp's way to ask that nothing cached is used.
    if request.flag("cache_prompt")? == Some(false) {
        salts.push(random_u64().to_string());
    }
    let mut users = Vec::new();
    add_name(&mut users, request, "user", USER_BYTES_MAX)?;
    add_name(&mut users, request, "safety_identifier", USER_BYTES_MAX)?;
    if let Some(metadata) = request.get("metadata").filter(|metadata| metadata.is_object()) {
        add_name(&mut users, &Fields::at("metadata", metadata)?, "user_id", USER_BYTES_MAX)?;
    }
    let tenant = incoming.tenant.cache_namespace().unwrap_or_default().to_owned();
    Ok(Namespace { tenant, salt: one_name(salts), user: one_name(users), shared_tokens: 0 })
}

fn add_name(names: &mut Vec<String>, fields: &Fields, field: &str, bytes_max: usize) -> Result<(), ApiError> {
    let name = match fields.get(field) {
        None => return Ok(()),
        Some(Value::String(name)) => name.clone(),
        // A user's number, straight from the application's database.
        Some(Value::Number(number)) if field.starts_with("user") => number.to_string(),
        Some(other) => return Err(expected(&fields.path(field), "a string", other)),
    };
    at_most(&fields.path(field), name.len(), bytes_max, "bytes")?;
    if !name.is_empty() && !names.contains(&name) {
        names.push(name);
    }
    Ok(())
}

fn one_name(mut names: Vec<String>) -> String {
    if names.len() <= 1 {
        return names.pop().unwrap_or_default();
    }
    Digest::of(names).as_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}
