// Emulates the AMX instructions that the kernels use, on a processor that lacks them. Each one traps, and the handler
// decodes it and does what Intel's manual says. So the library under test is the one that ships.
#include <signal.h>
#include <ucontext.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

struct Config { uint8_t palette, start_row, reserved[14]; uint16_t row_bytes[16]; uint8_t rows[16]; };
struct State { Config config; uint8_t tiles[8][16][64]; };
enum Prefix { kNone, k66, kF3, kF2 };

thread_local State state;
std::atomic<int64_t> products;
struct sigaction earlier;

// What a real processor would raise #UD or #GP for.
void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX fault: %s\n", rule);
  std::abort();
}

void configure(const void* from) {
  state = {};
  Config& config = *static_cast<Config*>(std::memcpy(&state.config, from, sizeof(Config)));
  require(config.palette == 1 && config.start_row == 0, "palette 1, from row 0");
  for (uint8_t byte : config.reserved) require(byte == 0, "reserved bytes are zero");
  for (int i = 0; i < 16; i++) {
    require(config.rows[i] <= (i < 8 ? 16 : 0) && config.row_bytes[i] <= (i < 8 ? 64 : 0), "8 tiles of 16 rows of 64 bytes");
    require(!config.rows[i] == !config.row_bytes[i], "a tile has both sizes or neither");
  }
}

void require_valid(int tile) {
  require(tile < 8 && state.config.rows[tile] && state.config.row_bytes[tile] % 4 == 0, "a tile is configured, in whole lanes");
}

float bfloat(const uint8_t* from) {
  uint32_t bits = from[0] << 16 | from[1] << 24;
  float value;
  std::memcpy(&value, &bits, 4);
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
}

void multiply(int c, int a, int b, bool is_float, bool a_is_signed, bool b_is_signed) {
  const Config& config = state.config;
  for (int tile : {c, a, b}) require_valid(tile);
  require(c != a && c != b && a != b, "three different tiles");
  require(config.rows[c] == config.rows[a] && config.row_bytes[c] == config.row_bytes[b], "the sums' shape");
  require(config.row_bytes[a] / 4 == config.rows[b], "the two depths are equal");
  products++;
  for (int m = 0; m < config.rows[c]; m++)
    for (int n = 0; n < config.row_bytes[c]; n += 4) {
      float pair_sums[2] = {};
      int32_t total = 0;
      for (int k = 0; k < config.rows[b]; k++) {
        const uint8_t *x = &state.tiles[a][m][4 * k], *w = &state.tiles[b][k][n];
        for (int i = 0; i < 2 && is_float; i++) pair_sums[i] = std::fma(bfloat(x + 2 * i), bfloat(w + 2 * i), pair_sums[i]);
        for (int i = 0; i < 4 && !is_float; i++) total += (a_is_signed ? int8_t(x[i]) : x[i]) * (b_is_signed ? int8_t(w[i]) : w[i]);
      }
      void* sum = &state.tiles[c][m][n];
      if (is_float) *static_cast<float*>(sum) += pair_sums[0] + pair_sums[1];
      else *static_cast<int32_t*>(sum) += total;
    }
}

void on_trap(int, siginfo_t*, void* context) {
  static constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                      REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  require(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "a VEX instruction of map 0F38");
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
  const int mode = code[4] >> 6, tile = code[4] >> 3 & 7, second = code[4] & 7;
  int length = 5;
  char* address = nullptr;
  int64_t stride = 0;
  if (mode != 3) {
    int base = second;
    if (second == 4) {
      const int sib = code[length++], index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : registers[kByNumber[index]] << (sib >> 6);
      base = sib & 7;
    }
    require(mode == 1 || (mode == 0 && base != 5), "a base register, and at most a byte's displacement");
    address = reinterpret_cast<char*>(registers[kByNumber[base | (~code[1] >> 2 & 8)]]) + (mode ? int8_t(code[length++]) : 0);
  }
  registers[REG_RIP] += length;

  if (opcode == 0x49 && prefix == kNone) {
    if (address) configure(address);
    else state = {};
  } else if (opcode == 0x49 && prefix == kF2) {
    require_valid(tile);
    std::memset(state.tiles[tile], 0, sizeof state.tiles[tile]);
  } else if (opcode == 0x4b && (prefix == kF2 || prefix == kF3)) {
    require_valid(tile);
    for (int row = 0; row < state.config.rows[tile]; row++)
      if (prefix == kF2) std::memcpy(state.tiles[tile][row], address + row * stride, state.config.row_bytes[tile]);
      else std::memcpy(address + row * stride, state.tiles[tile][row], state.config.row_bytes[tile]);
  } else {
    require(opcode == 0x5e || (opcode == 0x5c && prefix == kF3), "a known instruction");
    multiply(tile, second, third, opcode == 0x5c, prefix == kF2 || prefix == kF3, prefix == kF2 || prefix == k66);
  }
}

}  // namespace

extern "C" void start() {
  struct sigaction action = {};
  action.sa_sigaction = on_trap;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &earlier);
}

extern "C" void stop() { sigaction(SIGILL, &earlier, nullptr); }
extern "C" int count_products() { return int(products.exchange(0)); }
