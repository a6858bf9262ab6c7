// Streams, events and graphs. A stream is a thread that works off a bounded queue.
//
// One mutex guards all of it. Every wait is on a condition variable, so a waiting process uses no CPU.

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "device.h"

namespace gpu {

// The tasks of a capture, from all of its streams, in the order in which they were issued.
struct Graph {
  std::vector<Task> tasks;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_broken = false;
};

struct Marker {
  std::condition_variable reached;
  bool is_reached = false;
  Clock::time_point time;
  Graph* graph = nullptr;  // A marker that was captured only ties streams together.
};

namespace {

// A host that is this many launches ahead waits for the GPU. Real drivers allow about as many.
constexpr size_t kQueueDepth = 1024;

using Lock = std::unique_lock<std::mutex>;

struct Stream {
  int device = current_device();
  std::deque<Task> queue;  // The first one is running.
  std::condition_variable has_work;
  std::condition_variable has_room;
  bool has_thread = false;
  Graph* capture = nullptr;
};

struct Event {
  std::shared_ptr<Marker> marker;
};

std::mutex mutex;
auto& streams = *new std::vector<Stream*>;
Stream* default_streams[kMostDevices];
auto& captures = *new std::set<Graph*>;
auto& awaited = *new std::multiset<Marker*>;
auto& resumed = *new std::condition_variable;
int resumptions = 0;
std::atomic<cudaError_t> failure{cudaSuccess};
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

Stream* new_stream() { return streams.emplace_back(new Stream); }

Stream* find(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return reinterpret_cast<Stream*>(handle);
  }
  Stream*& stream = default_streams[current_device()];
  if (!stream) {
    stream = new_stream();
  }
  return stream;
}

void work_off(Stream* stream) {
  prctl(PR_SET_NAME, "gpu_stream");
  Lock lock(mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty() && !failure; });
    {
      Task task = std::move(stream->queue.front());
      lock.unlock();
      task();
    }
    lock.lock();
    stream->queue.pop_front();
    stream->has_room.notify_all();
  }
}

void push(Lock& lock, Stream* stream, Task task) {
  if (stream->capture) {
    stream->capture->tasks.push_back(std::move(task));
    return;
  }
  if (!stream->has_thread) {
    stream->has_thread = true;
    std::thread(work_off, stream).detach();
  }
  stream->has_room.wait(lock, [&] { return stream->queue.size() < kQueueDepth || failure; });
  stream->queue.push_back(std::move(task));
  stream->has_work.notify_one();
}

void reach(Marker& marker) {
  marker.time = Clock::now();
  marker.is_reached = true;
  marker.reached.notify_all();
}

std::shared_ptr<Marker> push_marker(Lock& lock, Stream* stream) {
  auto marker = std::make_shared<Marker>();
  if (stream->capture) {
    marker->graph = stream->capture;
  } else if (stream->queue.empty()) {  // This spares the thread a wake-up.
    reach(*marker);
  } else {
    push(lock, stream, [marker] {
      Lock lock(mutex);
      reach(*marker);
    });
  }
  return marker;
}

std::shared_ptr<Marker> marker_of(cudaEvent_t event) {
  Lock lock(mutex);
  return reinterpret_cast<Event*>(event)->marker;
}

// Refuses a question about a captured marker, which breaks its capture.
cudaError_t check_not_captured(const Marker& marker) {
  if (!marker.graph) {
    return cudaSuccess;
  }
  Lock lock(mutex);
  marker.graph->is_broken = true;
  return cudaErrorCapturedEvent;
}

}  // namespace

void enqueue(cudaStream_t stream, Task task) {
  Lock lock(mutex);
  push(lock, find(stream), std::move(task));
}

std::shared_ptr<Marker> mark(cudaStream_t stream) {
  Lock lock(mutex);
  return push_marker(lock, find(stream));
}

cudaError_t wait_for(const std::shared_ptr<Marker>& marker) {
  RETURN_IF_ERROR(check_not_captured(*marker));
  Lock lock(mutex);
  auto entry = awaited.insert(marker.get());
  marker->reached.wait(lock, [&] { return marker->is_reached || failure; });
  awaited.erase(entry);
  return report(failure);
}

cudaError_t wait_for_device() {
  std::vector<std::shared_ptr<Marker>> markers;
  {
    Lock lock(mutex);
    for (Stream* stream : std::vector(streams)) {  // The list may grow while a queue is full.
      if (stream->device == current_device()) {
        markers.push_back(push_marker(lock, stream));
      }
    }
  }
  for (const auto& marker : markers) {
    RETURN_IF_ERROR(wait_for(marker));
  }
  return cudaSuccess;
}

bool is_capturing(cudaStream_t stream) {
  Lock lock(mutex);
  return find(stream)->capture;
}

cudaError_t check_capture_allows() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) {
    return cudaSuccess;
  }
  Lock lock(mutex);
  cudaError_t error = cudaSuccess;
  for (Graph* graph : captures) {
    bool is_own = graph->thread == std::this_thread::get_id() && graph->mode != cudaStreamCaptureModeRelaxed;
    bool are_global = graph->mode == cudaStreamCaptureModeGlobal && capture_mode == graph->mode;
    if (is_own || are_global) {
      graph->is_broken = true;
      error = cudaErrorStreamCaptureUnsupported;
    }
  }
  return error;
}

Task busy_for(std::chrono::nanoseconds duration) {
  Lock lock(mutex);
  bool is_hang = duration > std::chrono::hours(24);
  return [duration, is_hang, before = resumptions] {
    if (is_hang) {
      Lock lock(mutex);
      resumed.wait(lock, [&] { return resumptions != before; });
    } else {
      std::this_thread::sleep_for(duration);
    }
  };
}

void fail(cudaError_t error) {
  Lock lock(mutex);
  failure = error;
  for (Marker* marker : awaited) {
    marker->reached.notify_all();
  }
  for (Stream* stream : streams) {
    stream->has_room.notify_all();
  }
}

cudaError_t lasting_error() { return failure; }

}  // namespace gpu

using namespace gpu;

extern "C" {

void gpu_fail(cudaError_t error) { fail(error); }

void gpu_resume() {
  Lock lock(mutex);
  resumptions++;
  resumed.notify_all();
}

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  ENTER();
  Lock lock(mutex);
  *stream = reinterpret_cast<cudaStream_t>(new_stream());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER();
  RETURN_IF_ERROR(check_capture_allows());
  Lock lock(mutex);
  return find(stream)->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER();
  RETURN_IF_ERROR(check_capture_allows());
  return wait_for(mark(stream));
}

cudaError_t cudaDeviceSynchronize() {
  ENTER();
  RETURN_IF_ERROR(check_capture_allows());
  return wait_for_device();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  ENTER();
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ENTER();
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER();
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  ENTER();
  Lock lock(mutex);
  reinterpret_cast<Event*>(event)->marker = push_marker(lock, find(stream));
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER();
  RETURN_IF_ERROR(check_capture_allows());
  auto marker = marker_of(event);
  if (!marker) {
    return cudaSuccess;
  }
  RETURN_IF_ERROR(check_not_captured(*marker));
  Lock lock(mutex);
  return marker->is_reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER();
  RETURN_IF_ERROR(check_capture_allows());
  auto marker = marker_of(event);
  return marker ? wait_for(marker) : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  ENTER();
  auto first = marker_of(start);
  auto last = marker_of(end);
  if (!first || !last) {
    return report(cudaErrorInvalidResourceHandle);
  }
  Lock lock(mutex);
  if (!first->is_reached || !last->is_reached) {
    return cudaErrorNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(last->time - first->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER();
  auto marker = marker_of(event);
  Lock lock(mutex);
  Stream* stream = find(handle);
  if (marker && captures.count(marker->graph)) {
    stream->capture = marker->graph;  // This is how a stream joins a capture.
  } else if (marker && !marker->graph && !marker->is_reached) {
    push(lock, stream, [marker] { wait_for(marker); });
  }
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ENTER();
  Lock lock(mutex);
  Graph* graph = new Graph{{}, mode};
  captures.insert(graph);
  find(stream)->capture = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  ENTER();
  Lock lock(mutex);
  Graph* graph = find(handle)->capture;
  if (!graph) {
    return report(cudaErrorIllegalState);
  }
  captures.erase(graph);
  for (Stream* stream : streams) {
    if (stream->capture == graph) {
      stream->capture = nullptr;
    }
  }
  *result = graph->is_broken ? nullptr : reinterpret_cast<cudaGraph_t>(graph);
  return graph->is_broken ? report(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  ENTER();
  Lock lock(mutex);
  Graph* graph = find(stream)->capture;
  *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) {
    *id = reinterpret_cast<uintptr_t>(graph);
  }
  if (result) {
    *result = reinterpret_cast<cudaGraph_t>(graph);
  }
  if (dependencies) {
    *dependencies = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  ENTER();
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->tasks.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  ENTER();
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  ENTER();
  enqueue(stream, [graph = reinterpret_cast<Graph*>(runnable)] {
    for (const Task& task : graph->tasks) {
      if (!failure) {
        task();
      }
    }
  });
  return cudaSuccess;
}

}  // extern "C"
