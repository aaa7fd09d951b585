#include "engine/worker/routed_experts.h"

#include <algorithm>
#include <utility>

namespace tailrace {
namespace {

/// As LMDeploy marks a layer without experts.
constexpr std::uint16_t kNoExpert = 0xFFFF;

/// `entries` are those of the tokens from `first` on. A token that is computed again keeps its first entry.
void append_routes(RequestState& request, const RouteShape& shape, int first, std::span<const std::uint16_t> entries) {
  const std::size_t width = shape.width();
  std::vector<std::uint16_t>& routes = request.update().routed_experts;
  for (int& next = request.routed_tokens(); (next - first) * width < entries.size(); ++next) {
    const auto entry = entries.subspan((next - first) * width, width);
    const auto added = routes.insert(routes.end(), entry.begin(), entry.end());
    for (const std::ptrdiff_t layer : shape.dense_layers) {
      std::fill_n(added + layer * shape.chosen, shape.chosen, kNoExpert);
    }
  }
}

}  // namespace

void download_routes(Step& step, const Rank& rank) {
  const auto asks = [](const auto& request) { return request->spec().routed_experts; };
  if (std::ranges::none_of(step.requests, asks)) return;
  const RouteShape& shape = rank.route_shape();
  const RouteLog log = rank.route_log();
  rank.device().download(step.routes.get(), log.rows, shape.bytes(step.plan.tokens.size()));
  step.chunk_routes.assign(step.requests.size(), {});
  const Batch pages{.pages = step.plan.pages.data(), .embeddings = {}, .page_columns = rank.capacity().page_columns};
  int row = 0;
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    Step::ChunkRoutes& own = step.chunk_routes[index];
    own.first_row = std::exchange(row, row + chunk.rows);
    own.first_earlier = step.requests[index]->routed_tokens();
    // The step before gives all that precedes a chunk that resumes.
    if (!asks(step.requests[index]) || chunk.resumes || chunk.start <= own.first_earlier) continue;
    own.earlier.resize(std::size_t{1} * (chunk.start - own.first_earlier) * log.width);
    for (int token = own.first_earlier; token < chunk.start;) {
      const int count = std::min(kPageTokens - token % kPageTokens, chunk.start - token);
      rank.device().download(&own.earlier[std::size_t{1} * (token - own.first_earlier) * log.width],
                             log.of_token(pages, chunk.first_block, token), shape.bytes(count));
      token += count;
    }
  }
}

void hand_over_routes(const Step& step, const RouteShape& shape, std::size_t chunk, int end, int rejected) {
  RequestState& request = *step.requests[chunk];
  if (!request.spec().routed_experts) return;
  const Step::ChunkRoutes& own = step.chunk_routes[chunk];
  append_routes(request, shape, own.first_earlier, own.earlier);
  const int rows = step.plan.chunks[chunk].rows - rejected;
  append_routes(request, shape, end - rows,
                {at<std::uint16_t>(step.routes, shape.bytes(own.first_row)), std::size_t{1} * rows * shape.width()});
}

}  // namespace tailrace
