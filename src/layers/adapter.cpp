#include "layers/adapter.h"

#include "layers/activations.h"

namespace tailrace {

Adapter::Adapter(const AdapterSpec& spec, DType compute_type, const Placement& placement, WeightLoader& loader)
    : placement_(placement), scale_(spec.scale) {
  if (spec.rank() == 0) return;
  reduce_ = loader.add_matrix(spec.reduce, compute_type);
  expand_ = loader.add_matrix(spec.expand, compute_type);
}

Rows Adapter::reduce(const Rows& input, const Norm* norm, const AdapterStep& step) const {
  const Rows reduced = view(step.reduced, step.span.count, reduce_->outputs());
  placement_.device().linear(step.span.of(input), *reduce_, reduced, {.norm = norm});
  placement_.device().select_adapter_rows(reduced, step.rows, kImageAdapter, scale_);
  return reduced;
}

Rows Adapter::term(const Rows& residual, const Norm& norm, const AdapterStep& step, const Rows& scratch) const {
  if (step.span.count == 0) return {};
  const Rows result = view(scratch, step.span.count, expand_->outputs());
  placement_.device().linear(reduce(residual, &norm, step), *expand_, result, {});
  return result;
}

void Adapter::add_to(const Rows& input, const AdapterStep& step, const Rows& residual) const {
  if (step.span.count > 0) placement_.add_product(reduce(input, nullptr, step), *expand_, step.span.of(residual));
}

void Adapter::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  if (!reduce_) return;
  uses.push_back({reduce_.get(), rows});
  uses.push_back({expand_.get(), rows});
}

void linear_with_addends(Device& device, const Rows& input, const Matrix& matrix, const Rows& output, RowSpan span,
                         const LinearOptions& options) {
  const auto multiply = [&](RowSpan part, LinearOptions with) {
    with.may_round_input = true;
    if (part.count > 0) device.linear(part.of(input), matrix, part.of(output), with);
  };
  multiply({0, span.first}, {.norm = options.norm});
  multiply(span, options);
  multiply({span.end(), input.count - span.end()}, {.norm = options.norm});
}

}  // namespace tailrace
