// The driver's calls, for devices whose work is done by the time each returns.
//
// As on a GPU, a kernel's fault does not fail its launch. It ends the context, and fails each later call.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

#include "emulator.h"

namespace {

std::mutex mutex;
Outcome &lost = *new Outcome, &refusal = *new Outcome;
// Each stands for a device's context, and for its streams. The devices share one memory.
char handles[8];
thread_local void *current_context;
size_t modules;

// While recording, only the device's self-test runs. Later reads give zeros, on which every variant agrees.
bool only_records() { return !settings().record_folder.empty() && modules > 1; }

Status refuse(Status status, const std::string &cause) {
  refusal = {status, cause};
  return status;
}

template <class Call> Status in_context(Call call) {
  std::lock_guard held(mutex);
  if (!current_context) return refuse(INVALID_CONTEXT, "no context is current on this thread");
  return lost.status ? lost.status : call();
}

Status nothing() {
  return in_context([] { return SUCCESS; });
}

template <class T, class Value> Status give(T *result, Value value) { return *result = value, SUCCESS; }

Status copy(void *to, const void *from, const char *on_device, size_t bytes) {
  return in_context([&] {
    if (bytes > bytes_from(on_device)) return refuse(INVALID_VALUE, "a copy passes the end of its allocation");
    return only_records() ? memset(to, 0, bytes) : memcpy(to, from, bytes), SUCCESS;
  });
}

// Whether `failure` is to be injected into this launch.
bool is_due(const char *failure, const Kernel &kernel) {
  static size_t launches;
  const Settings &set = settings();
  return set.failure == failure && (set.failure_kernel.empty() || set.failure_kernel == kernel.name) &&
         ++launches == set.failure_number;
}

Status launch(Kernel &kernel, uint3 grid, uint3 block, size_t shared_bytes, void **arguments) {
  size_t threads = size_t(block.x) * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    return refuse(INVALID_VALUE, format("no grid can be (%u, %u, %u)", grid.x, grid.y, grid.z));
  if (!threads || threads > MOST_THREADS || threads > kernel.most_threads || block.z > 64)
    return refuse(INVALID_VALUE, format("no block of this kernel can be (%u, %u, %u)", block.x, block.y, block.z));
  if (shared_bytes > kernel.allowed_shared_bytes) return refuse(INVALID_VALUE, "more shared memory than the kernel asked for");
  if (is_due("launch", kernel)) return refuse(LAUNCH_OUT_OF_RESOURCES, "an injected failure to launch");
  if (is_due("context", kernel)) lost = {LAUNCH_FAILED, "an injected loss of the context"};
  else if (!only_records()) lost = run(kernel, grid, block, shared_bytes, arguments);
  if (lost.status) fprintf(stderr, "CUDA emulator: %s\n", lost.cause.c_str());
  return SUCCESS;
}

}  // namespace

size_t device_bytes_from(const void *address) {
  std::lock_guard held(mutex);
  return bytes_from(static_cast<const char *>(address));
}

// The device

EXPORT Status cuInit(unsigned) { return SUCCESS; }
EXPORT Status cuDriverGetVersion(int *version) { return give(version, 13000); }
EXPORT Status cuDeviceGetCount(int *count) { return give(count, settings().devices); }
EXPORT Status cuDeviceGet(int *device, int ordinal) { return ordinal >= settings().devices ? INVALID_DEVICE : give(device, ordinal); }
EXPORT Status cuDeviceTotalMem_v2(size_t *bytes, int) { return give(bytes, settings().memory_bytes); }

EXPORT Status cuDeviceGetName(char *name, int length, int) {
  return snprintf(name, length, "CUDA emulator on the CPU"), SUCCESS;
}

EXPORT Status cuDeviceGetAttribute(int *value, int attribute, int) {
  switch (attribute) {
    case 16: return give(value, settings().capability == 75 ? 40 : 108);  // multiprocessors of a T4 and an A100
    case 75: return give(value, settings().capability / 10);
    case 76: return give(value, settings().capability % 10);
    case 97: return give(value, settings().shared_bytes);
    case 115: return give(value, 1);  // has memory pools
    default: return INVALID_VALUE;
  }
}

EXPORT Status cuGetErrorString(Status status, const char **text) {
  static thread_local std::string cause;
  std::lock_guard held(mutex);
  cause = status == lost.status ? lost.cause : status == refusal.status ? refusal.cause : "refused by the emulator";
  return give(text, cause.c_str());
}

// The context and streams

EXPORT Status cuDevicePrimaryCtxRetain(void **context, int device) { return give(context, &handles[device]); }
EXPORT Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
EXPORT Status cuCtxGetCurrent(void **context) { return give(context, current_context); }
EXPORT Status cuCtxSetCurrent(void *context) { return give(&current_context, context); }
EXPORT Status cuCtxSynchronize() { return nothing(); }
EXPORT Status cuStreamCreate(void **stream, unsigned) { return *stream = current_context, nothing(); }
EXPORT Status cuStreamSynchronize(void *) { return nothing(); }

// Memory

EXPORT Status cuMemAlloc_v2(char **start, size_t bytes) {
  return in_context([&] {
    if (!bytes) return refuse(INVALID_VALUE, "an allocation of no bytes");
    return (*start = allocate(bytes)) ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory");
  });
}

EXPORT Status cuMemFree_v2(char *start) {
  return in_context([&] { return release(start) ? SUCCESS : refuse(INVALID_VALUE, "not an allocation"); });
}

EXPORT Status cuMemAllocAsync(char **start, size_t bytes, void *) { return cuMemAlloc_v2(start, bytes); }
EXPORT Status cuMemFreeAsync(char *start, void *) { return cuMemFree_v2(start); }
EXPORT Status cuMemcpyHtoDAsync_v2(char *to, const void *from, size_t bytes, void *) { return copy(to, from, to, bytes); }
EXPORT Status cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, void *) { return copy(to, from, from, bytes); }

EXPORT Status cuMemcpyPeerAsync(char *to, void *to_context, const char *from, void *, size_t bytes, void *stream) {
  if (stream != to_context || bytes > device_bytes_from(from)) return INVALID_VALUE;
  return copy(to, from, to, bytes);
}

// Kernels

EXPORT Status cuModuleLoadData(Kernel **module, const char *source) {
  return in_context([&] {
    if (settings().failure == "module") return refuse(NO_BINARY_FOR_GPU, "an injected refusal of machine code");
    modules++;
    auto kernel = std::make_unique<Kernel>();
    if (!translate(source, *kernel)) return refuse(INVALID_IMAGE, "not the emulator's machine code");
    std::string log = only_records() ? "" : load(*kernel);
    return log.empty() ? give(module, kernel.release()) : refuse(INVALID_IMAGE, log);
  });
}

EXPORT Status cuModuleGetFunction(Kernel **function, Kernel *module, const char *name) {
  return module->name == name ? give(function, module) : NOT_FOUND;
}

EXPORT Status cuFuncSetAttribute(Kernel *kernel, int attribute, int value) {
  constexpr int MOST_DYNAMIC_SHARED_BYTES = 8;
  return in_context([&] {
    if (attribute != MOST_DYNAMIC_SHARED_BYTES) return refuse(INVALID_VALUE, "an attribute that is not emulated");
    if (size_t(value) > settings().shared_bytes) return refuse(INVALID_VALUE, "more shared memory than the device has");
    return give(&kernel->allowed_shared_bytes, value);
  });
}

EXPORT Status cuLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                             unsigned z, unsigned shared_bytes, void *, void **arguments, void **) {
  return in_context([&] { return launch(*kernel, {grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, arguments); });
}
