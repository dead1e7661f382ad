//! The flags of vLLM and SGLang that Baton does not have. docs/from-vllm.md is the user's view of this table.
//!
//! A command's own flags are looked up first, so a row stops applying as soon as Baton has a flag of its name.

/// What becomes of a flag.
#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// A switch that asks for what Baton does anyway, or tunes a part that it does not have.
    IgnoreSwitch,
    /// The same, with any value.
    IgnoreValue,
    /// Only these values change nothing. Any other is refused with the advice.
    IgnoreOnly(&'static [&'static str], &'static str),
    /// It would change what is served, so the start stops with this advice.
    Refuse(&'static str),
}

use Treatment::{IgnoreOnly, IgnoreSwitch, IgnoreValue, Refuse};

/// vLLM's abbreviations, which have one dash.
pub(super) const SHORT_NAMES: [(&str, &str); 12] = [
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dcp", "decode-context-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-q", "quantization"),
    ("-cc", "compilation-config"),
    ("-O", "optimization-level"),
    ("-O0", "enable-torch-compile"),
    ("-O1", "enable-torch-compile"),
    ("-O2", "enable-torch-compile"),
    ("-O3", "enable-torch-compile"),
];

const USE_REPLICAS: &str = "use --prefill N and --decode N for more workers, or --expert-parallel-size N for \
    replicas that share a model's experts";
const USE_HOST_CACHE: &str = "use --host-cache-tokens N to keep KV pages in host memory";

/// Names are separated by spaces.
const TABLE: &[(&str, Treatment)] = &[
    // Always on.
    (
        "enable-prefix-caching enable-chunked-prefill enable-auto-tool-choice enable-prompt-tokens-details \
         enable-cache-report enable-request-id-headers enable-metrics enable-tokenizer-info-endpoint \
         enable-ssl-refresh async-scheduling enable-mixed-chunk enable-priority-scheduling enable-dp-attention \
         enable-dp-lm-head enable-reasoning enable-prompt-embeds trust-request-chat-template",
        IgnoreSwitch,
    ),
    // Always off. No code from a checkpoint is ever run.
    (
        "trust-remote-code disable-log-requests disable-log-stats disable-uvicorn-access-log disable-fastapi-docs \
         disable-custom-all-reduce disable-frontend-multiprocessing disable-cascade-attn skip-server-warmup \
         enable-torch-compile enable-p2p-check use-v2-block-manager use-tqdm-on-load \
         disable-hybrid-kv-cache-manager enable-server-load-tracking enable-dbo enable-two-batch-overlap show-time-cost \
         disable-shared-experts-fusion disable-flashinfer-autotune enable-flashinfer-autotune enable-nccl-nvls \
         stream-output enable-memory-saver",
        IgnoreSwitch,
    ),
    // They tune kernels, processes or logs that Baton does not have, and change no answer.
    (
        "swap-space block-size page-size attention-backend sampling-backend grammar-backend guided-decoding-backend \
         distributed-executor-backend compilation-config cuda-graph-max-bs cuda-graph-bs cuda-graph-sizes \
         cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture torch-compile-max-bs \
         num-scheduler-steps api-server-count tokenizer-worker-num uvicorn-log-level log-level-http max-log-len \
         decode-log-interval disable-access-log-for-endpoints schedule-conservativeness scheduling-policy \
         schedule-policy prefix-caching-hash-algo chat-template-content-format max-parallel-loading-workers \
         safetensors-load-strategy code-revision watchdog-timeout stream-interval sse-keep-alive-interval \
         long-prefill-token-threshold max-num-partial-prefills limit-mm-per-prompt all2all-backend moe-a2a-backend \
         optimization-level moe-backend moe-runner-backend decode-attention-backend prefill-attention-backend nccl-port \
         mm-processor-cache-gb mm-encoder-tp-mode model-loader-extra-config num-continuous-decode-steps \
         ignore-patterns mm-processor-cache-type",
        IgnoreValue,
    ),
    ("decode-context-parallel-size", IgnoreOnly(&["1"], "a context stays whole; use --tensor-parallel-size N")),
    ("data-parallel-size dp-size dp data-parallel-size-local", IgnoreOnly(&["1"], USE_REPLICAS)),
    ("enable-expert-parallel enable-ep-moe", Refuse("use --expert-parallel-size N, where N is the number of GPUs")),
    (
        "dtype",
        IgnoreOnly(
            &["auto", "bfloat16", "bf16"],
            "use --dtype auto: activations are bf16 on a GPU, float32 on the CPU",
        ),
    ),
    (
        "quantization",
        IgnoreOnly(
            &["None", "compressed-tensors"],
            "leave it out and use a quantised checkpoint, whose format is read from its own files",
        ),
    ),
    ("seed random-seed", IgnoreOnly(&["0"], "use `seed` in each request")),
    (
        "tokenizer-mode",
        IgnoreOnly(
            &["auto", "hf", "slow", "deepseek_v32", "deepseek_v4"],
            "leave it out to use the checkpoint's own tokenizer",
        ),
    ),
    ("config-format", IgnoreOnly(&["auto", "hf"], "use a checkpoint that has a config.json")),
    ("model-impl", IgnoreOnly(&["auto", "vllm", "sglang"], "leave it out to use Baton's own engine")),
    ("task runner", IgnoreOnly(&["auto", "generate"], "Baton only generates text; use another server for the rest")),
    ("response-role", IgnoreOnly(&["assistant"], "answers always have the role `assistant`; use that")),
    ("logprobs-mode", IgnoreOnly(&["raw_logprobs"], "logprobs are always the model's own; use raw_logprobs")),
    ("max-logprobs", IgnoreOnly(&["20"], "a request may ask for up to 20; leave it out to use that limit")),
    (
        "generation-config sampling-defaults",
        IgnoreOnly(
            &["auto", "model"],
            "defaults come from generation_config.json; use sampling fields in each request",
        ),
    ),
    ("override-generation-config", Refuse("use sampling fields in each request, or edit generation_config.json")),
    ("cpu-offload-gb", IgnoreOnly(&["0"], "weights stay on the GPU; use --tensor-parallel-size N or --device cpu")),
    ("kv-offloading-size enable-hierarchical-cache hicache-ratio hicache-size", Refuse(USE_HOST_CACHE)),
    ("hicache-storage-backend kv-offloading-backend", Refuse("use --kv-store with a folder or an s3:// URL")),
    ("kv-cache-memory-bytes num-gpu-blocks-override", Refuse("use --kv-cache-tokens N")),
    ("calculate-kv-scales", Refuse("use --kv-cache-dtype fp8 alone, which stores its scales with each token")),
    ("no-enable-chunked-prefill", Refuse("prompts always go in chunks; use --max-num-batched-tokens for their size")),
    ("max-prefill-tokens", Refuse("use --max-num-batched-tokens N")),
    ("no-async-scheduling disable-overlap-schedule", Refuse("use --overlap-steps off")),
    (
        "speculative-config speculative-algorithm speculative-model speculative-draft-model-path \
         speculative-eagle-topk speculative-num-draft-tokens",
        Refuse("use --num-speculative-tokens N, which drafts with the checkpoint's own MTP layer"),
    ),
    (
        "kv-transfer-config disaggregation-mode disaggregation-transfer-backend disaggregation-bootstrap-port",
        Refuse("use `baton prefill` and `baton decode`, or --prefill N and --decode N; they find their own transport"),
    ),
    (
        "enable-lora lora-modules lora-paths max-loras max-lora-rank max-cpu-loras",
        Refuse("Baton has no adapters; merge one into the checkpoint and use --model with that folder"),
    ),
    (
        "tokenizer tokenizer-path tokenizer-revision skip-tokenizer-init hf-config-path",
        Refuse("use --model with a folder that holds the files which you want"),
    ),
    (
        "hf-overrides json-model-override-args rope-scaling rope-theta",
        Refuse("use --model with a folder whose config.json has those values"),
    ),
    ("structured-outputs-config", Refuse("use `response_format` in each request; it needs no setting here")),
    ("kv-events-config", Refuse("leave it out to use Baton's router, which follows the workers' caches itself")),
    ("eplb-config", Refuse("use --num-redundant-experts N and --eplb-step-interval N")),
    ("max-queued-requests", Refuse("the queue has a fixed length; use --max-request-memory to bound what it holds")),
    ("download-dir", Refuse("use the variable HF_HUB_CACHE")),
    ("hf-token", Refuse("use the variable HF_TOKEN")),
    ("base-gpu-id", IgnoreOnly(&["0"], "use --device cuda:N, or the variable CUDA_VISIBLE_DEVICES")),
    ("otlp-traces-endpoint enable-trace", Refuse("use the variable OTEL_EXPORTER_OTLP_ENDPOINT")),
    ("default-chat-template-kwargs", Refuse("use `chat_template_kwargs` in each request, or --chat-template")),
    ("return-tokens-as-token-ids", Refuse("use `return_tokens_as_token_ids` in each request")),
    ("enable-force-include-usage", Refuse("use `stream_options.include_usage` in each request")),
    ("allow-auto-truncate", Refuse("a prompt is never cut; use /tokenize to shorten one yourself")),
    ("tool-parser-plugin reasoning-parser-plugin", Refuse("use --tool-call-parser or --reasoning-parser by name")),
    ("enable-log-outputs", Refuse("no prompt or answer is ever logged; use --enable-log-requests for the rest")),
    ("allowed-methods allowed-headers allow-credentials", Refuse("use --allowed-origins alone")),
    ("ssl-cert-reqs", IgnoreOnly(&["0"], "clients' certificates are not checked; use --api-key-file, or a proxy")),
    ("ssl-ca-certs ssl-ciphers", Refuse("use --ssl-certfile with the whole chain, and a proxy for anything more")),
    ("root-path middleware uds", Refuse("use a proxy in front of --host and --port")),
    ("disable-sliding-window", Refuse("leave it out to use the window as the longest sequence, as Baton does")),
    ("headless", Refuse("use `baton prefill` or `baton decode` with --join or --etcd")),
    ("enable-sleep-mode", Refuse("use `baton scale` to give a worker's GPU back")),
    ("nnodes node-rank dist-init-addr", Refuse("use it with `baton prefill` or `baton decode`, run on each node")),
];

pub(super) fn treatment(name: &str) -> Option<Treatment> {
    let row = TABLE.iter().find(|(names, _)| names.split(' ').any(|known| known == name))?;
    Some(row.1)
}
