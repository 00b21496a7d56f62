// The CUDA runtime: devices, memory, streams and events.
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "lab.h"

using namespace lab;

namespace {

constexpr size_t MEMORY = size_t(16) << 30;
constexpr int CUDA_VERSION_CODE = CUDART_VERSION;

struct Block {
  size_t size;
  int owner;
};
std::mutex blocks_lock;
std::map<const char*, Block>& blocks() {
  static auto* all = new std::map<const char*, Block>;
  return *all;
}

void remember(void* address, size_t size, int owner) {
  std::lock_guard held(blocks_lock);
  blocks()[static_cast<char*>(address)] = {size, owner};
  if (owner >= 0) context_of(owner).memory += size;
}

size_t forget(void* address) {
  std::lock_guard held(blocks_lock);
  auto node = blocks().extract(static_cast<char*>(address));
  if (!node) return 0;
  auto [size, owner] = node.mapped();
  if (owner >= 0) context_of(owner).memory -= size;
  return size;
}

cudaError_t allocate(void** address, size_t size, int owner) {
  *address = nullptr;
  if (!size) return cudaSuccess;
  if (size > MEMORY) return cudaErrorMemoryAllocation;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  remember(*address = pages, size, owner);
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (!address) return cudaSuccess;
  drain_device(current_device);
  if (size_t size = forget(address)) munmap(address, size);
  return cudaSuccess;
}

// The time at which a stream passed one recording of an event; 0 until then.
using Mark = std::shared_ptr<std::atomic<int64_t>>;
struct Event {
  bool blocks;  // whether a wait for it sleeps
  Mark latest;
};
bool is_blocking(cudaEvent_t event) { return reinterpret_cast<Event*>(event)->blocks; }
Mark mark_of(cudaEvent_t event) {
  return std::atomic_load(&reinterpret_cast<Event*>(event)->latest);
}
bool passed(const Mark& mark) { return !mark || *mark; }

template <class Place, class Value>
cudaError_t give(Place* place, Value value) {
  if (place) *place = value;
  return cudaSuccess;
}

}  // namespace

int lab::owner_of(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  std::lock_guard held(blocks_lock);
  auto after = blocks().upper_bound(address);
  if (after == blocks().begin()) return PAGEABLE;
  auto& [start, block] = *--after;
  return address < start + block.size ? block.owner : PAGEABLE;
}

// ---- Devices

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = visible_devices()) ? cudaSuccess : cudaErrorNoDevice;
}
EXPORT cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
EXPORT cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return cudaErrorInvalidDevice;
  return give(&current_device, device);
}
EXPORT cudaError_t cudaDeviceSynchronize() { return drain_device(current_device), cudaSuccess; }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION_CODE); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDA_VERSION_CODE); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int a, int b) { return give(can, a != b); }
EXPORT cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
EXPORT cudaError_t cudaGetLastError() { return cudaSuccess; }
EXPORT cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

EXPORT cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", 1 + installed_number(device));
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (device < 0 || device >= visible_devices()) return cudaErrorInvalidDevice;
  *p = {};
  strcpy(p->name, "gpu-lab");
  p->uuid = uuid_of(installed_number(device));
  p->pciBusID = 1 + installed_number(device);
  p->major = 8;
  p->totalGlobalMem = MEMORY;
  p->multiProcessorCount = p->maxBlocksPerMultiProcessor = p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 160 << 10;
  p->l2CacheSize = 4 << 20;
  p->unifiedAddressing = p->concurrentKernels = p->streamPrioritiesSupported = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return give(value, p.major);
    case cudaDevAttrMultiProcessorCount: return give(value, p.multiProcessorCount);
    case cudaDevAttrWarpSize: return give(value, p.warpSize);
    case cudaDevAttrMaxThreadsPerBlock: return give(value, p.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX: return give(value, p.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return give(value, p.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return give(value, p.sharedMemPerBlockOptin);
    case cudaDevAttrClockRate: return give(value, 1000000);  // kHz: a cycle is a nanosecond
    default: return give(value, 0);
  }
}

// ---- Memory

EXPORT cudaError_t cudaMalloc(void** p, size_t size) { return allocate(p, size, current_device); }
EXPORT cudaError_t cudaHostAlloc(void** p, size_t size, unsigned) {
  return allocate(p, size, PINNED);
}
EXPORT cudaError_t cudaFree(void* p) { return release(p); }
EXPORT cudaError_t cudaFreeHost(void* p) { return release(p); }
EXPORT cudaError_t cudaHostRegister(void* p, size_t size, unsigned) {
  return remember(p, size, PINNED), cudaSuccess;
}
EXPORT cudaError_t cudaHostUnregister(void* p) { return forget(p), cudaSuccess; }
EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return give(free, *total = MEMORY);
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* p) {
  int owner = owner_of(p);
  *found = {};
  if (owner == PAGEABLE) return cudaSuccess;
  found->type = owner == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  found->device = owner == PINNED ? current_device : owner;
  found->devicePointer = const_cast<void*>(p);
  found->hostPointer = owner == PINNED ? found->devicePointer : nullptr;
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                   cudaStream_t handle) {
  Stream* stream = stream_of(handle);
  int source = owner_of(from), target = owner_of(to);
  if (source >= 0 && target >= 0 && source != target && p2p_is_broken()) {
    enqueue(stream, [] { return false; });
  } else if (source == PAGEABLE) {  // the caller may reuse its buffer at once
    std::string staged(static_cast<const char*>(from), size);
    enqueue_kernel(stream, 0, [=] { memcpy(to, staged.data(), size); });
  } else {
    enqueue_kernel(stream, 0, [=] { memmove(to, from, size); });
  }
  if (target == PAGEABLE) drain(stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                       cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

EXPORT cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                                     size_t width, size_t height, cudaMemcpyKind kind,
                                     cudaStream_t stream) {
  for (size_t row = 0; row < height; row++)
    cudaMemcpyAsync(static_cast<char*>(to) + row * to_pitch,
                    static_cast<const char*>(from) + row * from_pitch, width, kind, stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemsetAsync(void* p, int byte, size_t size, cudaStream_t stream) {
  enqueue_kernel(stream_of(stream), 0, [=] { memset(p, byte, size); });
  return cudaSuccess;
}
EXPORT cudaError_t cudaMemset(void* p, int byte, size_t size) {
  return cudaMemsetAsync(p, byte, size, nullptr);
}

// ---- Streams

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return give(stream, reinterpret_cast<cudaStream_t>(new_stream(current_device, priority)));
}
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, 0);
}
EXPORT cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return give(priority, stream_of(stream)->priority);
}
EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return give(least, 0), give(greatest, -5);
}
EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return drain(stream_of(stream)), cudaSuccess;
}
EXPORT cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Stream* stream = stream_of(handle);
  return stream->finished == stream->queued ? cudaSuccess : cudaErrorNotReady;
}
EXPORT cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue_kernel(stream_of(stream), 0, [=] { function(data); }), cudaSuccess;
}

// No stream is ever being captured.
EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return cudaErrorNotSupported;
}
EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
#if CUDART_VERSION < 13000
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                            unsigned long long*, cudaGraph_t*,
                                            const cudaGraphNode_t**, size_t*) {
  return give(status, cudaStreamCaptureStatusNone);
}
#else
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                            unsigned long long*, cudaGraph_t*,
                                            const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                            size_t*) {
  return give(status, cudaStreamCaptureStatusNone);
}
#endif

// ---- Events

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return give(event, reinterpret_cast<cudaEvent_t>(new Event{bool(flags & cudaEventBlockingSync)}));
}
EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}
EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}
EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Mark mark = std::make_shared<std::atomic<int64_t>>(0);
  std::atomic_store(&reinterpret_cast<Event*>(event)->latest, mark);
  enqueue(stream_of(stream), [mark, wakes = is_blocking(event)] {
    *mark = now_ns();
    if (wakes) ring();
    return true;
  });
  return cudaSuccess;
}
EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  return passed(mark_of(event)) ? cudaSuccess : cudaErrorNotReady;
}
EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Mark mark = mark_of(event);
  if (is_blocking(event))
    for (uint32_t heard = bell(); !passed(mark); heard = bell()) await_ring(heard, NEVER);
  spin_until([&] { return passed(mark); });
  return cudaSuccess;
}
EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  enqueue(stream_of(stream), [mark = mark_of(event)] { return passed(mark); });
  return cudaSuccess;
}
EXPORT cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
  Mark start = mark_of(first), end = mark_of(second);
  if (!start || !end) return cudaErrorInvalidResourceHandle;
  if (!passed(start) || !passed(end)) return cudaErrorNotReady;
  return give(ms, (*end - *start) / 1e6);
}
