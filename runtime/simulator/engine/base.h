// What the parts of the engine share: the launch, its threads and blocks, and how a fault ends it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;

extern "C" {
void* malloc(u64);
void* calloc(u64, u64);
void* realloc(void*, u64);
void free(void*);
void* memcpy(void*, const void*, u64);
void* memset(void*, int, u64);
int snprintf(char*, u64, const char*, ...);
int vsnprintf(char*, u64, const char*, __builtin_va_list);
}

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr u32 LANES = 32, MAX_THREADS = 1024, PATH_DEPTH = 16;
// A NaN in every float type, and far out of range as an index.
constexpr u64 POISON = 0x7FFB7FFB7FFB7FFB;

struct Dim {
    u32 x, y, z;
};

enum Space : u32 { DEVICE, SHARED, READ_ONLY };
enum Kind : u32 { READ, WRITE, ATOMIC_READ, ATOMIC_WRITE, ATOMIC_UPDATE };  // volatile counts as atomic

// A buffer or a static array. Python and the instrumented module fill these in.
struct Span {
    char* base;
    u64 size;
    const char* name;
    Space space;
    u32 alignment;  // as declared; 0 for a buffer, which has whatever its address has
};

struct Launch {
    void (*entry)();
    const u64* arguments;
    u64 argument_count;
    const Span* buffers;  // both lists end with a null name
    const Span* statics;
    Dim grid, block;
    u64 stack_size;
    u32 shared_limit, dynamic_shared;
    u32 resident_blocks;  // how many blocks may be under way at once
    // The fault, if there is one.
    u32 line, other_line;
    char message[600];
};

// An index into the graph of fences (ordering.h): the accesses of other threads that are known to be over.
using Knowledge = u32;

struct Ordering {
    Knowledge observed;  // seen through an atomic or volatile read
    Knowledge acquired;  // and then fenced, so that it orders accesses
    Knowledge released;  // what an atomic or volatile write hands on
};

enum State : u8 { NEW, READY, AT_WARP, AT_BARRIER, DONE };
enum WarpOperation : u32 { SHUFFLE, VOTE, GATHER, SYNC, MATRIX };

// The return addresses from the entry point down to a barrier or warp operation.
struct Path {
    u64 calls[PATH_DEPTH];
    u32 depth;
};

template <typename T> struct List {
    T* items;
    u32 count, capacity;

    void push(T item);
    T& operator[](u32 index) { return items[index]; }
    T* begin() { return items; }
    T* end() { return items + count; }
};

// A cp.async that has not been waited for.
struct Copy {
    char* to;
    u32 size, group, line;
};

struct Thread {
    State state;
    u32 index, line;
    Dim position;
    void* stack_pointer;
    char* stack;
    Ordering ordering;
    List<Copy> copies;
    u32 copy_groups;
    // What it waits with.
    WarpOperation operation;
    u32 mask;
    u64 value;
    Path path;
};

struct Warp {
    u64 values[LANES];
    u32 partners[LANES];        // for each lane, the lanes of its last warp operation
    u32 synced[2];              // by Space: when all lanes last met at a warp barrier
    u32 pairs[2][LANES][LANES];  // the same for two lanes, after a barrier of only some
    bool has_pairs;
};

struct SharedCopy;

struct Block {
    u32 index, pauses;
    Dim position;
    bool live, wants_pause;
    u32 synced[2];  // by Space: when its threads last met at a barrier
    u32 shared_bytes, vote_count;
    SharedCopy* shared;
    Thread threads[MAX_THREADS];
    Warp warps[MAX_THREADS / LANES];
};

// What the kernel reads.
EXPORT Dim ikun_sim_thread, ikun_sim_block, ikun_sim_block_size, ikun_sim_grid_size;
EXPORT u32 ikun_sim_line, ikun_sim_lane;
EXPORT u64 ikun_sim_arguments[512];

static Launch* launch;
static Block* block;
static Thread* thread;
static u32 block_threads;
static u32 now;  // ticks at every barrier and fence

static void leave_thread();
[[noreturn]] static void abandon_launch();
static void allow_pause();
static void count_poll(Kind kind);

[[noreturn]] __attribute__((format(printf, 3, 4))) static void fault(u32 line, u32 other_line, const char* format, ...) {
    __builtin_va_list values;
    __builtin_va_start(values, format);
    vsnprintf(launch->message, sizeof launch->message, format, values);
    __builtin_va_end(values);
    launch->line = line;
    launch->other_line = other_line;
    abandon_launch();
}

template <typename T> static T* checked(T* memory) {
    if (!memory) fault(0, 0, "the simulator is out of memory");
    return memory;
}

template <typename T> void List<T>::push(T item) {
    if (count == capacity) items = checked((T*)realloc(items, (capacity = 2 * capacity + 64) * sizeof(T)));
    items[count++] = item;
}
