// Runs every kernel on fixed pseudo-random data, and prints a digest of the results for each
// instruction set. It needs no Python, so it can be cross-compiled and run under an emulator:
// all lines must agree, also with those from other processors.
#include <cstdio>
#include <cstring>
#include <numeric>

#include "dispatch.h"
#include "program.h"
#include "sampling.h"

using namespace forerun;
using Vector = Program::Vector;

namespace {

constexpr int kHidden = 300, kInner = 72, kVocab = 101, kHeads = 4, kKvHeads = 2, kHeadDim = 40;

class Run {
 public:
  uint64_t digest = 0;

  void model(Dtype dtype) {
    const CacheShape shape(2, kKvHeads, kHeadDim, dtype == Dtype::f32 ? dtype : Dtype::f16);
    Program program(shape, values(kHeadDim / 2, 1), 1.1f, 1e-5f);
    const int width = padded(kHeads * kHeadDim) + 2 * padded(kKvHeads * kHeadDim);
    const int x = program.buffer(kHidden), qkv = program.buffer(width);
    const int mixed = program.buffer(kHeads * kHeadDim), gated = program.buffer(kInner);
    const int logits = program.buffer(kVocab);
    program.embed(matrix(dtype, kVocab, kHidden), x);
    for (int layer = 0; layer < 2; layer++) {
      const Vector norm = values(kHidden, 2), bias = values(width, 1), head_norm = values(kHeadDim, 2);
      program.linear(matrix(dtype, width, kHidden), x, qkv, Epilogue::store, norm, bias);
      program.attention(qkv, mixed, layer, kHeads, layer * 9, head_norm, head_norm);
      program.linear(matrix(dtype, kHidden, kHeads * kHeadDim), mixed, x, Epilogue::add, {}, {});
      program.linear(matrix(dtype, 2 * padded(kInner), kHidden), x, gated, Epilogue::swiglu, norm, {});
      program.linear(matrix(dtype, kHidden, kInner), gated, x, Epilogue::add, {}, {});
    }
    const Vector norm = values(kHidden, 2);  // apart, since compilers evaluate arguments in any order
    program.linear(matrix(dtype, kVocab, kHidden), x, logits, Epilogue::store, norm, {});

    Pages pages(shape);
    for (int rows = 1, committed = 0; rows <= 14; committed += rows++) {
      std::vector<int> parents(rows), tokens(rows), all(rows);
      std::iota(all.begin(), all.end(), 0);
      for (int i = 0; i < rows; i++) {
        tokens[i] = next() % kVocab;
        parents[i] = rows % 3 ? i - 1 : int(next() % (i + 1)) - 1;  // chains and trees
      }
      Batch batch;
      batch.add(pages, committed, parents, tokens, all);
      Vector out(rows * kVocab), probs(padded(kVocab));
      program.run(batch, {{logits, out.data(), size_t(rows), kVocab}}, 2);
      if (!kernels().softmax(out.data(), kVocab, 0.7f, probs.data())) throw "the logits are not numbers";
      absorb(out), absorb(probs);
      forerun::truncate(probs, 20, 0.9, 0.01);
      absorb(race(probs, rows, 3).second);
    }
  }

 private:
  uint32_t next() { return (state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 40; }

  // Of many sizes, down to those that are subnormal in f16.
  Vector values(size_t count, float scale) {
    Vector out(count);
    for (float& value : out) {
      value = (float(next()) * 0x1p-23f - 1) * scale;
      if (next() % 8 == 0) value /= float(1 << next() % 24);
    }
    return out;
  }

  std::shared_ptr<Matrix> matrix(Dtype dtype, int outputs, int inputs) {
    const Memory memory = allocate(Matrix::bytes(dtype, outputs, inputs));
    auto packed = std::make_shared<Matrix>(memory, dtype, outputs, inputs);
    const Vector weights = values(size_t(outputs) * inputs, 0.1f);
    packed->fill((const uint8_t*)weights.data(), weights.size() * 4, Dtype::f32, 0, 1);
    return packed;
  }

  template <class T>
  void absorb(const std::vector<T>& data) {
    for (size_t i = 0; i < data.size() * sizeof(T); i++)
      digest = (digest ^ ((const uint8_t*)data.data())[i]) * 0x100000001b3 + 1;
  }

  uint64_t state_ = 1;
};

}  // namespace

int main() {
  for (const Kernels* table : supported_kernels()) {
    use_kernels(table->name);
    Run run;
    for (Dtype dtype : {Dtype::f32, Dtype::bf16, Dtype::f16, Dtype::q8, Dtype::q4}) run.model(dtype);
    printf("%s %016llx\n", table->name, (unsigned long long)run.digest);
  }
}
