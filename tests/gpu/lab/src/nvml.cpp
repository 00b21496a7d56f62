// NVML. It only reads the table of activity.cpp, so any process of a run may ask, and gains no
// thread by it. The wheels have no nvml.h; the numbers and layouts here are those of its API.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "lab.h"

using namespace lab;

namespace {

enum Status {
  OK, UNINITIALIZED, INVALID, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15
};
constexpr uint64_t XID_EVENT = 0x8, IDLE_REASON = 0x1, THERMAL_REASON = 0x20;
constexpr unsigned NO_INSTANCE = ~0u;
constexpr int UNCORRECTED = 1, DOUBLE_BIT_XID = 48;

// The model. Powers are in watts.
constexpr int IDLE_POWER = 60, SPINNING_POWER = 100, WORKING_POWER = 350, POWER_LIMIT = 400;
constexpr int WORKING_MEMORY_PERCENT = 60;

using Handle = intptr_t;  // a GPU's number plus one, so that none is null

struct Utilization {
  unsigned gpu, memory;
};
struct Process {
  unsigned pid;
  uint64_t memory;
  unsigned gpu_instance = NO_INSTANCE, compute_instance = NO_INSTANCE;
};
struct Event {
  Handle device;
  uint64_t type, data;
  unsigned gpu_instance = NO_INSTANCE, compute_instance = NO_INSTANCE;
};
struct EventSet {
  std::mutex lock;
  std::map<Handle, int64_t> heard_until;  // an Xid that is no later than this is not news
};

std::atomic<int> users{0};

Status check(Handle device) {
  if (!users) return UNINITIALIZED;
  for (const Context* context : contexts_on(device - 1))
    if (context->is_lost) return LOST;
  return device < 1 || device > installed_devices() ? INVALID : OK;
}

template <class Place, class Value>
Status give(Handle device, Place* place, Value value) {
  if (Status error = check(device)) return error;
  return place ? (*place = value, OK) : INVALID;
}

Status give_text(Handle device, char* place, unsigned size, const std::string& text) {
  if (Status error = check(device)) return error;
  return !place ? INVALID : text.size() >= size ? TOO_SMALL : (strcpy(place, text.c_str()), OK);
}

// GPU_LAB_NVML=absent|hangs
bool is_withheld() {
  std::string fault = cuda_is_initialised() ? "" : variable("GPU_LAB_NVML");
  while (fault == "hangs") pause();
  return fault == "absent";
}

std::string uuid_text(int gpu) {
  std::string text = "GPU";
  cudaUUID_t uuid = uuid_of(gpu);
  for (int i = 0; i < 16; i++) {
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", uint8_t(uuid.bytes[i]));
    text += i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "";
    text += digits;
  }
  return text;
}

bool take_event(EventSet* set, Event* event) {
  std::lock_guard held(set->lock);
  for (auto& [device, heard_until] : set->heard_until) {
    const Context* first = nullptr;
    for (const Context* context : contexts_on(device - 1))
      if (context->xid_time > heard_until && (!first || context->xid_time < first->xid_time))
        first = context;
    if (!first) continue;
    heard_until = first->xid_time;
    return *event = {device, XID_EVENT, uint64_t(first->xid)}, true;
  }
  return false;
}

}  // namespace

#define ALSO(name, as) EXPORT decltype(as) name __attribute__((alias(#as)));

// ---- The library

EXPORT Status nvmlInitWithFlags(unsigned) { return users++, OK; }
EXPORT Status nvmlInit_v2() { return nvmlInitWithFlags(0); }
ALSO(nvmlInit, nvmlInit_v2)
EXPORT Status nvmlShutdown() { return users ? (users--, OK) : UNINITIALIZED; }
EXPORT const char* nvmlErrorString(Status) { return "an error in gpu-lab's NVML"; }
EXPORT int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

// ---- Which GPUs there are. CUDA_VISIBLE_DEVICES has no bearing on it.

EXPORT Status nvmlDeviceGetCount_v2(unsigned* count) {
  return users ? (*count = installed_devices(), OK) : UNINITIALIZED;
}
EXPORT Status nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Handle* device) {
  return give(Handle(gpu) + 1, device, Handle(gpu) + 1);
}
EXPORT Status nvmlDeviceGetHandleByUUID(const char* uuid, Handle* device) {
  for (int gpu = 0; gpu < installed_devices(); gpu++)
    if (uuid && uuid == uuid_text(gpu)) return nvmlDeviceGetHandleByIndex_v2(gpu, device);
  return !users ? UNINITIALIZED : uuid ? NOT_FOUND : INVALID;
}
EXPORT Status nvmlDeviceGetIndex(Handle device, unsigned* gpu) {
  return give(device, gpu, device - 1);
}
EXPORT Status nvmlDeviceGetUUID(Handle device, char* text, unsigned size) {
  return give_text(device, text, size, uuid_text(device - 1));
}
EXPORT Status nvmlDeviceGetName(Handle device, char* text, unsigned size) {
  return give_text(device, text, size, "gpu-lab");
}

// ---- What they do

EXPORT Status nvmlDeviceGetUtilizationRates(Handle device, Utilization* rates) {
  if (is_withheld()) return UNSUPPORTED;
  auto [working, spinning] = load_of(device - 1);
  unsigned memory = (working * WORKING_MEMORY_PERCENT + 99) / 100;
  return give(device, rates, Utilization{unsigned(working + spinning), memory});
}

EXPORT Status nvmlDeviceGetPowerUsage(Handle device, unsigned* milliwatts) {
  auto [working, spinning] = load_of(device - 1);
  int idle = 100 - working - spinning;
  return give(device, milliwatts,
              10 * (working * WORKING_POWER + spinning * SPINNING_POWER + idle * IDLE_POWER));
}
EXPORT Status nvmlDeviceGetPowerManagementLimit(Handle device, unsigned* milliwatts) {
  return give(device, milliwatts, 1000 * POWER_LIMIT);
}
ALSO(nvmlDeviceGetEnforcedPowerLimit, nvmlDeviceGetPowerManagementLimit)

EXPORT Status nvmlDeviceGetCurrentClocksEventReasons(Handle device, uint64_t* reasons) {
  auto [working, spinning] = load_of(device - 1);
  uint64_t idle = working || spinning ? 0 : IDLE_REASON;
  return give(device, reasons, idle | (slowdown_of(device - 1) > 1 ? THERMAL_REASON : 0));
}
ALSO(nvmlDeviceGetCurrentClocksThrottleReasons, nvmlDeviceGetCurrentClocksEventReasons)

EXPORT Status nvmlDeviceGetTotalEccErrors(Handle device, int kind, int, uint64_t* count) {
  int errors = 0;
  for (const Context* context : contexts_on(device - 1))
    errors += kind == UNCORRECTED && context->xid == DOUBLE_BIT_XID;
  return give(device, count, errors);
}

EXPORT Status nvmlDeviceGetComputeRunningProcesses_v3(Handle device, unsigned* count,
                                                      Process* processes) {
  std::vector<Process> found;
  for (const Context* context : contexts_on(device - 1))
    if (context->is_alive()) found.push_back({unsigned(context->pid), context->memory});
  unsigned room = count && processes ? *count : 0;
  if (Status error = give(device, count, found.size())) return error;
  if (found.size() > room) return TOO_SMALL;
  return std::copy(found.begin(), found.end(), processes), OK;
}

// ---- Events. There are only Xids, and a set hears only those that come after it registered.

EXPORT Status nvmlDeviceGetSupportedEventTypes(Handle device, uint64_t* types) {
  return is_withheld() ? UNSUPPORTED : give(device, types, XID_EVENT);
}
EXPORT Status nvmlEventSetCreate(EventSet** set) {
  return is_withheld() ? UNSUPPORTED : users ? (*set = new EventSet, OK) : UNINITIALIZED;
}
EXPORT Status nvmlEventSetFree(EventSet* set) { return delete set, OK; }

EXPORT Status nvmlDeviceRegisterEvents(Handle device, uint64_t types, EventSet* set) {
  if (is_withheld() || types & ~XID_EVENT) return UNSUPPORTED;
  if (Status error = set ? check(device) : INVALID) return error;
  std::lock_guard held(set->lock);
  if (types) set->heard_until.try_emplace(device, now_ns());
  return OK;
}

EXPORT Status nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned timeout_ms) {
  if (is_withheld()) return UNSUPPORTED;
  if (!set || !event) return INVALID;
  int64_t deadline = now_ns() + timeout_ms * (SECOND / 1000);
  for (uint32_t heard = bell(); !take_event(set, event); heard = bell()) {
    if (now_ns() >= deadline) return TIMEOUT;
    await_ring(heard, deadline);
  }
  return OK;
}

// ---- torch looks these up, and can do without.

#define LACKS(name) \
  EXPORT Status name() { return UNSUPPORTED; }
LACKS(nvmlDeviceGetHandleByPciBusId_v2)
LACKS(nvmlDeviceGetNvLinkRemoteDeviceType)
LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
LACKS(nvmlDeviceGetComputeRunningProcesses)
LACKS(nvmlDeviceGetGpuFabricInfoV)
