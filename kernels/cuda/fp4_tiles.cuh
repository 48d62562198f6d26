// A stage of MXFP4 or NVFP4 weights: how the loaders copy it, and how a lane reads its blocks.
// Here a block is 32 k, or 16 bytes, in both formats. A lane's rows are consecutive.
#pragma once
#include "tiling.cuh"

// Codes lie in a stage in their order in memory, with an XOR that spreads each 8 lanes' loads over all banks.
// A tensor map can only spread them over half.
struct CodeTile {
  static constexpr int PIECES = ROWS * STAGE_BLOCKS, BYTES = 16 * PIECES;
  static constexpr int GROUP = W_LAYOUT == SHUFFLED ? 16 : 1;  // rows that are interleaved

  static INLINE u32 rowOf(u32 piece) { return piece / (GROUP * STAGE_BLOCKS) * GROUP + piece % GROUP; }
  static INLINE u32 blockOf(u32 piece) { return piece / GROUP % STAGE_BLOCKS; }

  static INLINE u32 offset(u32 row, u32 block) {
    u32 piece = (row / GROUP * STAGE_BLOCKS + block) * GROUP + row % GROUP;
    if constexpr (MAPPED) return GROUP > 1 ? swizzled<128>(16 * piece) : 16 * piece;
    u32 blockBits = LANE_ROWS == 4 ? block % 4 : block & 1 | (block & 2) << 1;  // those in which g % 2 is not
    return 16 * (piece ^ (GROUP > 1 ? blockBits : row / LANE_ROWS % 2 * 4));
  }

  static INLINE i64 sourceOffset(const Operand& w, u32 row, u32 block) {
    if constexpr (GROUP > 1) return shuffledWeightIndex(row, 16 * block, w.k / 2);
    else return row * w.data.rowStride + 16 * block;
  }

  static INLINE void fetch(u32 stage, const Operand& w, u32 firstRow, u32 firstBlock) {
    const u8* origin = w.data.data + sourceOffset(w, firstRow, firstBlock);
    forLoaderItems<PIECES>([&](u32 loader, u32 step) {
      u32 row = rowOf(loader), block = blockOf(loader);
      const u8* source = origin + sourceOffset(w, row, block) + sourceOffset(w, rowOf(step), blockOf(step));
      bool inside =
          int(rowOf(step)) < w.rows - int(firstRow + row) && int(blockOf(step)) < w.k / 32 - int(firstBlock + block);
      copyAsync<16>(stage + (offset(row, block) % 2048 ^ offset(rowOf(step), blockOf(step))), source, inside);
    });
  }

  static INLINE void request(u32 stage, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    if constexpr (GROUP > 1) map.load<3>(stage, full, 0, 8 * span, firstRow / GROUP);
    else map.load(stage, full, 16 * span, firstRow);
  }
};

// Shuffled scales are copied as their tiles of 32 rows by two spans. Their padding may hold anything.
struct ShuffledScaleTile {
  static constexpr int TILES = ceilDiv(STAGE_SPANS, 2), BYTES = ROWS / 32 * TILES * 256, SPANS = 2 * TILES;

  static INLINE u32 offset(u32 row, u32 span, u32 t) {
    return (row / 32 * TILES + span / 2) * 256 + t * 64 + row % 16 * 4 + span % 2 * 2 + row % 32 / 16;
  }

  static INLINE void fetch(u32 stage, const Operand& w, u32 firstRow, u32 firstBlock) {
    forLoaderItems<BYTES / 16>([&](u32 loader, u32 step) {
      u32 piece = loader + step, row = firstRow + piece / (16 * TILES) * 32,
          block = (firstBlock / 8 + piece / 16 % TILES) * 8;
      const u8* source = w.scales.data + shuffledScaleIndex(row, block, w.blocks) + piece % 16 * 16;
      copyAsync<16>(stage + CodeTile::BYTES + 16 * piece, source, row < w.rows && block < w.blocks);
    });
  }

  static INLINE void request(u32 stage, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    map.load(stage + CodeTile::BYTES, full, span / SPANS * 64, firstRow / 32);
  }
};

// Other scales become rows, ordered so that the rows which a warp reads together are neighbours. They are copied
// SCALE_UNIT bytes at a time; a unit of 1 gathers them from any layout. A tensor map keeps the rows in order, and
// copies no fewer than 16 bytes of each.
struct ScaleRowTile {
  static constexpr int IN_BLOCK = 32 / BLOCK<W_FORMAT>, ROW_BYTES = MAPPED ? 16 : STAGE_BLOCKS * IN_BLOCK;
  static constexpr int BYTES = ROWS * ROW_BYTES, SPANS = ROW_BYTES / (4 * IN_BLOCK);

  static INLINE u32 rowOffset(u32 row) {
    if constexpr (MAPPED) return row * ROW_BYTES;
    return (row / WARP_ROWS * WARP_ROWS + row % LANE_ROWS * 8 + row % WARP_ROWS / LANE_ROWS) * ROW_BYTES;
  }
  static INLINE u32 offset(u32 row, u32 span, u32 t) { return rowOffset(row) + (4 * span + t) * IN_BLOCK; }

  static INLINE void fetch(u32 stage, const Operand& w, u32 firstRow, u32 firstBlock) {
    u32 firstCol = firstBlock * IN_BLOCK;
    if constexpr (SCALE_UNIT > 1) {
      forLoaderItems<BYTES / SCALE_UNIT>([&](u32 loader, u32 step) {
        u32 byte = (loader + step) * SCALE_UNIT, row = byte / ROW_BYTES, col = byte % ROW_BYTES;
        copyAsync<SCALE_UNIT>(stage + CodeTile::BYTES + rowOffset(row) + col,
                              w.scales.rowOf<u8>(firstRow + row) + firstCol + col,
                              firstRow + row < w.rows && firstCol + col < w.blocks);
      });
    } else {
      constexpr int RUN = ROW_BYTES < 8 ? ROW_BYTES : 8;
      for_rolled (u32 item = threadIdx.x; item < BYTES / RUN; item += LOADERS) {
        u32 row = item % ROWS, col = item / ROWS * RUN, scales[RUN];
        for_unrolled (int i = 0; i < RUN; i++) {
          bool inside = firstRow + row < w.rows && firstCol + col + i < w.blocks;
          scales[i] = inside ? w.scaleByte<W_SCALE_LAYOUT>(firstRow + row, firstCol + col + i) : 0;
        }
        for_unrolled (int i = 0; i < RUN; i++)
          storeSharedByte(stage + CodeTile::BYTES + rowOffset(row) + col + i, scales[i]);
      }
    }
  }

  static INLINE void request(u32 stage, Barrier full, const TensorMap& map, u32 firstRow, u32 span) {
    map.load(stage + CodeTile::BYTES, full, span / SPANS * 4, firstRow);
  }
};

template <bool TILED> struct ScaleTileOf : ScaleRowTile {};
template <> struct ScaleTileOf<true> : ShuffledScaleTile {};

struct FP4Reader : WeightsBase {
  static constexpr bool TILED_SCALES = W_SCALE_LAYOUT == SHUFFLED && SCALE_UNIT > 1;
  using ScaleTile = ScaleTileOf<TILED_SCALES>;
  static constexpr int STAGE_BYTES = CodeTile::BYTES + ScaleTile::BYTES;

  static INLINE void fetch(u32 stage, const Operand& w, u32 firstRow, u32 firstSpan) {
    CodeTile::fetch(stage, w, firstRow, 4 * firstSpan);
    ScaleTile::fetch(stage, w, firstRow, 4 * firstSpan);
  }

  static INLINE void request(u32 stage, Barrier full, const WeightMaps& maps, u32 firstRow, u32 span, u32) {
    CodeTile::request(stage, full, maps.codes, firstRow, span);
    ScaleTile::request(stage, full, maps.scales, firstRow, span);
  }

  static INLINE void prefetch(const Operand& w, u32 firstRow, u32 firstSpan, u32 spans) {
    constexpr int GROUP = CodeTile::GROUP;
    u32 rows = min(ROWS, w.rows - firstRow), firstBlock = 4 * firstSpan, blocks = min(4 * spans, w.k / 32 - firstBlock);
    prefetchRuns(w.data.data + CodeTile::sourceOffset(w, firstRow, firstBlock), CodeTile::sourceOffset(w, GROUP, 0),
                 rows / GROUP, blocks * GROUP * 16);
    if constexpr (TILED_SCALES)
      prefetchRuns(w.scales.data + shuffledScaleIndex(firstRow, firstBlock / 8 * 8, w.blocks),
                   shuffledScaleIndex(32, 0, w.blocks), ceilDiv(rows, 32), ceilDiv(blocks, 8) * 256);
    else if constexpr (SCALE_UNIT > 1)
      prefetchRuns(w.scales.rowOf<u8>(firstRow) + firstBlock * ScaleRowTile::IN_BLOCK, w.scales.rowStride, rows,
                   blocks * ScaleRowTile::IN_BLOCK);
  }

  u32 codeOffsets[LANE_ROWS], scaleOffset;  // the XOR of CodeTile gives each row an offset of its own
  u32 codes[LANE_ROWS][4];                  // [row][octet]
  u32 scales[LANE_ROWS];

  INLINE explicit FP4Reader(const Worker& me) {
    u32 row = WARP_ROWS * me.rowWarp + LANE_ROWS * me.g;
    for_unrolled (int r = 0; r < LANE_ROWS; r++) codeOffsets[r] = kept(CodeTile::offset(row + r, 4 * me.kWarp + me.t));
    scaleOffset = kept(CodeTile::BYTES + ScaleTile::offset(row, me.kWarp, me.t));
  }

  // Reads the warp's span of the stage that begins with firstSpan.
  INLINE void read(u32 stage, u32 firstSpan) {
    u32 skipped = ScaleTile::SPANS > STAGE_SPANS ? ScaleTile::offset(0, firstSpan % ScaleTile::SPANS, 0) : 0;
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      scales[r] = loadShared<32 / BLOCK<W_FORMAT>>(stage + skipped + scaleOffset + ScaleTile::offset(r, 0, 0));
    for_unrolled (int r = 0; r < LANE_ROWS; r++) loadShared(codes[r], stage + codeOffsets[r]);
  }
};
