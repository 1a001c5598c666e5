// What torch's C++ asks of a CUDA backend and Python can't supply: a device guard, hooks and pinned memory.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr c10::DeviceIndex kDevices = 2;
thread_local c10::DeviceIndex current = 0;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }

  // Only autograd uses the streams and events here. The product's are modelled in streams.py.
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// Never destroyed, because tensors are still freed while the process exits.
auto& pinned_sizes = *new std::map<const char*, size_t>;
auto& pinned_mutex = *new std::mutex;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto* data = static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64));
    TORCH_CHECK(data, "out of pinned memory");
    std::memset(data, 0x7f, size);  // Huge as a float, and out of range as an index.
    std::lock_guard lock(pinned_mutex);
    pinned_sizes[data] = size;
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  static void release(void* data) {
    std::lock_guard lock(pinned_mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    std::free(data);
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* pointer) const override {
    auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(pinned_mutex);
    auto after = pinned_sizes.upper_bound(address);
    if (after == pinned_sizes.begin()) return false;
    auto [start, size] = *std::prev(after);
    return address <= start + size;
  }
};

}  // namespace

extern "C" {

void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  // Torch chooses its hooks once and may have done so already, so they are replaced where they lie.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

int device_count() { return kDevices; }

int current_device() { return current; }

void set_device(int index) { current = index; }

void copy_layout(c10::TensorImpl* target, const c10::TensorImpl* source) {
  target->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
}
}
