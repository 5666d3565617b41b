// The threads of a block. If they ever wait for each other they are fibers, run a warp at a time.

#include <sys/mman.h>

#include <algorithm>

#include "emulator.h"

unsigned current_thread;

// Saves the registers that a call must keep, and resumes the stack at `to`.
extern "C" void switch_stack(void **from, void *to);
asm(R"(
  .pushsection .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace {

constexpr size_t STACK_BYTES = 1 << 20, PAGE = 4096, MOST_LANES = 64;

enum Wait { FINISHED, BLOCK_BARRIER, WARP_BARRIER, EXCHANGE, MATRIX };

struct Fiber {
  void *stack;
  // What runs when this one waits: the warp's next lane, or the scheduler.
  Fiber *next;
  Wait wait;
  int line;
};

Fiber fibers[MOST_THREADS + 1], &scheduler = fibers[MOST_THREADS];
uint3 positions[MOST_THREADS];
const Kernel *block_kernel;
void **block_arguments;

// What the lanes of the running warp bring to an operation, and what they take from it.
uint64_t offered[MOST_LANES], exchanged[MOST_LANES];
uint64_t live_lanes;
void *calls[WARP];
void (*matrix_operation)(void *const *, int);

void wait_at(Wait wait, int line) {
  Fiber &self = fibers[current_thread];
  self.wait = wait;
  self.line = line;
  current_thread = self.next - fibers;
  switch_stack(&self.stack, self.next->stack);
}

// A fiber lives on from block to block, which keeps calls and returns paired for the predictor.
[[noreturn]] void fiber_main() {
  for (;;) {
    block_kernel->entry(block_arguments, positions[current_thread]);
    wait_at(FINISHED, 0);
  }
}

void start_fiber(unsigned thread) {
  static char *stacks[MOST_THREADS];
  if (!stacks[thread]) {
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) fault(LAUNCH_FAILED, 0, "the host has no memory for a thread's stack");
    mprotect(stack, PAGE, PROT_NONE);
    stacks[thread] = static_cast<char *>(stack);
  }
  // Staggered, or every stack would compete for the same lines of the cache.
  void **top = reinterpret_cast<void **>(stacks[thread] + STACK_BYTES - thread % 64 * 17 * 64);
  top[-2] = reinterpret_cast<void *>(fiber_main);
  fibers[thread] = {top - 8, nullptr, FINISHED, 0};
}

[[noreturn]] void diverged(const Fiber &waiting, const Fiber &other) {
  current_thread = &waiting - fibers;
  std::string where = other.wait == FINISHED ? "has ended" : format("waits at line %d", other.line);
  fault(LAUNCH_FAILED, waiting.line, format("divergent barrier: thread %td ", &other - fibers) + where);
}

// Runs the warp's lanes until each has ended or waits for the block.
void run_warp(unsigned first, unsigned count, unsigned order) {
  live_lanes = ~0ull >> (MOST_LANES - count);
  for (uint64_t linked = 0, head = 0;;) {
    if (linked != live_lanes) {
      Fiber *next = &scheduler;
      for (unsigned i = 0; i < emulator_lanes; i++)
        if (unsigned lane = (i * 13 + order) % emulator_lanes; live_lanes >> lane & 1) {
          fibers[first + lane].next = next;
          next = &fibers[first + lane];
        }
      head = next - fibers;
      linked = live_lanes;
    }
    current_thread = head;
    switch_stack(&scheduler.stack, fibers[head].stack);

    const Fiber *waiting = nullptr;
    for (unsigned lane = 0; lane < count; lane++) {
      const Fiber &fiber = fibers[first + lane];
      if (fiber.wait == FINISHED) live_lanes &= ~(1ull << lane);
      else if (!waiting) waiting = &fiber;
      else if (fiber.line != waiting->line) diverged(*waiting, fiber);
    }
    if (!waiting || waiting->wait == BLOCK_BARRIER) return;
    current_thread = waiting - fibers;
    if (waiting->wait == WARP_BARRIER) {
      note_warp_barrier(first / WARP);
    } else if (waiting->wait == EXCHANGE) {
      std::copy_n(offered, emulator_lanes, exchanged);
    } else {
      if (live_lanes != ~0u) fault(LAUNCH_FAILED, waiting->line, "a fragment needs all 32 lanes of its warp");
      matrix_operation(calls, waiting->line);
    }
  }
}

void run_fibers(unsigned threads) {
  // A fault leaves fibers in the middle of their kernel, and also ends the context.
  for (unsigned thread = 0; thread < threads; thread++)
    if (!fibers[thread].stack) start_fiber(thread);
  unsigned warps = (threads + emulator_lanes - 1) / emulator_lanes;
  // The order changes at each barrier, so that a missing one spoils the result.
  for (unsigned phase = blockIdx.x;; phase++) {
    for (unsigned i = 0; i < warps; i++) {
      unsigned first = emulator_lanes * (phase % 2 ? i : warps - 1 - i);
      run_warp(first, std::min(emulator_lanes, threads - first), 7 * phase);
    }
    for (const Fiber *fiber = fibers + 1; fiber < fibers + threads; fiber++)
      if (fiber->line != fibers->line) fibers->wait == FINISHED ? diverged(*fiber, *fibers) : diverged(*fibers, *fiber);
    if (fibers->wait == FINISHED) return;
    note_block_barrier();
  }
}

}  // namespace

void run_block(const Kernel &kernel, void **arguments) {
  unsigned threads = 0;
  for (unsigned z = 0; z < blockDim.z; z++)
    for (unsigned y = 0; y < blockDim.y; y++)
      for (unsigned x = 0; x < blockDim.x; x++) positions[threads++] = {x, y, z};
  block_kernel = &kernel;
  block_arguments = arguments;
  if (kernel.cooperates) return run_fibers(threads);
  for (unsigned i = 0; i < threads; i++) {
    current_thread = blockIdx.x % 2 ? i : threads - 1 - i;
    kernel.entry(arguments, positions[current_thread]);
  }
}

void as_a_warp(void (*operation)(void *const *, int), void *call, int line) {
  matrix_operation = operation;
  calls[current_thread % WARP] = call;
  wait_at(MATRIX, line);
}

void __syncthreads(int line) { wait_at(BLOCK_BARRIER, line); }
void __syncwarp(int line) { wait_at(WARP_BARRIER, line); }

unsigned long long emulator_shuffle(unsigned long long bits, unsigned source_lane, int line) {
  offered[current_thread % emulator_lanes] = bits;
  wait_at(EXCHANGE, line);
  return live_lanes >> source_lane & 1 ? exchanged[source_lane] : GARBAGE * 0x0001000100010001;
}

unsigned emulator_ballot(bool vote, int line) {
  emulator_shuffle(vote, 0, line);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < WARP; lane++) votes |= (exchanged[lane] & 1) << lane;
  return votes & live_lanes;
}
