// The devices, their contexts and errors, and the record of which threads have called CUDA.

#include <dlfcn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

#include "device.h"

namespace gpu {
namespace {

constexpr size_t kMemoryBytes = 80ul << 30;

thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> has_context[kMostDevices];
std::atomic<bool> is_forked_child{false};

std::mutex calls_mutex;
auto& background_calls = *new std::set<std::pair<pid_t, std::string>>;

// Says whether this thread is neither the main one nor one that torch has started.
bool is_background_thread() {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  for (const char* prefix : {"pt_nccl", "pt_autograd", "pt_gloo", "pt_data_pin"}) {
    if (strncmp(name, prefix, strlen(prefix)) == 0) {
      return false;
    }
  }
  return gettid() != getpid();
}

void note_call(const char* call) {
  thread_local bool is_background = is_background_thread();
  if (is_background) {
    std::lock_guard lock(calls_mutex);
    background_calls.emplace(gettid(), call);
  }
}

// Returns the node's numbers of the GPUs that this process sees.
std::vector<int> visible_devices() {
  int count = job_folder() ? atoi(getenv("TEST_GPU_COUNT")) : 0;
  std::vector<int> visible;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int index = 0; index < count; index++) {
      visible.push_back(index);
    }
    return visible;
  }
  std::istringstream list(chosen);
  for (int index; list >> index && index >= 0 && index < count; list.ignore()) {
    visible.push_back(index);
  }
  return visible;
}

// Loads operators.cpp, which lies beside this library. It needs torch, so it cannot be preloaded.
void load_operators() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&load_operators), &self);
  std::string path = self.dli_fname;
  path = path.substr(0, path.rfind('/')) + "/operators.so";
  if (!dlopen(path.c_str(), RTLD_NOW)) {
    fprintf(stderr, "GPU stand-in: %s\n", dlerror());
    abort();
  }
}

}  // namespace

const char* job_folder() { return getenv("TEST_GPU_FOLDER"); }

int current_device() { return device; }

void open_context() {
  has_context[device] = true;
  static int registered = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  (void)registered;
}

cudaError_t enter(const char* call) {
  if (is_forked_child) {  // A context does not survive a fork.
    return cudaErrorInitializationError;
  }
  note_call(call);
  open_context();
  return lasting_error();
}

cudaError_t report(cudaError_t error) {
  if (error != cudaSuccess) {
    last_error = error;
  }
  return error;
}

}  // namespace gpu

using namespace gpu;

extern "C" {

// Returns a line of "THREAD CALL" for each function that a background thread has called.
const char* gpu_background_calls() {
  thread_local std::string lines;
  std::lock_guard lock(calls_mutex);
  lines.clear();
  for (const auto& [thread, call] : background_calls) {
    lines += std::to_string(thread) + " " + call + "\n";
  }
  return lines.c_str();
}

// The generated definitions of all functions that the stand-in lacks call this.
int gpu_unsupported(const char* call) {
  note_call(call);
  fprintf(stderr, "GPU stand-in: %s is not supported\n", call);
  return report(cudaErrorNotSupported);
}

// The generated definitions of the functions that have nothing to do here call this.
int gpu_ignored(const char* call) {
  note_call(call);
  return 0;
}

cudaError_t cudaGetDeviceCount(int* count) {
  note_call(__func__);
  *count = visible_devices().size();
  if (*count == 0) {
    return report(cudaErrorNoDevice);
  }
  static std::once_flag once;
  std::call_once(once, load_operators);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  note_call(__func__);
  *index = device;
  return is_forked_child ? report(cudaErrorInitializationError) : cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  note_call(__func__);
  static const int count = visible_devices().size();
  if (index < 0 || index >= count) {
    return report(cudaErrorInvalidDevice);
  }
  device = index;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return lasting_error() ? lasting_error() : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

// The real runtime knows its errors' texts without a driver, so they are not defined here.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = job_folder() ? CUDART_VERSION : 0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// The figures are those of an H100, since torch chooses its kernels and their grids by them.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  note_call(__func__);
  int on_node = visible_devices().at(index);
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->uuid.bytes[3] = on_node;
  properties->pciBusID = on_node + 1;
  properties->major = 9;
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = 227 << 10;
  properties->sharedMemPerMultiprocessor = 228 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = axis == 0 ? INT32_MAX : 65535;
    properties->maxThreadsDim[axis] = axis == 2 ? 64 : 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  note_call(__func__);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 48 << 10; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
  note_call(__func__);
  snprintf(text, size, "0000:%02X:00.0", visible_devices().at(index) + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  ENTER();
  *free = kMemoryBytes;
  *total = kMemoryBytes;
  return cudaSuccess;
}

// torch looks up these few functions of the driver by name.

int cuInit(unsigned) { return job_folder() ? cudaSuccess : cudaErrorNoDevice; }

int cuGetErrorString(int, const char** text) {
  *text = "an error of the GPU stand-in";
  return 0;
}

// NVIDIA's own libraries ask for the driver's private functions, and do without them if they are refused.
int cuGetExportTable() { return cudaErrorNotSupported; }

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* is_active) {
  note_call(__func__);
  *flags = 0;
  *is_active = has_context[index];
  return 0;
}

int cuCtxGetCurrent(void** context) {
  note_call(__func__);
  *context = &has_context[device];
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  int (*missing)() = [] { return gpu_unsupported("a function of the driver"); };
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(missing);
  if (result) {
    *result = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

}  // extern "C"
