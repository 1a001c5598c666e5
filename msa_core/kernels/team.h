// Threads that share out one list of tasks after another.
//
// They wait for a list's tasks, and never for each other. So a thread that is slow to wake, or that has given its
// core to the gateway, holds nobody up. OpenMP's own barriers would also cost a system call each.
#pragma once

#include <sched.h>

#include <atomic>

#include "simd.h"

class Team {
 public:
  struct alignas(64) Counter {
    std::atomic<Int> value{0};
  };

  // One thread's view of the team. All of them call `share` with the same counts, in the same order.
  class Member {
    Team& team;
    Int id, list = 0, tasks_so_far = 0;

    // The next of that thread's tasks in this list, or -1. A cursor holds a list's number, and the tasks taken from it.
    Int take(Int thread, Int count) {
      Int size = team.cursors.size(), first = count * thread / size, own = count * (thread + 1) / size - first;
      std::atomic<Int>& cursor = team.cursors[thread].value;
      for (Int seen = cursor.load(std::memory_order_relaxed);;) {
        Int taken = std::max(seen, list << 32) - (list << 32);
        if (taken >= own) return -1;
        if (cursor.compare_exchange_weak(seen, (list << 32) + taken + 1, std::memory_order_relaxed))
          return first + taken;
      }
    }

   public:
    Member(Team& team, Int id) : team(team), id(id) {}

    // Returns when task(0) to task(count - 1) have run. A thread takes its own in order, and then helps the others.
    // One that comes late runs none, so only a task may touch what the threads share.
    template <class Task>
    void share(Int count, Task task) {
      list++;
      tasks_so_far += count;
      Int size = team.cursors.size(), ran = 0;
      for (Int turn = 0; turn < size; turn++)
        for (Int index; (index = take((id + turn) % size, count)) >= 0; ran++) task(index);
      if (ran) team.done.value.fetch_add(ran, std::memory_order_release);
      for (int spins = 0; team.done.value.load(std::memory_order_acquire) < tasks_so_far; spins++)
        spins < SPINS ? relax() : (void)sched_yield();
    }
  };

  // Calls work(member) on so many of OpenMP's threads, which are torch's too.
  template <class Work>
  static void run(Int threads, Work work) {
    Team team(threads);
    std::atomic<Int> joined{0};
#pragma omp parallel num_threads(threads)
    {
      Member member(team, joined++);
      work(member);
    }
  }

 private:
  // After so many, the task that is awaited may be waiting for this core.
  static constexpr int SPINS = 1000;
  Counter done;
  std::vector<Counter> cursors;

  explicit Team(Int threads) : cursors(threads) {}
};

using Member = Team::Member;
