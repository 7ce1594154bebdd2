// Streams, events and kernel launches.
#include <unistd.h>

#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "stub.h"

using namespace stub;

// A point in a stream. One that was never recorded counts as reached.
struct CUevent_st {
  int device;
  bool interprocess;
  cudaStream_t stream = nullptr;
  uint64_t ticket = 0;
};

namespace {

auto& mutex = immortal<std::mutex>();  // Of these two, and of all events.
auto& streams = immortal<std::vector<cudaStream_t>>();
auto& default_streams = immortal<std::map<int, cudaStream_t>>();

thread_local long launches = -1;  // Negative unless sitecustomize.py is ready to do the kernels' work.
thread_local cudaStream_t configured_stream;

CUevent_st read(cudaEvent_t event) {
  Lock lock(mutex);
  return *event;
}

}  // namespace

uint64_t CUstream_st::enqueue(std::function<void()> work) {
  Lock lock(mutex_);
  if (!queued_) std::thread(&CUstream_st::serve, this).detach();
  queue_.push_back(std::move(work));
  return ++queued_;
}

uint64_t CUstream_st::last_ticket() {
  Lock lock(mutex_);
  return queued_;
}

bool CUstream_st::release(uint64_t ticket) {
  Lock lock(mutex_);
  released_ = std::max(released_, ticket);
  changed_.notify_all();
  return done_ >= ticket;
}

void CUstream_st::wait(uint64_t ticket) {
  release(ticket);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= ticket; });
}

void CUstream_st::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return done_ < released_; });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
    work = nullptr;  // What it holds counts as in use.
    lock.lock();
    done_++;
    changed_.notify_all();
  }
}

cudaStream_t stub::resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  int device = use_device();
  Lock lock(mutex);
  cudaStream_t& found = default_streams[device];
  if (!found) found = streams.emplace_back(new CUstream_st(device));
  return found;
}

void stub::drain_device(int device) {
  std::unique_lock lock(mutex);
  auto all = streams;
  lock.unlock();
  for (cudaStream_t stream : all)
    if (stream->device == device) stream->drain();
}

// Streams.

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  Lock lock(mutex);
  *stream = streams.emplace_back(new CUstream_st(use_device()));
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count("stream_syncs");
  resolve(stream)->drain();
  return cudaSuccess;
}

API cudaError_t cudaDeviceSynchronize() {
  count("device_syncs");
  drain_device(use_device());
  return cudaSuccess;
}

API cudaError_t cudaStreamQuery(cudaStream_t stream) {
  stream = resolve(stream);
  return stream->release(stream->last_ticket()) ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                         cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// Events.

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{use_device(), bool(flags & cudaEventInterprocess)};
  return cudaSuccess;
}

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  stream = resolve(stream);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  if (event->interprocess) stream->drain();  // So to another process it has always been reached.
  Lock lock(mutex);
  event->stream = stream;
  event->ticket = stream->last_ticket();
  return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

API cudaError_t cudaEventQuery(cudaEvent_t event) {
  CUevent_st point = read(event);
  return !point.stream || point.stream->release(point.ticket) ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count("event_syncs");
  if (CUevent_st point = read(event); point.stream) point.stream->wait(point.ticket);
  return cudaSuccess;
}

API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (CUevent_st point = read(event); point.stream)
    resolve(stream)->enqueue([point] { point.stream->wait(point.ticket); });
  return cudaSuccess;
}

API cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  *handle = {};
  return event->interprocess ? cudaSuccess : fail(cudaErrorInvalidResourceHandle);
}

API cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreateWithFlags(event, cudaEventInterprocess);
}

// Kernels. None runs: sitecustomize.py repeats on the host each operation that launched one.

API long stubSwapLaunches(long value) { return std::exchange(launches, value); }

API void stubDrain(cudaStream_t stream) { resolve(stream)->drain(); }

API cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  if (launches < 0) return fail(cudaErrorInvalidDeviceFunction);
  if (resolve(stream)->device != use_device()) return fail(cudaErrorInvalidResourceHandle);
  count("kernels");
  launches++;
  return cudaSuccess;
}

// What nvcc's generated code calls.

API cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                                   cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

API unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

API cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

API cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

API void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

API void __cudaRegisterFatBinaryEnd(void**) {}
API void __cudaUnregisterFatBinary(void**) {}
API void __cudaRegisterFunction() {}
API void __cudaRegisterVar() {}
API char __cudaInitModule(void**) { return 1; }
