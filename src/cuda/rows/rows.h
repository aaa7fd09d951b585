// The ops that treat each row by itself. Widths are multiples of 4.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

void embed(Launcher& launcher, const PackedMatrix& table, int first_token, const Batch& batch, const Rows& residual);
void gather_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output);
void scatter_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output);
void place_columns(Launcher& launcher, const Rows& input, const Rows& output, int first_column);
void gate_rows(Launcher& launcher, const Rows& gates, const Rows& rows);
/// sum += rows, both f32.
void add_rows(Launcher& launcher, const Rows& rows, const Rows& sum);
void fill_rows(Launcher& launcher, const Vector& vector, const Rows& rows);
void normalize_columns(Launcher& launcher, const Rows& rows, int first_column, int columns, const Norm& norm);
void normalize(Launcher& launcher, const Rows& input, const Norm& norm, const Rows& output);

}  // namespace tailrace::cuda
