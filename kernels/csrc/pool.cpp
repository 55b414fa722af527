#include "pool.h"

#include <chrono>

namespace hotseat {
namespace {

// How long a thread spins before it sleeps: longer than Python takes between two kernels, shorter than between steps.
constexpr auto kSpinTime = std::chrono::microseconds(200);

// Spins briefly until `done`. If that does not come, yields the core and returns false.
template <class Done>
bool spin(Done done) {
  for (int i = 0; i < 256; i++) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Pool::Pool(int threads) : ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    jobs_++;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int64_t tasks, Call call, const void* job) {
  call_ = call;
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); thread++) {
    uint64_t first = tasks * thread / size(), end = tasks * (thread + 1) / size();
    ranges_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  jobs_++;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

void Pool::work(int thread) {
  int64_t finished = 0;
  for (int turn = 0; turn < size(); turn++) {
    auto& range = ranges_[(thread + turn) % size()].range;
    auto has_task = [](uint64_t value) { return uint32_t(value) < value >> 32; };
    while (has_task(range.load(std::memory_order_relaxed))) {
      uint64_t claimed = range.fetch_add(1, std::memory_order_acquire);
      if (!has_task(claimed)) break;
      call_(job_, uint32_t(claimed), thread);
      finished++;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  uint64_t seen = 0;
  auto has_new_job = [&] { return jobs_ != seen; };
  while (true) {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(has_new_job)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      sleepers_++;
      wake_.wait(lock, has_new_job);
      sleepers_--;
    }
    seen = jobs_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace hotseat
