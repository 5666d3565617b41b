// A CUDA driver and NVRTC that run kernels on the CPU, for tests. See docs/cuda-emulator.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include "include/runtime_calls.h"
#pragma GCC visibility pop

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
// Repeated, this is a NaN in every float type, and a large integer.
constexpr uint16_t GARBAGE = 0x7ff7;

// The driver's own codes.
enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_OUT_OF_RESOURCES = 701,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
};

struct Outcome {
  Status status = SUCCESS;
  std::string cause;
};

// settings.cpp

struct Settings {
  int capability, devices;
  // If not empty, the AMD architecture that is emulated, as in "90a".
  std::string gfx;
  size_t memory_bytes, shared_bytes;
  std::string include_folder, kernel_folder;
  // If not empty, sources are saved here, and only the first kernel is compiled and run.
  std::string record_folder;
  // The failure to inject, the number that goes with it, and the kernel whose launches count.
  std::string failure;
  size_t failure_number;
  std::string failure_kernel;
};
const Settings &settings();
[[gnu::format(printf, 1, 2)]] std::string format(const char *pattern, ...);

// driver.cpp

EXPORT Status cuCtxGetCurrent(void **context);
// `bytes_from`, for a caller outside the driver's lock.
size_t device_bytes_from(const void *address);

// memory.cpp

void fill_with_garbage(void *start, size_t bytes);
char *allocate(size_t bytes);
bool release(char *start);
// The bytes from `address` to the end of its allocation, or 0 if it is in none.
size_t bytes_from(const char *address);

// translate.cpp

struct SharedArray {
  size_t offset, bytes;
};

struct Kernel {
  std::string name, translation;
  // The body as it came, for messages.
  std::vector<std::string> lines;
  // Regions are numbered with the buffers first.
  size_t buffers = 0;
  std::vector<SharedArray> shared;
  size_t shared_alignment = 16, most_threads = 0;
  // Whether a thread ever waits for another.
  bool cooperates = false;

  void (*entry)(void **arguments, uint3 thread) = nullptr;
  bool is_optimized = false;
  double unoptimized_seconds = 0;
  size_t allowed_shared_bytes = 48 << 10, watched_bytes = 0;
};
// False if `source` is not laid out as CubeCL's is.
bool translate(const std::string &source, Kernel &kernel);

// compile.cpp

// Sets the kernel's entry, or gives the compiler's messages.
std::string load(Kernel &kernel);
// Optimizes the kernel, once it has run for as long as that takes.
void count_running_time(Kernel &kernel, double seconds);
bool save(const std::string &path, const std::string &text);

// launch.cpp

Outcome run(Kernel &kernel, uint3 grid, uint3 block, size_t shared_bytes, void **arguments);
// Ends the running launch.
[[noreturn]] void fault(Status status, int line, const std::string &cause);

// threads.cpp

// The running thread's position in its block.
extern unsigned current_thread;
void run_block(const Kernel &kernel, void **arguments);
// Waits for all 32 lanes, then runs `operation` once, on the `call` of each.
void as_a_warp(void (*operation)(void *const *calls, int line), void *call, int line);

// access.cpp

// Starts a block with this shared memory, and looks for races in it unless `bytes` is 0.
void watch(char *shared_memory, size_t bytes);
size_t take_watched_bytes();
void note_block_barrier();
void note_warp_barrier(unsigned warp);
// For an access by the running warp, whose lane is unspecified.
void check_warp_access(int region, const char *address, unsigned bytes, EmulatorAccess access, int line);
