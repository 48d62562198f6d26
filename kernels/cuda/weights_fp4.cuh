// MXFP4 and NVFP4 weights for gemm.cu: how a stage of them is copied, and how a lane decodes its blocks.
// Here a block is 32 k, or 16 bytes, in both formats. Lane 4g + t owns rows 4g to 4g + 3.
#pragma once
#include "tiling.cuh"

// Codes lie in a stage in their order in memory, with an XOR that spreads each 8 lanes' loads over all banks.
struct CodeTile {
  static constexpr int PIECES = ROWS * STAGE_BLOCKS, BYTES = 16 * PIECES;
  static constexpr int GROUP = W_LAYOUT == SHUFFLED ? 16 : 1;  // rows that are interleaved

  static INLINE u32 rowOf(u32 piece) { return piece / (GROUP * STAGE_BLOCKS) * GROUP + piece % GROUP; }
  static INLINE u32 blockOf(u32 piece) { return piece / GROUP % STAGE_BLOCKS; }

  static INLINE u32 offset(u32 row, u32 block) {
    u32 piece = (row / GROUP * STAGE_BLOCKS + block) * GROUP + row % GROUP;
    return 16 * (piece ^ (GROUP > 1 ? block % 4 : row & 4));
  }

  static INLINE i64 sourceOffset(const Operand& w, u32 row, u32 block) {
    if constexpr (GROUP > 1) return shuffledWeightIndex(row, 16 * block, w.k / 2);
    else return row * w.data.rowStride + 16 * block;
  }

  template <class Mover> static INLINE void fetch(Mover mover, const Operand& w, u32 firstRow, u32 firstBlock) {
    const u8* origin = w.data.data + sourceOffset(w, firstRow, firstBlock);
    forLoaderItems<PIECES>([&](u32 loader, u32 step) {
      u32 row = rowOf(loader), block = blockOf(loader);
      const u8* source = origin + sourceOffset(w, row, block) + sourceOffset(w, rowOf(step), blockOf(step));
      bool inside = int(rowOf(step)) < w.rows - int(firstRow + row) && int(blockOf(step)) < w.k / 32 - int(firstBlock + block);
      mover.template move<16>(offset(row, block) % 2048 ^ offset(rowOf(step), blockOf(step)), source, inside);
    });
  }
};

// Shuffled scales are copied as their tiles of 32 rows by two spans. Their padding may hold anything.
struct ShuffledScaleTile {
  static constexpr int TILES = ceilDiv(STAGE_SPANS, 2), BYTES = ROW_WARPS * TILES * 256;

  static INLINE u32 offset(u32 row, u32 span, u32 t) {
    return (row / 32 * TILES + span / 2) * 256 + t * 64 + row % 16 * 4 + span % 2 * 2 + row % 32 / 16;
  }

  template <class Mover> static INLINE void fetch(Mover mover, const Operand& w, u32 firstRow, u32 firstBlock) {
    forLoaderItems<BYTES / 16>([&](u32 loader, u32 step) {
      u32 piece = loader + step, row = firstRow + piece / (16 * TILES) * 32, block = (firstBlock / 8 + piece / 16 % TILES) * 8;
      const u8* source = w.scales.data + shuffledScaleIndex(row, block, w.blocks) + piece % 16 * 16;
      mover.template move<16>(CodeTile::BYTES + 16 * piece, source, row < w.rows && block < w.blocks);
    });
  }
};

// Other scales become rows, ordered so that the rows which a warp reads together are neighbours. They are copied
// SCALE_UNIT bytes at a time; a unit of 1 gathers them from any layout.
struct ScaleRowTile {
  static constexpr int IN_BLOCK = 32 / BLOCK<W_FORMAT>, ROW_BYTES = STAGE_BLOCKS * IN_BLOCK, BYTES = ROWS * ROW_BYTES;

  static INLINE u32 rowOffset(u32 row) { return (row / 32 * 32 + row % 4 * 8 + row % 32 / 4) * ROW_BYTES; }
  static INLINE u32 offset(u32 row, u32 span, u32 t) { return rowOffset(row) + (4 * span + t) * IN_BLOCK; }

  template <class Mover> static INLINE void fetch(Mover mover, const Operand& w, u32 firstRow, u32 firstBlock) {
    u32 firstCol = firstBlock * IN_BLOCK;
    if constexpr (SCALE_UNIT > 1) {
      forLoaderItems<BYTES / SCALE_UNIT>([&](u32 loader, u32 step) {
        u32 byte = (loader + step) * SCALE_UNIT, row = byte / ROW_BYTES, col = byte % ROW_BYTES;
        mover.template move<SCALE_UNIT>(CodeTile::BYTES + rowOffset(row) + col, w.scales.rowOf<u8>(firstRow + row) + firstCol + col,
                                        firstRow + row < w.rows && firstCol + col < w.blocks);
      });
    } else if constexpr (Mover::WRITES) {
      constexpr int RUN = ROW_BYTES < 8 ? ROW_BYTES : 8;
      _Pragma("unroll 1") for (u32 item = threadIdx.x; item < BYTES / RUN; item += LOADERS) {
        u32 row = item % ROWS, col = item / ROWS * RUN, scales[RUN];
        UNROLL for (int i = 0; i < RUN; i++) {
          bool inside = firstRow + row < w.rows && firstCol + col + i < w.blocks;
          scales[i] = inside ? w.scaleByte<W_SCALE_LAYOUT>(firstRow + row, firstCol + col + i) : 0;
        }
        UNROLL for (int i = 0; i < RUN; i++) storeSharedByte(mover.stage + CodeTile::BYTES + rowOffset(row) + col + i, scales[i]);
      }
    }
  }
};

template <bool TILED> struct ScaleTileOf : ScaleRowTile {};
template <> struct ScaleTileOf<true> : ShuffledScaleTile {};

struct Weights {
  static constexpr bool TILED_SCALES = W_SCALE_LAYOUT == SHUFFLED && SCALE_UNIT > 1;
  using ScaleTile = ScaleTileOf<TILED_SCALES>;

  static constexpr int STAGE_BYTES = CodeTile::BYTES + ScaleTile::BYTES;
  // What the sums must be multiplied by: see decodeRaisedE4M3.
  static constexpr float FACTOR = W_FORMAT == MXFP4 ? 1 : MMA_TYPE == BF16 ? 256 : 128;

  template <class Mover> static INLINE void fetch(Mover mover, const Operand& w, u32 firstRow, u32 firstSpan) {
    CodeTile::fetch(mover, w, firstRow, 4 * firstSpan);
    ScaleTile::fetch(mover, w, firstRow, 4 * firstSpan);
  }

  // Where in a stage a lane finds its first span. The XOR of CodeTile gives each row an offset of its own.
  struct Places {
    u32 codes[4], scales, block;

    INLINE explicit Places(const Worker& me) {
      u32 row = 32 * me.rowWarp + 4 * me.g, span = me.kWarp * SPANS;
      block = kept(4 * span + me.t);
      UNROLL for (int r = 0; r < 4; r++) codes[r] = kept(CodeTile::offset(row + r, block));
      scales = kept(CodeTile::BYTES + ScaleTile::offset(row, span, me.t));
    }
  };

  u32 codes[4][4];  // [row][octet]
  u32 factors[4];
  // One factor, scale * 2^126, serves MXFP4 scales up to 2. If the warp has met a larger one, the factor is 2^126
  // and the scale bytes, kept here, follow in a second step.
  bool large;
  u32 largeScales;

  // Reads the warp's span i of the stage that begins with firstSpan.
  INLINE Weights(const Places& places, const Operand& w, u32 stage, u32 firstSpan, int i) {
    u32 scales[4], oddSpan = TILED_SCALES && STAGE_SPANS == 1 ? ScaleTile::offset(0, firstSpan % 2, 0) : 0;
    UNROLL for (int r = 0; r < 4; r++)
      scales[r] = loadShared<32 / BLOCK<W_FORMAT>>(stage + oddSpan + places.scales + ScaleTile::offset(r, i, 0));
    UNROLL for (int r = 0; r < 4; r++) {
      u32 step = CodeTile::offset(0, 4 * i);
      loadShared(codes[r], stage + (W_LAYOUT == SHUFFLED ? places.codes[r] + step : places.codes[r] ^ step));
    }

    if constexpr (W_FORMAT == NVFP4) {
      UNROLL for (int r = 0; r < 4; r++) factors[r] = decodeRaisedE4M3<MMA_TYPE>(scales[r]);
    } else {
      u32 unit = !TILED_SCALES || int(places.block) < w.blocks - 4 * int(firstSpan + i) ? twice(0x80) : 0;
      UNROLL for (int r = 0; r < 4; r++) factors[r] = scales[r] * unit + powerOfTwo(-1);
      large = __any_sync(ALL_LANES, max(max(factors[0], factors[1]), max(factors[2], factors[3])) > powerOfTwo(127));
      if (large) {
        largeScales = unit ? scales[0] | scales[1] << 8 | scales[2] << 16 | scales[3] << 24 : 0;
        UNROLL for (u32& factor : factors) factor = powerOfTwo(126);
      }
    }
  }

  INLINE void decode(Octet (&rows)[4], int octet) const {
    UNROLL for (int r = 0; r < 4; r++) {
      u32 factor = W_FORMAT == NVFP4 ? spread(factors[r], octet / 2) : factors[r];
      rows[r] = scaled<MMA_TYPE>(unpackCodes<MMA_TYPE>(codes[r][octet]), factor);
    }
    if (W_FORMAT == MXFP4 && large) {
      u32 scales = __shfl_xor_sync(ALL_LANES, largeScales, 0);  // also keeps this a branch, which costs less than 16 idle multiplies
      UNROLL for (int r = 0; r < 4; r++) rows[r] = scaled<BF16>(rows[r], decodeE8M0(scales >> 8 * r & 0xFF));
    }
  }

  static INLINE float4 inRowOrder(const Worker&, float4 sums) { return sums; }
};
