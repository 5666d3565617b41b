// cuBLAS's one product that we call, by plain loops. It is done by the time it returns.

#include <bit>

#include "emulator.h"

namespace cublas {

enum Result { OK = 0, NOT_INITIALIZED = 1, INVALID_ARGUMENT = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F64 = 1, F16 = 2, BF16 = 14 };
enum Compute { IN_F32 = 68, IN_F64 = 70, IN_TF32 = 77 };

struct Session {
  // The context of its device, which also stands for that device's streams.
  void *context, *stream = nullptr;
};

struct Bf16 {
  uint16_t bits;
  Bf16(float x) {
    uint32_t wide = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Laid out by columns, as it is stored.
struct Matrices {
  void *start;
  size_t rows, columns, leading, next;

  bool fits(size_t batch, size_t element) const {
    return leading >= rows && element * ((batch - 1) * next + (columns - 1) * leading + rows) <= device_bytes_from(start);
  }
};

// The lines of one matrix, each of `depth` terms.
template <class T, class Sum> std::vector<Sum> lines(const Matrices &x, size_t index, bool are_columns, bool is_tf32) {
  std::vector<Sum> terms(x.rows * x.columns);
  for (size_t column = 0; column < x.columns; column++)
    for (size_t row = 0; row < x.rows; row++) {
      Sum term = static_cast<T *>(x.start)[index * x.next + column * x.leading + row];
      if (is_tf32 && term == term) term = std::bit_cast<float>(std::bit_cast<uint32_t>(float(term)) & ~0x1fffu);
      terms[are_columns ? column * x.rows + row : row * x.columns + column] = term;
    }
  return terms;
}

template <class T, class Sum>
Result multiply(Matrices a, bool a_turned, Matrices b, bool b_turned, Matrices c, size_t batch, const void *alpha,
                const void *beta, bool is_tf32) {
  if (!a.fits(batch, sizeof(T)) || !b.fits(batch, sizeof(T)) || !c.fits(batch, sizeof(T))) return INVALID_ARGUMENT;
  size_t depth = a_turned ? a.rows : a.columns;
  Sum scale = *static_cast<const Sum *>(alpha), kept = *static_cast<const Sum *>(beta);
  for (size_t index = 0; index < batch; index++) {
    auto left = lines<T, Sum>(a, index, a_turned, is_tf32), right = lines<T, Sum>(b, index, !b_turned, is_tf32);
    for (size_t column = 0; column < c.columns; column++)
      for (size_t row = 0; row < c.rows; row++) {
        const Sum *x = &left[row * depth], *y = &right[column * depth];
        Sum parts[16] = {}, sum = 0;
        size_t at = 0;
        for (; at + 16 <= depth; at += 16)
          for (size_t lane = 0; lane < 16; lane++) parts[lane] += x[at + lane] * y[at + lane];
        for (; at < depth; at++) sum += x[at] * y[at];
        for (Sum part : parts) sum += part;
        T &result = static_cast<T *>(c.start)[index * c.next + column * c.leading + row];
        result = T(kept == 0 ? scale * sum : scale * sum + kept * Sum(result));
      }
  }
  return OK;
}

EXPORT Result cublasCreate_v2(Session **session) {
  void *context;
  cuCtxGetCurrent(&context);
  return context && settings().failure != "cublas" ? (*session = new Session{context}, OK) : NOT_INITIALIZED;
}

EXPORT Result cublasSetStream_v2(Session *session, void *stream) { return session->stream = stream, OK; }
EXPORT Result cublasSetMathMode(Session *, int) { return OK; }

EXPORT Result cublasGemmStridedBatchedEx(Session *session, int a_turned, int b_turned, int m, int n, int k, const void *alpha,
                                         void *a, Type a_type, int lda, long long a_next, void *b, Type b_type, int ldb,
                                         long long b_next, const void *beta, void *c, Type type, int ldc, long long c_next,
                                         int batch, Compute compute, int) {
  void *context;
  cuCtxGetCurrent(&context);
  if (context != session->context || session->stream != context) return EXECUTION_FAILED;
  bool is_right = type == F64 ? compute == IN_F64 : compute == IN_F32 || (compute == IN_TF32 && type == F32);
  if (!is_right || a_type != type || b_type != type || (type == BF16 && settings().capability < 80)) return NOT_SUPPORTED;
  if (!settings().record_folder.empty()) return OK;
  auto stored = [](void *start, size_t rows, size_t columns, bool is_turned, size_t leading, size_t next) {
    return Matrices{start, is_turned ? columns : rows, is_turned ? rows : columns, leading, next};
  };
  auto run = type == F64 ? multiply<double, double> : type == F32 ? multiply<float, float>
           : type == F16 ? multiply<_Float16, float> : multiply<Bf16, float>;
  return run(stored(a, m, k, a_turned, lda, a_next), a_turned, stored(b, k, n, b_turned, ldb, b_next), b_turned,
             stored(c, m, n, false, ldc, c_next), batch, alpha, beta, compute == IN_TF32);
}

}  // namespace cublas
