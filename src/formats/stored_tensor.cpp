#include "formats/stored_tensor.h"

#include <cstring>
#include <vector>

namespace shardwise::formats {
namespace {

// Copies runs of one length, at rising offsets of a file, to consecutive memory. Runs that lie
// close together, as the rows of a box of columns do, share one system call.
class RunReader {
 public:
  RunReader(const File& file, int64_t run_bytes, std::byte* out)
      : file_(file), run_bytes_(run_bytes), out_(out) {}

  void add(int64_t offset) {
    if (!offsets_.empty() && (offset - offsets_.back() - run_bytes_ > kMaxGapBytes ||
                              offset + run_bytes_ - offsets_.front() > kMaxSpanBytes)) {
      flush();
    }
    offsets_.push_back(offset);
  }

  void flush() {
    const int64_t first = offsets_.front();
    if (offsets_.size() == 1) {
      file_.read(first, run_bytes_, out_);
      out_ += run_bytes_;
    } else {
      const int64_t span_bytes = offsets_.back() + run_bytes_ - first;
      span_.resize(span_bytes);
      file_.read(first, span_bytes, span_.data());
      for (const int64_t offset : offsets_) {
        std::memcpy(out_, span_.data() + (offset - first), run_bytes_);
        out_ += run_bytes_;
      }
    }
    offsets_.clear();
  }

 private:
  static constexpr int64_t kMaxGapBytes = 4095;        // no page is read for a gap's sake
  static constexpr int64_t kMaxSpanBytes = 256 << 10;  // stays in cache between the two copies

  const File& file_;
  int64_t run_bytes_;
  std::byte* out_;
  Ints offsets_;
  std::vector<std::byte> span_;
};

class StoredTensor final : public HostSource {
 public:
  StoredTensor(std::shared_ptr<const File> file, int64_t offset, TensorType type)
      : file_(std::move(file)), offset_(offset), type_(std::move(type)) {}

  const TensorType& type() const override { return type_; }

  void read(const Box& box, std::byte* out) const override {
    const int64_t count = element_count(box);
    if (count == 0) return;
    read_runs(box, out);
    file_->check_unchanged();
    if (type_.dtype == DType::Bool) {
      for (int64_t i = 0; i < count; ++i) out[i] = static_cast<std::byte>(out[i] != std::byte{0});
    }
  }

 private:
  void read_runs(const Box& box, std::byte* out) const {
    const Ints strides = dense_strides(type_.shape, size_of(type_.dtype));

    // A run spans the last dimension that the box cuts, and the whole ones after it.
    int outer_rank = type_.rank();
    int64_t run_bytes = size_of(type_.dtype);
    while (outer_rank > 0) {
      run_bytes *= box[--outer_rank].size();
      if (box[outer_rank].size() != type_.shape[outer_rank]) break;
    }

    RunReader reader(*file_, run_bytes, out);
    int64_t offset = offset_ + offset_within(whole_box(type_.shape), strides, box);
    Ints index(outer_rank);
    for (int dim = 0; dim >= 0;) {
      reader.add(offset);
      for (dim = outer_rank - 1; dim >= 0; --dim) {
        offset += strides[dim];
        if (++index[dim] < box[dim].size()) break;
        offset -= index[dim] * strides[dim];
        index[dim] = 0;
      }
    }
    reader.flush();
  }

  std::shared_ptr<const File> file_;
  int64_t offset_;
  TensorType type_;
};

}  // namespace

std::shared_ptr<const HostSource> stored_tensor(std::shared_ptr<const File> file, int64_t offset,
                                                TensorType type) {
  return std::make_shared<StoredTensor>(std::move(file), offset, std::move(type));
}

}  // namespace shardwise::formats
