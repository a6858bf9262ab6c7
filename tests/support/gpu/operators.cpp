// Makes torch's CUDA operators compute, by running their CPU versions in the order of the stream.
//
// Each operator is first *rehearsed*: its real CUDA implementation runs on the calling thread, with its
// launches dropped. That checks the arguments, allocates the results and waits wherever it would on a GPU.
// The CPU version is then queued, on aliases of the same memory. Like a kernel, it keeps no tensor alive.
//
// An operator that reads results on the host, such as `nonzero`, cannot be rehearsed. It waits on a GPU too,
// so it is computed at once. No Python is involved, so a stream runs on while another thread holds the GIL.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAStream.h>
#include <sys/resource.h>
#include <unistd.h>

#include <set>
#include <shared_mutex>

#include "device.h"

namespace {

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;

// These launch no kernel, so their real implementations work as they are.
const std::set<std::string> kLeftAlone = {
    "aten::_local_scalar_dense", "aten::_efficientzerotensor", "aten::empty",   "aten::empty_strided",
    "aten::record_stream",       "aten::resize_",              "aten::set_",
};

// Streams hold this while they compute, and the process takes it for good before torch is unloaded.
auto& computing = *new std::shared_mutex;

// Returns `value` with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& element : value.toListRef()) {
    changed.push_back(map_tensors(element, change));
  }
  return changed;
}

// Returns the tensors in `values`, in order. Undefined ones are included.
std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor()) {
      found.push_back(value.toTensor());
    } else if (value.isList()) {
      for (Tensor& tensor : tensors_in(value.toListRef())) {
        found.push_back(std::move(tensor));
      }
    }
  }
  return found;
}

// Returns a CPU tensor on a CUDA tensor's memory. A CPU tensor is copied, as a kernel's arguments are.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }
  c10::DataPtr memory(const_cast<void*>(tensor.storage().data()), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(memory));
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  c10::TensorImpl* layout = alias.unsafeGetTensorImpl();
  layout->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Returns a CPU generator whose numbers follow from the state of a CUDA one, so that seeding works.
at::Generator generator_on_host(const IValue& given, c10::Device device, cudaStream_t stream) {
  if (gpu::is_capturing(stream)) {  // The state cannot be read during a capture.
    static std::atomic<uint64_t> captured{0};
    return at::detail::createCPUGenerator(++captured);
  }
  at::Generator source = given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  constexpr uint64_t kLargePrime = 1'000'003;
  return at::detail::createCPUGenerator(source.current_seed() * kLargePrime + source.get_offset());
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_view(const c10::FunctionSchema& schema) {
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !is_written(result)) {
      return true;
    }
  }
  return false;
}

// Returns the device of the first CUDA tensor in `values`.
std::optional<c10::Device> device_of(c10::ArrayRef<IValue> values) {
  for (const Tensor& tensor : tensors_in(values)) {
    if (tensor.defined() && tensor.is_cuda()) {
      return tensor.device();
    }
  }
  return std::nullopt;
}

// Replaces the CUDA implementation of one operator.
class Operator : public c10::OperatorKernel {
 public:
  explicit Operator(const c10::OperatorHandle& handle)
      : handle_(handle),
        real_(handle.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        is_copy_(handle.operator_name().name == "aten::copy_") {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Values* stack) {
    size_t base = stack->size() - handle_.schema().arguments().size();
    if (gpu::is_rehearsing() || is_transfer(stack->data() + base)) {
      real_.callBoxed(handle_, keys, stack);
      return;
    }
    Values arguments(stack->begin() + base, stack->end());
    if (rehearse(keys, stack)) {
      queue(arguments, Values(stack->begin() + base, stack->end()));
      return;
    }
    stack->resize(base);
    for (IValue& result : compute_at_once(arguments)) {
      stack->push_back(std::move(result));
    }
  }

 private:
  // A copy between devices, or to or from the host, is left to `cudaMemcpyAsync`.
  bool is_transfer(const IValue* arguments) const {
    return is_copy_ && arguments[0].toTensor().device() != arguments[1].toTensor().device();
  }

  // Returns false if the operator needs results to go on.
  bool rehearse(c10::DispatchKeySet keys, Values* stack) const {
    struct Rehearsal {
      Rehearsal() { gpu::is_rehearsing() = true; }
      ~Rehearsal() { gpu::is_rehearsing() = false; }
    } rehearsal;
    try {
      real_.callBoxed(handle_, keys, stack);
      return true;
    } catch (const gpu::NeedsResults&) {
      return false;
    }
  }

  Values arguments_on_host(const Values& arguments, c10::Device device) const {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
    Values converted;
    for (size_t index = 0; index < arguments.size(); index++) {
      if (handle_.schema().arguments()[index].name() == "generator") {
        converted.emplace_back(generator_on_host(arguments[index], device, stream));
      } else if (arguments[index].isDevice()) {
        converted.emplace_back(c10::Device(c10::kCPU));
      } else {
        converted.push_back(map_tensors(arguments[index], on_host));
      }
    }
    return converted;
  }

  void queue(const Values& arguments, const Values& results) const {
    std::optional<c10::Device> device = device_of(results);
    if (!device && results.empty()) {
      device = device_of(arguments);
    }
    if (!device) {  // The operator has only answered a question, such as which algorithm to use.
      return;
    }
    std::vector<Tensor> targets;  // It stays empty for an operator that writes to its arguments.
    if (!results.empty() && !is_written(handle_.schema().returns()[0])) {
      for (const Tensor& result : tensors_in(results)) {
        targets.push_back(result.defined() && result.is_cuda() ? on_host(result) : Tensor());
      }
    }
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device->index()).stream();
    c10::DeviceGuard guard(*device);  // The default stream's handle means that of the current device.
    gpu::enqueue(stream, [this, inputs = arguments_on_host(arguments, *device), targets] {
      compute_on_stream(inputs, targets);
    });
  }

  void compute_on_stream(Values stack, const std::vector<Tensor>& targets) const {
    std::shared_lock lock(computing);
    at::AutoDispatchBelowADInplaceOrView without_autograd;
    try {
      handle_.callBoxed(stack);
      std::vector<Tensor> results = tensors_in(stack);
      for (size_t index = 0; index < targets.size(); index++) {
        const Tensor& target = targets[index];
        // The two versions differ in the scratch space that they return for the backward pass.
        if (target.defined() && results[index].defined() && target.numel() == results[index].numel()) {
          target.copy_(results[index].reshape(target.sizes()));
        }
      }
    } catch (const c10::Error& error) {  // On a GPU, a bad index and the like trip an assertion.
      const char* name = handle_.operator_name().name.c_str();
      fprintf(stderr, "GPU stand-in: %s failed: %s\n", name, error.what_without_backtrace());
      gpu::fail(cudaErrorAssert);
    }
  }

  Values compute_at_once(const Values& arguments) const {
    at::AutoDispatchBelowADInplaceOrView without_autograd;
    c10::Device device = device_of(arguments).value();
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
    Values stack = arguments_on_host(arguments, device);
    Values written;
    Values copies;  // An alias could not be resized.
    for (size_t index = 0; index < arguments.size(); index++) {
      if (is_written(handle_.schema().arguments()[index])) {
        stack[index] = map_tensors(stack[index], on_host);
        written.push_back(arguments[index]);
        copies.push_back(stack[index]);
      }
    }
    handle_.callBoxed(stack);
    std::vector<Tensor> sources = tensors_in(copies);
    std::vector<Tensor> targets = tensors_in(written);
    for (size_t index = 0; index < targets.size(); index++) {
      targets[index].resize_(sources[index].sizes()).copy_(sources[index]);
    }
    for (size_t index = 0; index < stack.size(); index++) {
      if (is_written(handle_.schema().returns()[index])) {
        stack[index] = written[index];
      } else {
        stack[index] = map_tensors(stack[index], [&](const Tensor& result) { return result.to(device); });
      }
    }
    return stack;
  }

  c10::OperatorHandle handle_;
  c10::SafeKernelFunction real_;
  bool is_copy_;
};

// The CPU's dropout draws from the CPU's generator, which is the host's. This one draws from the GPU's.
void dropout(const c10::OperatorHandle&, Values* stack) {
  IValue is_training = torch::jit::pop(*stack);
  double dropped = torch::jit::pop(*stack).toDouble();
  Tensor input = torch::jit::pop(*stack).toTensor();
  double kept = is_training.isNone() || is_training.toBool() ? 1 - dropped : 1;
  Tensor mask = input.new_empty(input.sizes(), input.options().dtype(c10::kBool)).bernoulli_(kept);
  torch::jit::push(*stack, input.mul(mask).mul_(kept > 0 ? 1 / kept : 0), mask);
}

c10::BoxedKernel replacement(const c10::OperatorHandle& handle) {
  if (handle.operator_name().name == "aten::native_dropout") {
    return c10::BoxedKernel::makeFromFunction<dropout>();
  }
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<Operator>(handle));
}

bool needs_replacing(const c10::OperatorHandle& handle) {
  const std::string& name = handle.operator_name().name;
  if (name == "aten::copy_") {  // It is registered for all devices at once, yet launches kernels itself.
    return true;
  }
  return handle.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && name.starts_with("aten::") &&
         handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && !kLeftAlone.count(name) &&
         !is_view(handle.schema());
}

// torch warns of the first kernel that is replaced.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool install() {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (handle && needs_replacing(*handle)) {
      auto kernel = c10::KernelFunction::makeFromBoxedKernel(replacement(*handle));
      // The registration lasts as long as its handle, which is therefore leaked.
      new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel),
                                                              std::nullopt, nullptr, "GPU stand-in"));
    }
  }

  // These libraries' operators have no CPU versions. Without them, torch falls back on ones that have.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);

  // NCCL's watchdog ends a process by aborting it, which is to leave no core file.
  rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);

  static pid_t owner = getpid();
  atexit([] {
    if (getpid() == owner) {
      computing.lock();
    }
  });
  return true;
}

const bool is_installed = install();

}  // namespace
