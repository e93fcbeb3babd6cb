// A packed matrix. It is made of pieces, since the parts of a fused layer may differ in format, and each NUMA node holds
// its own threads' share.
#pragma once

#include <vector>

#include "formats.h"
#include "threads.h"

namespace continuo {

struct PieceArgs {
  void* panels;
  const float* bias;  // padded to whole panels; zeros where the model has none
  int32_t outputs, inputs, format;
  int32_t node;  // the NUMA node that it lies on, counted in the order of the threads
};

struct MatrixArgs {
  const PieceArgs* pieces;
  int32_t num_pieces, outputs, inputs;
};

struct Piece : PieceArgs {
  explicit Piece(const PieceArgs& args, int first_output = 0)
      : PieceArgs(args), format(kFormats[args.format]), first_output(first_output), steps(int(ceil_div(inputs, format.step))),
        num_panels(int(ceil_div(outputs, kPanel))), panel_bytes(format.header_bytes + int64_t{steps} * format.packed.step_bytes) {}

  const Format& format;
  const int first_output, steps, num_panels;
  const int64_t panel_bytes;

  char* header(int panel) const { return static_cast<char*>(panels) + panel * panel_bytes; }
  char* weights(int panel, int step) const { return header(panel) + format.header_bytes + int64_t{step} * format.packed.step_bytes; }
  int columns(int panel) const { return std::min(kPanel, outputs - panel * kPanel); }

  // False if the format cannot hold the weights.
  bool pack(ThreadPool& pool, const Source& source) const {
    std::atomic<bool> fits{true};
    pool.for_each(num_panels, [&](int panel) { format.pack({source, int64_t{panel} * kPanel, columns(panel), inputs, &fits}, header(panel)); });
    return fits;
  }

  void read_row(int output, float* out) const {
    for (int step = 0, k = 0; step < steps; step++, k += format.step) {
      float values[kMostStep];
      format.read(header(output / kPanel), weights(output / kPanel, step), output % kPanel, values);
      std::copy_n(values, std::min(format.step, inputs - k), out + k);
    }
  }
};

struct Matrix {
  explicit Matrix(const MatrixArgs& args) : outputs(args.outputs), inputs(args.inputs) {
    for (int i = 0, first_output = 0; i < args.num_pieces; first_output += args.pieces[i++].outputs)
      pieces.emplace_back(args.pieces[i], first_output);
  }

  // Reading rows from the packed layout spares a tied output head a second copy of the embeddings.
  void read_row(int output, float* out) const {
    for (const Piece& piece : pieces)
      if (output < piece.first_output + piece.outputs) return piece.read_row(output - piece.first_output, out);
  }

  int64_t outputs, inputs;
  std::vector<Piece> pieces;
};

}  // namespace continuo
