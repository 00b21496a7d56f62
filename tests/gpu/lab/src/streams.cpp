// Streams are queues of steps. A call that queues a step moves them as far as they will go;
// one thread, which sleeps between times, moves them when a kernel ends or a peer arrives.
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "lab.h"

namespace lab {

thread_local int current_device = 0;

namespace {

constexpr uint64_t QUEUE_DEPTH = 1024;
constexpr int64_t ENDLESS = NEVER / 2;  // a kernel of this length never ends

std::atomic<uint32_t>* shared_bell() {
  static auto* counter = static_cast<std::atomic<uint32_t>*>(shared_file("bell", 4));
  return counter;
}

struct Engine {
  std::recursive_mutex lock;
  std::vector<Stream*> streams;  // the default stream of each device comes first
  std::set<int> hung;
  int64_t alarm = NEVER;  // when the next running kernel ends

  Engine() {
    for (int device = 0; device < visible_devices(); device++)
      streams.push_back(new Stream{device});
    std::thread([this] { run(); }).detach();
  }

  void advance() {
    for (bool moved = true; moved;) {
      moved = false;
      alarm = NEVER;
      for (Stream* stream : streams)
        while (!stream->steps.empty() && !hung.count(stream->device) && stream->steps.front()()) {
          stream->steps.pop_front();
          stream->finished++;
          moved = true;
        }
    }
    for (int device = 0; device < visible_devices(); device++) show_activity(device);
  }

  // A stream that waits for an event runs nothing. A GPU that has stopped spins if it has work.
  void show_activity(int device) {
    bool is_used = false, spins = false, is_hung = hung.count(device);
    int64_t works_until = 0;
    for (Stream* stream : streams) {
      if (stream->device != device) continue;
      is_used |= stream->queued > 0;
      spins |= is_hung ? !stream->steps.empty() : stream->spins;
      if (!is_hung) works_until = std::max(works_until, stream->works_until);
    }
    if (is_used) context_of(device).show(works_until, spins);
  }

  [[noreturn]] void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "gpu-lab");
    for (;;) {
      uint32_t heard = bell();
      std::unique_lock held(lock);
      advance();
      int64_t deadline = alarm;
      held.unlock();
      await_ring(heard, deadline);
    }
  }
};

Engine& engine() {
  static auto* only = new Engine;  // never destroyed: torch calls CUDA from its own destructors
  return *only;
}

}  // namespace

int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

uint32_t bell() { return shared_bell()->load(); }

void ring() {
  ++*shared_bell();
  syscall(SYS_futex, shared_bell(), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void await_ring(uint32_t heard, int64_t deadline_ns) {
  timespec until{deadline_ns / SECOND, deadline_ns % SECOND};
  syscall(SYS_futex, shared_bell(), FUTEX_WAIT_BITSET, heard, &until, nullptr,
          FUTEX_BITSET_MATCH_ANY);
}

Stream* new_stream(int device, int priority) {
  std::lock_guard held(engine().lock);
  return engine().streams.emplace_back(new Stream{device, priority});
}

Stream* stream_of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return reinterpret_cast<Stream*>(handle);
  std::lock_guard held(engine().lock);
  return engine().streams.at(current_device);
}

void enqueue(Stream* stream, Step step) {
  spin_until([&] { return stream->finished + QUEUE_DEPTH > stream->queued; });
  std::lock_guard held(engine().lock);
  stream->steps.push_back(std::move(step));
  stream->queued++;
  int64_t alarm = engine().alarm;
  engine().advance();
  if (engine().alarm < alarm) ring();
}

void enqueue_kernel(Stream* stream, int64_t duration_ns, std::function<void()> effect) {
  if (duration_ns >= ENDLESS) return enqueue(stream, [=] { return stream->spins = true, false; });
  double slowed = duration_ns * slowdown_of(installed_number(stream->device));
  enqueue(stream, [=, ends = int64_t(0)]() mutable {
    if (!ends) stream->works_until = ends = now_ns() + int64_t(std::min<double>(slowed, ENDLESS));
    if (now_ns() < ends) {
      engine().alarm = std::min(engine().alarm, ends);
      return false;
    }
    if (effect) effect();
    return true;
  });
}

int64_t usual_kernel_ns() {
  static int64_t duration = atof(variable("GPU_LAB_KERNEL_MS", "0").c_str()) * 1e6;
  return duration;
}

void drain(Stream* stream) {
  uint64_t last = stream->queued;
  spin_until([&] { return stream->finished >= last; });
}

void drain_device(int device) {
  std::unique_lock held(engine().lock);
  std::vector<Stream*> streams = engine().streams;
  held.unlock();
  for (Stream* stream : streams)
    if (stream->device == device) drain(stream);
}

void hang_device(int device) {
  std::lock_guard held(engine().lock);
  engine().hung.insert(device);
  context_of(device).is_lost = variable("GPU_LAB_LOST") == "1";
  if (int xid = atoi(variable("GPU_LAB_XID").c_str())) {
    context_of(device).xid = xid;
    context_of(device).xid_time = now_ns();
    ring();
  }
}

}  // namespace lab
