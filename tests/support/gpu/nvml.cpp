// NVML, as far as torch and `pynvml` need it to describe a node's GPUs.
//
// A GPU's state is a set of files in the job's folder, named "INDEX.FIELD", each of which holds one number.
// So all processes of a job see the same, and any of them can change it. A missing file means a healthy GPU.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

enum Result {
  kSuccess = 0,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kDriverNotLoaded = 9,
  kTimeout = 10,
  kGpuIsLost = 15,
};

constexpr uint64_t kMemoryBytes = 80ul << 30;
constexpr uint64_t kMaxClock = 1980;
constexpr uint64_t kXidEvent = 8;
constexpr unsigned kEventPollMilliseconds = 100;

// A handle is the GPU's index plus one, so that none is null.
using Handle = uintptr_t;

struct EventSet {
  uint32_t watched = 0;  // It has one bit for each GPU.
  long position = 0;     // The file of Xid errors has been read up to here.
};

struct Event {
  Handle device;
  uint64_t type;
  uint64_t data;
};

FILE* open_in_folder(const char* name) {
  const char* folder = getenv("TEST_GPU_FOLDER");
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder ? folder : "", name);
  return folder ? fopen(path, "re") : nullptr;
}

uint64_t field(Handle device, const char* name, uint64_t healthy) {
  char file_name[64];
  snprintf(file_name, sizeof file_name, "%lu.%s", device - 1, name);
  uint64_t value = healthy;
  if (FILE* file = open_in_folder(file_name)) {
    if (fscanf(file, "%lu", &value) != 1) {
      value = healthy;
    }
    fclose(file);
  }
  return value;
}

Result status(Handle device) { return field(device, "lost", 0) ? kGpuIsLost : kSuccess; }

template <typename Number>
Result answer(Handle device, const char* name, uint64_t healthy, Number* value) {
  *value = field(device, name, healthy);
  return status(device);
}

unsigned device_count() {
  const char* count = getenv("TEST_GPU_COUNT");
  return count ? atoi(count) : 0;
}

// Reads on to the next Xid error of a watched GPU. The file has a line of "INDEX XID" for each.
bool next_event(EventSet* set, Event* event) {
  FILE* file = open_in_folder("xids");
  if (!file) {
    return false;
  }
  fseek(file, set->position, SEEK_SET);
  bool is_found = false;
  unsigned index = 0;
  uint64_t xid = 0;
  while (!is_found && fscanf(file, "%u %lu", &index, &xid) == 2) {
    is_found = set->watched >> index & 1;
  }
  set->position = ftell(file);
  fclose(file);
  *event = {index + 1, kXidEvent, xid};
  return is_found;
}

}  // namespace

extern "C" {

Result nvmlInit_v2() { return getenv("TEST_GPU_FOLDER") ? kSuccess : kDriverNotLoaded; }
Result nvmlInit() { return nvmlInit_v2(); }
Result nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }
Result nvmlShutdown() { return kSuccess; }
const char* nvmlErrorString(Result) { return "an error of the GPU stand-in"; }

Result nvmlSystemGetDriverVersion(char* text, unsigned size) {
  snprintf(text, size, "580.0");
  return kSuccess;
}

Result nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return kSuccess;
}

// Finding a GPU

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = device_count();
  return kSuccess;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* device) {
  *device = index + 1;
  return index < device_count() ? status(*device) : kInvalidArgument;
}

Result nvmlDeviceGetHandleByUUID(const char* uuid, Handle* device) {
  unsigned index = 0;
  bool is_ours = sscanf(uuid, "GPU-%8x", &index) == 1 && index < device_count();
  return is_ours ? nvmlDeviceGetHandleByIndex_v2(index, device) : kNotFound;
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char* address, Handle* device) {
  unsigned bus = 0;
  return sscanf(address, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, device) : kNotFound;
}

Result nvmlDeviceGetIndex(Handle device, unsigned* index) {
  *index = device - 1;
  return status(device);
}

Result nvmlDeviceGetUUID(Handle device, char* text, unsigned size) {
  snprintf(text, size, "GPU-%08lx-0000-0000-0000-000000000000", device - 1);
  return status(device);
}

Result nvmlDeviceGetName(Handle device, char* text, unsigned size) {
  snprintf(text, size, "Stand-in GPU");
  return status(device);
}

// Its state

Result nvmlDeviceGetUtilizationRates(Handle device, unsigned rates[2]) {
  rates[1] = 0;
  return answer(device, "load", 100, &rates[0]);
}

Result nvmlDeviceGetMemoryInfo(Handle device, uint64_t bytes[3]) {
  Result result = answer(device, "memory_used", kMemoryBytes / 4, &bytes[2]);
  bytes[0] = kMemoryBytes;
  bytes[1] = kMemoryBytes - bytes[2];
  return result;
}

Result nvmlDeviceGetPowerUsage(Handle device, unsigned* milliwatts) {
  return answer(device, "milliwatts", 690'000, milliwatts);
}

Result nvmlDeviceGetTemperature(Handle device, int, unsigned* celsius) {
  return answer(device, "temperature", 60, celsius);
}

Result nvmlDeviceGetClockInfo(Handle device, int, unsigned* megahertz) {
  return answer(device, "clock", 1755, megahertz);
}

Result nvmlDeviceGetMaxClockInfo(Handle device, int, unsigned* megahertz) {
  *megahertz = kMaxClock;
  return status(device);
}

// A healthy, busy GPU is held back by its power cap, which is the reason 0x04.
Result nvmlDeviceGetCurrentClocksEventReasons(Handle device, uint64_t* reasons) {
  return answer(device, "reasons", 0x04, reasons);
}

Result nvmlDeviceGetCurrentClocksThrottleReasons(Handle device, uint64_t* reasons) {
  return nvmlDeviceGetCurrentClocksEventReasons(device, reasons);
}

// Only the uncorrectable errors, which are of type 1, can be set.
Result nvmlDeviceGetTotalEccErrors(Handle device, int type, int, uint64_t* count) {
  return answer(device, type == 1 ? "ecc_errors" : "corrected_errors", 0, count);
}

// torch insists that these exist.
Result nvmlDeviceGetComputeRunningProcesses() { return kNotSupported; }
Result nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
Result nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

// Xid errors

Result nvmlEventSetCreate(EventSet** set) {
  *set = new EventSet;
  if (FILE* file = open_in_folder("xids")) {  // Earlier errors are not reported.
    fseek(file, 0, SEEK_END);
    (*set)->position = ftell(file);
    fclose(file);
  }
  return kSuccess;
}

Result nvmlEventSetFree(EventSet* set) {
  delete set;
  return kSuccess;
}

Result nvmlDeviceGetSupportedEventTypes(Handle device, uint64_t* types) {
  *types = kXidEvent;
  return status(device);
}

Result nvmlDeviceRegisterEvents(Handle device, uint64_t types, EventSet* set) {
  if (types & kXidEvent) {
    set->watched |= 1u << (device - 1);
  }
  return status(device);
}

Result nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned milliseconds) {
  for (unsigned waited = 0; !next_event(set, event); waited += kEventPollMilliseconds) {
    if (waited >= milliseconds) {
      return kTimeout;
    }
    usleep(kEventPollMilliseconds * 1000);
  }
  return kSuccess;
}

}  // extern "C"
