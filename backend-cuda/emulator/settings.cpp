// The environment variables, which scripts/emulated documents.

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "emulator.h"

std::string format(const char *pattern, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

static std::string variable(const char *name, const char *otherwise = "") {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

// The script has checked each value.
static Settings read_settings() {
  Settings read{};
  read.capability = std::stoi(variable("EMULATOR_SM", "80"));
  read.devices = std::stoi(variable("EMULATOR_DEVICES", "1"));
  read.memory_bytes = std::stoull(variable("EMULATOR_MEMORY_MIB", "8192")) << 20;
  int shared_kib = read.capability == 70 ? 96 : read.capability == 75 ? 64 : read.capability == 80 ? 163
                 : read.capability == 90 ? 227 : 99;
  read.gfx = variable("EMULATOR_GFX");
  read.shared_bytes = (read.gfx.empty() ? shared_kib : 64) << 10;
  read.include_folder = variable("CUDA_PATH") + "/include";
  read.kernel_folder = variable("EMULATOR_KERNELS");
  read.record_folder = variable("EMULATOR_RECORD");

  char failure[16] = "", kernel[128] = "";
  sscanf(variable("EMULATOR_FAIL").c_str(), "%15[a-z]:%zu:%127s", failure, &read.failure_number, kernel);
  read.failure = failure;
  read.failure_kernel = kernel;
  return read;
}

const Settings &settings() {
  // Never destroyed: CubeCL's thread may still be launching while the process exits.
  static const Settings &read = *new Settings(read_settings());
  return read;
}

unsigned emulator_lanes = settings().gfx.starts_with("9") ? 64 : WARP;
