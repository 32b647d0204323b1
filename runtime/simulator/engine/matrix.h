// Matrix instructions and asynchronous copies. Which lane holds what is as the PTX manual has it.
#pragma once
#include "collectives.h"
#include "halves.h"
#include "memory.h"

enum Format : u32 { F16, BF16, TF32, S8, U8, E4M3, E5M2 };

// Waits for the whole warp at one instruction. True for the lane that goes on first, which does the work of all
// while their operands are still in place.
static bool meet_whole_warp(const char* instruction, const void* operands) {
    Warp& warp = meet(MATRIX, CONVERGED, u64(operands));
    u32 lane = thread->index % LANES;
    if (warp.partners[lane] != ~0u)
        fault(thread->line, 0, "divergent warp: %s needs all 32 lanes, and in warp %u of block %u only 0x%08x reach it",
              instruction, thread->index / LANES, block->index, warp.partners[lane]);
    return lane == 0;
}

template <typename T> static T& operands_of(u32 lane) { return *(T*)block->warps[thread->index / LANES].values[lane]; }

static double element_of(u32 word, u32 index, Format format) {
    u8 byte = word >> 8 * index;
    switch (format) {
        case F16: return ikun_sim_from_half(word >> 16 * index);
        case BF16: return ikun_sim_from_bfloat(word >> 16 * index);
        case TF32: return __builtin_bit_cast(float, word & 0xFFFFE000);  // the low bits are ignored
        case S8: return (signed char)byte;
        case U8: return byte;
        case E5M2: return ikun_sim_from_half(byte << 8);
        case E4M3: break;
    }
    return (byte & 0x7F) == 0x7F ? __builtin_nan("") : 256 * ikun_sim_from_half((byte & 0x80) << 8 | (byte & 0x7F) << 7);
}

struct Registers {
    const u32* given;
    u32* results;
};

// `given` has the registers of a, b and c. Each covers 8 rows (of b, columns) by 16 bytes, four lanes to a row.
EXPORT void ikun_sim_mma(u32 m, u32 k, Format a_format, Format b_format, const u32* given, u32* results) {
    Registers own = {given, results};
    if (!meet_whole_warp("mma.sync", &own)) return;
    u32 per_word = a_format == TF32 ? 1 : a_format <= BF16 ? 2 : 4;
    u32 bands = m / 8, b_words = k / (4 * per_word), a_words = bands * b_words;
    static double a[16][32], b[8][32];
    for (u32 lane = 0; lane < LANES; lane++) {
        const u32* words = operands_of<Registers>(lane).given;
        for (u32 index = 0; index < per_word; index++) {
            u32 first = lane % 4 * per_word + index;
            for (u32 word = 0; word < a_words; word++)
                a[word % bands * 8 + lane / 4][word / bands * 4 * per_word + first] =
                    element_of(words[word], index, a_format);
            for (u32 word = 0; word < b_words; word++)
                b[lane / 4][word * 4 * per_word + first] = element_of(words[a_words + word], index, b_format);
        }
    }
    for (u32 lane = 0; lane < LANES; lane++) {
        auto [words, totals] = operands_of<Registers>(lane);
        for (u32 item = 0; item < 2 * bands; item++) {
            const double *row = a[item / 2 * 8 + lane / 4], *column = b[lane % 4 * 2 + item % 2];
            double sum = 0;
            for (u32 at = 0; at < k; at++) sum += row[at] * column[at];
            u32 before = words[a_words + b_words + item];
            if (a_format == S8 || a_format == U8) totals[item] = before + u32(int(sum));
            else totals[item] = __builtin_bit_cast(u32, float(sum + __builtin_bit_cast(float, before)));
        }
    }
}

struct SimdgroupOperands {
    const float *a, *b, *c;
    float* d;
};

// Metal's 8 x 8 product. Apple does not say which lane holds what; this is what MLX relies on.
EXPORT void ikun_sim_simdgroup_mma(float* d, const float* a, const float* b, const float* c) {
    SimdgroupOperands own = {a, b, c, d};
    if (!meet_whole_warp("simdgroup_multiply_accumulate", &own)) return;
    float left[8][8], right[8][8];
    auto row = [](u32 lane) { return lane / 16 * 4 + lane / 2 % 4; };
    auto column = [](u32 lane, u32 item) { return lane / 8 % 2 * 4 + lane % 2 * 2 + item; };
    for (u32 lane = 0; lane < LANES; lane++)
        for (u32 item = 0; item < 2; item++) {
            left[row(lane)][column(lane, item)] = operands_of<SimdgroupOperands>(lane).a[item];
            right[row(lane)][column(lane, item)] = operands_of<SimdgroupOperands>(lane).b[item];
        }
    for (u32 lane = 0; lane < LANES; lane++)
        for (u32 item = 0; item < 2; item++) {
            double sum = operands_of<SimdgroupOperands>(lane).c[item];
            for (u32 at = 0; at < 8; at++) sum += double(left[row(lane)][at]) * right[at][column(lane, item)];
            operands_of<SimdgroupOperands>(lane).d[item] = sum;
        }
}

// An address in shared memory has 32 bits: here, its distance from the module's table of static arrays.
EXPORT u32 ikun_sim_shared_address(const char* pointer) { return pointer - (const char*)launch->statics; }

static char* shared_pointer(u32 address, u32 size, const char* instruction) {
    char* pointer = (char*)launch->statics + int(address);
    if (find_region(pointer, size, READ, ikun_sim_line)->space != SHARED)
        fault(ikun_sim_line, 0, "wrong address: %s needs one in shared memory", instruction);
    return pointer;
}

struct Row {
    const u16* elements;
    u32* results;
};

// Lanes 8 * i and on give the rows of matrix i, and each lane gets two neighbours in a row (or column) of each.
EXPORT void ikun_sim_ldmatrix(u32 count, bool transposed, u32 address, u32* results) {
    Row own = {nullptr, results};
    if (thread->index % LANES < 8 * count) {
        own.elements = (const u16*)shared_pointer(address, 16, "ldmatrix");
        check_access<READ>((const char*)own.elements, 16, 16, 0);
    }
    if (!meet_whole_warp("ldmatrix", &own)) return;
    for (u32 lane = 0; lane < LANES; lane++)
        for (u32 matrix = 0; matrix < count; matrix++) {
            auto element = [&](u32 along) -> u32 {
                u32 row = transposed ? along : lane / 4, column = transposed ? lane / 4 : along;
                return operands_of<Row>(8 * matrix + row).elements[column];
            };
            operands_of<Row>(lane).results[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
}

// Until its thread has waited for it, a copy may land at any time: so its bytes are no one's to touch.
EXPORT void ikun_sim_copy_async(u32 address, const char* from, u32 size, u32 given) {
    Copy copy = {shared_pointer(address, size, "cp.async"), size, thread->copy_groups, ikun_sim_line};
    if (given > size) fault(copy.line, 0, "cp.async is told to read %u bytes of %u", given, size);
    if (u64(from) % size) fault(copy.line, 0, "misaligned access: cp.async needs a source aligned to %u bytes", size);
    if (given) check_access<READ>(from, given, size, 0);
    check_access<WRITE>(copy.to, size, size, 0);
    memset(copy.to, 0, size);
    memcpy(copy.to, from, given);
    stamp_write(copy.to, size, {running_who(), NEVER, copy.line, WRITE});
    thread->copies.push(copy);
}

EXPORT void ikun_sim_commit_copies() { thread->copy_groups++; }

EXPORT void ikun_sim_await_copies(u32 pending) {
    u32 kept = 0;
    for (const Copy& copy : thread->copies)
        if (copy.group + pending < thread->copy_groups) stamp_write(copy.to, copy.size, {running_who(), now, copy.line, WRITE});
        else thread->copies[kept++] = copy;
    thread->copies.count = kept;
}
