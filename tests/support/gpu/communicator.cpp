#include "communicator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>

namespace gpu {

// Data travels in pieces of this size. Only the pages that are used take memory.
constexpr size_t kPieceBytes = 1 << 20;

// What one rank shows in one round of a collective.
struct Display {
  Collective::Kind kind;
  size_t bytes;
  int root;
  alignas(64) char piece[kPieceBytes];
};

// The way from one rank to another. It holds one piece while `written` is ahead of `read`.
struct Channel {
  std::atomic<uint64_t> written;
  std::atomic<uint64_t> read;
  size_t total_bytes;
  char piece[kPieceBytes];
};

struct SharedMemory {
  std::atomic<uint32_t> changes;  // All ranks sleep on this futex.
  std::atomic<int> joined;
  std::atomic<uint64_t> arrivals;
  int colors[kMostDevices];
  int keys[kMostDevices];
  // Rounds alternate between two displays, since a rank may begin the next while others still read.
  Display displays[2][kMostDevices];
  Channel channels[kMostDevices][kMostDevices];
};

namespace {

SharedMemory* map_file(const std::string& path) {
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* memory = MAP_FAILED;
  if (file >= 0 && ftruncate(file, sizeof(SharedMemory)) == 0) {
    memory = mmap(nullptr, sizeof(SharedMemory), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (memory == MAP_FAILED) {
    perror(path.c_str());
    std::abort();
  }
  close(file);
  madvise(memory, sizeof(SharedMemory), MADV_RANDOM);  // Reading ahead would fill the file's holes.
  return static_cast<SharedMemory*>(memory);
}

// How far a transfer has come.
struct Progress {
  Transfer transfer;
  Channel* channel;
  size_t moved = 0;
  bool has_begun = false;
  bool is_done = false;

  // Moves a piece if the channel allows it, and returns whether the peer has to be told.
  bool advance() {
    bool is_full = channel->written != channel->read;
    size_t length = std::min(kPieceBytes, transfer.bytes - moved);
    if (transfer.is_send) {
      if (is_full) {
        return false;
      }
      if (has_begun && length == 0) {
        is_done = true;
        return false;
      }
      channel->total_bytes = transfer.bytes;
      memcpy(channel->piece, transfer.buffer + moved, length);
      channel->written++;
    } else {
      if (!is_full || channel->total_bytes != transfer.bytes) {
        return false;
      }
      memcpy(transfer.buffer + moved, channel->piece, length);
      channel->read++;
      is_done = moved + length == transfer.bytes;
    }
    has_begun = true;
    moved += length;
    return true;
  }
};

}  // namespace

Communicator::Communicator(const std::string& name, int size, int rank, int color, int key)
    : size(size), rank(rank), name_(name) {
  std::string path = std::string(job_folder()) + "/" + name;
  shared_ = map_file(path);
  shared_->colors[rank] = color;
  shared_->keys[rank] = key;
  if (++shared_->joined == size) {
    unlink(path.c_str());
    wake_all();
  }
  wait_until([&] { return shared_->joined == size; });
}

Communicator* Communicator::split(int color, int key) {
  std::string name = name_ + "." + std::to_string(splits_++);
  Communicator meeting(name, size, rank, color, key);
  int members = 0;
  int ahead = 0;
  for (int other = 0; other < size; other++) {
    if (meeting.shared_->colors[other] == color) {
      members++;
      ahead += std::pair(meeting.shared_->keys[other], other) < std::pair(key, rank);
    }
  }
  munmap(meeting.shared_, sizeof(SharedMemory));
  return color < 0 ? nullptr : new Communicator(name + "-" + std::to_string(color), members, ahead);
}

void Communicator::run(const Collective& collective) {
  std::lock_guard lock(running_);
  for (size_t offset = 0; offset < collective.bytes && !is_aborted_; offset += kPieceBytes) {
    size_t length = std::min(kPieceBytes, collective.bytes - offset);
    Display* displays = shared_->displays[rounds_ % 2];
    Display& own = displays[rank];
    own.kind = collective.kind;
    own.bytes = collective.bytes;
    own.root = collective.root;
    if (collective.input) {
      memcpy(own.piece, static_cast<const char*>(collective.input) + offset, length);
    }

    uint64_t everyone = ++rounds_ * size;
    if (++shared_->arrivals == everyone) {
      wake_all();
    }
    auto agrees = [&](const Display& other) {
      return other.kind == own.kind && other.bytes == own.bytes && other.root == own.root;
    };
    auto have_met = [&] {
      return shared_->arrivals >= everyone && std::all_of(displays, displays + size, agrees);
    };
    if (!wait_until(have_met)) {
      return;
    }

    std::vector<const char*> pieces;
    for (int other = 0; other < size; other++) {
      pieces.push_back(displays[other].piece);
    }
    collective.take(offset, length, pieces);
  }
}

void Communicator::run(const std::vector<Transfer>& transfers) {
  std::lock_guard lock(running_);
  std::vector<Progress> pending;
  for (const Transfer& transfer : transfers) {
    int sender = transfer.is_send ? rank : transfer.peer;
    int receiver = transfer.is_send ? transfer.peer : rank;
    pending.push_back({transfer, &shared_->channels[sender][receiver]});
  }
  wait_until([&] {
    bool is_taken[2][kMostDevices] = {};
    bool has_moved = false;
    for (Progress& progress : pending) {
      bool& is_behind_another = is_taken[progress.transfer.is_send][progress.transfer.peer];
      if (!is_behind_another) {
        has_moved |= progress.advance();
        is_behind_another = !progress.is_done;
      }
    }
    std::erase_if(pending, [](const Progress& progress) { return progress.is_done; });
    if (has_moved) {
      wake_all();
    }
    return pending.empty();
  });
}

void Communicator::abort() {
  is_aborted_ = true;
  wake_all();
}

bool Communicator::wait_until(const std::function<bool()>& condition) {
  while (true) {
    uint32_t seen = shared_->changes;
    if (is_aborted_) {
      return false;
    }
    if (condition()) {
      return true;
    }
    syscall(SYS_futex, &shared_->changes, FUTEX_WAIT, seen, nullptr);
  }
}

void Communicator::wake_all() {
  shared_->changes++;
  syscall(SYS_futex, &shared_->changes, FUTEX_WAKE, INT_MAX);
}

}  // namespace gpu
