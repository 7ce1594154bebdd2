// NCCL. A communicator is a folder, and a message is a file in it.
//
// As in NCCL, a link is made at its first use and needs both ends; a non-blocking communicator does that, and launches,
// on a thread of its own; and work whose peer has gone waits until the communicator is aborted.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "stub.h"

using namespace stub;
using std::to_string;

struct ncclComm {
  std::string folder;
  int rank, size, device;
  bool blocking;
  int channels = 32;  // Of each link, as between the GPUs of an NVSwitch host.
  std::atomic<ncclResult_t> state{ncclSuccess};
  std::atomic<int> unfinished{0};  // Threads and kernels, which an abort waits for.
  std::atomic<bool> aborted{false};
  std::set<std::string> links;
  std::map<int, long> sent, received;  // How many messages have been posted, by peer.
};

namespace {

struct Transfer {
  int peer;
  char* data;
  size_t nbytes;
};

// The calls between ncclGroupStart and ncclGroupEnd. They become one kernel.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::map<std::string, std::set<int>> links;  // The ranks at the ends of each.
  std::vector<Transfer> sends, receives;
  std::vector<std::function<void()>> afterwards;
};

thread_local Group group;
thread_local int depth = 0;
std::atomic<int> communicators{0};
std::atomic<bool> network_failed{false};

bool exists(const std::string& path) { return !access(path.c_str(), F_OK); }

void write_file(const std::string& path, const char* data = "", size_t nbytes = 0) {
  std::ofstream(path + ".new").write(data, nbytes);
  rename((path + ".new").c_str(), path.c_str());
}

// False if the communicator is aborted first.
bool await_file(ncclComm_t comm, const std::string& path, bool present = true) {
  while (!comm->aborted && exists(path) != present) usleep(200);
  return !comm->aborted;
}

std::string pair_name(int from, int to) { return to_string(from) + "-" + to_string(to); }

std::string message_path(ncclComm_t comm, int from, int to, long number) {
  return comm->folder + "message-" + pair_name(from, to) + "-" + to_string(number);
}

bool alive(ncclComm_t comm) {
  if (comm && !comm->aborted) return true;
  violate("a communicator was used after it was aborted, or before it was made");
  return false;
}

ncclResult_t run(ncclComm_t comm, std::function<ncclResult_t()> work) {
  if (comm->blocking) return work();
  comm->state = ncclInProgress;
  comm->unfinished++;
  std::thread([=] {
    comm->state = work();
    comm->unfinished--;
  }).detach();
  return ncclInProgress;
}

ncclResult_t meet(ncclComm_t comm, const std::string& gpu) {
  write_file(comm->folder + "rank-" + to_string(comm->rank), gpu.data(), gpu.size());
  std::set<std::string> gpus;
  for (int rank = 0; rank < comm->size; rank++) {
    std::string path = comm->folder + "rank-" + to_string(rank), theirs;
    if (!await_file(comm, path)) return ncclInternalError;
    std::getline(std::ifstream(path), theirs);
    if (!gpus.insert(theirs).second) return ncclInvalidUsage;  // Two ranks on one GPU.
  }
  return ncclSuccess;
}

bool link_up(const Group& posted) {
  ncclComm_t comm = posted.comm;
  for (auto& [name, ends] : posted.links)
    if (comm->links.insert(name).second) {
      count("nccl_links");
      bool sends = name.rfind(to_string(comm->rank) + "-", 0) == 0;
      count("nccl_buffer_bytes", comm->channels * (name == "ring" ? 12L : sends ? 2L : 10L) << 20);
      write_file(comm->folder + "link-" + name + "-end-" + to_string(comm->rank));
    }
  for (auto& [name, ends] : posted.links)
    for (int rank : ends)
      if (!await_file(comm, comm->folder + "link-" + name + "-end-" + to_string(rank))) return false;
  return true;
}

void receive(const std::string& path, const Transfer& transfer) {
  std::ifstream file(path);
  if (!file.read(transfer.data, transfer.nbytes) || file.peek() != EOF) violate("ranks disagree on a transfer's size");
  unlink(path.c_str());
}

ncclResult_t launch(const Group& posted) {
  ncclComm_t comm = posted.comm;
  if (!link_up(posted)) return ncclInternalError;
  std::map<std::string, Transfer> sends, receives;
  for (auto& transfer : posted.sends)
    sends[message_path(comm, comm->rank, transfer.peer, comm->sent[transfer.peer]++)] = transfer;
  for (auto& transfer : posted.receives)
    receives[message_path(comm, transfer.peer, comm->rank, comm->received[transfer.peer]++)] = transfer;
  count("nccl_launches");
  comm->unfinished++;
  posted.stream->release(posted.stream->enqueue([=] {  // At once, since other ranks wait for it.
    for (auto& [path, transfer] : sends)
      if (!comm->aborted) write_file(path, transfer.data, transfer.nbytes);
    for (auto& [path, transfer] : receives)
      if (await_file(comm, path)) receive(path, transfer);
    for (auto& [path, transfer] : sends) await_file(comm, path, false);
    for (auto& work : posted.afterwards)
      if (!comm->aborted) work();
    comm->unfinished--;
  }));
  return ncclSuccess;
}

size_t bytes_of(size_t items, ncclDataType_t type) {
  const size_t item_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return items * item_bytes[type];
}

// Checks a call, and has `add` put it in the group.
ncclResult_t post(ncclComm_t comm, cudaStream_t stream, const void* data, size_t nbytes, int peer,
                  std::function<void()> add) {
  if (!alive(comm) || comm->state != ncclSuccess || peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  stream = resolve(stream);
  if (stream->device != comm->device || (nbytes && device_of(data, nbytes) != comm->device)) {
    violate("a stream or a buffer is not on its communicator's GPU");
    return ncclInvalidArgument;
  }
  if (group.comm && (group.comm != comm || group.stream != stream)) violate("a group of several streams is missing");
  count("nccl_calls");
  ncclGroupStart();
  group.comm = comm;
  group.stream = stream;
  add();
  return ncclGroupEnd();
}

// Releases of NCCL before 2.30 can hang on a group that uses one link twice.
void add_link(int from, int to) {
  if (!group.links.emplace(pair_name(from, to), std::set<int>{from, to}).second)
    violate("a group has several sends, or several receives, for one peer");
}

// Part of a collective: the root's bytes go to every rank's target.
void spread(const void* source, void* target, size_t nbytes, int root) {
  ncclComm_t comm = group.comm;
  for (int rank = 0; rank < comm->size; rank++) {
    group.links["ring"].insert(rank);
    if (root == comm->rank) group.sends.push_back({rank, static_cast<char*>(const_cast<void*>(source)), nbytes});
  }
  group.receives.push_back({root, static_cast<char*>(target), nbytes});
}

}  // namespace

// For tests.

API int stubCommunicators() { return communicators; }

API void stubFailNetwork(int failed) { network_failed = failed; }

// Communicators.

API ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

API const char* ncclGetErrorString(ncclResult_t result) {
  thread_local std::string text;
  text = "error " + to_string(result) + " of the NCCL stub";
  return text.c_str();
}

API const char* ncclGetLastError(ncclComm_t) { return ""; }

API ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};  // NCCL's own has zeros within, so this one starts with one.
  snprintf(id->internal + 1, sizeof id->internal - 1, "%s/XXXXXX", getenv("CUDA_STUB_FOLDER"));
  return mkdtemp(id->internal + 1) ? ncclSuccess : ncclSystemError;
}

API ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (config->magic != 0xcafebeef || config->version < NCCL_VERSION(2, 17, 0) || !exists(id.internal + 1))
    return ncclInvalidArgument;
  if (config->size < offsetof(ncclConfig_t, splitShare) || config->netName) return ncclInvalidArgument;
  for (int field : {config->cgaClusterSize, config->minCTAs})
    if (field != NCCL_CONFIG_UNDEF_INT) return ncclInvalidArgument;
  if (config->maxCTAs != NCCL_CONFIG_UNDEF_INT && config->maxCTAs <= 0) return ncclInvalidArgument;
  int device = use_device();
  ncclComm_t comm = *made = new ncclComm{std::string(id.internal + 1) + "/", rank, size, device, config->blocking != 0};
  if (config->maxCTAs != NCCL_CONFIG_UNDEF_INT) comm->channels = std::min(comm->channels, config->maxCTAs);
  communicators++;
  const char* host = getenv("NCCL_HOSTID");
  return run(comm, [comm, gpu = to_string(physical(device)) + (host ? host : "")] { return meet(comm, gpu); });
}

API ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!alive(comm)) return ncclInvalidArgument;
  *state = network_failed ? ncclRemoteError : comm->state.load();
  return ncclSuccess;
}

API ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  if (!alive(comm)) return ncclInvalidArgument;
  use_device();  // NCCL returns to the thread's device, and so makes a context there.
  comm->aborted = true;
  while (comm->unfinished) usleep(200);
  communicators--;
  return ncclSuccess;
}

API ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (comm->unfinished) usleep(200);
  return ncclSuccess;
}

API ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

API ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

API ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// Transfers.

API ncclResult_t ncclGroupStart() {
  depth++;
  return ncclSuccess;
}

API ncclResult_t ncclGroupEnd() {
  if (!depth) return ncclInvalidUsage;
  if (--depth || !group.comm) return ncclSuccess;
  Group posted = std::exchange(group, {});
  return run(posted.comm, [posted] { return launch(posted); });
}

API ncclResult_t ncclSend(const void* source, size_t items, ncclDataType_t type, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t nbytes = bytes_of(items, type);
  return post(comm, stream, source, nbytes, peer, [&] {
    add_link(comm->rank, peer);
    group.sends.push_back({peer, static_cast<char*>(const_cast<void*>(source)), nbytes});
  });
}

API ncclResult_t ncclRecv(void* target, size_t items, ncclDataType_t type, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t nbytes = bytes_of(items, type);
  return post(comm, stream, target, nbytes, peer, [&] {
    add_link(peer, comm->rank);
    group.receives.push_back({peer, static_cast<char*>(target), nbytes});
  });
}

API ncclResult_t ncclBroadcast(const void* source, void* target, size_t items, ncclDataType_t type, int root,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t nbytes = bytes_of(items, type);
  return post(comm, stream, target, nbytes, root, [&] { spread(source, target, nbytes, root); });
}

API ncclResult_t ncclBcast(void* data, size_t items, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return ncclBroadcast(data, data, items, type, root, comm, stream);
}

API ncclResult_t ncclAllGather(const void* source, void* target, size_t items, ncclDataType_t type, ncclComm_t comm,
                               cudaStream_t stream) {
  size_t nbytes = bytes_of(items, type);
  return post(comm, stream, source, nbytes, 0, [&] {
    for (int root = 0; root < comm->size; root++)
      spread(source, static_cast<char*>(target) + root * nbytes, nbytes, root);
  });
}

API ncclResult_t ncclAllReduce(const void* source, void* target, size_t items, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || op != ncclSum) violate("any reduction but a sum of float32 is missing");
  return post(comm, stream, target, bytes_of(items, type), 0, [&] {
    auto terms = std::make_shared<std::vector<float>>(items * comm->size);
    for (int root = 0; root < comm->size; root++)
      spread(source, terms->data() + root * items, items * sizeof(float), root);
    group.afterwards.push_back([=] {
      memset(target, 0, items * sizeof(float));
      for (size_t term = 0; term < terms->size(); term++) static_cast<float*>(target)[term % items] += (*terms)[term];
    });
  });
}
