// Moves data between the ranks of an NCCL communicator, through memory that they all map.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "device.h"

namespace gpu {

// An operation in which all ranks take part. Each shows its input to the others, one piece at a time.
struct Collective {
  // Ranks that meet with different kinds, sizes or roots hang, as they usually do on NCCL.
  enum Kind { kAllReduce, kReduce, kBroadcast, kAllGather, kReduceScatter };
  Kind kind;
  size_t bytes;
  int root;
  const void* input;  // It is null on a rank that has nothing to show.
  // Takes what this rank needs from a piece, given its offset, its size, and each rank's bytes.
  std::function<void(size_t, size_t, const std::vector<const char*>&)> take;
};

// A send or a receive. It ends only once the peer has taken part.
struct Transfer {
  bool is_send;
  int peer;
  char* buffer;
  size_t bytes;
};

struct SharedMemory;

// One rank's end of a communicator. `run` is for the threads of streams, and the rest for the host's.
class Communicator {
 public:
  // Waits until all ranks have joined under the same name. The color and key are for `split`.
  Communicator(const std::string& name, int size, int rank, int color = 0, int key = 0);

  // Returns the communicator of the ranks that give the same color, or null for a negative color.
  Communicator* split(int color, int key);
  void run(const Collective& collective);
  // Runs the transfers side by side, except that those with the same peer and direction keep their order.
  void run(const std::vector<Transfer>& transfers);
  // Ends this rank's present and future operations. The other ranks are not told.
  void abort();

  const int size;
  const int rank;
  // Where the latest operation ends, and on which stream. NCCL keeps their order even across streams.
  std::shared_ptr<Marker> latest;
  cudaStream_t latest_stream = nullptr;

 private:
  // Sleeps until the condition holds, and returns false if the communicator was aborted instead.
  bool wait_until(const std::function<bool()>& condition);
  void wake_all();

  std::string name_;
  SharedMemory* shared_;
  std::mutex running_;
  uint64_t rounds_ = 0;
  int splits_ = 0;
  std::atomic<bool> is_aborted_{false};
};

}  // namespace gpu
