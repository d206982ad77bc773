// Scans over the vocabulary. They use no library function that rounds, so a seeded token is the
// same on every processor. The longer ones are shared among the threads of the last pass.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace forerun {

using Ranking = std::pair<std::vector<int>, std::vector<double>>;  // ids and values, best first

// `probs` is padded. False if the scores hold NaN or +inf, or nothing but -inf.
bool softmax(std::span<const float> scores, float scale, float* probs);

// The logarithm of the sum of e^score, for drafters: it does round. NaN where `softmax` is false.
double log_total(std::span<const float> scores);

// The `count` greatest values above `floor`. Ties go to the lower id.
Ranking top(std::span<const float> probs, int count, float floor = 0);

// The `count` greatest of probability / E, with E exponential noise fixed by `key` and the id.
// That is the order of log(probability) + Gumbel noise, so the winner is a draw from `probs`.
Ranking race(std::span<const float> probs, uint64_t key, int count);

// Applies top-k, top-p and min-p in that order, and normalises. Ties with the last kept stay.
void truncate(std::span<float> probs, int64_t top_k, double top_p, double min_p);

// The id at which the running sum passes `uniform` times the total. Never one of weight 0.
int draw(std::span<const float> probs, double uniform);

}  // namespace forerun
