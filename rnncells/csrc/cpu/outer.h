// One thread's share of an outer stage: its rows of each weight's gradient.
#pragma once

#include "arena.h"
#include "team.h"
#include "tiles.h"

namespace rnncells {
namespace {

class Outer {
 public:
  // `rows` is the most that a run will have.
  Outer(const Program& program, const Stage& stage, Index rows, Arena& arena) : program_(&program), stage_(&stage) {
    vectors_ = best_vectors(program.buffers[stage.results[0].source].width, vectors_in(stage.width));
    if constexpr (kGroup > 1) {  // lower.py gives all left sides of a stage the same width
      const Index widths[] = {program.buffers[stage.results[0].source].width, stage.width};
      for (int i : {0, 1}) {
        const Index stride = padded_stride(widths[i]);
        words_[i] = {arena.take<Real>(words_in(rows) * stride), stride};
      }
    }
  }

  // Adds the products over `rows` rows of the buffers.
  void run(const Member& member, const Rows* buffers, Index rows, const Tensor* params) const {
    const Index width = stage_->width, depth = words_in(rows);
    const Parts panels(vectors_in(width), vectors_);
    const Index per_block = std::max<Index>(1, machine.cache_bytes / 4 / (depth * vectors_ * kVectorBytes));  // panels that fit in L2
    const Rows right = as_words(buffers[stage_->factors[0]], rows, {0, width}, words_[1]);
    for (const Result& result : stage_->results) {
      const Range own = member.columns(program_->buffers[result.source].width);
      const Parts tiles(own.size(), most_rows(panels.length(0)));
      const Rows left = as_words(buffers[result.source], rows, own, words_[0]);
      const Rows target = corner<Real>(params, result.blocks[0]);
      for (Index first = 0; first < panels.count; first += per_block)
        for (Index t = 0; t < tiles.count; ++t)
          for (Index p = first; p < std::min(first + per_block, panels.count); ++p) {
            const Index column = panels.begin(p) * kLanes, last = column + (panels.length(p) - 1) * kLanes;
            OuterTile tile{left, right.from(column), target.from(column), depth, std::min(kLanes, width - last)};
            run_tile(tile, own.begin + tiles.begin(t), tiles.length(t), panels.length(p));
          }
    }
  }

 private:
  static Rows as_words(Rows x, Index rows, Range columns, Rows words) {
    if constexpr (kGroup == 1) return x;
    for (Index row = 0; row < rows; row += kGroup)
      for (Index j = columns.begin; j < columns.end; j += kLanes)
        store(words.at(row / kGroup, j), column_words(x.from(j), row, rows, kLanes));
    return words;
  }

  const Program* program_;
  const Stage* stage_;
  Index vectors_;       // of a tile
  Rows words_[2] = {};  // the left and the right side
};

}  // namespace
}  // namespace rnncells
