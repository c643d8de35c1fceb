#include "plan/ascend/loads.h"

#include <algorithm>
#include <numeric>

#include "core/numbers.h"

namespace fourstroke::ascend {
namespace {

struct HostReader {
  static int64_t integer(const Array& array, uint64_t offset) {
    const auto* element = std::bit_cast<const std::byte*>(array.address + offset * bytes_of(array.type));
    if (array.type == ElementType::bytes) return read<uint8_t>(element);
    return array.type == ElementType::int32 ? read<int32_t>(element) : read<int64_t>(element);
  }
  static void work(uint32_t /*operations*/, uint32_t /*divisions*/) {}
};

uint32_t live_tiles(const TilingData& tiling, const KernelArguments& at, const Task& task) {
  if (tiling.block_rows == 0) return task.end_tile - task.first_tile;
  uint32_t count = 0;
  for (uint32_t tile = task.first_tile; (tile = next_live_tile<HostReader>(tiling, at, task, tile)) < task.end_tile;
       ++tile)
    ++count;
  return count;
}

}  // namespace

CoreLoads count_tiles(const TilingData& tiling, const KernelArguments& arguments) {
  CoreLoads loads{std::vector<uint64_t>(tiling.cores)};
  if (tiling.cores == 0) return loads;
  const bool dynamic = tiling.balance == Balance::dynamic;
  std::vector<uint64_t> work(tiling.cores);
  std::vector<std::vector<uint64_t>> tickets(tiling.cores);
  for (uint64_t index = 0; index < tiling.tasks; ++index) {
    // Zigzag's order within a round is its own inverse.
    uint64_t core = task_of_round(tiling, index % tiling.cores, index / tiling.cores) % tiling.cores;
    if (dynamic && index >= tiling.cores) {
      core = std::min_element(work.begin(), work.end()) - work.begin();
      tickets[core].push_back(index - tiling.cores);
    }
    const Task task = read_task<HostReader>(tiling, arguments, index);
    const uint64_t tiles = live_tiles(tiling, arguments, task);
    // A tile takes as long to load with few rows, and the ends of a task take about as long as a tile.
    const uint64_t keys =
        tiles == 0 ? 0
                   : (tiles - 1) * tiling.block_kv + pad(keys_of_tile(tiling, task, task.end_tile - 1).count, kLanes);
    loads.tiles[core] += tiles;
    work[core] += (keys + (task.rows > 0 ? tiling.block_kv / 2 : 0)) * (pad(task.rows, tiling.row_step) + kLanes);
  }
  loads.busiest = std::max_element(work.begin(), work.end()) - work.begin();
  if (const uint64_t most = work[loads.busiest]; most != 0)
    loads.sharers = std::accumulate(work.begin(), work.end(), 0.0) / static_cast<double>(most);
  loads.tickets = std::move(tickets[loads.busiest]);
  if (dynamic) loads.tickets.push_back(tiling.tasks - tiling.cores);
  return loads;
}

}  // namespace fourstroke::ascend
