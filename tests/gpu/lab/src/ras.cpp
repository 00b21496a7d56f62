// The keep-alives of NCCL's RAS thread: a few bytes each second, here over loopback to itself.
#include <arpa/inet.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "lab.h"

bool lab::has_nccls_threads() { return variable("GPU_LAB_NCCL_THREADS") == "1"; }

static void keep_alive() {
  if (lab::variable("NCCL_SET_THREAD_NAME") == "1") pthread_setname_np(pthread_self(), "NCCL RAS");
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  int listener = socket(AF_INET, SOCK_STREAM, 0), ours = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, address, size) || listen(listener, 1) ||
      getsockname(listener, address, &size) || connect(ours, address, size))
    lab::fail("cannot connect over loopback");
  int theirs = accept(listener, nullptr, nullptr);
  for (char letter[64] = {};; sleep(1))
    send(ours, letter, sizeof letter, MSG_NOSIGNAL), recv(theirs, letter, sizeof letter, 0);
}

void lab::start_keep_alives() {
  static std::once_flag once;
  std::call_once(once, [] { std::thread(keep_alive).detach(); });
}
