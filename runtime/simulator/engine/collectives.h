// Barriers and warp operations: what a thread waits with, and how the scheduler lets it go on.
#pragma once
#include "fiber.h"
#include "ordering.h"

// In place of a mask: the lanes that reach this very call together, as on Metal.
constexpr u64 CONVERGED = 1ul << 32;

static u32 warp_lanes(u32 warp) {
    u32 left = block_threads - warp * LANES;
    return left < LANES ? left : LANES;
}

__attribute__((always_inline)) static inline Warp& meet(WarpOperation operation, u64 mask, u64 value) {
    u32 lane = thread->index % LANES;
    if (mask != CONVERGED && !(mask >> lane & 1))
        fault(ikun_sim_line, 0, "wrong mask: lane %u calls a warp operation with mask 0x%08lx, which leaves it out",
              lane, mask);
    if (mask == CONVERGED) record_path(thread->path);
    thread->state = AT_WARP;
    thread->operation = operation;
    thread->mask = mask;
    thread->value = value;
    leave_thread();
    return block->warps[thread->index / LANES];
}

EXPORT u64 ikun_sim_shuffle(u64 mask, u64 value, u32 source) {
    Warp& warp = meet(SHUFFLE, mask, value);
    u32 lane = thread->index % LANES;
    if (source >= LANES || !(warp.partners[lane] >> source & 1))
        fault(thread->line, 0, "wrong mask: lane %u shuffles from lane %u, and only lanes 0x%08x take part", lane,
              source, warp.partners[lane]);
    return warp.values[source];
}

EXPORT u32 ikun_sim_ballot(u64 mask, bool holds) {
    Warp& warp = meet(VOTE, mask, holds);
    u32 votes = 0;
    for (u32 lane = 0; lane < LANES; lane++) votes |= u32(warp.values[lane] & 1) << lane;
    return votes & warp.partners[thread->index % LANES];
}

// Copies out every lane's value, and returns the lanes that took part.
EXPORT u32 ikun_sim_gather(u64 mask, u64 value, u64* values) {
    Warp& warp = meet(GATHER, mask, value);
    memcpy(values, warp.values, sizeof warp.values);
    return warp.partners[thread->index % LANES];
}

// In both, `spaces` has a bit for each Space whose accesses the barrier orders.
EXPORT void ikun_sim_warp_barrier(u64 mask, u32 spaces) { meet(SYNC, mask, spaces); }

// Returns for how many threads `holds` holds.
EXPORT u32 ikun_sim_barrier(u32 spaces, bool holds) {
    record_path(thread->path);
    thread->state = AT_BARRIER;
    thread->mask = spaces;
    thread->value = holds;
    leave_thread();
    return block->vote_count;
}

static void share_knowledge(Thread* threads, u32 count, u32 mask) {
    if (links.count == 1) return;
    Ordering all = {};
    for (u32 index = 0; index < count; index++)
        if (mask >> index % LANES & 1) join(all, threads[index].ordering);
    for (u32 index = 0; index < count; index++)
        if (mask >> index % LANES & 1) threads[index].ordering = all;
}

static void order_lanes(Warp& warp, Space space, u32 group) {
    if (!warp.has_pairs) memset(warp.pairs, 0, sizeof warp.pairs);
    warp.has_pairs = true;
    u32 latest[LANES] = {};
    for (u32 lane = 0; lane < LANES; lane++)
        for (u32 other = 0; group >> lane & 1 && other < LANES; other++) {
            u32 time = group >> other & 1 ? now : warp.pairs[space][lane][other];
            if (time > latest[other]) latest[other] = time;
        }
    for (u32 lane = 0; lane < LANES; lane++)
        if (group >> lane & 1) memcpy(warp.pairs[space][lane], latest, sizeof latest);
}

static void release_lanes(u32 warp_index, u32 group) {
    Warp& warp = block->warps[warp_index];
    Thread* lanes = block->threads + warp_index * LANES;
    u32 count = warp_lanes(warp_index);
    for (u32 rest = group; rest; rest &= rest - 1) {
        u32 lane = __builtin_ctz(rest);
        warp.values[lane] = lanes[lane].value;
        warp.partners[lane] = group;
        lanes[lane].state = READY;
    }
    const Thread& first = lanes[__builtin_ctz(group)];
    if (first.operation != SYNC) return;
    now++;
    for (u32 space = DEVICE; space <= SHARED; space++) {
        if (!(first.value >> space & 1)) continue;
        if (__builtin_popcount(group) == count) warp.synced[space] = now;
        else order_lanes(warp, Space(space), group);
    }
    share_knowledge(lanes, count, group);
}

// Lets one group of a warp's waiting lanes go on, if one is complete. No lane of the warp can run.
static bool resolve_warp(u32 warp_index) {
    Thread* lanes = block->threads + warp_index * LANES;
    u32 count = warp_lanes(warp_index), waiting = 0, alive = 0;
    for (u32 lane = 0; lane < count; lane++) {
        waiting |= u32(lanes[lane].state == AT_WARP) << lane;
        alive |= u32(lanes[lane].state != DONE) << lane;
    }
    const Thread* earliest = nullptr;
    u32 converged = 0;
    for (u32 rest = waiting; rest; rest &= rest - 1) {
        u32 lane = __builtin_ctz(rest);
        const Thread& one = lanes[lane];
        if (!one.mask) {  // Of lanes that went different ways, those behind run first, and so catch up.
            long order = earliest ? compare_paths(one.path, earliest->path) : -1;
            if (order < 0) earliest = &one, converged = 0;
            if (order <= 0) converged |= 1u << lane;
            continue;
        }
        u32 group = 0;
        for (u32 other = 0; other < count; other++)
            if (waiting >> other & 1 && lanes[other].mask == one.mask && lanes[other].operation == one.operation)
                group |= 1u << other;
        if (group == (one.mask & alive)) return release_lanes(warp_index, group), true;
    }
    if (converged) return release_lanes(warp_index, converged), true;
    if (!waiting) return false;
    const Thread& stuck = lanes[__builtin_ctz(waiting)];
    fault(stuck.line, 0, "wrong mask: thread %u of block %u waits for lanes 0x%08x, and not all of them make "
          "the same call with the same mask", stuck.index, block->index, stuck.mask);
}

// Lets the block pass its barrier. Every thread has ended or is at one. False if all have ended.
static bool resolve_barrier() {
    Thread* threads = block->threads;
    const Thread* first = threads;
    while (first < threads + block_threads && first->state == DONE) first++;
    if (first == threads + block_threads) return false;
    block->vote_count = 0;
    for (Thread* one = threads; one < threads + block_threads; one++) {
        if (one->state == DONE)
            fault(first->line, 0, "divergent barrier: thread %u of block %u waits at it, and thread %u has ended",
                  first->index, block->index, one->index);
        if (compare_paths(one->path, first->path))
            fault(first->line, one->line, "divergent barrier: threads %u and %u of block %u wait at different ones",
                  first->index, one->index, block->index);
        block->vote_count += one->value;
        one->state = READY;
    }
    now++;
    for (u32 space = DEVICE; space <= SHARED; space++)
        if (first->mask >> space & 1) block->synced[space] = now;
    share_knowledge(threads, block_threads, ~0u);
    return true;
}
