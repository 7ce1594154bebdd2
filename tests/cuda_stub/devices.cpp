// Devices, contexts and errors, and what tests ask of the stub.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>
#include <vector>

#include "stub.h"

using namespace stub;

namespace {

auto& counts_mutex = immortal<std::mutex>();
auto& counts = immortal<std::map<std::string, long>>();
std::atomic<int> contexts{0};  // A bit for each device.
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::vector<int> visible() {
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream numbers(listed ? listed : "0,1");
  std::vector<int> found;
  for (std::string number; std::getline(numbers, number, ',');) found.push_back(std::stoi(number));
  return found;
}

bool exists(int device) { return 0 <= device && device < int(visible().size()); }

}  // namespace

long stub::setting(const char* variable, long otherwise) {
  const char* value = getenv(variable);
  return value ? atol(value) : otherwise;
}

void stub::count(const std::string& what, long amount) {
  Lock lock(counts_mutex);
  counts[what] += amount;
}

void stub::violate(const std::string& what) {
  fprintf(stderr, "CUDA stub: %s\n", what.c_str());
  const char* path = getenv("CUDA_STUB_VIOLATIONS");
  FILE* log = path ? fopen(path, "a") : nullptr;
  if (!log) abort();
  fprintf(log, "%s (process %d)\n", what.c_str(), getpid());
  fclose(log);
}

cudaError_t stub::fail(cudaError_t error) { return last_error = error; }

int stub::use_device() {
  contexts |= 1 << current_device;
  return current_device;
}

int stub::physical(int device) { return visible().at(device); }

size_t stub::total_bytes() { return setting("CUDA_STUB_GPU_BYTES", 80L << 30); }

// For tests.

API const char* stubTakeCounts() {
  thread_local std::string text;
  Lock lock(counts_mutex);
  text.clear();
  for (auto& [what, amount] : counts) text += what + "=" + std::to_string(amount) + " ";
  counts.clear();
  return text.c_str();
}

API int stubContexts() { return contexts; }

// build.py makes this the body of every call that the stub lacks.
API void stubMissing(const char* name) {
  violate(std::string(name) + " is missing");
  abort();
}

// The runtime.

API cudaError_t cudaGetDeviceCount(int* found) {
  *found = visible().size();
  return *found ? cudaSuccess : fail(cudaErrorNoDevice);
}

API cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

API cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device = device;
  use_device();
  return cudaSuccess;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *properties = {};
  strcpy(properties->name, "CUDA stub");
  memset(&properties->uuid, 0xaa + 0x11 * physical(device), sizeof properties->uuid);
  properties->major = 9;
  properties->totalGlobalMem = total_bytes();
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->unifiedAddressing = 1;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = 0;  // Every optional feature is absent.
  }
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "FFFF:A%d:00.0", physical(device));
  return cudaSuccess;
}

API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

API cudaError_t cudaPeekAtLastError() { return last_error; }

API cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

API const char* cudaGetErrorName(cudaError_t error) {
  thread_local std::string text;
  text = error == cudaErrorInvalidDeviceFunction ? "no kernel: add this operation to tests/cuda_stub/sitecustomize.py"
                                                 : "error " + std::to_string(error) + " of the CUDA stub";
  return text.c_str();
}

API const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

API cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

API cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                 cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcudastub.so", RTLD_LAZY), name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver.

API CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

API CUresult cuDriverGetVersion(int* version) { return CUresult(cudaRuntimeGetVersion(version)); }

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}

API CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts >> current_device & 1 ? reinterpret_cast<CUcontext>(&contexts) : nullptr;
  return CUDA_SUCCESS;
}
