#include "backends/pjrt/pjrt_backend.h"

#include <algorithm>
#include <map>

#include "backends/pjrt/discovery.h"
#include "backends/pjrt/launchable.h"
#include "backends/pjrt/plugin_backend.h"
#include "backends/pjrt/start_flags.h"
#include "base/error.h"
#include "base/job.h"
#include "mesh/plugin.h"
#include "mesh/residence.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise {
namespace pjrt {
namespace {

struct Plugin : PjrtBackend::Impl {
  Plugin(const std::string& path, const PjrtBackend::Options& options, int number)
      : PjrtBackend::Impl{0, path, options}, backend(path, options, number) {
    device_count = backend.device_count();
  }

  PluginBackend backend;
  std::string description;
};

struct Plugins {
  std::mutex mutex;
  std::vector<std::shared_ptr<Plugin>> all;
};

Plugins& plugins() {
  static auto& instance = *new Plugins;  // outlives arrays at exit
  return instance;
}

// A plugin's threads must not be running when its statics are destroyed.
void finish_runs() {
  const InterruptPause pause;
  for (Backend* backend : all_backends()) backend->drain();
}

// As Python writes it.
std::string describe(const PjrtBackend::Options::mapped_type& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return fmt::format("\"{}\"", *text);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  return std::visit([](const auto& number) { return fmt::format("{}", number); }, value);
}

// Processes compare meshes by this text, so it leaves out what may differ between them.
std::string describe(const Plugin& plugin) {
  std::string options;
  for (const auto& [name, value] : plugin.options) {
    if (is_in_job() && (name == "node_id" || name == "visible_devices")) continue;
    options += fmt::format("{}\"{}\": {}", options.empty() ? "" : ", ", name, describe(value));
  }
  return fmt::format("PjrtBackend(\"{}\", {{{}}})", plugin.path.substr(plugin.path.rfind('/') + 1),
                     options);
}

std::shared_ptr<Plugin> open(const std::string& path, const PjrtBackend::Options& options) {
  begin_device_use();
  const std::lock_guard lock(plugins().mutex);
  std::vector<std::shared_ptr<Plugin>>& all = plugins().all;
  for (const std::shared_ptr<Plugin>& plugin : all) {
    if (plugin->path == path && plugin->options == options) return plugin;
  }
  const StartFlags flags(path);
  const auto plugin = std::make_shared<Plugin>(path, options, static_cast<int>(all.size()));
  plugin->description = describe(*plugin);
  const auto has_twin = [&](const auto& other) {
    return other->description == plugin->description;
  };
  if (std::any_of(all.begin(), all.end(), has_twin)) {
    plugin->description += fmt::format(" #{}", all.size());
  }
  all.push_back(plugin);
  stop_at_exit(finish_runs);
  return all.back();
}

}  // namespace

Backend& backend_of(const PjrtBackend& plugin) {
  return static_cast<Plugin&>(*plugin.impl()).backend;
}

std::shared_ptr<Executable> load_within(const PjrtBackend& plugin,
                                        std::shared_ptr<const Program> program,
                                        std::optional<int64_t> memory_limit) {
  return static_cast<Plugin&>(*plugin.impl()).backend.load_within(std::move(program), memory_limit);
}

void agree_on_code(Executable& executable) { static_cast<Launchable&>(executable).agree_on_code(); }

void agree_on_code(const std::vector<std::shared_ptr<Executable>>& tasks) {
  std::map<std::vector<int>, std::vector<Launchable*>> by_devices;
  for (const std::shared_ptr<Executable>& task : tasks) {
    by_devices[task->program().mesh.devices()].push_back(static_cast<Launchable*>(task.get()));
  }
  for (const auto& [devices, own] : by_devices) {
    const std::vector<int> partners = partners_on(own.front()->program().mesh);
    if (partners.empty()) continue;
    const char* need = std::ranges::all_of(own, &Launchable::is_agreed) ? "" : "new";
    if (std::ranges::all_of(
            rendezvous_among(partners, Channel::Main, "compile", need, callers_line()),
            &std::string::empty)) {
      continue;
    }
    for (Launchable* task : own) task->agree_on_code();
  }
}

std::vector<Backend*> all_backends() {
  const std::lock_guard lock(plugins().mutex);
  std::vector<Backend*> backends;
  for (const std::shared_ptr<Plugin>& plugin : plugins().all) backends.push_back(&plugin->backend);
  return backends;
}

}  // namespace pjrt

PjrtBackend::PjrtBackend(const std::string& path_or_name, const Options& options) {
  const std::string path = pjrt::find_plugin(path_or_name);
  const std::shared_ptr<pjrt::Plugin> plugin = pjrt::open(path, pjrt::with_defaults(path, options));
  description_ = plugin->description;
  impl_ = plugin;
}

}  // namespace shardwise
