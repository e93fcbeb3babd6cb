// A thread pool for jobs that last microseconds, on cores that other processes also want.
//
// Each thread owns a run of a job's chunks, so its memory reads are sequential, and steals from the
// far end of other runs when it is out of work. A job ends when its chunks do: there is no barrier,
// so a thread that lost its core holds up at most the chunk it had claimed.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace continuo {

// A place to wait for a condition: spin briefly, then sleep.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds) {
    if (holds()) return;
    auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 32; i++) {
        if (holds()) return;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock<std::mutex> lock(mutex_);
    sleepers_++;
    changed_.wait(lock, holds);
    sleepers_--;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard<std::mutex> after_sleepers_check(mutex_); }
    changed_.notify_all();
  }

 private:
  static constexpr std::chrono::microseconds kSpin{150};

  static void relax() {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : runs_(threads) {
    try {
      for (int self = 1; self < threads; self++) helpers_.emplace_back([this, self] { help(self); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~ThreadPool() { stop(); }

  int size() const { return int(runs_.size()); }

  // Keeps a helper to these CPUs. If that fails, it merely runs elsewhere.
  void pin(int thread, const int32_t* cpus, int count) {
#if defined(__linux__)
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int i = 0; i < count; i++) CPU_SET(cpus[i], &set);
    pthread_setaffinity_np(helpers_[thread - 1].native_handle(), sizeof set, &set);
#endif
  }

  // The chunks that the caller's thread has run, so that another thread can tell a long op from a hang.
  int64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Runs body(chunk) for each chunk in [0, chunks), on the caller's thread and the helpers.
  template <class Body>
  void for_each(int64_t chunks, const Body& body) {
    if (chunks <= 1 || size() == 1) {
      for (int chunk = 0; chunk < chunks; chunk++) {
        body(chunk);
        count_progress();
      }
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int chunk) { (*static_cast<const Body*>(erased))(chunk); };
    unfinished_ = chunks;
    for (int i = 0; i < size(); i++) {
      uint64_t first = chunks * i / size(), end = chunks * (i + 1) / size();
      runs_[i].bounds.store(end << 32 | first, std::memory_order_release);
    }
    job_++;
    job_posted_.notify();
    work(0);
    job_finished_.wait([this] { return unfinished_ == 0; });
  }

  // Runs body(row) for each row, in chunks that are worth the cost of handing out.
  template <class Body>
  void for_rows(int rows, int64_t row_width, const Body& body) {
    int per_chunk = int(ceil_div(kValuesPerChunk, row_width));
    for_each(ceil_div(rows, per_chunk), [&](int chunk) {
      for (int row = chunk * per_chunk; row < std::min(rows, (chunk + 1) * per_chunk); row++) body(row);
    });
  }

  // Runs `jobs`, which may call for_each, while one helper runs `task` and then joins in. The others steal its chunks.
  template <class Jobs>
  void run_beside(void (*task)(), const Jobs& jobs) {
    side_task_done_ = false;
    side_task_ = task;
    job_++;
    job_posted_.notify();
    jobs();
    run_side_task();
    job_finished_.wait([this] { return side_task_done_.load(); });
  }

 private:
  static constexpr int kValuesPerChunk = 4096;

  struct alignas(kCacheLine) Run {
    std::atomic<uint64_t> bounds{0};  // end << 32 | first

    int claim(bool from_front) {
      uint64_t seen = bounds.load(std::memory_order_relaxed);
      while (uint32_t(seen) < seen >> 32) {
        uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
        if (bounds.compare_exchange_weak(seen, rest)) return int(from_front ? uint32_t(seen) : rest >> 32);
      }
      return -1;
    }
  };

  void count_progress() { progress_.store(progress() + 1, std::memory_order_relaxed); }

  // The job is read only after a claim, which keeps it from ending, so a late thread is harmless.
  void work(int self) {
    int64_t done = 0;
    for (int i = 0; i < size(); i++) {
      Run& run = runs_[(self + i) % size()];
      for (int chunk; (chunk = run.claim(i == 0)) >= 0; done++) {
        call_(body_, chunk);
        if (self == 0) count_progress();
      }
    }
    if (done && (unfinished_ -= done) == 0) job_finished_.notify();
  }

  void help(int self) {
    for (uint64_t seen = 0; !stopping_; work(self)) {
      job_posted_.wait([&] { return job_ != seen || stopping_; });
      seen = job_;
      run_side_task();
    }
  }

  // Whichever thread comes first takes the task.
  void run_side_task() {
    if (!side_task_.load(std::memory_order_relaxed)) return;
    if (auto task = side_task_.exchange(nullptr)) {
      task();
      side_task_done_ = true;
      job_finished_.notify();
    }
  }

  void stop() {
    stopping_ = true;
    job_posted_.notify();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::vector<Run> runs_;
  std::vector<std::thread> helpers_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<void (*)()> side_task_{nullptr};
  std::atomic<bool> side_task_done_{false};
  alignas(kCacheLine) std::atomic<uint64_t> job_{0};
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLine) std::atomic<int64_t> progress_{0};
  alignas(kCacheLine) Signal job_posted_;
  Signal job_finished_;
};

// Working memory that grows to its largest use and starts on a cache line.
class Scratch {
 public:
  template <class T>
  T* of(int64_t count) {
    size_t needed = ceil_div(count * sizeof(T), kCacheLine);
    if (lines_.size() < needed) lines_.resize(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line { float values[kCacheLine / sizeof(float)]; };
  std::vector<Line> lines_;
};

}  // namespace continuo
