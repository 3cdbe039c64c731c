#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The part of the PJRT C ABI that we use, so that building needs nothing of XLA. Each function
// takes one struct, and is entry kSlot of the plugin's table. tests/python/fixtures/pjrt_abi.cpp
// compares all of this with the header that the CPU plugin ships.
namespace shardwise::pjrt::abi {

constexpr int kMajorVersion = 0;

struct Buffer;
struct Client;
struct Description;
struct Device;
struct Error;
struct Event;
struct Executable;
struct Serialized;
struct Topology;
struct Unloaded;  // an executable that is on no device

// Starts every struct. Later versions only add fields at the end, whose default is zero.
struct Header {
  size_t size = 0;
  void* extension = nullptr;
};

// A struct that claims to be longer than it is, and has zeros there. A plugin refuses one that is
// shorter than its own, so this is what lets a later plugin take it.
template <class Struct>
struct Roomy {
  explicit Roomy(const Struct& given) : value(given) { value.header.size = sizeof(Roomy); }

  Struct value;
  std::array<uint64_t, 32> room{};
};

// Function pointers follow it, as far as its size says.
struct Table {
  Header header;
  Header version_header;
  int major;
  int minor;
};

enum class Code : int { Timeout = 4, NotFound = 5, Exhausted = 8, Internal = 13 };
enum class OptionKind : int { Text, Integer, Integers, Real, Flag };
enum class Lending : int { DuringCall = 0, UntilDestroyed = 2 };

// By DType.
inline constexpr std::array<int, 13> kElementTypes = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 11, 12};

// ---- Errors and events

struct DestroyError {
  static constexpr int kSlot = 0;
  Header header;
  Error* error;
};

struct ErrorMessage {
  static constexpr int kSlot = 1;
  Header header;
  Error* error;
  const char* text;
  size_t length;
};

struct ErrorCode {
  static constexpr int kSlot = 2;
  Header header;
  Error* error;
  Code code;
};

struct DestroyEvent {
  static constexpr int kSlot = 5;
  Header header;
  Event* handle;
};

struct AwaitEvent {
  static constexpr int kSlot = 8;
  Header header;
  Event* event;
};

// The callback owns the error that it is given.
struct OnEvent {
  static constexpr int kSlot = 9;
  Header header;
  Event* event;
  void (*callback)(Error* error, void* user);
  void* user;
};

// ---- The store that a plugin's processes share

using MakeError = Error* (*)(Code code, const char* text, size_t length);

struct GetValue {
  Header header;
  const char* key;
  size_t key_length;
  int milliseconds;
  MakeError* make_error;
  void* user;
  char* value;
  size_t value_length;
  void (*release)(char* value);
};

struct PeekValue {
  Header header;
  const char* key;
  size_t key_length;
  MakeError* make_error;
  void* user;
  char* value;
  size_t value_length;
  void (*release)(char* value);
};

struct PutValue {
  Header header;
  const char* key;
  size_t key_length;
  const char* value;
  size_t value_length;
  MakeError* make_error;
  void* user;
};

// ---- Clients and devices

struct Initialize {
  static constexpr int kSlot = 3;
  Header header;
};

struct Option {
  Header header;
  const char* name;
  size_t name_length;
  OptionKind kind;
  union {
    const char* text;
    int64_t integer;
    const int64_t* integers;
    float real;
    bool flag;
  };
  size_t length;
};

struct CreateClient {
  static constexpr int kSlot = 10;
  Header header;
  const Option* options;
  size_t option_count;
  Error* (*get)(GetValue*);
  void* get_user;
  Error* (*put)(PutValue*);
  void* put_user;
  Client* client;
  Error* (*peek)(PeekValue*);
  void* peek_user;
};

struct DestroyClient {
  static constexpr int kSlot = 11;
  Header header;
  Client* handle;
};

struct PlatformName {
  static constexpr int kSlot = 12;
  Header header;
  Client* client;
  const char* text;
  size_t length;
};

struct OwnProcess {
  static constexpr int kSlot = 13;
  Header header;
  Client* client;
  int process;
};

struct PlatformVersion {
  static constexpr int kSlot = 14;
  Header header;
  Client* client;
  const char* text;
  size_t length;
};

struct ListDevices {
  static constexpr int kSlot = 15;
  Header header;
  Client* client;
  Device* const* devices;
  size_t count;
};

struct DeviceId {
  static constexpr int kSlot = 23;
  Header header;
  Description* description;
  int id;
};

struct DeviceProcess {
  static constexpr int kSlot = 24;
  Header header;
  Description* description;
  int process;
};

struct DeviceAttributes {
  static constexpr int kSlot = 25;
  Header header;
  Description* description;
  size_t count;
  const Option* attributes;
};

struct DeviceKind {
  static constexpr int kSlot = 26;
  Header header;
  Description* description;
  const char* text;
  size_t length;
};

struct DescribeDevice {
  static constexpr int kSlot = 29;
  Header header;
  Device* device;
  Description* description;
};

// What the allocator of one of this process's devices says of itself.
struct DeviceMemory {
  struct Figure {
    int64_t value;
    bool is_set;
  };

  static constexpr int kSlot = 34;
  Header header;
  Device* device;
  int64_t bytes_in_use;
  std::array<Figure, 3> history;
  Figure limit;
  std::array<Figure, 6> pools;
};

// ---- Programs

struct Source {
  Header header;
  const char* text;
  size_t length;
  const char* format;
  size_t format_length;
};

struct Compile {
  static constexpr int kSlot = 20;
  Header header;
  Client* client;
  const Source* source;
  const char* options;
  size_t options_length;
  Executable* executable;
};

struct DestroyExecutable {
  static constexpr int kSlot = 50;
  Header header;
  Executable* handle;
};

struct GetUnloaded {
  static constexpr int kSlot = 51;
  Header header;
  Executable* executable;
  Unloaded* unloaded;
};

struct DestroyUnloaded {
  static constexpr int kSlot = 40;
  Header header;
  Unloaded* handle;
};

// In bytes, on one device.
struct CompiledMemory {
  static constexpr int kSlot = 96;
  Header header;
  Unloaded* unloaded;
  int64_t code;
  int64_t arguments;
  int64_t results;
  int64_t aliases;
  int64_t temporaries;
  std::array<int64_t, 5> on_host;
  int64_t peak;
};

struct Serialize {
  static constexpr int kSlot = 49;
  Header header;
  Unloaded* unloaded;
  const char* bytes;
  size_t length;
  Serialized* owner;
  void (*release)(Serialized* owner);
};

struct Deserialize {
  static constexpr int kSlot = 56;
  Header header;
  Client* client;
  const char* bytes;
  size_t length;
  Executable* executable;
  const char* other_options;
  size_t other_options_length;
};

struct ExecuteOptions {
  Header header;  // all else is left at zero
};

struct Execute {
  static constexpr int kSlot = 55;
  Header header;
  Executable* executable;
  ExecuteOptions* options;
  Buffer* const* const* arguments;  // by device
  size_t device_count;
  size_t argument_count;
  Buffer** const* results;
  Event** events;
  Device* only_device;
};

// ---- Compiling with no device

struct CreateTopology {
  static constexpr int kSlot = 82;
  Header header;
  const char* name;
  size_t name_length;
  const Option* options;
  size_t option_count;
  Topology* topology;
};

struct DestroyTopology {
  static constexpr int kSlot = 83;
  Header header;
  Topology* handle;
};

struct CompileForTopology {
  static constexpr int kSlot = 89;
  Header header;
  Topology* topology;
  const Source* source;
  const char* options;
  size_t options_length;
  Client* client;
  Unloaded* unloaded;
};

// ---- Buffers

struct FromHost {
  static constexpr int kSlot = 22;
  Header header;
  Client* client;
  const void* data;
  int element_type;
  const int64_t* shape;
  size_t rank;
  const int64_t* byte_strides;
  size_t stride_count;
  Lending lending;
  Device* device;
  void* memory;
  void* layout;
  Event* returned;
  Buffer* buffer;
};

struct DestroyBuffer {
  static constexpr int kSlot = 58;
  Header header;
  Buffer* handle;
};

struct CopyToDevice {
  static constexpr int kSlot = 69;
  Header header;
  Buffer* buffer;
  Device* device;
  Buffer* copy;
};

struct BufferReady {
  static constexpr int kSlot = 72;
  Header header;
  Buffer* buffer;
  Event* event;
};

// An order of dimensions, with no tiles.
struct HostLayout {
  Header header;
  Header order_header;
  const int64_t* minor_to_major;
  size_t rank;
  const int64_t* tile_lengths;
  const size_t* tile_ranks;
  size_t tile_count;
  int kind;
};

struct ToHost {
  static constexpr int kSlot = 70;
  Header header;
  Buffer* buffer;
  HostLayout* layout;
  void* out;
  size_t bytes;
  Event* event;
};

struct BytesToHost {
  static constexpr int kSlot = 100;
  Header header;
  Buffer* buffer;
  void* out;
  int64_t offset;
  int64_t bytes;
  Event* event;
};

constexpr int kSlotsUsed = BytesToHost::kSlot + 1;

}  // namespace shardwise::pjrt::abi
