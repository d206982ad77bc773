// Runs every kernel on fixed pseudo-random data, and prints a digest of the results for each
// instruction set. It needs no Python, so it can be cross-compiled and run under an emulator:
// all lines must agree, also with those from other processors.
#include <cstdio>
#include <cstring>
#include <numeric>

#include "runtime/dispatch.h"
#include "runtime/program.h"
#include "sampling.h"

using namespace forerun;

namespace {

constexpr int kHidden = 300, kInner = 72, kVocab = 101, kHeads = 4, kKvHeads = 2;
constexpr int kHeadDims[] = {40, 280};

class Run {
 public:
  uint64_t digest = 0;

  void model(Dtype dtype) {
    const CacheShape shape({{kKvHeads, kHeadDims[0]}, {kKvHeads, kHeadDims[1]}}, dtype == Dtype::f32 ? dtype : Dtype::f16);
    Program program(shape);
    const int x = program.buffer(kHidden), update = program.buffer(kHidden), gated = program.buffer(kInner);
    const int logits = program.buffer(kVocab);
    // Random values are drawn one statement at a time, since compilers evaluate arguments in any order.
    program.embed(matrix(dtype, kVocab, kHidden), x, 1.5f);
    for (int layer = 0; layer < 2; layer++) {  // the first is like Llama's, and the second has every option
      const int size = kHeadDims[layer], width = padded(kHeads * size) + 2 * padded(kKvHeads * size);
      const int qkv = program.buffer(width), mixed = program.buffer(kHeads * size);
      const Norm norm{values(kHidden, 2), 1e-5f}, head_norm{values(size, 2), 1e-6f};
      const Vector bias = values(width, 1);
      const Rope rope{values(20, 1), 1.1f, 0.1f * layer, 16};
      const Finish add{layer ? 0.3f : 1.f, 0, Epilogue::add}, gate{1, 0, layer ? Epilogue::geglu : Epilogue::swiglu};
      program.linear(matrix(dtype, width, kHidden), x, qkv, {norm, bias, {}, 0});
      program.attention(qkv, mixed, {layer, kHeads, 0.15f, rope, layer * 9, layer * 2.f, head_norm, head_norm});
      program.linear(matrix(dtype, kHidden, kHeads * size), mixed, x, {{}, {}, add, 0});
      program.linear(matrix(dtype, 2 * padded(kInner), kHidden), x, gated, {norm, {}, gate, 0});
      program.linear(matrix(dtype, kHidden, kInner), gated, update, {});
      program.add_normalized(update, x, norm);
    }
    const Norm norm{values(kHidden, 2), 1e-5f};
    program.linear(matrix(dtype, kVocab, kHidden), x, logits, {norm, {}, {0.9f, 3, Epilogue::store}, 0});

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
