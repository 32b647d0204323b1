// Checks every load and store: bounds, alignment and races.
#pragma once
#include "ordering.h"

// The history of a few bytes: the last plain write, and two of the reads and atomics since.
struct Cell {
    Access write, others[2];
    Knowledge released;
};

// A cell covers 1 << shift bytes: as many as the narrowest access so far.
struct Shadow {
    Cell* cells;
    u32 shift;
};

constexpr u64 MOST_DYNAMIC_SHARED = 227 << 10;
constexpr u64 MAX_CELLS = 1ul << 25;  // 1.3 GB of history; larger buffers are checked for bounds alone

// A block's own copy of a shared array. The kernel sees one address, so copies are swapped in and out.
struct SharedCopy {
    char* saved;
    Shadow shadow;
    bool in_use;
};

struct Region : Span {
    Shadow shadow;
};

static List<Region> regions;
static Region* recent_regions[64];  // by source line

static Region* find_region(const char* address, u64 size, Kind kind, u32 line) {
    Region* nearest = nullptr;
    u64 least = ~0ul;
    for (Region& region : regions) {
        u64 offset = address - region.base;
        if (offset <= region.size && size <= region.size - offset) return &region;
        u64 distance = address < region.base ? -offset : offset < region.size ? 0 : offset - region.size;
        if (distance < least) nearest = &region, least = distance;
    }
    const char* verb = kind == READ || kind == ATOMIC_READ ? "reads" : "writes";
    if (least > 1ul << 20)
        fault(line, 0, "out of bounds: thread %u of block %u %s %lu bytes far from every buffer", thread->index,
              block->index, verb, size);
    fault(line, 0, "out of bounds: thread %u of block %u %s %lu bytes at byte %ld of `%s`, which has %lu",
          thread->index, block->index, verb, size, address - nearest->base, nearest->name, nearest->size);
}

static void fill_with_poison(char* bytes, u64 size) {
    for (u64 index = 0; index < size; index++) bytes[index] = index & 1 ? u8(POISON >> 8) : u8(POISON);
}

static Shadow& shared_shadow(Region& region, u32 line) {
    SharedCopy& copy = block->shared[&region - regions.items];
    if (!copy.in_use) {
        copy.in_use = true;
        fill_with_poison(region.base, region.size);
        if ((block->shared_bytes += region.size) > launch->shared_limit)
            fault(line, 0, "too much shared memory: with `%s` a block uses %u bytes, and may have %u", region.name,
                  block->shared_bytes, launch->shared_limit);
    }
    return copy.shadow;
}

static void swap_shared(bool leaving) {
    for (u32 index = 0; index < regions.count; index++) {
        SharedCopy& copy = block->shared[index];
        Region& region = regions[index];
        if (!copy.in_use) continue;
        if (!copy.saved) copy.saved = checked((char*)malloc(region.size));
        memcpy(leaving ? copy.saved : region.base, leaving ? region.base : copy.saved, region.size);
    }
}

static void refine(Shadow& shadow, u64 size, u32 shift) {
    u64 count = (size >> shift) + 1;
    Cell* cells = count > MAX_CELLS ? nullptr : checked((Cell*)calloc(count, sizeof(Cell)));
    if (cells && shadow.cells)
        for (u64 index = 0; index < count; index++) {
            const Cell& old = shadow.cells[index >> (shadow.shift - shift)];
            if (old.write.time || old.others[0].time) cells[index] = old;
        }
    free(shadow.cells);
    shadow = {cells, cells ? shift : 0};
}

constexpr Shadow EMPTY_SHADOW = {nullptr, 64};

[[noreturn]] static void report_race(const Region& region, u64 offset, const Access& earlier, const Access& later) {
    static const char* const does[] = {"reads", "writes", "atomically reads", "atomically writes", "atomically updates"};
    static const char* const did[] = {"read", "wrote", "atomically read", "atomically wrote", "atomically updated"};
    bool same_block = earlier.who / block_threads == block->index;
    fault(later.line, earlier.line,
          "race %s: thread %u of block %u %s byte %lu of `%s`, which thread %u of block %u %s, with no %s between",
          same_block ? "in a block" : "between blocks", thread->index, block->index, does[later.kind], offset,
          region.name, earlier.who % block_threads, earlier.who / block_threads, did[earlier.kind],
          same_block ? "barrier" : "fences and flag");
}

static inline bool conflict(Kind earlier, Kind later) {
    if (later == WRITE) return true;
    return earlier == READ ? later >= ATOMIC_WRITE : earlier >= ATOMIC_WRITE && later == READ;
}

static inline void check_cell(Cell& cell, const Region& region, u64 offset, const Access& access, bool exclusive) {
    Kind kind = access.kind;
    if (cell.write.time == NEVER)
        fault(access.line, cell.write.line, "copy not awaited: thread %u of block %u touches byte %lu of `%s`, and "
              "thread %u has not waited for its cp.async to there", thread->index, block->index, offset, region.name,
              cell.write.who % block_threads);
    if (!ordered(cell.write, region.space)) report_race(region, offset, cell.write, access);
    for (const Access& other : cell.others)
        if (other.time && conflict(other.kind, kind) && !ordered(other, region.space))
            report_race(region, offset, other, access);
    if (exclusive) {
        cell = {access};
    } else {
        const Access& first = cell.others[0];
        bool supersedes = (first.kind == kind || !first.time) && ordered_in_block(first, region.space);
        cell.others[!supersedes] = access;
    }
    Ordering& ordering = thread->ordering;
    if (kind == ATOMIC_READ || kind == ATOMIC_UPDATE) ordering.observed = join(ordering.observed, cell.released);
    if (kind == ATOMIC_WRITE) cell.released = ordering.released;
    if (kind == ATOMIC_UPDATE) cell.released = join(cell.released, ordering.released);
}

template <Kind KIND> static inline void check_access(const char* address, u64 size, u32 alignment, u32 line) {
    if (u64(address - thread->stack) < launch->stack_size) return;
    if (!line) line = ikun_sim_line;  // in a dialect's header: the line that called it
    Region*& recent = recent_regions[line % 64];
    if (!recent || u64(address - recent->base) >= recent->size || size > u64(recent->base + recent->size - address))
        recent = find_region(address, size, KIND, line);
    Region& region = *recent;
    u64 offset = address - region.base;
    if ((u64)address & (alignment - 1))
        fault(line, 0, "misaligned access: thread %u of block %u needs %u-byte alignment at byte %lu of `%s`",
              thread->index, block->index, alignment, offset, region.name);
    if (region.alignment && alignment > region.alignment)
        fault(line, 0, "misaligned access: it needs %u-byte alignment, and `%s` is declared with %u", alignment,
              region.name, region.alignment);
    if (region.space == READ_ONLY) {
        if (KIND != READ && KIND != ATOMIC_READ) fault(line, 0, "write to `%s`, which is read-only", region.name);
        return;
    }
    if (KIND >= ATOMIC_READ) {
        ikun_sim_line = line;
        if (KIND != ATOMIC_UPDATE && region.space == DEVICE) allow_pause();
        count_poll(KIND);
    }
    Shadow& shadow = region.space == SHARED ? shared_shadow(region, line) : region.shadow;
    if (u32 shift = __builtin_ctzl(offset | size | 16); shift < shadow.shift) refine(shadow, region.size, shift);
    if (!shadow.cells) return;

    // A flag has a value before it is raised, so reading it early is harmless. What held poison is data, and
    // must be handed over in order even where it is volatile.
    bool is_first_value = KIND == ATOMIC_WRITE && (size == 4 || size == 8) && *(const u32*)address == u32(POISON);
    Access access = {running_who(), now, line, KIND};
    for (u64 at = offset; at < offset + size; at += 1ul << shadow.shift) {
        Cell& cell = shadow.cells[at >> shadow.shift];
        bool overwrites_first_value = KIND == ATOMIC_WRITE && cell.write.kind == ATOMIC_WRITE;
        if (overwrites_first_value && !ordered(cell.write, region.space)) continue;  // colliding scatters
        check_cell(cell, region, at, access, KIND == WRITE || is_first_value);
    }
}

// Replaces the last write to shared bytes that have just been written, or that a copy holds.
static void stamp_write(const char* address, u64 size, Access write) {
    Region& region = *find_region(address, size, WRITE, write.line);
    Shadow& shadow = shared_shadow(region, write.line);
    for (u64 at = address - region.base, end = at + size; at < end; at += 1ul << shadow.shift)
        shadow.cells[at >> shadow.shift].write = write;
}

static void add_regions(const Span* spans) {
    for (; spans->name; spans++) {
        regions.push({*spans, EMPTY_SHADOW});
        if (spans->size == MOST_DYNAMIC_SHARED && spans->space == SHARED)  // no static array can be so large
            regions[regions.count - 1].size = launch->dynamic_shared;
    }
}

static void release_regions() {
    for (Region& region : regions) free(region.shadow.cells);
    regions.count = 0;
    memset(recent_regions, 0, sizeof recent_regions);
}

#define ACCESS_HOOK(name, kind)                                                       \
    EXPORT void name(const char* address, u64 size, u32 alignment, u32 line) {        \
        check_access<kind>(address, size, alignment, line);                           \
    }

ACCESS_HOOK(ikun_sim_read, READ)
ACCESS_HOOK(ikun_sim_write, WRITE)
ACCESS_HOOK(ikun_sim_atomic_read, ATOMIC_READ)
ACCESS_HOOK(ikun_sim_atomic_write, ATOMIC_WRITE)
ACCESS_HOOK(ikun_sim_atomic_update, ATOMIC_UPDATE)

EXPORT void ikun_sim_fence(bool device_wide) { fence(device_wide); }

// `check` is the number that Clang gives the sanitizer check that failed.
EXPORT void ikun_sim_trap(u32 check, u32 line) {
    const char* what = "undefined behaviour";
    switch (check) {
        case 0: case 12: case 13: case 21: what = "undefined behaviour: signed integer overflow"; break;
        case 3: what = "undefined behaviour: integer division by zero, or of the least integer by -1"; break;
        case 5: what = "undefined behaviour: a float is cast to an integer type that cannot hold it"; break;
        case 11: what = "undefined behaviour: a function ends without returning its value"; break;
        case 18: what = "out of bounds: an index is outside its array"; break;
        case 20: what = "undefined behaviour: a shift by a negative count, or by the width or more"; break;
        case 254: what = "undefined behaviour: in Metal, % of a negative operand"; break;
        case 255: what = "the kernel trapped"; break;
    }
    fault(line ? line : ikun_sim_line, 0, "%s, in thread %u of block %u", what, thread->index, block->index);
}
