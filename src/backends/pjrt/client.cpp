#include "backends/pjrt/client.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <span>

#include "backends/pjrt/disk_cache.h"
#include "backends/pjrt/key_values.h"
#include "base/error.h"
#include "base/job.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise::pjrt {
namespace {

constexpr std::string_view kCreating = "PjrtBackend";

// The one list that plugins take, which users give as a number or as text: "0,2".
Ints device_list(const PjrtBackend::Options::mapped_type& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return {*number};
  Ints devices;
  if (const auto* text = std::get_if<std::string>(&value)) {
    const char* end = text->data() + text->size();
    for (const char* next = text->data();; ++next) {
      const auto [stop, error] = std::from_chars(next, end, devices.emplace_back());
      if (error == std::errc() && stop == end) return devices;
      if (error != std::errc() || *stop != ',') break;
      next = stop;
    }
  }
  fail<ShapeError>(
      R"(PjrtBackend: visible_devices is no list. Give a number, or text like "0,2".)");
}

// They point into `options` and `visible`.
std::vector<abi::Option> encode(const PjrtBackend::Options& options, Ints& visible) {
  std::vector<abi::Option> encoded;
  for (const auto& [name, value] : options) {
    abi::Option& option = encoded.emplace_back();
    option.header.size = sizeof option;
    option.name = name.data();
    option.name_length = name.size();
    option.length = 1;
    if (name == "visible_devices") {
      visible = device_list(value);
      option.kind = abi::OptionKind::Integers;
      option.integers = visible.data();
      option.length = visible.size();
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      option.kind = abi::OptionKind::Text;
      option.text = text->data();
      option.length = text->size();
    } else if (const auto* integer = std::get_if<int64_t>(&value)) {
      option.kind = abi::OptionKind::Integer;
      option.integer = *integer;
    } else if (const auto* real = std::get_if<double>(&value)) {
      option.kind = abi::OptionKind::Real;
      option.real = static_cast<float>(*real);
    } else {
      option.kind = abi::OptionKind::Flag;
      option.flag = std::get<bool>(value);
    }
  }
  return encoded;
}

// An executable as it is kept on disk and sent to other processes. Its peak comes first, since a
// plugin may not know that of an executable that it has deserialized. A negative one is none.
using PeakField = int64_t;

std::string attribute_of(const Api& api, abi::Description* device, std::string_view name) {
  const auto found = api.call(kCreating, abi::DeviceAttributes{.description = device});
  for (const abi::Option& entry : std::span(found.attributes, found.count)) {
    const bool is_text = entry.kind == abi::OptionKind::Text;
    if (is_text && std::string_view(entry.name, entry.name_length) == name) {
      return {entry.text, entry.length};
    }
  }
  return "";
}

// "9.0" gives 90, and so does "9.0a". Zero if the text is no such number.
int parse_compute_capability(std::string_view text) {
  const char* end = text.data() + text.size();
  int major = 0;
  int minor = 0;
  const char* dot = std::from_chars(text.data(), end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  return 10 * major + minor;
}

Loaded without_executable(const Module& module) {
  Loaded loaded{.results = module.results};
  std::ranges::copy_if(module.devices, std::back_inserter(loaded.devices), is_own_device);
  loaded.spans_processes = loaded.devices.size() < module.devices.size();
  return loaded;
}

}  // namespace

bool is_own_device(int device) { return process_of(device) == process_index(); }

Client::Client(const std::string& path, const PjrtBackend::Options& options, int number)
    : api_(Api::load(path)), store_prefix_(fmt::format("pjrt/{}/", number)) {
  Ints visible;
  const std::vector<abi::Option> encoded = encode(options, visible);
  abi::CreateClient creation{.options = encoded.data(), .option_count = encoded.size()};
  if (process_count() > 1) offer_store(creation, store_prefix_);
  try {
    client_ = {api_.call(kCreating, creation).client, {&api_}};
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("No visible GPU") == std::string_view::npos) throw;
    fail<Error>(
        "{} Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES. Without a GPU, run on the "
        "plugin \"cpu\", or plan for Hardware.named(...).",
        error.what());
  }
  const auto name = api_.call(kCreating, abi::PlatformName{.client = client_.get()});
  platform_.assign(name.text, name.length);
  list_devices(path);
  describe_devices();
  const auto version = api_.call(kCreating, abi::PlatformVersion{.client = client_.get()});
  identity_ =
      fmt::format("{}\n{} {}\n{} {}\n{} devices in {} processes\n{}", identity_of(path), platform_,
                  std::string_view(version.text, version.length), device_kind_, compute_capability_,
                  device_count(), process_count(), platform_ == "cpu" ? processor_identity() : "");
}

void Client::list_devices(const std::string& path) {
  // A plugin may number the processes in an order of its own, as a TPU slice does.
  const int own = api_.call(kCreating, abi::OwnProcess{.client = client_.get()}).process;
  const std::vector<std::string> numbers =
      rendezvous(Channel::Main, kCreating, std::to_string(own));
  std::vector<std::vector<Device>> by_process(process_count());
  const auto list = api_.call(kCreating, abi::ListDevices{.client = client_.get()});
  for (abi::Device* handle : std::span(list.devices, list.count)) {
    abi::Description* about =
        api_.call(kCreating, abi::DescribeDevice{.device = handle}).description;
    const int number = api_.call(kCreating, abi::DeviceProcess{.description = about}).process;
    const auto process = std::find(numbers.begin(), numbers.end(), std::to_string(number));
    if (process == numbers.end()) continue;
    by_process[process - numbers.begin()].push_back(
        {handle, about, api_.call(kCreating, abi::DeviceId{.description = about}).id});
  }
  for (size_t process = 0; process < by_process.size(); ++process) {
    if (!by_process[process].empty()) continue;
    fail<ShardingError>("PjrtBackend: the plugin {} has no device in process {}. {}", path, process,
                        process == 0
                            ? "Check its options, and the machine's drivers."
                            : "Run it in one process, or use a plugin that spans several.");
  }
  for (int id = 0; id / process_count() < std::ssize(by_process[process_of(id)]); ++id) {
    devices_.push_back(by_process[process_of(id)][id / process_count()]);
  }
}

void Client::describe_devices() {
  abi::Description* first = devices_.front().description;
  const auto kind = api_.call(kCreating, abi::DeviceKind{.description = first});
  device_kind_.assign(kind.text, kind.length);
  if (platform_ == "cuda") {
    compute_capability_ = parse_compute_capability(attribute_of(api_, first, "compute_capability"));
  }
  try {
    const abi::DeviceMemory request{.device = devices_[process_index()].handle};
    const abi::DeviceMemory::Figure limit = api_.call(kCreating, request).limit;
    if (limit.is_set && limit.value > 0) memory_bytes_ = limit.value;
  } catch (const Error&) {
    // Not every allocator keeps figures.
  }
}

Loaded Client::compile(std::string_view op, const Module& module,
                       std::optional<int64_t> memory_bytes) const {
  Loaded loaded = without_executable(module);
  if (loaded.devices.empty()) return loaded;
  CompileOptions options{
      .platform = platform_, .memory_bytes = memory_bytes, .recomputes = module.recomputes};
  for (int device : module.devices) options.device_ids.push_back(devices_.at(device).id);
  const Digest key = cache_key(identity_, module.text, options);
  const DiskCache cache;
  if (const std::optional<std::string> bytes = cache.read(key)) {
    if (std::optional<Loaded> kept = deserialize(module, *bytes)) return std::move(*kept);
  }
  compile_module(op, module.text, options, [&](const abi::Source& source, std::string_view proto) {
    const abi::Compile request{{}, client_.get(), &source, proto.data(), proto.size()};
    loaded.executable = {api_.call(op, request).executable, {&api_}};
  });
  try {
    loaded.peak_bytes = peak_bytes_of(op, unloaded_of(loaded));
  } catch (const Error&) {
    // Not every plugin has a figure, and a run needs none.
  }
  if (!cache.is_on()) return loaded;
  if (const std::optional<std::string> bytes = serialize(loaded)) cache.write(key, *bytes);
  return loaded;
}

Unloaded Client::unloaded_of(const Loaded& loaded) const {
  const abi::GetUnloaded request{.executable = loaded.executable.get()};
  return {api_.call("compile", request).unloaded, {&api_}};
}

std::optional<std::string> Client::serialize(const Loaded& loaded) const try {
  const Unloaded unloaded = unloaded_of(loaded);
  const auto made = api_.call("compile", abi::Serialize{.unloaded = unloaded.get()});
  const std::unique_ptr<abi::Serialized, decltype(made.release)> owner(made.owner, made.release);
  const PeakField peak = loaded.peak_bytes.value_or(-1);
  std::string bytes(reinterpret_cast<const char*>(&peak), sizeof peak);
  bytes.append(made.bytes, made.length);
  return bytes;
} catch (const Error&) {
  return std::nullopt;
}

std::optional<Loaded> Client::deserialize(const Module& module, std::string_view bytes) const try {
  PeakField peak = 0;
  if (bytes.size() <= sizeof peak) return std::nullopt;
  std::memcpy(&peak, bytes.data(), sizeof peak);
  bytes.remove_prefix(sizeof peak);
  Loaded loaded = without_executable(module);
  const abi::Deserialize request{{}, client_.get(), bytes.data(), bytes.size()};
  loaded.executable = {api_.call("compile", request).executable, {&api_}};
  if (peak >= 0) loaded.peak_bytes = peak;
  return loaded;
} catch (const Error&) {
  return std::nullopt;
}

Run Client::execute(std::string_view op, const Loaded& loaded,
                    const std::vector<std::vector<abi::Buffer*>>& arguments) const {
  const size_t count = loaded.devices.size();
  if (count == 0) return {};
  std::vector<abi::Buffer*> results(count * loaded.results);
  std::vector<abi::Event*> ends(count);
  std::vector<abi::Buffer* const*> argument_lists(count);
  std::vector<abi::Buffer**> result_lists(count);
  for (size_t i = 0; i < count; ++i) {
    argument_lists[i] = arguments[i].data();
    result_lists[i] = results.data() + i * loaded.results;
  }
  Roomy<abi::ExecuteOptions> options({});
  api_.call(op, abi::Execute{.executable = loaded.executable.get(),
                             .options = &options.value,
                             .arguments = argument_lists.data(),
                             .device_count = count,
                             .argument_count = arguments[0].size(),
                             .results = result_lists.data(),
                             .events = ends.data()});
  Run run{std::vector<std::vector<Buffer>>(count)};
  for (size_t i = 0; i < count; ++i) {
    run.ends.push_back({ends[i], {&api_}});
    for (size_t j = 0; j < loaded.results; ++j) {
      run.results[i].push_back({result_lists[i][j], {&api_}});
    }
  }
  return run;
}

Buffer Client::upload(std::string_view op, int device, const TensorType& type,
                      const std::byte* data, Completion* returned) const {
  const auto made = api_.call(
      op, abi::FromHost{.client = client_.get(),
                        .data = data,
                        .element_type = abi::kElementTypes[static_cast<size_t>(type.dtype)],
                        .shape = type.shape.data(),
                        .rank = type.shape.size(),
                        .lending = returned != nullptr ? abi::Lending::UntilDestroyed
                                                       : abi::Lending::DuringCall,
                        .device = devices_.at(device).handle});
  Completion event(made.returned, {&api_});
  if (returned != nullptr) *returned = std::move(event);
  return {made.buffer, {&api_}};
}

Buffer Client::copy(const Buffer& buffer, int device) const {
  try {
    const abi::CopyToDevice request{.buffer = buffer.get(), .device = devices_.at(device).handle};
    return {api_.call("pipeline", request).copy, {&api_}};
  } catch (const Error& error) {
    const std::string_view text = error.what();
    const auto says = [&](std::string_view words) { return text.find(words) != text.npos; };
    if (says("reports UNIMPLEMENTED") || says("lacks function")) return nullptr;
    throw;
  }
}

Completion Client::ready(const Buffer& buffer) const {
  return {api_.call("pipeline", abi::BufferReady{.buffer = buffer.get()}).event, {&api_}};
}

// Other platforms may tile their memory, or reorder its dimensions.
bool Client::can_read_parts() const {
  return platform_ == "cpu" || platform_ == "cuda" || platform_ == "rocm";
}

void Client::download(std::string_view op, const Buffer& buffer, const TensorType& type,
                      int64_t offset, int64_t bytes, std::byte* out) const {
  if (bytes < type.bytes()) {
    ensure(can_read_parts(), "a part is read of a buffer that may be tiled");
    const abi::BytesToHost request{{}, buffer.get(), out, offset, bytes};
    return await(op, {api_.call(op, request).event, {&api_}});
  }
  Ints order = sequence(type.rank());
  std::reverse(order.begin(), order.end());
  Roomy<abi::HostLayout> layout(
      {.order_header = {offsetof(abi::HostLayout, kind) - sizeof(abi::Header)},
       .minor_to_major = order.data(),
       .rank = order.size()});
  const abi::ToHost request{{}, buffer.get(), &layout.value, out, static_cast<size_t>(bytes)};
  await(op, {api_.call(op, request).event, {&api_}});
}

}  // namespace shardwise::pjrt
