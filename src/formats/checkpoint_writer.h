#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint_index.h"
#include "formats/joint_work.h"
#include "formats/output_file.h"
#include "formats/snapshot.h"
#include "tensor/holds.h"

namespace shardwise::formats {

// What a checkpoint holds.
struct Contents {
  std::vector<std::string> names;
  std::vector<Tensor> tensors;
  Tree tree;
};

// One save, in every process of the job. Each process writes its share of the distinct shards to a
// file with a new name. When all have, process 0 renames the new index over the old, which is the
// moment of the change, and removes the old files.
class CheckpointWriter {
 public:
  // Takes the values, and the folder's lock. Collective, on the caller's thread.
  CheckpointWriter(const std::string& folder, Contents contents);
  ~CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  // Lets launches that lack memory wait for this save, which another thread will finish.
  void announce_holds();

  // The device memory that this process's snapshots keep from being reused.
  int64_t held_bytes() const;

  // Writes and commits. Collective, in `room`. Process 0 calls `after_commit` before any returns.
  void finish(
      Room room, const std::function<void()>& after_commit = [] {});

 private:
  struct Value {
    explicit Value(Snapshot taken) : snapshot(std::move(taken)) {}

    std::optional<lazy::Hold> hold;  // ends after the snapshot
    Snapshot snapshot;
  };

  // A shard that this process writes. The last one of a value to be written lets go of it.
  struct Shard {
    std::string key;
    TensorType type;
    Box box;
    std::shared_ptr<Value> value;
    int64_t offset = 0;  // from the end of the header
    std::vector<uint64_t> checksums;
  };

  void plan(const std::vector<std::string>& names, std::vector<Snapshot> snapshots);
  void take_folder();
  std::string header() const;
  uint64_t write_file();
  void write_shards(const OutputFile& file, int64_t start);
  void commit(const std::vector<std::string>& header_checksums);

  fs::path folder_;
  CheckpointIndex index_;
  std::vector<int> writers_;  // the process of each of the index's files
  std::vector<std::shared_ptr<Value>> values_;
  std::vector<Shard> shards_;

  // In process 0.
  std::optional<Replacement> new_index_;
  std::vector<std::string> old_files_;
  bool is_folder_new_ = false;
};

// Removes the files of the checkpoint in `folder`, whole or begun, and the folder if that empties
// it. Leaves one that is being written.
void remove_checkpoint(const fs::path& folder);

}  // namespace shardwise::formats
