// Switching between stacks. Each simulated thread has one, so that it can wait at a barrier.
#pragma once
#include "base.h"

// Saves the callee-saved registers and the stack pointer in *from, and resumes what was saved as `to`.
#if defined(__x86_64__)
constexpr int SAVED_WORDS = 8, RETURN_SLOT = 6;

__attribute__((naked, noinline)) static void switch_stack(void** from, void* to) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret");
}
#elif defined(__aarch64__)
constexpr int SAVED_WORDS = 20, RETURN_SLOT = 11;

__attribute__((naked, noinline)) static void switch_stack(void** from, void* to) {
    asm("sub sp, sp, #160\n"
        "stp x19, x20, [sp]\n stp x21, x22, [sp, #16]\n stp x23, x24, [sp, #32]\n"
        "stp x25, x26, [sp, #48]\n stp x27, x28, [sp, #64]\n stp x29, x30, [sp, #80]\n"
        "stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n"
        "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
        "ldp x19, x20, [sp]\n ldp x21, x22, [sp, #16]\n ldp x23, x24, [sp, #32]\n"
        "ldp x25, x26, [sp, #48]\n ldp x27, x28, [sp, #64]\n ldp x29, x30, [sp, #80]\n"
        "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]\n"
        "add sp, sp, #160\n"
        "ret");
}
#else
#error "the simulators need x86-64 or arm64"
#endif

// A stack pointer that, switched to, calls `start`. Its chain of frames ends with a null.
static void* prepare_stack(char* end, void (*start)()) {
    u64* words = (u64*)((u64)end & ~15ul) - SAVED_WORDS;
    for (int index = 0; index < SAVED_WORDS; index++) words[index] = 0;
    words[RETURN_SLOT] = (u64)start;
    return words;
}

// Records the calls that led here, innermost first.
__attribute__((always_inline)) static inline void record_path(Path& path) {
    path.depth = 0;
    for (u64* frame = (u64*)__builtin_frame_address(0); frame[0] && path.depth < PATH_DEPTH; frame = (u64*)frame[0])
        path.calls[path.depth++] = frame[1];
}

// Negative if `a` comes earlier in the program than `b`. Kernels are not optimised, so addresses follow the text.
static long compare_paths(const Path& a, const Path& b) {
    for (u32 i = a.depth, j = b.depth; i && j;)
        if (long difference = a.calls[--i] - b.calls[--j]) return difference;
    return 0;
}
