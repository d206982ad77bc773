// A quantised chunk with a byte for each level and a float for each scale. A prompt has so many
// tiles that it pays to unpack each chunk once for them all.
#pragma once

namespace forerun {
namespace {

// On Zen 3 that made the products of a prompt 1.1 to 1.2 times as fast. Others have not been timed.
template <Dtype dtype>
constexpr bool unpacks_chunks() {
#ifdef FORERUN_UNPACKED_CHUNKS
  if constexpr (is_quantized(dtype)) return Format<dtype>::kLines < 8;
#endif
  return false;
}
constexpr int kUnpackedRows = 16;  // the fewest for which it pays

// A block is a line for each group, then one for each part's scale, and one for the minimum.
template <Dtype dtype>
struct Unpacked : Format<dtype> {
  using From = Format<dtype>;
  static constexpr int kBytes = (kGroups + From::kParts + From::kMinimum) * kLine;

  static FORERUN_INLINE U levels(Reading at, int group) { return read_line(at, group); }
  static FORERUN_INLINE F scale(Reading at, int part) { return (F)read_line(at, kGroups + part); }
  static FORERUN_INLINE F minimum(Reading at) { return scale(at, From::kParts); }

  static FORERUN_INLINE void fill(uint8_t* out, const uint8_t* chunk, int blocks) {
    for (int b = 0; b < blocks; b++)
      for (int column = 0; column < kPanel; column += kLanes) {
        const Reading from{chunk, chunk + header_bytes(dtype) + b * block_bytes(dtype), column};
        const Writing to{nullptr, out + b * kBytes, column};
        FORERUN_EACH(group, kGroups) write_line(to, group, From::levels(from, group));
        FORERUN_EACH(part, From::kParts) write_line(to, kGroups + part, (U)From::scale(from, part));
        if constexpr (From::kMinimum) write_line(to, kGroups + From::kParts, (U)From::minimum(from));
      }
  }
};

}  // namespace
}  // namespace forerun
