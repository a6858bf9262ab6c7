// NCCL's functions. Each operation becomes a task on its stream, which `Communicator` carries out.
//
// The types are declared here, since NCCL's own header needs NVIDIA's compiler.

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "communicator.h"

namespace gpu {
namespace {

enum Result { kSuccess = 0, kCudaError = 1, kInvalidArgument = 4 };
enum Reduction { kSum, kProduct, kMax, kMin, kAverage };
enum DataType { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kHalf, kFloat, kDouble, kBfloat16 };
constexpr size_t kElementBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // The last two are 8-bit floats.

using Pieces = std::vector<const char*>;

// Reductions

// `Wide` is the type that the arithmetic is done in. All ranks use one order, so they get the same bits.
template <typename Element, typename Wide = Element>
void reduce_as(Reduction reduction, const Pieces& pieces, size_t start, size_t bytes, char* output) {
  for (size_t offset = 0; offset < bytes; offset += sizeof(Element)) {
    auto element_of = [&](const char* piece) {
      return static_cast<Wide>(*reinterpret_cast<const Element*>(piece + start + offset));
    };
    Wide result = element_of(pieces[0]);
    for (size_t rank = 1; rank < pieces.size(); rank++) {
      Wide value = element_of(pieces[rank]);
      switch (reduction) {
        case kProduct: result *= value; break;
        case kMax: result = std::max(result, value); break;
        case kMin: result = std::min(result, value); break;
        default: result += value;
      }
    }
    if (reduction == kAverage) {
      result /= static_cast<Wide>(pieces.size());
    }
    *reinterpret_cast<Element*>(output + offset) = static_cast<Element>(result);
  }
}

constexpr decltype(&reduce_as<float>) kReducers[] = {
    reduce_as<int8_t>,  reduce_as<uint8_t>,  reduce_as<int32_t>,          reduce_as<uint32_t>,
    reduce_as<int64_t>, reduce_as<uint64_t>, reduce_as<c10::Half, float>, reduce_as<float>,
    reduce_as<double>,  reduce_as<c10::BFloat16, float>,
};

// Groups

// The operations of a group that share a communicator and a stream. They run as one task.
struct Batch {
  Communicator* communicator;
  cudaStream_t stream;
  std::vector<Collective> collectives;
  std::vector<Transfer> transfers;
};

thread_local int group_depth = 0;
thread_local std::vector<Batch> batches;

Batch& batch_for(Communicator* communicator, cudaStream_t stream) {
  for (Batch& batch : batches) {
    if (batch.communicator == communicator && batch.stream == stream) {
      return batch;
    }
  }
  return batches.emplace_back(Batch{communicator, stream});
}

void launch_batch(const Batch& batch) {
  Communicator* communicator = batch.communicator;
  bool is_captured = is_capturing(batch.stream);
  if (!is_captured && communicator->latest && communicator->latest_stream != batch.stream) {
    enqueue(batch.stream, [earlier = communicator->latest] { wait_for(earlier); });
  }
  enqueue(batch.stream, [batch] {
    for (const Collective& collective : batch.collectives) {
      batch.communicator->run(collective);
    }
    batch.communicator->run(batch.transfers);
  });
  if (!is_captured) {
    communicator->latest = mark(batch.stream);
    communicator->latest_stream = batch.stream;
  }
}

// Ends each call that adds an operation. Outside a group, it launches what has been added.
Result launch_unless_grouped(const char* call) {
  bool has_failed = enter(call) != cudaSuccess;
  if (group_depth == 0) {
    for (const Batch& batch : std::exchange(batches, {})) {
      if (!has_failed) {
        launch_batch(batch);
      }
    }
  }
  return has_failed ? kCudaError : kSuccess;
}

// Adds a reduction of `count` elements, of which this rank keeps `kept`, beginning with number `first`.
Result add_reduction(const char* call, Collective::Kind kind, const void* input, char* output, size_t count,
                     size_t first, size_t kept, DataType type, Reduction reduction, int root,
                     Communicator* communicator, cudaStream_t stream) {
  if (type > kBfloat16 || reduction > kAverage) {
    return kInvalidArgument;
  }
  size_t unit = kElementBytes[type];
  auto take = [=](size_t offset, size_t length, const Pieces& pieces) {
    size_t begin = std::max(offset, first * unit);
    size_t end = std::min(offset + length, (first + kept) * unit);
    if (begin < end) {
      kReducers[type](reduction, pieces, begin - offset, end - begin, output + begin - first * unit);
    }
  };
  batch_for(communicator, stream).collectives.push_back({kind, count * unit, root, input, take});
  return launch_unless_grouped(call);
}

}  // namespace

struct UniqueId {
  char name[128];
};

extern "C" {

// Communicators

Result ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == kCudaError ? "unhandled cuda error" : "not supported by the GPU stand-in";
}

const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->name, sizeof id->name, "nccl-%d-%ld", getpid(), Clock::now().time_since_epoch().count());
  return kSuccess;
}

Result ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
  if (enter(__func__)) {
    return kCudaError;
  }
  if (size > kMostDevices) {
    return kInvalidArgument;
  }
  *communicator = new Communicator(id.name, size, rank);
  return kSuccess;
}

Result ncclCommInitRankConfig(Communicator** communicator, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(communicator, size, id, rank);
}

Result ncclCommInitRankScalable(Communicator** communicator, int size, int rank, int, UniqueId* ids, void*) {
  return ncclCommInitRank(communicator, size, ids[0], rank);
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** communicator, void*) {
  *communicator = parent->split(color, key);
  return kSuccess;
}

Result ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return kSuccess;
}

Result ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}

// A peer's death goes unnoticed, as it does between the GPUs of one node.
Result ncclCommGetAsyncError(Communicator*, Result* result) {
  *result = kSuccess;
  return kSuccess;
}

Result ncclCommAbort(Communicator* communicator) {
  if (communicator) {  // NCCL accepts a null communicator, and torch passes one.
    communicator->abort();
  }
  return kSuccess;
}

Result ncclCommFinalize(Communicator* communicator) {
  return communicator && communicator->latest && wait_for(communicator->latest) ? kCudaError : kSuccess;
}

Result ncclCommDestroy(Communicator* communicator) { return ncclCommFinalize(communicator); }

Result ncclGroupStart() {
  group_depth++;
  return kSuccess;
}

Result ncclGroupEnd() {
  group_depth--;
  return batches.empty() ? kSuccess : launch_unless_grouped(__func__);
}

// Collectives

Result ncclAllReduce(const void* input, char* output, size_t count, DataType type, Reduction reduction,
                     Communicator* communicator, cudaStream_t stream) {
  return add_reduction(__func__, Collective::kAllReduce, input, output, count, 0, count, type, reduction, 0,
                       communicator, stream);
}

Result ncclReduce(const void* input, char* output, size_t count, DataType type, Reduction reduction, int root,
                  Communicator* communicator, cudaStream_t stream) {
  size_t kept = communicator->rank == root ? count : 0;
  return add_reduction(__func__, Collective::kReduce, input, output, count, 0, kept, type, reduction, root,
                       communicator, stream);
}

Result ncclReduceScatter(const void* input, char* output, size_t count, DataType type, Reduction reduction,
                         Communicator* communicator, cudaStream_t stream) {
  return add_reduction(__func__, Collective::kReduceScatter, input, output, count * communicator->size,
                       count * communicator->rank, count, type, reduction, 0, communicator, stream);
}

Result ncclBroadcast(const void* input, char* output, size_t count, DataType type, int root,
                     Communicator* communicator, cudaStream_t stream) {
  auto take = [=](size_t offset, size_t length, const Pieces& pieces) {
    memcpy(output + offset, pieces[root], length);
  };
  const void* shown = communicator->rank == root ? input : nullptr;
  Collective broadcast{Collective::kBroadcast, count * kElementBytes[type], root, shown, take};
  batch_for(communicator, stream).collectives.push_back(broadcast);
  return launch_unless_grouped(__func__);
}

Result ncclBcast(char* buffer, size_t count, DataType type, int root, Communicator* communicator,
                 cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

Result ncclAllGather(const void* input, char* output, size_t count, DataType type, Communicator* communicator,
                     cudaStream_t stream) {
  size_t bytes = count * kElementBytes[type];
  auto take = [=](size_t offset, size_t length, const Pieces& pieces) {
    for (size_t rank = 0; rank < pieces.size(); rank++) {
      memcpy(output + rank * bytes + offset, pieces[rank], length);
    }
  };
  batch_for(communicator, stream).collectives.push_back({Collective::kAllGather, bytes, 0, input, take});
  return launch_unless_grouped(__func__);
}

// Sends and receives, and the collectives that NCCL too makes of them

Result ncclSend(char* input, size_t count, DataType type, int peer, Communicator* communicator,
                cudaStream_t stream) {
  batch_for(communicator, stream).transfers.push_back({true, peer, input, count * kElementBytes[type]});
  return launch_unless_grouped(__func__);
}

Result ncclRecv(char* output, size_t count, DataType type, int peer, Communicator* communicator,
                cudaStream_t stream) {
  batch_for(communicator, stream).transfers.push_back({false, peer, output, count * kElementBytes[type]});
  return launch_unless_grouped(__func__);
}

Result ncclAlltoAll(char* input, char* output, size_t count, DataType type, Communicator* communicator,
                    cudaStream_t stream) {
  size_t bytes = count * kElementBytes[type];
  ncclGroupStart();
  for (int peer = 0; peer < communicator->size; peer++) {
    ncclSend(input + peer * bytes, count, type, peer, communicator, stream);
    ncclRecv(output + peer * bytes, count, type, peer, communicator, stream);
  }
  return ncclGroupEnd();
}

Result ncclGather(char* input, char* output, size_t count, DataType type, int root,
                  Communicator* communicator, cudaStream_t stream) {
  size_t bytes = count * kElementBytes[type];
  ncclGroupStart();
  ncclSend(input, count, type, root, communicator, stream);
  if (communicator->rank == root) {
    for (int peer = 0; peer < communicator->size; peer++) {
      ncclRecv(output + peer * bytes, count, type, peer, communicator, stream);
    }
  }
  return ncclGroupEnd();
}

}  // extern "C"
}  // namespace gpu
