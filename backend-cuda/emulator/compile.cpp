// Compiling translated kernels with g++, into a cache that processes and architectures share.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

#include "emulator.h"

// With no contraction, both levels of optimization give the same bits.
static const char FLAGS[] =
    "-std=c++17 -march=x86-64-v3 -shared -fPIC -pipe -w -fmax-errors=3 -nostdinc -nostdlib -fno-use-linker-plugin "
    "-fno-exceptions -fno-asynchronous-unwind-tables -fno-stack-protector -fcf-protection=none -fno-plt "
    "-fvisibility-inlines-hidden -fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno";
// About what g++ takes to optimize a kernel.
constexpr double SECONDS_TO_START = 0.05, SECONDS_FOR_A_LINE = 1e-4;

static std::string cached_path(const Kernel &kernel, const char *ending) {
  size_t hash = std::hash<std::string>{}(FLAGS + kernel.translation);
  return settings().kernel_folder + format("/%.64s-%016zx%s", kernel.name.c_str(), hash, ending);
}

// Files appear whole, by renaming, as another process may be reading or making the same one.
static std::string draft_of(const std::string &path) { return path + format(".%d", gettid()); }

bool save(const std::string &path, const std::string &text) {
  FILE *file = fopen(draft_of(path).c_str(), "w");
  if (!file) return false;
  bool is_written = fwrite(text.data(), 1, text.size(), file) == text.size();
  return !fclose(file) && is_written && !rename(draft_of(path).c_str(), path.c_str());
}

static std::string quoted(const std::string &path) {
  std::string text = "'";
  for (char c : path) text += c == '\'' ? "'\\''" : std::string(1, c);
  return text + "'";
}

static std::string library_path(const Kernel &kernel, bool optimized) {
  return cached_path(kernel, optimized ? "-O2.so" : "-O0.so");
}

static bool open_cached(Kernel &kernel, bool optimized) {
  // Kernels call into this library, which was opened with its symbols hidden from them.
  [[maybe_unused]] static void *self = dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  void *library = dlopen(library_path(kernel, optimized).c_str(), RTLD_NOW);
  if (!library) return false;
  kernel.entry = reinterpret_cast<decltype(kernel.entry)>(dlsym(library, "entry"));
  kernel.is_optimized = optimized;
  return true;
}

static std::string compile(Kernel &kernel, bool optimized) {
  std::string source = cached_path(kernel, ".cpp"), library = library_path(kernel, optimized), log;
  if (!save(source, kernel.translation)) return "cannot write " + source;
  std::string command = format("exec g++ %s -O%d -I", FLAGS, optimized ? 2 : 0) + quoted(settings().include_folder) +
                        " " + quoted(source) + " -o " + quoted(draft_of(library)) + " 2>&1";
  FILE *output = popen(command.c_str(), "r");
  if (!output) return "cannot start g++";
  for (int c; (c = fgetc(output)) != EOF;) log += char(c);
  if (pclose(output) || rename(draft_of(library).c_str(), library.c_str())) return "g++ failed: " + log;
  return open_cached(kernel, optimized) ? "" : dlerror();
}

std::string load(Kernel &kernel) {
  return open_cached(kernel, true) || open_cached(kernel, false) ? "" : compile(kernel, false);
}

void count_running_time(Kernel &kernel, double seconds) {
  kernel.unoptimized_seconds += seconds;
  if (kernel.unoptimized_seconds < SECONDS_TO_START + SECONDS_FOR_A_LINE * kernel.lines.size()) return;
  if (open_cached(kernel, true)) return;
  if (std::string log = compile(kernel, true); !log.empty()) fault(LAUNCH_FAILED, 0, log);
}
