// Rows on their way to other ranks' experts, and results on their way back. spread.rs has the plan.
#include "tiles.cuh"

constexpr int THREADS = 128;

// One of a row's experts, and where it runs: on which rank, and on which of that rank's lists.
struct alignas(8) Choice {
    u32 place;
    float share;

    INLINE int rank() const { return place >> 20; }
    INLINE int list() const { return place >> 10 & 1023; }
    INLINE int expert() const { return place & 1023; }
};
// No rank has this number.
constexpr u32 NOWHERE = 0xfff00000;

// A *packet* is a row's choices and then its values: in bf16, or as FP8 codes and a scale for each BLOCK of them.
enum Format { BF16, FP8, FP8_POWER_OF_TWO };
constexpr int BLOCK = 128, BLOCKS = div_ceil(HIDDEN, BLOCK), HEADER_BYTES = div_ceil(8 * ACTIVE, 16) * 16;

struct Packets {
    u8* data;
    int pitch, format;

    INLINE u8* operator[](int index) const { return data + i64(index) * pitch; }
};

// Where each of a step's rows goes. A row has one packet for each rank, whatever number of its experts run there.
struct Itinerary {
    Choice* choices;
    // For the first choice on each rank, the packet's number among those for that rank. For the others, -1.
    int* numbers;
    // The packets for each rank. Without these, all ranks get packet `row`.
    int* counts;

    // The packets lie rank by rank.
    INLINE int packet(int pair) const {
        int packet = numbers[pair];
        if (packet < 0) return -1;
        for (int rank = 0; rank < choices[pair].rank(); rank++) packet += counts[rank];
        return packet;
    }
};

// A thread takes each of `padded` rows. The first `rows` have been routed, unless they are padding too.
KERNEL(THREADS) place_rows(const Row* table, int first_row, int rows, int padded, const int* experts,
                           const float* shares, const u32* map, u32* loads, Itinerary to) {
    await_inputs();
    const int row = THREADS * blockIdx.x + threadIdx.x;
    if (row >= padded) return;
    const bool live = row < rows && table[row].slot >= 0;
    const int share = live ? mix(table[row].position, first_row + row) % SHARES : 0;
    Choice own[ACTIVE];
    UNROLL for (int slot = 0; slot < ACTIVE; slot++) {
        const int pair = row * ACTIVE + slot;
        own[slot] = {NOWHERE, 0.0f};
        if (live) {
            const int cell = experts[pair] * SHARES + share;
            own[slot] = {map[cell], shares[pair]};
            atomicAdd(loads + cell, 1);
        }
        bool is_first = live && to.counts;
        UNROLL for (int earlier = 0; earlier < slot; earlier++) is_first &= own[earlier].rank() != own[slot].rank();
        to.choices[pair] = own[slot];
        to.numbers[pair] = is_first ? atomicAdd(to.counts + own[slot].rank(), 1) : -1;
    }
}

// A block takes each row. FP8 is rounded just as a product rounds its inputs, so widening it again loses nothing.
KERNEL(THREADS) pack_rows(Rows x, Itinerary itinerary, Packets packets) {
    __shared__ int targets[ACTIVE];
    await_inputs();
    const int row = blockIdx.x, slot = threadIdx.x;
    if (slot < ACTIVE) targets[slot] = itinerary.counts ? itinerary.packet(row * ACTIVE + slot) : slot == 0 ? row : -1;
    __syncthreads();
    const auto to_each = [&](auto write) {
        for (int target : targets)
            if (target >= 0) write(packets[target]);
    };
    if (slot < ACTIVE) to_each([&](u8* packet) { ((Choice*)packet)[slot] = itinerary.choices[row * ACTIVE + slot]; });
    if (itinerary.choices[row * ACTIVE].place == NOWHERE) return;
    // Whole warps go round, since half of one shares a scale.
    for (int column = 8 * threadIdx.x; column < div_ceil(HIDDEN, 256) * 256; column += 8 * THREADS) {
        const uint4 vector = column < HIDDEN ? *(const uint4*)(x[row] + column) : uint4{};
        if (packets.format == BF16) {
            if (column < HIDDEN) to_each([&](u8* packet) { *(uint4*)(packet + HEADER_BYTES + 2 * column) = vector; });
            continue;
        }
        const Eight values = unpack(vector);
        float size = 1e-10f, zero = 0;
        UNROLL for (int i = 0; i < 8; i++) size = fmaxf(size, fabsf(values[i])), zero = fmaf(values[i], 0.0f, zero);
        float scale = warp_reduce<16>(size, Max()) / FP8_MAX;
        if (packets.format == FP8_POWER_OF_TWO) scale = power_of_two_above(scale);
        // Codes cannot hold a NaN, so it must reach their scale.
        scale += warp_reduce<16>(zero, Sum());
        if (column >= HIDDEN) continue;
        const float inverse = 1 / scale;
        u32 words[2] = {};
        UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= to_fp8(values[i] * inverse) << i % 4 * 8;
        to_each([&](u8* packet) {
            *(uint2*)(packet + HEADER_BYTES + column) = {words[0], words[1]};
            if (column % BLOCK == 0) ((float*)(packet + HEADER_BYTES + BLOCKS * BLOCK))[column / BLOCK] = scale;
        });
    }
}

INLINE float from_fp8(u32 code) { return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f; }

// A block takes each packet. It puts the pairs that run on `rank` on their lists, and gives the others a share of 0.
// Unless `out` is null, it writes the row there.
KERNEL(THREADS) unpack_rows(Packets packets, int rank, Rows out, Counters* counters, int* lists, int capacity,
                            int* own_lists, int* experts, float* shares) {
    await_inputs();
    const int row = blockIdx.x, pair = row * ACTIVE + threadIdx.x;
    const u8* packet = packets[row];
    bool is_here = false;
    if (threadIdx.x < ACTIVE) {
        const Choice choice = ((const Choice*)packet)[threadIdx.x];
        is_here = choice.rank() == rank;
        own_lists[pair] = is_here ? choice.list() : -1;
        experts[pair] = choice.expert();
        shares[pair] = is_here ? choice.share : 0.0f;
        if (is_here) lists[choice.list() * capacity + atomicAdd(&counters[choice.list()].pairs, 1)] = pair;
    }
    if (!__syncthreads_or(is_here) || !out.data) return;
    const u8* values = packet + HEADER_BYTES;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += 8 * THREADS) {
        if (packets.format == BF16) {
            *(uint4*)(out[row] + column) = *(const uint4*)(values + 2 * column);
            continue;
        }
        const uint2 codes = *(const uint2*)(values + column);
        const float scale = ((const float*)(values + BLOCKS * BLOCK))[column / BLOCK];
        Eight wide;
        UNROLL for (int i = 0; i < 8; i++) wide[i] = from_fp8((i < 4 ? codes.x : codes.y) >> i % 4 * 8) * scale;
        store8(out[row] + column, wide);
    }
}

// A block takes each row, and adds up what has come back for its packets.
KERNEL(THREADS) sum_returned(Itinerary itinerary, Rows returned, Rows x) {
    __shared__ int sources[ACTIVE];
    await_inputs();
    const int row = blockIdx.x;
    if (threadIdx.x < ACTIVE) sources[threadIdx.x] = itinerary.packet(row * ACTIVE + threadIdx.x);
    __syncthreads();
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += 8 * THREADS) {
        Eight sum = {};
        UNROLL for (int slot = 0; slot < ACTIVE; slot++) {
            if (sources[slot] < 0) continue;
            const Eight term = load8(returned[sources[slot]] + column);
            UNROLL for (int i = 0; i < 8; i++) sum[i] += term[i];
        }
        store8(x[row] + column, sum);
    }
}
