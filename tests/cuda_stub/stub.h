// What the parts of the stub share. README.md says what the stub is.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#define API extern "C"

// A stream is a thread that runs nothing until someone waits for it, so that a missing wait always shows.
// Work is numbered from 1 as it is queued, and that number is its ticket.
struct CUstream_st {
 public:
  explicit CUstream_st(int device) : device(device) {}
  uint64_t enqueue(std::function<void()> work);
  uint64_t last_ticket();
  bool release(uint64_t ticket);  // Lets work run up to the ticket, and tells whether it has.
  void wait(uint64_t ticket);
  void drain() { wait(last_ticket()); }

  const int device;

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  uint64_t queued_ = 0, released_ = 0, done_ = 0;
};

namespace stub {

using Lock = std::lock_guard<std::mutex>;

// Threads outlive static destructors, so no global is ever destroyed.
template <class T>
T& immortal() {
  return *new T;
}

long setting(const char* variable, long otherwise);
void count(const std::string& what, long amount = 1);

// Reports what CUDA or NCCL leaves undefined.
void violate(const std::string& what);

// Sets the thread's last error, and returns it.
cudaError_t fail(cudaError_t error);

// The thread's device, on which there is a context from then on.
int use_device();

// A device's number on the machine, whatever CUDA_VISIBLE_DEVICES says.
int physical(int device);

size_t total_bytes();

// The device whose memory holds the whole range, or -1.
int device_of(const void* address, size_t nbytes);

cudaStream_t resolve(cudaStream_t stream);
void drain_device(int device);

}  // namespace stub
