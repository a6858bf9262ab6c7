// What the parts of the stand-in share: the state of the process's GPUs, and their streams.
//
// Nothing here is ever destroyed, since the streams' threads outlive the process's static objects.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace gpu {

constexpr int kMostDevices = 16;

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;

// device.cpp

// Returns the job's folder, or null in a process that is to have no GPUs.
const char* job_folder();
int current_device();
void open_context();
// Begins every call. It notes the calling thread, and returns the error that the call must fail with.
cudaError_t enter(const char* call);
// Returns `error`, and keeps it for the thread's next `cudaGetLastError`.
cudaError_t report(cudaError_t error);

#define RETURN_IF_ERROR(expression)                          \
  if (cudaError_t error = (expression)) {                    \
    return gpu::report(error);                               \
  }
#define ENTER() RETURN_IF_ERROR(gpu::enter(__func__))

// streams.cpp

// A point in a stream's queue.
struct Marker;

// Adds a task to the stream, or to the graph that it is captured into. It waits while the queue is full.
void enqueue(cudaStream_t stream, Task task);
std::shared_ptr<Marker> mark(cudaStream_t stream);
// Blocks the calling thread until the marker's stream has reached it, or the GPU has failed.
cudaError_t wait_for(const std::shared_ptr<Marker>& marker);
cudaError_t wait_for_device();
bool is_capturing(cudaStream_t stream);
// Breaks the captures that forbid this thread to wait for a GPU, to query it or to allocate on it.
cudaError_t check_capture_allows();
// Returns a task that takes this long. One of over a day is a hang, which `gpu_resume` ends.
Task busy_for(std::chrono::nanoseconds duration);
// Stops all streams for good. Every later call returns the error.
void fail(cudaError_t error);
cudaError_t lasting_error();

// launches.cpp

// While a thread rehearses an operator, whatever it would have the GPU do is dropped. See operators.cpp.
bool& is_rehearsing();
// A rehearsed operator throws this when it asks for a result, which does not exist.
struct NeedsResults {};

}  // namespace gpu
