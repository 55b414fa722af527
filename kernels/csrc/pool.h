// A thread pool for jobs that take microseconds.
//
// A job is over when its tasks are done, not when every thread has shown up. So a thread that lost its
// core to the HTTP process delays nobody, unless it is in the middle of a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace hotseat {

class Pool {
 public:
  // The calling thread is one of `threads`.
  explicit Pool(int threads);
  ~Pool();

  int size() const { return int(ranges_.size()); }

  // Calls body(task, thread) for each task below `tasks`. Only one thread may call this at a time.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks == 0) return;
    if (tasks == 1) return body(0, 0);
    auto call = [](const void* job, int64_t task, int thread) { (*static_cast<const Body*>(job))(task, thread); };
    run(tasks, call, &body);
  }

 private:
  using Call = void (*)(const void* job, int64_t task, int thread);

  // Each thread starts on a run of neighbouring tasks, so that what it prefetched is what it reads next, and then
  // steals from the others. The next task is in the low half and the end in the high, so one addition claims a task.
  struct alignas(128) TaskRange {
    std::atomic<uint64_t> range{0};
  };

  void run(int64_t tasks, Call call, const void* job);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
  // A thread reads these two only after claiming a task, which proves that the job is still running.
  Call call_ = nullptr;
  const void* job_ = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace hotseat
