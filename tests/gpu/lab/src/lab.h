// What the parts of the lab share.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace lab {

constexpr int64_t NEVER = INT64_MAX, SECOND = 1000000000;

// ---- settings.cpp
// A `gpu` is numbered among those installed, and a `device` among those that CUDA sees.

std::string variable(const char* name, const char* otherwise = "");
int installed_devices();
int visible_devices();
int installed_number(int visible_device);
bool cuda_is_initialised();
cudaUUID_t uuid_of(int gpu);
double slowdown_of(int gpu);
bool p2p_is_broken();
void* shared_file(const char* name, size_t size);  // in the run's folder; zeros at first
[[noreturn]] void fail(const std::string& why);

// ---- streams.cpp

// Called again and again once it is at the head of its stream, until it returns true.
// It must not block.
using Step = std::function<bool()>;

struct Stream {
  int device = 0, priority = 0;
  std::deque<Step> steps;
  std::atomic<uint64_t> queued{0}, finished{0};
  int64_t works_until = 0;  // when its latest kernel of finite length ends
  bool spins = false;       // whether a collective or an endless kernel holds it
};

extern thread_local int current_device;

int64_t now_ns();
Stream* new_stream(int device, int priority);
Stream* stream_of(cudaStream_t handle);
void enqueue(Stream* stream, Step step);
void enqueue_kernel(Stream* stream, int64_t duration_ns, std::function<void()> effect = {});
int64_t usual_kernel_ns();
void drain(Stream* stream);
void drain_device(int device);
void hang_device(int device);

// One counter for all the processes of a run. It rises whenever a step may be able to go on.
uint32_t bell();
void ring();
void await_ring(uint32_t heard, int64_t deadline_ns);  // asleep; it may return early

// Burns a core and makes no system call, as CUDA does by default.
template <class Condition>
void spin_until(Condition holds) {
  while (!holds())
    for (int i = 0; i < 1000; i++) std::atomic_signal_fence(std::memory_order_seq_cst);
}

// ---- activity.cpp

enum Activity : char { IDLE, SPINNING, WORKING };

// One process's use of one GPU. It outlasts the process.
struct Context {
  std::atomic<int> pid, gpu, xid;
  std::atomic<bool> is_lost;
  std::atomic<int64_t> xid_time;
  std::atomic<uint64_t> memory;

  bool is_alive() const;
  void show(int64_t works_until, bool spins);
  Activity during(int64_t tick) const;

 private:
  static constexpr int HISTORY = 128;
  std::atomic<Activity> past[HISTORY];  // for each tick up to `changed`
  std::atomic<int64_t> changed, works_until;
  std::atomic<bool> spins;
};

// Percentages of the last second.
struct Load {
  int working, spinning;
};

Context& context_of(int device);  // ours, made at the first use
std::vector<const Context*> contexts_on(int gpu);
Load load_of(int gpu);

// ---- runtime.cpp

// The device that owns an address, or one of these.
constexpr int PINNED = -1, PAGEABLE = -2;
int owner_of(const void* address);

// ---- ras.cpp

bool has_nccls_threads();
void start_keep_alives();

// ---- kernels.cpp

void launch(const void* kernel, dim3 grid, void** arguments, cudaStream_t stream);

}  // namespace lab
