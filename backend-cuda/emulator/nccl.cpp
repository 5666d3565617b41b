// NCCL's calls, among the threads of one process. Each is done by the time it returns.

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "emulator.h"

namespace nccl {

enum Result { OK = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
struct Id {
  uint64_t words[16];
};
struct Comm {
  uint64_t id;
  int rank, size;
  // The context of its device, which also stands for that device's streams.
  void *context;
};
using Bytes = std::string;

std::mutex mutex;
std::condition_variable posted;
std::map<std::tuple<uint64_t, int, int>, std::deque<Bytes>> queues;
uint64_t ids;

void post(const Comm &comm, int to, const void *data, size_t bytes) {
  std::lock_guard held(mutex);
  queues[{comm.id, comm.rank, to}].emplace_back(static_cast<const char *>(data), bytes);
  posted.notify_all();
}

Bytes take(const Comm &comm, int from) {
  std::unique_lock held(mutex);
  auto &queue = queues[{comm.id, from, comm.rank}];
  posted.wait(held, [&] { return !queue.empty(); });
  Bytes first = std::move(queue.front());
  return queue.pop_front(), first;
}

size_t size_of(int type) { return type == 1 ? 1 : type == 4 || type == 8 ? 8 : 4; }

template <class T> void add(char *sums, const Bytes &terms) {
  for (size_t at = 0; at < terms.size(); at += sizeof(T))
    *reinterpret_cast<T *>(sums + at) += *reinterpret_cast<const T *>(&terms[at]);
}

// Host memory, or a buffer that is too short, is refused.
bool fits(const Comm &comm, void *stream, const void *buffer, size_t bytes) {
  return stream == comm.context && bytes <= device_bytes_from(buffer);
}

// Rank `r` gets the sum of the `bytes` at `r * step`.
Result reduce(const char *from, char *to, size_t bytes, size_t step, int type, int op, Comm &comm, void *stream) {
  auto adder = type == 1 ? add<uint8_t> : type == 2 || type == 3 ? add<uint32_t> : type == 4 ? add<uint64_t>
             : type == 7 ? add<float> : type == 8 ? add<double> : nullptr;
  if (op || !adder || !fits(comm, stream, from, step * (comm.size - 1) + bytes) || !fits(comm, stream, to, bytes))
    return INVALID_ARGUMENT;
  for (int rank = 0; rank < comm.size; rank++) post(comm, rank, from + rank * step, bytes);
  take(comm, 0).copy(to, bytes);
  for (int rank = 1; rank < comm.size; rank++) adder(to, take(comm, rank));
  return OK;
}

EXPORT const char *ncclGetErrorString(Result result) { return result == INVALID_USAGE ? "invalid usage" : "invalid argument"; }

EXPORT Result ncclGetUniqueId(Id *id) {
  std::lock_guard held(mutex);
  return *id = {{++ids}}, OK;
}

// As NCCL does, it refuses two ranks on one device.
EXPORT Result ncclCommInitRank(Comm **result, int size, Id id, int rank) {
  Comm comm{id.words[0], rank, size, nullptr};
  cuCtxGetCurrent(&comm.context);
  for (int to = 0; to < size; to++) post(comm, to, &comm.context, sizeof(void *));
  std::map<Bytes, int> devices;
  for (int from = 0; from < size; from++) devices[take(comm, from)]++;
  return int(devices.size()) < size ? INVALID_USAGE : (*result = new Comm(comm), OK);
}

EXPORT Result ncclCommDestroy(Comm *comm) { return delete comm, OK; }
EXPORT Result ncclCommAbort(Comm *comm) { return delete comm, OK; }

EXPORT Result ncclAllReduce(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce(from, to, count * size_of(type), 0, type, op, *comm, stream);
}

EXPORT Result ncclReduceScatter(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce(from, to, count * size_of(type), count * size_of(type), type, op, *comm, stream);
}

EXPORT Result ncclSend(const char *from, size_t count, int type, int peer, Comm *comm, void *stream) {
  size_t bytes = count * size_of(type);
  return fits(*comm, stream, from, bytes) ? (post(*comm, peer, from, bytes), OK) : INVALID_ARGUMENT;
}

EXPORT Result ncclRecv(char *to, size_t count, int type, int peer, Comm *comm, void *stream) {
  size_t bytes = count * size_of(type);
  return fits(*comm, stream, to, bytes) ? (take(*comm, peer).copy(to, bytes), OK) : INVALID_ARGUMENT;
}

EXPORT Result ncclBroadcast(const char *from, char *to, size_t count, int type, int root, Comm *comm, void *stream) {
  for (int rank = 0; rank < comm->size && comm->rank == root; rank++)
    if (Result failed = ncclSend(from, count, type, rank, comm, stream)) return failed;
  return ncclRecv(to, count, type, root, comm, stream);
}

EXPORT Result ncclAllGather(const char *from, char *to, size_t count, int type, Comm *comm, void *stream) {
  for (int root = 0; root < comm->size; root++)
    if (Result failed = ncclBroadcast(from, to + root * count * size_of(type), count, type, root, comm, stream)) return failed;
  return OK;
}

}  // namespace nccl
