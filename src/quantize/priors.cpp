#include "quantize/priors.h"

#include <numeric>

namespace tailrace {
namespace {

/// Moments of more inputs take more rows to estimate.
double made_up_rows(const Statistics& statistics) { return statistics.moments.rows / 4.0; }

void add_share_of_mean(Workbench& bench, const Panel& panel, double share) {
  std::vector<float> values = bench.read(panel);
  const double gain = share * std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (float& value : values) value += static_cast<float>(gain);
  bench.write(values, panel);
}

}  // namespace

void add_layer_prior(Workbench& bench, const Statistics& own, const RoutedRows& routed, const Statistics& all,
                     int all_rows) {
  if (all_rows == 0) return;
  const double row_energy = routed.rows.empty() ? 1 : routed.energy() / routed.effective_count();
  const auto factor = static_cast<float>(made_up_rows(own) * row_energy / all_rows);
  const auto factors = bench.upload(std::vector(own.moments.rows, factor));
  bench.run(Gather{.from = all.moments, .to = own.moments, .rows = {.factors = factors.data()}, .accumulate = true});
  bench.finish();
}

void add_flat_prior(Workbench& bench, const Statistics& own, double rows) {
  if (rows == 0) return;
  const double share = made_up_rows(own) / rows;
  add_share_of_mean(bench, own.moments.diagonal(), share);
  add_share_of_mean(bench, own.magnitudes, share);
}

}  // namespace tailrace
