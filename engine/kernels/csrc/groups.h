// The layout of weights that have a scale for each output and group of columns.
//
// A panel holds group after group: the PANEL scales, then PANEL bytes of zero points if there are
// any, then the codes in pieces of 16 columns. A group is summed in spans of a few pieces. Each
// span's sum starts at zero, is scaled, and is added to the total of the spans before it.
#pragma once

#include "simd_bytes.h"
#include "tiles.h"

constexpr int PIECE_COLUMNS = 16;

// Prefetches later weights, in steps of at most a row.
struct Fetcher {
  uintptr_t ahead;
  i64 step;

  template <int R>
  INLINE void advance() {
    uintptr_t row = ahead / ROW_BYTES;
    const char* next = (const char*)(row * ROW_BYTES);
    if (PAGES_IN_TURN) next += DETOURS[row % DETOURS.size()];
    UNROLL for (int at = 0; at < ROW_BYTES; at += CACHE_LINE) prefetch_weights<R>(next + at);
    ahead += step;
  }
};

struct Span {
  const char *header, *codes;  // the header holds its group's scales and zero points
  i64 first, pieces;
};

struct Groups {
  ScaleType scale_type;
  bool has_zeros;
  i64 columns, pieces, group_pieces, piece_bytes, scale_bytes, header_bytes, panel_bytes;

  explicit Groups(const Matrix& matrix)
      : scale_type(matrix.scale_type), has_zeros(matrix.has_zeros), columns(matrix.columns),
        pieces(ceil_div(columns, PIECE_COLUMNS)),
        group_pieces(ceil_div(matrix.group, PIECE_COLUMNS)),
        piece_bytes(PANEL * PIECE_COLUMNS / (matrix.encoding >= FP4_CODES ? 2 : 1)),
        scale_bytes(PANEL * (scale_type == FLOAT32_SCALES ? 4 : scale_type == E8M0_SCALES ? 1 : 2)),
        header_bytes(scale_bytes + has_zeros * PANEL),
        panel_bytes(ceil_div(pieces, group_pieces) * header_bytes + pieces * piece_bytes) {}

  i64 count_spans(i64 most) const {
    return pieces / group_pieces * ceil_div(group_pieces, most) +
           ceil_div(pieces % group_pieces, most);
  }

  // Calls body(first, pieces) for each span of at most `most` pieces, and start() before a group's.
  template <class Start, class Body>
  INLINE void split(i64 most, Start start, Body body) const {
    for (i64 first = 0; first < pieces;) {
      start();
      i64 end = std::min(first + group_pieces, pieces);
      do {
        i64 count = std::min(most, end - first);
        body(first, count);
        first += count;
      } while (first < end);
    }
  }

  template <class Body>
  INLINE void for_spans(const char* panel, i64 most, Body body) const {
    const char* header;
    auto start = [&]() INLINE_LAMBDA { header = panel, panel += header_bytes; };
    split(most, start, [&](i64 first, i64 count) INLINE_LAMBDA {
      body(Span{header, panel, first, count});
      panel += count * piece_bytes;
    });
  }

  // Of the vector of outputs from `output` on.
  INLINE Floats scales(const Span& span, i64 output) const {
    if (scale_type == FLOAT32_SCALES) return load(span.header + 4 * output);
    if (scale_type == E8M0_SCALES) return Floats(load_lane_bytes(span.header + output) << 23);
    Halves narrow = load<Halves>(span.header + 2 * output);
    return scale_type == BF16_SCALES ? widen(narrow) : widen_float16(narrow);
  }

  // Each zero point fills both halves of its lane.
  INLINE ShortVector zeros(const Span& span, i64 output) const {
    Words points = load_lane_bytes(span.header + scale_bytes + output);
    return ShortVector(points | points << 16);
  }

  // Covers a panel's bytes, if each pass advances it once for each row of codes and calls
  // `fetch_header` for each span.
  Fetcher fetcher(const char* ahead, i64 spans, i64 passes) const {
    i64 steps = pieces * piece_bytes / ROW_BYTES + spans * ceil_div(header_bytes, ROW_BYTES);
    return {uintptr_t(ahead), ceil_div(panel_bytes, steps * passes)};
  }

  template <int R>
  INLINE void fetch_header(Fetcher& fetcher) const {
    fetcher.advance<R>();
    if (header_bytes > ROW_BYTES) fetcher.advance<R>();
  }
};
