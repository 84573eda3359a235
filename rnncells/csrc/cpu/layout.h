// How the rows of a buffer lie in a thread's memory.
#pragma once

#include "simd.h"

namespace rnncells {
namespace {

constexpr Index kTile = 48 * kLanes;  // the most numbers that a map stage takes at a time

struct Layout {
  bool has_whole_rows;  // the columns are not split among threads
  bool may_be_dense;    // there are several rows, and every product is packed

  // Narrow rows are stored end to end, and a tile of them runs as one long row.
  bool is_narrow(Index width) const { return has_whole_rows && vectors_in(width) < 16; }

  Index tile_rows(Index width) const {
    if (!is_narrow(width)) return 1;
    Index rows = 2;
    for (const Index most = std::min(kTile / stride(width), Index{128}); 2 * rows <= most;) rows *= 2;
    return rows;
  }

  // Dense rows are not padded to whole vectors, where that would waste much. A vector that is stored at
  // the end of such a row reaches into the next. So rows are written in order, or with exact stores.
  bool is_dense(Index width) const {
    return has_whole_rows && may_be_dense && width < 4 * kLanes && width % kLanes && width % kLanes <= kLanes / 2;
  }

  Index stride(Index width) const {
    if (is_dense(width)) return width;
    return is_narrow(width) ? vectors_in(width) * kLanes : padded_stride(width);
  }
};

}  // namespace
}  // namespace rnncells
