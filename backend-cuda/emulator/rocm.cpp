// HIP's calls, by way of the driver's and NVRTC's. Their codes of success and failure agree.
// The emulator is one unit, in which this file comes after those.

#include <cstdlib>
#include <cstring>

#include "emulator.h"

// Only the fields that are read, at their places in hipDeviceProp_tR0600.
struct HipProperties {
  char name[256], before_memory[32];
  size_t memory_bytes, shared_bytes;
  int registers, lanes;
  size_t pitch;
  int most_threads, block[3], grid[3];
  char before_architecture[812], architecture[256], rest[56];
};
static_assert(offsetof(HipProperties, architecture) == 1160 && sizeof(HipProperties) == 1472);

// HIP has a current device where CUDA has a context.
static void enter() { cuCtxSetCurrent(&handles[0]); }

EXPORT Status hipRuntimeGetVersion(int *version) { return *version = 60342134, SUCCESS; }
EXPORT Status hipGetDeviceCount(int *count) { return *count = 1, SUCCESS; }
EXPORT Status hipSetDevice(int device) { return device ? INVALID_DEVICE : SUCCESS; }
EXPORT Status hipSetDeviceFlags(unsigned) { return SUCCESS; }
EXPORT Status hipMemGetInfo(size_t *free, size_t *total) { return *free = *total = settings().memory_bytes, SUCCESS; }

EXPORT Status hipGetDevicePropertiesR0600(HipProperties *about, int device) {
  *about = {"HIP emulator on the CPU", {}, settings().memory_bytes, settings().shared_bytes, 0, int(emulator_lanes), 0,
            MOST_THREADS, {1024, 1024, 1024}, {INT32_MAX, 65535, 65535}, {}, {}, {}};
  snprintf(about->architecture, sizeof about->architecture, "gfx%s:xnack-", settings().gfx.c_str());
  return hipSetDevice(device);
}

EXPORT Status hipStreamCreateWithFlags(void **stream, unsigned flags) { return enter(), cuStreamCreate(stream, flags); }
EXPORT Status hipStreamSynchronize(void *stream) { return enter(), cuStreamSynchronize(stream); }
EXPORT Status hipStreamWaitEvent(void *, void *, unsigned) { return SUCCESS; }
EXPORT Status hipEventCreateWithFlags(void **event, unsigned) { return *event = handles, SUCCESS; }
EXPORT Status hipEventRecord(void *, void *) { return SUCCESS; }
EXPORT Status hipEventSynchronize(void *) { return hipStreamSynchronize(nullptr); }
EXPORT Status hipEventDestroy(void *) { return SUCCESS; }

EXPORT Status hipMallocAsync(char **start, size_t bytes, void *) { return enter(), cuMemAlloc_v2(start, bytes); }
EXPORT Status hipFreeAsync(char *start, void *) { return enter(), cuMemFree_v2(start); }
EXPORT Status hipHostMalloc(void **start, size_t bytes, unsigned) { return posix_memalign(start, 4096, bytes) ? OUT_OF_MEMORY : SUCCESS; }
EXPORT Status hipFreeHost(void *start) { return free(start), SUCCESS; }

EXPORT Status hipMemcpyHtoDAsync(char *to, const void *from, size_t bytes, void *stream) {
  return enter(), cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

EXPORT Status hipMemcpyDtoHAsync(void *to, const char *from, size_t bytes, void *stream) {
  return enter(), cuMemcpyDtoHAsync_v2(to, from, bytes, stream);
}

EXPORT Status hipModuleLoadData(Kernel **module, const char *source) {
  Status status = (enter(), cuModuleLoadData(module, source));
  // A kernel need not ask for its shared memory.
  if (!status) (*module)->allowed_shared_bytes = settings().shared_bytes;
  return status;
}

EXPORT Status hipModuleGetFunction(Kernel **function, Kernel *module, const char *name) {
  return cuModuleGetFunction(function, module, name);
}

EXPORT Status hipModuleLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                                    unsigned z, unsigned shared_bytes, void *stream, void **arguments, void **extra) {
  // AMD's hardware counts a launch in threads.
  if (uint64_t(grid_x) * x > UINT32_MAX) return INVALID_VALUE;
  return enter(), cuLaunchKernel(kernel, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, arguments, extra);
}

#define SAME_AS(name, other) EXPORT decltype(other) name __attribute__((alias(#other)));
SAME_AS(hiprtcCreateProgram, nvrtcCreateProgram)
SAME_AS(hiprtcCompileProgram, nvrtcCompileProgram)
SAME_AS(hiprtcGetProgramLogSize, nvrtcGetProgramLogSize)
SAME_AS(hiprtcGetProgramLog, nvrtcGetProgramLog)
SAME_AS(hiprtcGetCodeSize, nvrtcGetCUBINSize)
SAME_AS(hiprtcGetCode, nvrtcGetCUBIN)
