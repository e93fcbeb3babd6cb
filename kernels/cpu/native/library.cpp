// The plain C interface, which kernels/cpu/library.py mirrors. It is compiled once for each
// instruction set. Each op is appended to a program, and one call runs the whole program.
#include <functional>
#include <vector>

#include "attention.h"
#include "batch.h"
#include "matmul.h"
#include "rows.h"
#include "sampling.h"
#include "threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace continuo;

enum DType { kFloat32, kFloat16, kBFloat16 };
enum Extent { kTokens, kSamples };  // which of a step's sizes counts an op's rows

struct MatrixArgs { void* panels; const float* bias; int32_t outputs, inputs, dtype; };
struct CacheArgs { void* data; int32_t kv_heads, head_dim, dtype; };

struct Context {
  explicit Context(int threads) : pool(threads) {}
  ThreadPool pool;
  Scratch scratch;
};

using Program = std::vector<std::function<void(Context&, const Sizes&)>>;

namespace {

int rows_of(const Sizes& sizes, int extent) { return extent == kTokens ? sizes.tokens : sizes.samples; }

template <class Body>
void with_type(const MatrixArgs& m, Body body) {
  if (m.dtype == kBFloat16) body(Matrix<BFloat>{(BFloat*)m.panels, m.bias, m.outputs, m.inputs});
  else if (m.dtype == kFloat16) body(Matrix<Half>{(Half*)m.panels, m.bias, m.outputs, m.inputs});
  else body(Matrix<float>{(float*)m.panels, m.bias, m.outputs, m.inputs});
}

template <class Body>
void with_type(const CacheArgs& c, Body body) {
  if (c.dtype == kFloat16) body(KVCache<Half>{(Half*)c.data, c.kv_heads, c.head_dim});
  else body(KVCache<float>{(float*)c.data, c.kv_heads, c.head_dim});
}

template <class Body>
void append_rowwise(Program* program, int extent, int width, Body body) {
  program->push_back([=](Context& context, const Sizes& sizes) {
    context.pool.for_rows(rows_of(sizes, extent), width, [&](int64_t row) { body(row); });
  });
}

}  // namespace

// 2 for AVX-512, 1 for AVX2, 0 for neither. Ask the portable build: the others may not even load.
EXPORT int continuo_processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}

EXPORT int continuo_panel_width() { return kPanel; }
EXPORT int continuo_depth_step() { return kDepthStep; }

// Null if the threads cannot be started.
EXPORT Context* continuo_new_context(int threads) {
  try {
    return new Context(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void continuo_free_context(Context* context) { delete context; }
EXPORT Program* continuo_new_program() { return new Program; }
EXPORT void continuo_free_program(Program* program) { delete program; }

EXPORT void continuo_run(Context* context, const Program* program, int tokens, int sequences, int samples) {
  for (const auto& op : *program) op(*context, Sizes{tokens, sequences, samples});
}

EXPORT void continuo_pack(Context* context, const MatrixArgs* args, void* source, int first, int count) {
  with_type(*args, [&](auto matrix) { pack(context->pool, matrix, decltype(matrix.panels)(source), first, count); });
}

EXPORT void continuo_embed(Program* program, const MatrixArgs* args, const Batch* inputs, float* out) {
  with_type(*args, [=, batch = *inputs](auto table) {
    append_rowwise(program, kTokens, table.inputs, [=](int64_t token) {
      embed_row(table, batch.sequence_of(token)[batch.positions[token]], out + token * table.inputs);
    });
  });
}

EXPORT void continuo_linear(Program* program, int extent, const float* x, const MatrixArgs* args, float* out) {
  with_type(*args, [=](auto matrix) {
    program->push_back([=](Context& context, const Sizes& sizes) {
      if (int rows = rows_of(sizes, extent)) Product(matrix, out, rows, context.scratch).run(context.pool, x);
    });
  });
}

EXPORT void continuo_rms_norm(Program* program, int extent, float* residual, const float* update, const float* weight,
                              float eps, int width, float* out) {
  append_rowwise(program, extent, width, [=](int64_t row) {
    rms_norm_row(residual + row * width, update ? update + row * width : nullptr, weight, eps, out + row * width, width);
  });
}

EXPORT void continuo_gated_silu(Program* program, int extent, const float* x, int width, float* out) {
  append_rowwise(program, extent, 2 * width, [=](int64_t row) { gated_silu_row(x + row * 2 * width, out + row * width, width); });
}

EXPORT void continuo_select_sampled(Program* program, const float* x, const Batch* inputs, int width, float* out) {
  append_rowwise(program, kSamples, width, [=, indices = inputs->sample_indices](int64_t row) {
    std::copy_n(x + int64_t{indices[row]} * width, width, out + row * width);
  });
}

EXPORT void continuo_rope_and_cache(Program* program, float* qkv, const float* rope, const CacheArgs* args, int heads,
                                    const Batch* inputs, const float* norm_weights, float eps) {
  with_type(*args, [=, batch = *inputs](auto cache) {
    int width = (heads + 2 * cache.kv_heads) * cache.head_dim;
    append_rowwise(program, kTokens, width, [=](int64_t token) {
      float* row = qkv + token * width;
      for (int head = 0, dim = cache.head_dim; norm_weights && head < heads + cache.kv_heads; head++)
        rms_norm_row(row + head * dim, nullptr, norm_weights + (head < heads ? 0 : dim), eps, row + head * dim, dim);
      rope_and_cache_row(row, rope, cache, heads, batch, token);
    });
  });
}

EXPORT void continuo_attention(Program* program, const float* qkv, const CacheArgs* args, int heads, float scale,
                               const Batch* inputs, float* out) {
  with_type(*args, [=, batch = *inputs](auto cache) {
    program->push_back([=](Context& context, const Sizes& sizes) {
      attention(context.pool, qkv, cache, heads, scale, batch, sizes.sequences, out);
    });
  });
}

EXPORT void continuo_sample(Context* context, const float* logits, int rows, int vocab, const SamplingTables* tables,
                            const Batch* batch, Sample* out) {
  context->pool.for_each(rows, [&](int64_t i) {
    thread_local Sampler sampler;
    int token = batch->sample_indices[i], length = batch->positions[token] + 1;
    int32_t* sequence = batch->sequence_of(token);
    sampler.sample(logits + i * vocab, vocab, *tables, batch->token_rows[token], sequence, length, out[i]);
    sequence[length] = std::max(out[i].token_id, 0);
  });
}
