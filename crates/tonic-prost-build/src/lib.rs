//! The three calls that etcd-client's build script makes, answered with a protoc that cargo has fetched.
//!
//! The crate of this name wants a protoc on the `PATH`, or in `PROTOC`. `cargo install --git` reads no setting from the
//! repository that could supply one, but it does follow the `[patch]` that puts this crate in that one's place.

use std::io;

use proc_macro2::TokenStream;
use prost_build::ServiceGenerator;
use tonic_build::CodeGenBuilder;

pub struct Builder;

pub fn configure() -> Builder {
    Builder
}

impl Builder {
    pub fn build_server(self, wanted: bool) -> Self {
        assert!(!wanted, "only clients are generated");
        self
    }

    pub fn compile_protos(self, files: &[&str], includes: &[&str]) -> io::Result<()> {
        let protoc = protoc_bin_vendored::protoc_bin_path().map_err(io::Error::other)?;
        let mut config = prost_build::Config::new();
        config.protoc_executable(protoc).service_generator(Box::new(Clients)).compile_protos(files, includes)
    }
}

/// Hands each service that prost has read to tonic, which writes its client.
struct Clients;

impl ServiceGenerator for Clients {
    fn generate(&mut self, service: prost_build::Service, code: &mut String) {
        let methods = service.methods.iter().cloned().map(Method).collect();
        code.push_str(&CodeGenBuilder::new().generate_client(&Service(service, methods), "super").to_string());
    }
}

struct Service(prost_build::Service, Vec<Method>);

impl tonic_build::Service for Service {
    type Comment = String;
    type Method = Method;

    fn name(&self) -> &str {
        &self.0.name
    }

    fn package(&self) -> &str {
        &self.0.package
    }

    fn identifier(&self) -> &str {
        &self.0.proto_name
    }

    fn methods(&self) -> &[Method] {
        &self.1
    }

    fn comment(&self) -> &[String] {
        &[]
    }
}

struct Method(prost_build::Method);

impl tonic_build::Method for Method {
    type Comment = String;

    fn name(&self) -> &str {
        &self.0.name
    }

    fn identifier(&self) -> &str {
        &self.0.proto_name
    }

    fn codec_path(&self) -> &str {
        "tonic_prost::ProstCodec"
    }

    fn client_streaming(&self) -> bool {
        self.0.client_streaming
    }

    fn server_streaming(&self) -> bool {
        self.0.server_streaming
    }

    fn comment(&self) -> &[String] {
        &[]
    }

    /// All of etcd's messages are its own, and lie in the module above the client's.
    fn request_response_name(&self, above: &str, _well_known_types: bool) -> (TokenStream, TokenStream) {
        let path = |name: &str| format!("{above}::{name}").parse().expect("prost's names are Rust's");
        (path(&self.0.input_type), path(&self.0.output_type))
    }
}
