#include "backends/pjrt/client.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "backends/pjrt/key_values.h"
#include "base/error.h"
#include "base/job.h"
#include "runtime/host_block.h"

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

// ---- Protocol buffers, as far as compile options need them

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, int64_t value) { return varint(number << 3) + varint(value); }

std::string field(uint64_t number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// The field of the options below that sets one of XLA's flags.
std::string flag(const std::string& name, bool is_on) {
  return field(7, field(1, name) + field(2, field(2, int64_t{is_on})));
}

// XLA's CompileOptionsProto, for one partition with a replica on each of these devices.
std::string compile_options(const Ints& ids) {
  std::string replicas;
  for (int64_t id : ids) replicas += varint(id);
  const std::string assignment =
      field(1, std::ssize(ids)) + field(2, 1) + field(3, field(1, replicas));
  const std::string build = field(1, -1) /* no device ordinal */ + field(4, std::ssize(ids)) +
                            field(5, 1) + field(9, assignment);
  // With these two, XLA skips a rounding to 16 bits before a widening, and drops NaN from extremes.
  return field(3, build) + flag("xla_allow_excess_precision", false) +
         flag("xla_cpu_enable_fast_min_max", false);
}

// Further fields, which only add speed. On x86, XNNPACK is the slower of XLA's libraries for a
// transposed operand; and without that analysis, XLA copies every donated weight at each step.
std::string cpu_tuning() {
  std::string fields = flag("xla_cpu_copy_insertion_use_region_analysis", true);
#if defined(__x86_64__)
  fields += flag("xla_cpu_use_xnnpack", false);
#endif
  return fields;
}

}  // namespace

bool is_own_device(int device) { return process_of(device) == process_index(); }

Client::Client(const std::string& path, const PjrtBackend::Options& options, int number)
    : api_(Api::load(path)), store_prefix_(fmt::format("pjrt/{}/", number)) {
  Ints visible;
  const std::vector<abi::Option> encoded = encode(options, visible);
  abi::CreateClient creation{.options = encoded.data(), .option_count = encoded.size()};
  if (process_count() > 1) offer_store(creation, store_prefix_);
  client_ = {api_.call(kCreating, creation).client, {&api_}};
  const auto name = api_.call(kCreating, abi::PlatformName{.client = client_.get()});
  platform_.assign(name.text, name.length);
  list_devices(path);
}

void Client::list_devices(const std::string& path) {
  std::vector<std::vector<Device>> by_process(process_count());
  const auto list = api_.call(kCreating, abi::ListDevices{.client = client_.get()});
  for (size_t i = 0; i < list.count; ++i) {
    abi::Description* about =
        api_.call(kCreating, abi::DescribeDevice{.device = list.devices[i]}).description;
    const size_t process = api_.call(kCreating, abi::DeviceProcess{.description = about}).process;
    if (process >= by_process.size()) continue;
    by_process[process].push_back(
        {list.devices[i], api_.call(kCreating, abi::DeviceId{.description = about}).id});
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

Loaded Client::compile(std::string_view op, const Module& module) const {
  Loaded loaded{.results = module.results};
  Ints ids;
  for (int device : module.devices) {
    ids.push_back(devices_.at(device).id);
    if (is_own_device(device)) loaded.devices.push_back(device);
  }
  if (loaded.devices.empty()) return loaded;
  constexpr std::string_view kFormat = "mlir";
  const Roomy<abi::Source> source(
      {{}, module.text.data(), module.text.size(), kFormat.data(), kFormat.size()});
  const auto compile_with = [&](const std::string& options) {
    const abi::Compile request{{}, client_.get(), &source.value, options.data(), options.size()};
    loaded.executable = {api_.call(op, request).executable, {&api_}};
    return std::move(loaded);
  };
  try {
    return compile_with(compile_options(ids) + (platform_ == "cpu" ? cpu_tuning() : ""));
  } catch (const Error& error) {
    // Flags come and go with XLA's versions.
    if (std::string_view(error.what()).find("compile option") == std::string_view::npos) throw;
  }
  return compile_with(compile_options(ids));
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

void Client::download(std::string_view op, const Buffer& buffer, const TensorType& type,
                      int64_t offset, int64_t bytes, std::byte* out) const {
  // Other platforms may tile their memory, or reorder its dimensions.
  const bool is_row_major = platform_ == "cpu" || platform_ == "cuda" || platform_ == "rocm";
  if (bytes < type.bytes() && is_row_major) {
    const abi::BytesToHost request{{}, buffer.get(), out, offset, bytes};
    return await(op, {api_.call(op, request).event, {&api_}});
  }
  if (bytes < type.bytes()) {
    const HostBlock whole(type.bytes());
    download(op, buffer, type, 0, type.bytes(), whole.data());
    std::memcpy(out, whole.data() + offset, bytes);
    return;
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
