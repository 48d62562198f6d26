// A stage of MXFP4 or NVFP4 weights: how the producers copy it, and how a lane reads its blocks.
// Here a block is 32 k, or 16 bytes, in both formats. A lane's lines are consecutive.
#pragma once
#include "gemm/weights/fp4_order.cuh"

constexpr int W_FORMAT = Variant::wFormat, W_LAYOUT = Variant::wLayout, W_SCALE_LAYOUT = Variant::wScaleLayout;
constexpr int SCALES_IN_BLOCK = 32 / BLOCK<W_FORMAT>;
constexpr bool SCALE_WINDOWS = Variant::scaleWindows;

// From the first row of one g to that of the next.
constexpr int ROW_STEP = rowOfLine(LANE_ROWS, ROWS);

// Codes lie in a stage in their order in memory, with an XOR that spreads each 8 lanes' loads over all banks.
// A tensor map can only spread them over half.
struct CodeTile {
  static constexpr int BYTES = 16 * ROWS * STAGE_BLOCKS;
  static constexpr int GROUP = W_LAYOUT == SHUFFLED ? 16 : 1;  // rows that are interleaved

  static INLINE u32 rowOf(u32 vector) { return vector / (GROUP * STAGE_BLOCKS) * GROUP + vector % GROUP; }
  static INLINE u32 blockOf(u32 vector) { return vector / GROUP % STAGE_BLOCKS; }

  static INLINE u32 offset(u32 row, u32 block) {
    u32 vector = (row / GROUP * STAGE_BLOCKS + block) * GROUP + row % GROUP;
    if constexpr (USES_TMA) return GROUP > 1 ? swizzled<128>(16 * vector) : 16 * vector;
    if constexpr (GROUP == 1) return 16 * (vector ^ (ROW_STEP * STAGE_BLOCKS > 4 ? row / ROW_STEP % 2 * 4 : 0));
    // The block goes into those two of three bits in which g % 2 is not.
    return 16 * (vector ^ (ROW_STEP == 4 ? block % 4 : ROW_STEP == 2 ? block & 1 | (block & 2) << 1 : block % 4 * 2));
  }

  static INLINE i64 sourceOffset(const Operand& w, u32 row, u32 block) {
    if constexpr (GROUP > 1) return shuffledWeightIndex(row, 16 * block, w.k / 2);
    else return row * w.data.rowStride + 16 * block;
  }

  static INLINE void fetch(u32 place, const Operand& w, u32 firstRow, u32 firstBlock) {
    const u8* origin = w.data.data + sourceOffset(w, firstRow, firstBlock);
    forProducerItems<PART_ROWS * STAGE_BLOCKS>([&](u32 producer, u32 step) {
      u32 row = rowOf(producer), block = blockOf(producer);
      const u8* source = origin + sourceOffset(w, row, block) + sourceOffset(w, rowOf(step), blockOf(step));
      bool inside =
          int(rowOf(step)) < w.rows - int(firstRow + row) && int(blockOf(step)) < w.k / 32 - int(firstBlock + block);
      u32 further = offset(rowOf(step), blockOf(step));
      copyAsync<16>(place + (offset(row, block) ^ further) % 2048 + further / 2048 * 2048, source, inside);
    });
  }

  static INLINE void request(u32 place, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    if constexpr (GROUP > 1) map.load<3>(place, full, 0, 8 * span, firstRow / GROUP);
    else map.load(place, full, 16 * span, firstRow);
  }
};

// Each kind of scale tile is PLANES equal planes, in which each 32 rows lie together, and holds SPANS spans.

// Shuffled scales are copied as their tiles of 32 rows by two spans. Their padding may hold anything.
struct ShuffledScaleTile {
  static constexpr int TILES = ceilDiv(STAGE_SPANS, 2), BYTES = ROWS / 32 * TILES * 256, SPANS = 2 * TILES, PLANES = 1;

  static INLINE u32 offset(u32 row, u32 span, u32 t, u32 = 0) {
    return (row / 32 * TILES + span / 2) * 256 + t * 64 + row % 16 * 4 + span % 2 * 2 + row % 32 / 16;
  }

  static INLINE void fetch(u32 place, const Operand& w, u32 firstRow, u32 firstBlock) {
    forProducerItems<BYTES / PARTS / 16>([&](u32 producer, u32 step) {
      u32 vector = producer + step, row = firstRow + vector / (16 * TILES) * 32,
          block = (firstBlock / 8 + vector / 16 % TILES) * 8;
      const u8* source = w.scales.data + shuffledScaleIndex(row, block, w.blocks) + vector % 16 * 16;
      copyAsync<16>(place + 16 * vector, source, row < w.rows && block < w.blocks);
    });
  }

  static INLINE void request(u32 place, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    map.load(place, full, span / SPANS * 64, firstRow / 32);
  }
};

// Other scales become rows, ordered so that the rows which a warp reads together are neighbours. They are copied
// SCALE_UNIT bytes at a time; a unit of 1 gathers them from any layout. A tensor map keeps the rows in order, and
// copies no fewer than 16 bytes of each.
struct ScaleRowTile {
  static constexpr int ROW_BYTES = USES_TMA ? 16 : STAGE_BLOCKS * SCALES_IN_BLOCK;
  static constexpr int BYTES = ROWS * ROW_BYTES, SPANS = ROW_BYTES / (4 * SCALES_IN_BLOCK), PLANES = 1;

  static INLINE u32 rowOffset(u32 row) {
    constexpr int RUN = 8 * ROW_STEP;
    if constexpr (USES_TMA) return row * ROW_BYTES;
    return (row / RUN * RUN + row % ROW_STEP * 8 + row % RUN / ROW_STEP) * ROW_BYTES;
  }
  static INLINE u32 offset(u32 row, u32 span, u32 t, u32 = 0) {
    return rowOffset(row) + (4 * span + t) * SCALES_IN_BLOCK;
  }

  static INLINE void fetch(u32 place, const Operand& w, u32 firstRow, u32 firstBlock) {
    u32 firstCol = firstBlock * SCALES_IN_BLOCK;
    if constexpr (SCALE_UNIT > 1) {
      forProducerItems<BYTES / PARTS / SCALE_UNIT>([&](u32 producer, u32 step) {
        u32 byte = (producer + step) * SCALE_UNIT, row = byte / ROW_BYTES, col = byte % ROW_BYTES;
        copyAsync<SCALE_UNIT>(place + rowOffset(row) + col, w.scales.rowOf<u8>(firstRow + row) + firstCol + col,
                              firstRow + row < w.rows && firstCol + col < w.blocks);
      });
    } else {
      constexpr int RUN = ROW_BYTES < 8 ? ROW_BYTES : 8;
      for_rolled (u32 item = threadIdx.x; item < BYTES / PARTS / RUN; item += PRODUCERS) {
        u32 row = item % PART_ROWS, col = item / PART_ROWS * RUN, scales[RUN];
        for_unrolled (int i = 0; i < RUN; i++) {
          bool inside = firstRow + row < w.rows && firstCol + col + i < w.blocks;
          scales[i] = inside ? w.scaleByte<W_SCALE_LAYOUT>(firstRow + row, firstCol + col + i) : 0;
        }
        for_unrolled (int i = 0; i < RUN; i++) storeSharedByte(place + rowOffset(row) + col + i, scales[i]);
      }
    }
  }

  static INLINE void request(u32 place, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    map.load(place, full, span / SPANS * 4, firstRow);
  }
};

// Rows of scales that begin in the middle of a word, as gpt-oss's 90 bytes do, are copied as the aligned words around
// them. A plane holds one word of each row.
struct ScaleWindowTile {
  static constexpr int PLANES = STAGE_SPANS * SCALES_IN_BLOCK + 1, BYTES = PLANES * ROWS * 4, SPANS = STAGE_SPANS;

  static INLINE u32 offset(u32 row, u32 span, u32 t, u32 rowStride = 0) {
    u32 byte = row * rowStride % 4 + (4 * span + t) * SCALES_IN_BLOCK;
    return (byte / 4 * ROWS + row) * 4 + byte % 4;
  }

  static INLINE void fetch(u32 place, const Operand& w, u32 firstRow, u32 firstBlock) {
    for_rolled (u32 row = threadIdx.x; row < PART_ROWS; row += PRODUCERS) {
      int firstCol = firstBlock * SCALES_IN_BLOCK - row * u32(w.scales.rowStride) % 4;
      int left = firstRow + row < w.rows ? w.blocks - firstCol : 0;
      const u8* source = w.scales.rowOf<u8>(firstRow + row) + firstCol;
      for_unrolled (int word = 0; word < PLANES; word++)
        copyFirstBytes<4>(place + 4 * (word * ROWS + row), source + 4 * word, min(max(left - 4 * word, 0), 4));
    }
  }

  static INLINE void request(u32, Barrier, const TensorMap&, u32, u32) { static_assert(!(SCALE_WINDOWS && USES_TMA)); }
};

template <bool TILED, bool WINDOWS> struct ScaleTileOf : ScaleRowTile {};
template <> struct ScaleTileOf<true, false> : ShuffledScaleTile {};
template <> struct ScaleTileOf<false, true> : ScaleWindowTile {};

struct FP4Reader : WeightsBase {
  static constexpr bool TILED_SCALES = W_SCALE_LAYOUT == SHUFFLED && SCALE_UNIT > 1;
  using ScaleTile = ScaleTileOf<TILED_SCALES, SCALE_WINDOWS>;
  static constexpr int STAGE_BYTES = CodeTile::BYTES + ScaleTile::BYTES, COPIED_BYTES = STAGE_BYTES;

  static INLINE u32 codesOf(int part) { return part * CodeTile::BYTES / PARTS; }
  static INLINE u32 scalesOf(int part) { return CodeTile::BYTES + ScaleTile::offset(part * PART_ROWS, 0, 0); }

  static INLINE void fetch(u32 place, int part, const Operand& w, u32 firstRow, u32 firstSpan) {
    CodeTile::fetch(place + codesOf(part), w, firstRow, 4 * firstSpan);
    ScaleTile::fetch(place + scalesOf(part), w, firstRow, 4 * firstSpan);
  }

  static INLINE void request(u32 place, int part, Barrier full, const WeightMaps& maps, u32 firstRow, u32 span, u32) {
    CodeTile::request(place + codesOf(part), full, maps.codes, firstRow, span);
    ScaleTile::request(place + scalesOf(part), full, maps.scales, firstRow, span);
  }

  static INLINE void prefetch(const Operand& w, u32 firstRow, u32 firstSpan, u32 spans) {
    constexpr int GROUP = CodeTile::GROUP;
    u32 rows = min(PART_ROWS, w.rows - firstRow);
    u32 firstBlock = 4 * firstSpan, blocks = min(4 * spans, w.k / 32 - firstBlock);
    prefetchRuns(w.data.data + CodeTile::sourceOffset(w, firstRow, firstBlock), CodeTile::sourceOffset(w, GROUP, 0),
                 rows / GROUP, blocks * GROUP * 16);
    if constexpr (TILED_SCALES)
      prefetchRuns(w.scales.data + shuffledScaleIndex(firstRow, firstBlock / 8 * 8, w.blocks),
                   shuffledScaleIndex(32, 0, w.blocks), ceilDiv(rows, 32), ceilDiv(blocks, 8) * 256);
    else if constexpr (SCALE_UNIT > 1)
      prefetchRuns(w.scales.rowOf<u8>(firstRow) + firstBlock * SCALES_IN_BLOCK, w.scales.rowStride, rows,
                   blocks * SCALES_IN_BLOCK);
  }

  // The XOR of CodeTile gives each row an offset of its own, and so does a window.
  u32 codeOffsets[LANE_ROWS], scaleOffsets[LANE_ROWS];
  u32 codes[LANE_ROWS][4];  // [line][octet]
  u32 scales[LANE_ROWS];
  CodeOrder order;

  INLINE FP4Reader(const Operand& w, const Consumer& me) : order(me) {
    auto row = [&](int r) { return rowOfLine(WARP_ROWS * me.rowWarp + LANE_ROWS * me.g, ROWS) + rowOfLine(r, ROWS); };
    for_unrolled (int r = 0; r < LANE_ROWS; r++) codeOffsets[r] = kept(CodeTile::offset(row(r), 4 * me.kWarp + me.t));
    for_unrolled (int r = 0; r < (SCALE_WINDOWS ? LANE_ROWS : 1); r++)
      scaleOffsets[r] = kept(CodeTile::BYTES + ScaleTile::offset(row(r), me.kWarp, me.t, w.scales.rowStride));
  }

  // Reads the warp's span of the stage that begins with firstSpan.
  INLINE void read(u32 place, u32 firstSpan) {
    u32 skipped = ScaleTile::SPANS > STAGE_SPANS ? ScaleTile::offset(0, firstSpan % ScaleTile::SPANS, 0) : 0;
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      scales[r] = loadShared<SCALES_IN_BLOCK>(SCALE_WINDOWS ? place + scaleOffsets[r]
                                                            : place + skipped + scaleOffsets[0] +
                                                                  ScaleTile::offset(rowOfLine(r, ROWS), 0, 0));
    for_unrolled (int r = 0; r < LANE_ROWS; r++) loadShared(codes[r], place + codeOffsets[r]);
    if constexpr (K_IN_ORDER) order.apply(codes, place);
  }
};
