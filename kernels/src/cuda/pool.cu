// Copies between a pool and a staging buffer or another pool, and checksums. Each block takes one piece or span.
#include "common.cuh"

constexpr int THREADS = 256;

struct alignas(16) Piece {
    u8* address;
    u32 bytes, staged_at;
};

struct alignas(16) Span {
    const u32* words;
    u64 bytes;
};

struct alignas(8) Move {
    u8* to;
    const u8* from;
    u64 bytes;
};

// The lists lie in host memory, so only one thread of a block reads its entry.
template <class T> INLINE T own_entry(const T* list) {
    __shared__ T entry;
    if (threadIdx.x == 0) entry = list[blockIdx.x];
    __syncthreads();
    return entry;
}

template <class Word> INLINE void copy_as(u8* to, const u8* from, u32 bytes) {
    for (u32 i = threadIdx.x; i < bytes / sizeof(Word); i += THREADS) ((Word*)to)[i] = ((const Word*)from)[i];
}

INLINE void copy(u8* to, const u8* from, u32 bytes) {
    if (((u64)to | (u64)from | bytes) % 16 == 0) copy_as<uint4>(to, from, bytes);
    else copy_as<u32>(to, from, bytes);
}

KERNEL(THREADS) gather_spans(const Piece* pieces, u8* staging) {
    const Piece piece = own_entry(pieces);
    copy(staging + piece.staged_at, piece.address, piece.bytes);
}

KERNEL(THREADS) scatter_spans(const Piece* pieces, u8* staging) {
    const Piece piece = own_entry(pieces);
    copy(piece.address, staging + piece.staged_at, piece.bytes);
}

KERNEL(THREADS) gather_runs(const Move* moves) {
    const Move move = own_entry(moves);
    copy(move.to, move.from, move.bytes);
}

// baton_kernels::checksum.
KERNEL(THREADS) checksum_spans(const Span* spans, u64* sums) {
    const Span span = own_entry(spans);
    u64 sum = 0;
    for (u64 i = threadIdx.x; 8 * i < span.bytes; i += THREADS) {
        const u64 high = 8 * i + 4 < span.bytes ? span.words[2 * i + 1] : 0;
        sum += mix(high << 32 | span.words[2 * i], i);
    }
    sum = block_reduce<THREADS>(sum, Sum());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
