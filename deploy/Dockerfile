# From the repository's root:
#
#   docker build -f deploy/Dockerfile --target cpu  -t REPOSITORY:0.1.0-cpu  .
#   docker build -f deploy/Dockerfile --target cuda -t REPOSITORY:0.1.0-cuda .

# One binary serves both images. It opens CUDA only at run time, and compiles its kernels then.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs-dev librdmacm-dev libclang-14-dev pkg-config
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --features rdma && cp target/release/baton /baton

FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS cuda
# The driver's own libraries come from the host. A program with a capability ignores LD_LIBRARY_PATH, hence ldconfig.
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates libibverbs1 librdmacm1 ibverbs-providers libcap2-bin cuda-nvrtc-13-0 libcublas-13-0 \
        'libnccl2=*+cuda13.0' && \
    rm -rf /var/lib/apt/lists/* && \
    echo /usr/local/cuda-13.0/lib64 >/etc/ld.so.conf.d/baton.conf && ldconfig && \
    useradd --uid 65532 --user-group --create-home baton
COPY --from=build /baton /usr/local/bin/baton
# RDMA locks memory, and only a file can give IPC_LOCK to a user other than root. It is a copy because such a file does
# not start in a container that lacks the capability.
RUN cp /usr/local/bin/baton /usr/local/bin/baton-memlock && setcap cap_ipc_lock=ep /usr/local/bin/baton-memlock
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["up", "--host", "0.0.0.0"]

FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates libibverbs1 librdmacm1 ibverbs-providers libcap2-bin && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --uid 65532 --user-group --create-home baton
COPY --from=build /baton /usr/local/bin/baton
RUN cp /usr/local/bin/baton /usr/local/bin/baton-memlock && setcap cap_ipc_lock=ep /usr/local/bin/baton-memlock
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["up", "--host", "0.0.0.0"]
