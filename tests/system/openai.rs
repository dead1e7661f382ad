//! OpenAI's own Python package against a mesh. `tests/run` installs it.

use std::env;

use crate::harness::{Mesh, Model, Process, repository};

#[test]
fn the_openai_package_works() {
    let python = env::var_os("CLIENT_PYTHON").map_or_else(|| repository("target/tests/venv/bin/python"), Into::into);
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--served-model-name tiny --api-key secret");
    let without_workers = Mesh::router(&model, "--served-model-name tiny");
    let waiting = Mesh::router(&model, "--served-model-name tiny --without-prefill wait");
    let _decode = waiting.worker("decode", "");

    let mut check = mesh.home.command(python);
    check.arg(repository("tests/clients/check_openai.py")).args([&mesh.url, &without_workers.url, &waiting.url]);
    assert!(Process::spawn(&mut check).wait().success().contains("passed"));
}
