//! The schemas that pydantic and zod write, against a mesh. `tests/run` installs pydantic and the validator.

use std::env;

use crate::harness::{Mesh, Model, Process, repository};

#[test]
fn answers_to_pydantics_and_zods_schemas_validate() {
    let python = env::var_os("CLIENT_PYTHON").map_or_else(|| repository("target/tests/venv/bin/python"), Into::into);
    let mesh = Mesh::up(&Model::small("llama"), "--served-model-name tiny --prefill 0");
    let mut check = mesh.home.command(python);
    check.arg(repository("tests/clients/check_schemas.py")).arg(&mesh.url);
    assert!(Process::spawn(&mut check).wait().success().contains("passed"));
}
