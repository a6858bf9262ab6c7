// Kernel launches. No device code runs: operators.cpp computes the results in its place.
//
// The exception is the kernel of `torch.cuda._sleep`, which gives slow and hung GPUs. Any other kernel that
// is launched outside an operator fails, since its results would be missing.

#include <cstring>
#include <vector>

#include "device.h"

namespace gpu {
namespace {

constexpr int64_t kCyclesPerNanosecond = 2;

struct LaunchSettings {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local LaunchSettings pushed_settings;

// torch registers its kernels while it is being loaded, which only one thread does at a time.
auto& kernel_names = *new std::vector<std::pair<const void*, const char*>>;
const void* sleep_kernel = nullptr;

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  if (kernel == sleep_kernel) {
    int64_t cycles = *static_cast<int64_t*>(arguments[0]);
    enqueue(stream, busy_for(std::chrono::nanoseconds(cycles / kCyclesPerNanosecond)));
    return cudaSuccess;
  }
  if (is_rehearsing()) {
    return cudaSuccess;
  }
  for (const auto& [address, name] : kernel_names) {
    if (address == kernel) {
      fprintf(stderr, "GPU stand-in: no CPU operator computes the kernel %s\n", name);
    }
  }
  return report(cudaErrorNotSupported);
}

}  // namespace

bool& is_rehearsing() {
  thread_local bool value = false;
  return value;
}

}  // namespace gpu

using namespace gpu;

extern "C" {

// The code that NVIDIA's compiler generates calls the functions that begin with two underscores.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  kernel_names.emplace_back(kernel, name);
  if (!sleep_kernel && strstr(name, "spin_kernel")) {
    sleep_kernel = kernel;
  }
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_settings = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_settings.grid;
  *block = pushed_settings.block;
  *shared_bytes = pushed_settings.shared_bytes;
  *stream = pushed_settings.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  ENTER();
  return launch(kernel, arguments, stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* settings, const void* kernel, void** arguments) {
  ENTER();
  return launch(kernel, arguments, settings->stream);
}

// torch compiles some kernels at their first use, such as that of `prod`, and hands them to the driver.

int cuModuleLoadData(void** module, const void*) {
  *module = new char;
  return 0;
}

int cuModuleGetFunction(void** kernel, void* module, const char*) {
  *kernel = module;
  return 0;
}

cudaError_t cuLaunchKernel() {
  ENTER();
  return is_rehearsing() ? cudaSuccess : report(cudaErrorNotSupported);
}

// The host's side of a kernel divides by some of the following answers, or gives up without them.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = 90;
  attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

}  // extern "C"
