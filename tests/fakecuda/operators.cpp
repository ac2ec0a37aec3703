// Gives torch's operators their results, since the fake's kernels compute nothing.
//
// torch's profiling hook shows every operator with its arguments. When one has launched a kernel,
// the same operator is queued behind that kernel, to run on the CPU over the same memory. So the
// host neither waits nor gains a Python frame, and no kernel's private arguments need be known.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <mutex>

#include "device.h"

namespace {

using Values = std::vector<c10::IValue>;

constexpr int64_t MAX_ELEMENTS = 1 << 20;  // An operator on a larger tensor is not computed.

// Held while an operator runs, and for good once the process exits and torch is taken apart.
std::mutex &torch_in_use = *new std::mutex;

struct Call : at::ObserverContext {
    Values arguments;
    std::optional<Stream *> callers_launch;  // Operators nest, and each has its own launches.
};

// Returns the value with each GPU tensor replaced by a CPU tensor over the same memory. That one
// does not own the memory, so torch's allocator reuses blocks just as it does on hardware.
c10::IValue on_cpu(const c10::IValue &value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isList()) {
        c10::impl::GenericList list(value.toList().elementType());
        for (const c10::IValue &each : value.toListRef()) list.push_back(on_cpu(each));
        return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor &tensor = value.toTensor();
    if (tensor.numel() > MAX_ELEMENTS) throw std::length_error("the tensor is too large");
    at::Tensor view = at::from_blob(const_cast<void *>(tensor.const_data_ptr()), tensor.sizes(),
                                    tensor.strides(), at::TensorOptions(tensor.scalar_type()));
    if (tensor.is_cuda()) return view;
    // CUDA takes a scalar from the host at the launch.
    at::Tensor copy = view.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
}

Values on_cpu(const Values &values) {
    Values converted;
    for (const c10::IValue &each : values) converted.push_back(on_cpu(each));
    return converted;
}

void store(const c10::IValue &result, const c10::IValue &output) {
    if (output.isList()) {
        for (size_t i = 0; i < output.toListRef().size(); i++)
            store(result.toListRef()[i], output.toListRef()[i]);
    } else if (output.isTensor() && output.toTensor().defined()) {
        output.toTensor().copy_(result.toTensor());
    }
}

Work computation(c10::OperatorHandle op, Values arguments, Values outputs) {
    return [=] {
        std::lock_guard guard(torch_in_use);
        at::DisableRecordFunctionGuard unobserved;
        try {
            Values stack = arguments;
            op.callBoxed(stack);
            for (size_t i = 0; i < outputs.size(); i++) store(stack[i], outputs[i]);
        } catch (const std::exception &) {
            // The CPU lacks this operator, or refuses its input. The outputs stay as they were.
        }
        return true;
    };
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction &function) {
    if (!std::string_view(function.name()).starts_with("aten::")) return nullptr;
    auto call = std::make_unique<Call>();
    call->arguments.assign(function.inputs().begin(), function.inputs().end());
    call->callers_launch = std::exchange(launched_on, std::nullopt);
    return call;
}

void after_operator(const at::RecordFunction &function, at::ObserverContext *observed) {
    auto call = static_cast<Call *>(observed);
    if (!call) return;
    std::optional<Stream *> stream = std::exchange(launched_on, call->callers_launch);
    if (!stream || !function.operator_name()) return;
    c10::OperatorHandle op = *c10::Dispatcher::singleton().findOp(*function.operator_name());
    // On the CPU, a random operator would use up the numbers of the host's generator.
    if (op.hasTag(at::Tag::nondeterministic_seeded)) return;
    at::DisableRecordFunctionGuard unobserved;
    try {
        Work work = computation(op, on_cpu(call->arguments), on_cpu(function.outputs()));
        enqueue(*stream, std::move(work), WorkKind::BOOKKEEPING);
    } catch (const std::exception &) {
        // A tensor is too large, or is not a plain block of memory.
    }
}

__attribute__((constructor)) void observe_operators() {
    at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                              .needsInputs(true)
                              .needsOutputs(true)
                              .scopes({at::RecordScope::FUNCTION}));
    static pid_t owner = getpid();  // A forked child may have inherited the mutex locked.
    atexit([] {
        if (getpid() == owner) torch_in_use.lock();
    });
}

}  // namespace
