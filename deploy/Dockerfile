# From the repository's root, with `--target cpu` or `--target cuda`:
#
#   docker build -f deploy/Dockerfile --build-arg SOURCE_COMMIT=$(git rev-parse HEAD) --target cpu -t REPOSITORY:0.1.0-cpu .

# One binary serves both images. It opens CUDA only at run time, and compiles its kernels then.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs-dev librdmacm-dev libclang-14-dev pkg-config
WORKDIR /source
COPY . .
# What `baton --version` shows.
ARG SOURCE_COMMIT
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --features rdma && cp target/release/baton /baton

FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS cuda
# The driver's own libraries come from the host. Ours go in the loader's cache, since a pod may replace LD_LIBRARY_PATH.
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates libibverbs1 librdmacm1 ibverbs-providers libcap2-bin cuda-nvrtc-13-0 libcublas-13-0 \
        'libnccl2=*+cuda13.0' && \
    rm -rf /var/lib/apt/lists/* && \
    echo /usr/local/cuda-13.0/lib64 >/etc/ld.so.conf.d/baton.conf && ldconfig
RUN useradd --uid 65532 --user-group --create-home baton && \
    install -D /usr/bin/setpriv /usr/local/libexec/setpriv-ipc-lock && \
    setcap cap_ipc_lock=ep /usr/local/libexec/setpriv-ipc-lock
COPY --from=build /baton /source/deploy/baton-memlock /usr/local/bin/
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["up", "--host", "0.0.0.0"]

FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates libibverbs1 librdmacm1 ibverbs-providers libcap2-bin && \
    rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --user-group --create-home baton && \
    install -D /usr/bin/setpriv /usr/local/libexec/setpriv-ipc-lock && \
    setcap cap_ipc_lock=ep /usr/local/libexec/setpriv-ipc-lock
COPY --from=build /baton /source/deploy/baton-memlock /usr/local/bin/
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["up", "--host", "0.0.0.0"]
