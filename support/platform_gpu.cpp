#include <string>

#include "support/platform.hpp"

#if defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime_api.h>
#define NC_API(name) hip##name
#else
#include <cuda_runtime_api.h>
#define NC_API(name) cuda##name
#endif

namespace narrowcast::support::gpu {
namespace {

using RawStream = NC_API(Stream_t);

void check(NC_API(Error_t) error) {
  if (error != NC_API(Success))
    throw std::runtime_error(std::string("the GPU failed: ") + NC_API(GetErrorString)(error));
}

template <class T, class Destroy>
std::shared_ptr<T> owned(T* handle, Destroy destroy) {
  return {handle, [destroy](T* dying) { static_cast<void>(destroy(dying)); }};
}

auto make_event() {
  NC_API(Event_t) event = nullptr;
  check(NC_API(EventCreate)(&event));
  return owned(event, NC_API(EventDestroy));
}

}  // namespace

std::shared_ptr<std::byte> allocate(int device, size_t bytes, size_t /*margin*/, size_t /*used*/) {
  void* memory = nullptr;
  check(NC_API(SetDevice)(device));
  check(NC_API(Malloc)(&memory, bytes));
  return owned(static_cast<std::byte*>(memory), NC_API(Free));
}

void copy(void* to, const void* from, size_t bytes) {
  check(NC_API(DeviceSynchronize)());
  check(NC_API(Memcpy)(to, from, bytes, NC_API(MemcpyDefault)));
  check(NC_API(DeviceSynchronize)());
}

void fill(void* to, std::byte value, size_t bytes) {
  check(NC_API(DeviceSynchronize)());
  check(NC_API(Memset)(to, static_cast<int>(value), bytes));
  check(NC_API(DeviceSynchronize)());
}

Stream make_stream() {
  RawStream stream = nullptr;
  check(NC_API(StreamCreateWithFlags)(&stream, NC_API(StreamNonBlocking)));
  return owned(stream, NC_API(StreamDestroy));
}

std::function<double()> capture(const Stream& stream, const std::function<void()>& enqueue) {
  check(NC_API(StreamBeginCapture)(static_cast<RawStream>(stream.get()), NC_API(StreamCaptureModeGlobal)));
  enqueue();
  NC_API(Graph_t) recorded = nullptr;
  check(NC_API(StreamEndCapture)(static_cast<RawStream>(stream.get()), &recorded));
  const auto graph = owned(recorded, NC_API(GraphDestroy));
  NC_API(GraphExec_t) instance = nullptr;
  check(NC_API(GraphInstantiateWithFlags)(&instance, graph.get(), 0));

  return [stream, program = owned(instance, NC_API(GraphExecDestroy)), start = make_event(),
          stop = make_event()] {
    auto* raw = static_cast<RawStream>(stream.get());
    check(NC_API(EventRecord)(start.get(), raw));
    check(NC_API(GraphLaunch)(program.get(), raw));
    check(NC_API(EventRecord)(stop.get(), raw));
    check(NC_API(EventSynchronize)(stop.get()));
    float milliseconds = 0;
    check(NC_API(EventElapsedTime)(&milliseconds, start.get(), stop.get()));
    return 1000.0 * milliseconds;
  };
}

}  // namespace narrowcast::support::gpu
