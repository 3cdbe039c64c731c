#include "backends/pjrt/discovery.h"

#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/job.h"

namespace shardwise::pjrt {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kCpuDevices = 8;
constexpr int64_t kMaxCpuDevices = 2048;  // each takes a few threads

// The latest version first.
std::vector<fs::path> entries_for(const fs::path& folder, const std::string& platform) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (is_for(entry->path(), platform)) entries.push_back(entry->path());
  }
  std::sort(entries.rbegin(), entries.rend());
  return entries;
}

std::string folder_of_own_package() {
  Dl_info info{};
  if (dladdr(&kCpuDevices, &info) == 0 || info.dli_fname == nullptr) return "/";
  return fs::path(info.dli_fname).parent_path().parent_path();
}

std::string find_installed(const std::string& name, const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    for (const char* family : {"xla_plugins", "jax_plugins"}) {
      for (const fs::path& package : entries_for(fs::path(folder) / family, name)) {
        for (const fs::path& file : entries_for(package, name)) {
          if (file.extension() == ".so") return file;
        }
      }
    }
  }
  fail<FormatError>(
      "PjrtBackend: no plugin named \"{}\" is installed. {}, or give the path of a plugin's "
      "library.",
      name,
      name == "cpu"    ? "Run `pip install xla-cpu-pjrt`"
      : name == "cuda" ? "Run `pip install 'jax[cuda13]'`"
                       : R"(Name "cpu" or "cuda")");
}

// Which of the job's processes on this machine this one is, if the launcher says.
const char* local_index() {
  for (const char* variable : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* index = std::getenv(variable)) return index;
  }
  return nullptr;
}

}  // namespace

bool is_for(const std::string& file, const std::string& platform) {
  const std::string name = fs::path(file).filename();
  const std::string start = "xla_" + platform;
  return name.starts_with(start) &&
         std::isalpha(static_cast<unsigned char>(name[start.size()])) == 0;
}

std::string find_plugin(const std::string& path_or_name, std::vector<std::string> folders) {
  folders.push_back(folder_of_own_package());
  const bool is_name = path_or_name.find_first_of("/.") == std::string::npos;
  std::error_code error;
  const fs::path path =
      fs::canonical(is_name ? find_installed(path_or_name, folders) : path_or_name, error);
  if (error || !fs::is_regular_file(path, error)) {
    fail<FormatError>(
        "PjrtBackend: cannot open {}: {}. Give a plugin's shared library, or the name of an "
        "installed one, such as \"cpu\" or \"cuda\".",
        path_or_name, error ? error.message() : "it is not a file");
  }
  return path;
}

PjrtBackend::Options with_defaults(const std::string& path, PjrtBackend::Options options) {
  if (is_for(path, "cpu")) {
    const auto entry = options.emplace("cpu_device_count", kCpuDevices).first;
    const int64_t* count = std::get_if<int64_t>(&entry->second);
    // The plugin would end the process.
    if (count == nullptr || *count < 1 || *count > kMaxCpuDevices) {
      fail<ShapeError>(
          "PjrtBackend: cpu_device_count is no number of devices. Give an int from 1 to {}.",
          kMaxCpuDevices);
    }
  }
  if (!is_for(path, "cuda") && !is_for(path, "rocm")) return options;
  options.emplace("preallocate", false);
  if (process_count() > 1) {
    options.emplace("node_id", int64_t{process_index()});
    options.emplace("num_nodes", int64_t{process_count()});
    if (const char* index = local_index()) options.emplace("visible_devices", std::string(index));
  }
  return options;
}

}  // namespace shardwise::pjrt
