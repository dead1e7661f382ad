//! The Python packages that agents are built on, against a mesh. `tests/run` installs them.

use std::env;

use crate::harness::{Mesh, Model, Process, repository};

fn check(mesh: &Mesh, script: &str, arguments: &[&str]) {
    let python = env::var_os("CLIENT_PYTHON").map_or_else(|| repository("target/tests/venv/bin/python"), Into::into);
    let mut check = mesh.home.command(python);
    check.arg(repository("tests/clients").join(script)).args(arguments);
    // The packages are set up as their users do it, and send nothing anywhere else.
    check.env("ANTHROPIC_BASE_URL", &mesh.url).env("ANTHROPIC_API_KEY", "secret").env_remove("ANTHROPIC_AUTH_TOKEN");
    check.env("OPENAI_BASE_URL", format!("{}/v1", mesh.url)).env("OPENAI_API_KEY", "secret");
    check.env("OPENAI_AGENTS_DISABLE_TRACING", "1").env("no_proxy", "127.0.0.1");
    assert!(Process::spawn(&mut check).wait().success().contains("passed"));
}

#[test]
fn the_packages_read_streams_calls_forms_and_errors() {
    check(&Mesh::up(&Model::small("llama"), "--served-model-name tiny --api-key secret"), "check_agents.py", &[]);
}

#[cfg(feature = "hub-tests")]
#[test]
fn granite_decides_to_call_and_answers_from_the_result_through_each_package() {
    let home = crate::harness::Home::new();
    let published = home.run("download --model ibm-granite/granite-3.1-1b-a400m-instruct").success();
    // The packages name no temperature, so a greedy default takes chance out of the test.
    let folder = home.path().join("granite");
    std::fs::create_dir(&folder).unwrap();
    for file in std::fs::read_dir(published.trim_end()).unwrap().map(Result::unwrap) {
        if file.file_name() != "generation_config.json" {
            std::os::unix::fs::symlink(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
    std::fs::write(folder.join("generation_config.json"), r#"{"temperature": 0, "eos_token_id": 0}"#).unwrap();

    let mut up =
        home.baton("up --served-model-name granite --api-key secret --max-model-len 512 --kv-cache-tokens 4096");
    let mesh = Mesh::up_by(up.arg("--model").arg(folder), home);
    for package in ["anthropic", "openai", "openai-agents", "pydantic-ai"] {
        check(&mesh, "check_agent_loops.py", &[package]);
    }
}
