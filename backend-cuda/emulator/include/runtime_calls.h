// What a compiled kernel asks of the emulator. Each `line` is one of the kernel's body.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

// A buffer or a shared array of the running launch.
struct EmulatorRegion {
  char *start, *end;
  // Aligned accesses below this need no check. It is `start` while races are looked for.
  char *unchecked_end;
  bool is_shared;
};

enum EmulatorAccess { emulator_read, emulator_write, emulator_atomic };
enum EmulatorElement { emulator_f16, emulator_bf16, emulator_tf32, emulator_i8, emulator_f32, emulator_i32 };

// A warp's matrix: 0 for A, 1 for B and 2 for an accumulator, then its elements and its sides.
struct EmulatorMatrix {
  int use, element, rows, columns;
};

extern "C" {
extern uint3 blockIdx, blockDim, gridDim;
// The width of a warp or a wavefront.
extern unsigned emulator_lanes;
extern EmulatorRegion emulator_regions[];

// Gives `address` back, or ends the launch.
void *emulator_check(int region, const void *address, unsigned bytes, EmulatorAccess access, int line);
unsigned emulator_index(unsigned index, unsigned length, int line);

void __syncthreads(int line = __builtin_LINE());
void __syncwarp(int line = __builtin_LINE());
unsigned long long emulator_shuffle(unsigned long long bits, unsigned source_lane, int line);
unsigned emulator_ballot(bool vote, int line);

void emulator_move_matrix(const EmulatorMatrix *matrix, void *fragment, EmulatorAccess access, int region,
                          const void *memory, unsigned stride, bool by_columns, int line);
void emulator_multiply(const EmulatorMatrix *a_matrix, void *d, const void *a, const void *b, const void *c, int line);
}
