// Device memory and pinned memory, both of which are the host's, and the copies between them.

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace gpu {
namespace {

struct Allocation {
  size_t size;
  cudaMemoryType type;
  int device;
};

std::mutex allocations_mutex;
auto& allocations = *new std::map<const char*, Allocation>;

void remember(void* address, size_t size, cudaMemoryType type) {
  std::lock_guard lock(allocations_mutex);
  allocations[static_cast<char*>(address)] = {size, type, current_device()};
}

// Returns the size of the allocation that began at `address`.
size_t forget(void* address) {
  std::lock_guard lock(allocations_mutex);
  auto entry = allocations.extract(static_cast<char*>(address));
  return entry ? entry.mapped().size : 0;
}

// Returns the allocation that holds `address`. Ordinary host memory has the type "unregistered".
Allocation allocation_at(const void* address) {
  auto byte = static_cast<const char*>(address);
  std::lock_guard lock(allocations_mutex);
  auto next = allocations.upper_bound(byte);
  if (next != allocations.begin()) {
    const auto& [start, allocation] = *std::prev(next);
    if (byte < start + allocation.size) {
      return allocation;
    }
  }
  return {0, cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
}

cudaError_t allocate(void** address, size_t size, cudaMemoryType type) {
  RETURN_IF_ERROR(check_capture_allows());
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapped = size > free ? MAP_FAILED : mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) {
    return report(cudaErrorMemoryAllocation);
  }
  remember(mapped, size, type);
  *address = mapped;
  return cudaSuccess;
}

// As in CUDA, freeing waits for the device, whose queued work may still use the memory.
cudaError_t release(void* address) {
  if (address) {
    RETURN_IF_ERROR(check_capture_allows());
    RETURN_IF_ERROR(wait_for_device());
    munmap(address, forget(address) + 1);
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace gpu

using namespace gpu;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  ENTER();
  return allocate(address, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  ENTER();
  return allocate(address, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* address) {
  ENTER();
  return release(address);
}

cudaError_t cudaFreeHost(void* address) {
  ENTER();
  return release(address);
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  ENTER();
  remember(address, size, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  ENTER();
  forget(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  ENTER();
  Allocation allocation = allocation_at(address);
  *attributes = {};
  attributes->type = allocation.type;
  attributes->device = allocation.device;
  return cudaSuccess;
}

// Only pinned memory is copied in the background. Other host memory is read at once, or waited for.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  ENTER();
  if (is_rehearsing()) {
    if (kind == cudaMemcpyDeviceToHost) {
      throw NeedsResults();
    }
    return cudaSuccess;
  }
  if (allocation_at(from).type == cudaMemoryTypeUnregistered) {
    std::string staged(static_cast<const char*>(from), size);
    enqueue(stream, [to, staged = std::move(staged)] { memcpy(to, staged.data(), staged.size()); });
  } else {
    enqueue(stream, [=] { memmove(to, from, size); });
  }
  return allocation_at(to).type == cudaMemoryTypeUnregistered ? wait_for(mark(stream)) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  ENTER();
  if (!is_rehearsing()) {
    enqueue(stream, [=] { memset(to, byte, size); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int byte, size_t size) { return cudaMemsetAsync(to, byte, size, nullptr); }

}  // extern "C"
