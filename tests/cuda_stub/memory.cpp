// GPU memory, which is a memfd; pinned host memory; and copies.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>

#include "stub.h"

using namespace stub;

namespace {

constexpr size_t kGranuleBytes = 2 << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.

enum class Kind { allocated, opened, mapped, pinned };

// A range of addresses that CUDA knows. Each queued copy holds a reference to those that it uses.
struct Range {
  Kind kind;
  char* start;
  size_t nbytes;
  int device;
  int fd = -1;
  int opens = 1;
  std::string file;  // What lay there when it was pinned or opened.
};
using Use = std::shared_ptr<Range>;

struct IpcHandle {
  int pid, fd, gpu;
  size_t nbytes;
  ino_t inode;
};

struct HostMapping {
  std::string permissions, file, path;
};

auto& mutex = immortal<std::mutex>();
auto& ranges = immortal<std::map<const char*, Use>>();

void add(Range range) {
  Lock lock(mutex);
  ranges[range.start] = std::make_shared<Range>(range);
}

void forget(const void* start) {
  Lock lock(mutex);
  ranges.erase(static_cast<const char*>(start));
}

// The first range that overlaps these bytes.
Use overlapping(const void* address, size_t nbytes = 1) {
  auto low = static_cast<const char*>(address);
  Lock lock(mutex);
  auto next = ranges.upper_bound(low);
  if (next != ranges.begin())
    if (Use& before = std::prev(next)->second; low < before->start + before->nbytes) return before;
  return next != ranges.end() && next->first < low + nbytes ? next->second : nullptr;
}

// Whether the bytes lie within one range, or within neighbouring mappings of the virtual memory API.
bool covered(const void* address, size_t nbytes) {
  auto low = static_cast<const char*>(address), high = low + nbytes;
  for (Use range = overlapping(low); range; range = overlapping(range->start + range->nbytes)) {
    if (high <= range->start + range->nbytes) return true;
    if (range->kind != Kind::mapped) break;
  }
  return false;
}

Use starting_at(const void* address, Kind kind) {
  Use range = overlapping(address);
  if (!range || range->start != address || range->kind != kind) return nullptr;
  if (range->device != use_device() && kind != Kind::pinned)
    violate("memory was handled while another device was current");
  return range;
}

bool in_flight(const Use& range) { return range.use_count() > 2; }  // Beside the table's and the caller's.

char* map(int fd, size_t nbytes, void* at = nullptr) {
  return static_cast<char*>(mmap(at, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), fd, 0));
}

// The addresses are never used again, so that a late access is a segmentation fault.
void* fence_off(void* at, size_t nbytes) {
  return mmap(at, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

void release(const Range& range) {
  forget(range.start);
  fence_off(range.start, range.nbytes);
  close(range.fd);
}

size_t free_bytes(int device) {
  size_t left = total_bytes();
  Lock lock(mutex);
  for (auto& [start, range] : ranges)
    if (range->device == device && (range->kind == Kind::allocated || range->kind == Kind::mapped))
      left -= range->nbytes;
  return left;
}

int new_memory(size_t nbytes) {
  if (nbytes > free_bytes(use_device())) return -1;
  int fd = memfd_create("gpu", MFD_CLOEXEC);
  return fd < 0 || ftruncate(fd, nbytes) ? -1 : fd;
}

// An importer holds a shared lock. One that is dying may take a moment to lose it.
bool open_elsewhere(int fd) {
  for (int attempt = 0; attempt < 100; attempt++, usleep(10'000))
    if (!flock(fd, LOCK_EX | LOCK_NB)) return false;
  return true;
}

HostMapping host_mapping(const void* address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    uintptr_t low, high;
    char dash;
    std::string permissions, offset, device, inode, path;
    fields >> std::hex >> low >> dash >> high >> permissions >> offset >> device >> inode >> path;
    if (low <= uintptr_t(address) && uintptr_t(address) < high) return {permissions, device + " " + inode, path};
  }
  return {};
}

// Linux will not pin pages whose writes it has to track.
bool writes_to_disk(const HostMapping& mapping) {
  struct statfs system;
  return mapping.permissions.back() == 's' && mapping.path != "/dev/zero" && !statfs(mapping.path.c_str(), &system) &&
         system.f_type != TMPFS_MAGIC;
}

}  // namespace

int stub::device_of(const void* address, size_t nbytes) {
  Use range = overlapping(address);
  return range && range->kind != Kind::pinned && covered(address, nbytes) ? range->device : -1;
}

// GPU memory.

API cudaError_t cudaMemGetInfo(size_t* left, size_t* total) {
  *left = free_bytes(use_device());
  *total = total_bytes();
  return cudaSuccess;
}

API cudaError_t cudaMalloc(void** address, size_t nbytes) {
  int fd = new_memory(nbytes);
  if (fd < 0) return fail(cudaErrorMemoryAllocation);
  *address = map(fd, nbytes);
  add({Kind::allocated, static_cast<char*>(*address), nbytes, use_device(), fd});
  return cudaSuccess;
}

API cudaError_t cudaFree(void* address) {
  int device = use_device();
  if (!address) return cudaSuccess;
  Use range = starting_at(address, Kind::allocated);
  if (!range) return fail(cudaErrorInvalidValue);
  drain_device(device);
  if (open_elsewhere(range->fd)) violate("memory was freed while another process had it open");
  release(*range);
  return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  if (Use range = overlapping(address)) {
    auto type = range->kind == Kind::pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    *attributes = {type, range->device, const_cast<void*>(address)};
  }
  return cudaSuccess;
}

// The virtual memory API, for torch's expandable segments. A handle is a file descriptor.

API CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr, unsigned long long) {
  *address = CUdeviceptr(fence_off(nullptr, nbytes));
  return CUDA_SUCCESS;
}

API CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }

API CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes, const CUmemAllocationProp*,
                         unsigned long long) {
  int fd = new_memory(nbytes);
  *handle = fd;
  return fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

API CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(handle) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

API CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t, CUmemGenericAllocationHandle handle,
                      unsigned long long) {
  add({Kind::mapped, map(handle, nbytes, reinterpret_cast<void*>(address)), nbytes, use_device()});
  return CUDA_SUCCESS;
}

API CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

API CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  while (Use range = overlapping(reinterpret_cast<void*>(address), nbytes)) release(*range);
  return CUDA_SUCCESS;
}

// IPC.

API cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  Use range = starting_at(address, Kind::allocated);
  struct stat status;
  if (!range || fstat(range->fd, &status)) return fail(cudaErrorInvalidValue);
  if (range->nbytes % kGranuleBytes) violate("a handle exposes a granule that its allocation does not fill");
  IpcHandle contents{getpid(), range->fd, physical(range->device), range->nbytes, status.st_ino};
  *handle = {};
  memcpy(handle, &contents, sizeof contents);
  return cudaSuccess;
}

API cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned flags) {
  IpcHandle contents;
  memcpy(&contents, &handle, sizeof contents);
  int device = use_device();
  if (flags != cudaIpcMemLazyEnablePeerAccess) return fail(cudaErrorInvalidValue);
  if (contents.pid == getpid()) return fail(cudaErrorDeviceUninitialized);
  if (contents.gpu != physical(device) && getenv("CUDA_STUB_NO_PEERS")) return fail(cudaErrorPeerAccessUnsupported);
  std::string file = std::to_string(contents.inode);
  {
    Lock lock(mutex);
    for (auto& [start, range] : ranges)
      if (range->kind == Kind::opened && range->file == file) {
        range->opens++;
        *address = range->start;
        return cudaSuccess;
      }
  }
  std::string path = "/proc/" + std::to_string(contents.pid) + "/fd/" + std::to_string(contents.fd);
  struct stat status;
  if (stat(path.c_str(), &status) || status.st_ino != contents.inode) return fail(cudaErrorInvalidResourceHandle);
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (flock(fd, LOCK_SH)) return fail(cudaErrorInvalidResourceHandle);
  *address = map(fd, contents.nbytes);
  add({Kind::opened, static_cast<char*>(*address), contents.nbytes, device, fd, 1, file});
  return cudaSuccess;
}

API cudaError_t cudaIpcCloseMemHandle(void* address) {
  Use range = starting_at(address, Kind::opened);
  if (!range) return fail(cudaErrorInvalidValue);
  if (--range->opens) return cudaSuccess;
  if (in_flight(range)) {
    violate("a handle was closed with a copy in flight");
    drain_device(range->device);
  }
  release(*range);
  return cudaSuccess;
}

// Pinned memory.

API cudaError_t cudaHostRegister(void* address, size_t nbytes, unsigned flags) {
  int device = use_device();
  if (flags & cudaHostRegisterReadOnly) return fail(cudaErrorNotSupported);
  if (!nbytes) return fail(cudaErrorInvalidValue);
  if (overlapping(address, nbytes)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  HostMapping mapping = host_mapping(address);
  size_t into_page = uintptr_t(address) % getpagesize();
  if (mapping.file.empty() || writes_to_disk(mapping) ||
      madvise(static_cast<char*>(address) - into_page, into_page + nbytes, kPopulateWrite))
    return fail(cudaErrorInvalidValue);
  count("pinned_bytes", nbytes);
  add({Kind::pinned, static_cast<char*>(address), nbytes, device, -1, 1, mapping.file});
  return cudaSuccess;
}

API cudaError_t cudaHostUnregister(void* address) {
  Use range = starting_at(address, Kind::pinned);
  if (!range) return fail(cudaErrorHostMemoryNotRegistered);
  if (host_mapping(address).file != range->file) violate("pinned memory was unmapped before it was unregistered");
  if (in_flight(range)) violate("memory was unregistered with a copy in flight");
  forget(address);
  return cudaSuccess;
}

API cudaError_t cudaHostAlloc(void** address, size_t nbytes, unsigned) {
  *address = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  add({Kind::pinned, static_cast<char*>(*address), nbytes, use_device()});
  return cudaSuccess;
}

API cudaError_t cudaFreeHost(void* address) {
  Use range = starting_at(address, Kind::pinned);
  if (!range) return fail(cudaErrorInvalidValue);
  drain_device(range->device);
  release(*range);
  return cudaSuccess;
}

// Copies.

API cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source, size_t source_pitch,
                                  size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!width || !height) return cudaSuccess;
  if (height > 1 && (std::min(target_pitch, source_pitch) < width || std::max(target_pitch, source_pitch) > INT32_MAX))
    return fail(cudaErrorInvalidPitchValue);
  size_t read = (height - 1) * source_pitch + width, written = (height - 1) * target_pitch + width;
  Use from = overlapping(source, read), to = overlapping(target, written);
  if ((from && !covered(source, read)) || (to && !covered(target, written))) return fail(cudaErrorInvalidValue);

  int direction = 2 * (from && from->kind != Kind::pinned) + (to && to->kind != Kind::pinned);  // As in cudaMemcpyKind.
  if (kind != cudaMemcpyDefault && kind != direction) return fail(cudaErrorInvalidMemcpyDirection);
  const char* names[] = {"h2h_bytes", "h2d_bytes", "d2h_bytes", "d2d_bytes"};
  count(names[direction], width * height);
  count("copies");

  stream = resolve(stream);
  stream->enqueue([=, uses = std::pair(from, to), lag_us = setting("CUDA_STUB_LAG_US", 0)] {
    if (lag_us) usleep(lag_us);
    for (size_t row = 0; row < height; row++)
      memmove(static_cast<char*>(target) + row * target_pitch, static_cast<const char*>(source) + row * source_pitch,
              width);
  });
  if (!from || !to) {
    count("pageable_bytes", width * height);
    stream->drain();
  }
  return cudaSuccess;
}

API cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t nbytes, cudaMemcpyKind kind,
                                cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, nbytes, source, nbytes, nbytes, 1, kind, stream);
}

API cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t nbytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, nbytes, cudaMemcpyDeviceToDevice, stream);
}

API cudaError_t cudaMemsetAsync(void* target, int value, size_t nbytes, cudaStream_t stream) {
  if (!nbytes) return cudaSuccess;
  if (device_of(target, nbytes) < 0) return fail(cudaErrorInvalidValue);
  resolve(stream)->enqueue([=, use = overlapping(target)] { memset(target, value, nbytes); });
  return cudaSuccess;
}
