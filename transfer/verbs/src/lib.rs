//! RDMA READs over libibverbs.
