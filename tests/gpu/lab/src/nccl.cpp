// NCCL. Setting up holds the calling thread until the peers come; a collective holds its stream.

// nccl.h includes these three without need, and they include headers that the wheels lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#define __CUDA_BF16_TYPES_EXIST__  // An older nccl.h names that type only then.
#include <nccl.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "exchange.h"

using namespace lab;
using std::string;
using std::to_string;

struct ncclComm {
  string name;
  int rank, size, device;
  int collectives = 0, splits = 0;
  std::map<string, int> messages;  // how many have gone each way between two ranks
  std::atomic<int> in_flight{0};
  std::atomic<bool> aborted{false};

  std::vector<int> everyone() const {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }
};

namespace {

using Parts = std::map<int, string>;  // what each rank sent
using Finish = std::function<void(const Parts&)>;

struct Call {
  ncclComm* comm;
  Exchange exchange;
  const void* data;
  size_t size;
  Finish finish;
  bool hangs = false, is_over = false;

  bool go_on() {
    if (is_over) return true;
    if (!comm->aborted) {
      if (!exchange.is_posted()) exchange.post(data, size);
      if (!exchange.is_complete() || hangs) return false;
      if (finish) finish(exchange.received);
    }
    comm->in_flight--;
    return is_over = true;
  }
};

// The calls of one group go on side by side.
struct Batch {
  std::vector<std::shared_ptr<Call>> calls;

  Call& add(ncclComm* comm, Exchange exchange, const void* data, size_t size, Finish finish) {
    comm->in_flight++;
    return *calls.emplace_back(new Call{comm, exchange, data, size, finish});
  }

  bool operator()() const {
    bool all_over = true;
    for (auto& call : calls) all_over &= call->go_on();
    return all_over;
  }
};

thread_local struct {
  int depth = 0;
  Batch on_host;
  std::map<Stream*, Batch> on_device;
} group;

ncclResult_t submit() {
  if (group.depth) return ncclSuccess;
  Batch on_host = std::exchange(group.on_host, {});
  if (has_nccls_threads() && !on_host.calls.empty())
    std::thread([&] { spin_until(on_host); }).join();  // NCCL gives this one no name
  spin_until(on_host);
  for (auto& queued : std::exchange(group.on_device, {}))
    enqueue(queued.first, [stream = queued.first, batch = queued.second] {
      stream->spins = !batch();
      return !stream->spins;
    });
  return ncclSuccess;
}

void meet_on_host(ncclComm* comm, const string& name, std::vector<int> members) {
  group.on_host.add(comm, {comm->name + "." + name, comm->rank, members, ""}, "", 0, {});
}

ncclResult_t queue(ncclComm* comm, cudaStream_t stream, Exchange exchange, const void* data,
                   size_t size, Finish finish) {
  Call& call = group.on_device[stream_of(stream)].add(comm, exchange, data, size, finish);
  call.hangs = comm->size > 1 && p2p_is_broken() && variable("NCCL_P2P_DISABLE") != "1";
  return submit();
}

// GPU_LAB_HANG=DEVICE@N
void hang_if_due(ncclComm* comm) {
  static std::atomic<int> issued{0};
  string now = to_string(installed_number(comm->device)) + "@" + to_string(++issued);
  if (variable("GPU_LAB_HANG") == now) hang_device(comm->device);
}

ncclResult_t collective(ncclComm* comm, cudaStream_t stream, const string& kind, size_t bytes,
                        const void* data, size_t size, Finish finish) {
  hang_if_due(comm);
  // NCCL connects the ranks at a communicator's first collective.
  if (!comm->collectives++) meet_on_host(comm, "connect", comm->everyone());
  Exchange exchange(comm->name + "." + to_string(comm->collectives), comm->rank, comm->everyone(),
                    kind + " " + to_string(bytes));
  return queue(comm, stream, exchange, data, size, finish);
}

ncclResult_t message(ncclComm* comm, cudaStream_t stream, bool sends, int peer, size_t bytes,
                     const void* data, Finish finish) {
  int from = sends ? comm->rank : peer, to = sends ? peer : comm->rank;
  string way = to_string(from) + "-" + to_string(to);
  int number = comm->messages[(sends ? "send " : "recv ") + way]++;
  if (!number && from != to) meet_on_host(comm, "connect" + way, {from, to});
  // The two ends are 0 and 1 whatever their ranks, since a rank may send to itself.
  Exchange exchange(comm->name + "." + way + "." + to_string(number), !sends, {0, 1},
                    to_string(bytes));
  return queue(comm, stream, exchange, data, sends ? bytes : 0, finish);
}

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

template <class T>
void reduce_as(void* target, const Parts& parts, size_t first, size_t count, ncclRedOp_t op) {
  T* out = static_cast<T*>(target);
  for (auto& [rank, part] : parts) {
    const T* in = reinterpret_cast<const T*>(part.data()) + first;
    for (size_t i = 0; i < count; i++)
      out[i] = rank == 0        ? in[i]
               : op == ncclProd ? out[i] * in[i]
               : op == ncclMax  ? std::max(out[i], in[i])
               : op == ncclMin  ? std::min(out[i], in[i])
                                : out[i] + in[i];
  }
  if (op == ncclAvg)
    for (size_t i = 0; i < count; i++) out[i] /= T(parts.size());
}

Finish reduction(void* out, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  return [=](const Parts& parts) {
    switch (type) {
      case ncclInt8: return reduce_as<int8_t>(out, parts, first, count, op);
      case ncclUint8: return reduce_as<uint8_t>(out, parts, first, count, op);
      case ncclInt32: return reduce_as<int32_t>(out, parts, first, count, op);
      case ncclInt64: return reduce_as<int64_t>(out, parts, first, count, op);
      case ncclFloat32: return reduce_as<float>(out, parts, first, count, op);
      case ncclFloat64: return reduce_as<double>(out, parts, first, count, op);
      default: parts.at(0).copy(static_cast<char*>(out), count * width(type), first * width(type));
    }
  };
}

// Puts `size` bytes of each rank's part, from `first` on, one after the other.
Finish gathering(void* out, size_t first, size_t size) {
  return [=](const Parts& parts) {
    for (auto& [rank, part] : parts) part.copy(static_cast<char*>(out) + rank * size, size, first);
  };
}

Finish copy_from(int rank, void* out) {
  return [=](const Parts& parts) { parts.at(rank).copy(static_cast<char*>(out), string::npos); };
}

ncclResult_t join(ncclComm_t* made, const string& name, int rank, int size, int device) {
  ncclComm* comm = *made = new ncclComm{name, rank, size, device};
  if (has_nccls_threads()) start_keep_alives();
  string gpu = to_string(installed_number(device)) + variable("NCCL_HOSTID");
  Exchange exchange(name + ".join", rank, comm->everyone(), to_string(size));
  exchange.post(gpu.data(), gpu.size());
  group.on_host.add(comm, exchange, nullptr, 0, {});
  auto call = group.on_host.calls.back();
  if (submit(); !call->is_over) return ncclSuccess;
  std::set<string> gpus;
  for (auto& part : call->exchange.received) gpus.insert(part.second);
  return int(gpus.size()) == size ? ncclSuccess : ncclInvalidUsage;  // two ranks on one GPU
}

}  // namespace

// ---- Communicators

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%lx", getpid(), now_ns());
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, rank, size, current_device);
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

EXPORT ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int,
                                             ncclUniqueId* ids, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

EXPORT ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclGroupStart();
  for (int rank = 0; rank < size; rank++)
    join(comms + rank, id.internal, rank, size, devices ? devices[rank] : rank);
  return ncclGroupEnd();
}

EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                                  ncclConfig_t*) {
  string name = parent->name + ".split" + to_string(parent->splits++);
  int wish[] = {color, key};
  Exchange exchange(name, parent->rank, parent->everyone(), "");
  exchange.post(wish, sizeof wish);
  spin_until([&] { return exchange.is_complete() || parent->aborted; });
  *comm = nullptr;
  if (parent->aborted) return ncclInternalError;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int rank = 0, size = 0;
  for (auto& [other, part] : exchange.received) {
    memcpy(wish, part.data(), sizeof wish);
    size += wish[0] == color;
    rank += wish[0] == color && std::pair(wish[1], other) < std::pair(key, parent->rank);
  }
  return join(comm, name + ".color" + to_string(color), rank, size, parent->device);
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  spin_until([&] { return !comm || !comm->in_flight || comm->aborted; });
  return ncclSuccess;
}
EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }
EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->aborted = true;  // torch's watchdog aborts twice, the second time with null
  return ring(), ncclSuccess;
}
EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = ncclSuccess;  // within one host, NCCL does not notice that a peer has died
}
EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int* n) { return *n = comm->size, ncclSuccess; }
EXPORT ncclResult_t ncclCommUserRank(ncclComm_t comm, int* n) {
  return *n = comm->rank, ncclSuccess;
}
EXPORT ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  return *handle = buffer, ncclSuccess;
}
EXPORT ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
EXPORT const char* ncclGetLastError(ncclComm_t) { return "gpu-lab: do two ranks share a GPU?"; }
EXPORT ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }
EXPORT ncclResult_t ncclGroupEnd() {
  if (!group.depth) return ncclInvalidUsage;
  return group.depth--, submit();
}

// ---- Collectives

EXPORT ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "all_reduce", bytes, in, bytes,
                    reduction(out, 0, count, type, op));
}

EXPORT ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "reduce to " + to_string(root), bytes, in, bytes,
                    comm->rank == root ? reduction(out, 0, count, type, op) : Finish());
}

EXPORT ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "reduce_scatter", bytes, in, bytes * comm->size,
                    reduction(out, count * comm->rank, count, type, op));
}

EXPORT ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type,
                                  int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "broadcast from " + to_string(root), bytes, in,
                    comm->rank == root ? bytes : 0, copy_from(root, out));
}

EXPORT ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

EXPORT ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                                  ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "all_gather", bytes, in, bytes, gathering(out, 0, bytes));
}

EXPORT ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "gather to " + to_string(root), bytes, in, bytes,
                    comm->rank == root ? gathering(out, 0, bytes) : Finish());
}

EXPORT ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "all_to_all", bytes, in, bytes * comm->size,
                    gathering(out, bytes * comm->rank, bytes));
}

EXPORT ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  return message(comm, stream, true, peer, count * width(type), in, {});
}

EXPORT ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  return message(comm, stream, false, peer, count * width(type), "", copy_from(0, out));
}
