#include "api/experts_workspace.hpp"

#include <algorithm>

#include "api/geometry.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/operations.hpp"

namespace narrowcast::api {
namespace {

// Hands out aligned parts of a workspace. With no workspace it only adds up their sizes.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(std::byte* memory)
      : memory_(memory),
        used_(memory == nullptr ? kAlignment : -reinterpret_cast<uintptr_t>(memory) % kAlignment) {}

  size_t used() const { return used_; }

  std::byte* take(size_t bytes) {
    std::byte* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += formats::round_up(static_cast<int64_t>(bytes), kAlignment);
    return part;
  }

  TensorView take(const TensorLayout& layout) { return layout.view(take(layout.bytes())); }
  TensorView integers(const Dims& shape) { return take({DType::int32, shape, contiguous_strides(shape)}); }

 private:
  std::byte* memory_;
  size_t used_;
};

// The tuned kernels want every row to start at a multiple of 16 bytes.
TensorLayout aligned_rows(DType dtype, int64_t rows, int64_t columns) {
  return {dtype, {rows, columns}, {formats::round_up(std::max<int64_t>(columns, 1), 16), 1}};
}

// Scales that would span tokens become one for each row.
Scheme scheme_in_layer(Scheme scheme, bool scale_for_each_expert) {
  scheme.scale_layout = ScaleLayout::row_major;
  if (scheme.block == Block::tile()) scheme.block.rows = 1;
  if (scale_for_each_expert) scheme.block = Block::token();
  return scheme;
}

// Absent for a weight-only product.
std::optional<QuantizedView> take_quantized(Arena& arena, const ExpertInput& input, const Dims& shape) {
  if (!input.scheme) return std::nullopt;
  const QuantizedLayout layout =
      quantized_layout(shape, scheme_in_layer(*input.scheme, has_scale_for_each_expert(input)));
  if (layout.data.dtype == DType::none) return layout.view({});
  return QuantizedView{layout.scheme, shape,
                       arena.take(aligned_rows(layout.data.dtype, shape[0], layout.data.shape[1])),
                       arena.take(layout.scale), arena.take(layout.zero_point)};
}

int64_t experts_of_all_ranks(const ExpertLayer& layer) {
  return std::max(layer.w_up.view.shape[0], layer.expert_map.present() ? layer.expert_map.shape[0] : 0);
}

// A product gathers its tokens again for each tile of channels, which slows its MMAs by 13 to 20%. With
// enough channels, and enough rows for the MMAs to set the pace, it is quicker to copy them once.
bool sorting_the_input_pays(const ExpertIds& ids, const ExpertLayer& layer) {
  constexpr int64_t kLeastChannels = 1024;
  constexpr int64_t kLeastRows = 64;
  const Scheme scheme = layer.input.scheme.value_or(presets::fp8_token);
  return layer.w_up.view.shape[1] >= kLeastChannels && ids.tokens > 1 &&
         ids.tokens * ids.k / kLeastRows >= std::max<int64_t>(experts_of_all_ranks(layer), 1) &&
         scheme.scale_format == ScaleFormat::fp32 && !scheme.zero_point && !formats::is_packed(scheme.format);
}

}  // namespace

bool has_scale_for_each_expert(const ExpertInput& input) { return element_count(input.scale.shape) > 1; }

ExpertsWorkspace::ExpertsWorkspace(std::byte* memory, const TensorView& x, const ExpertIds& ids,
                                   const ExpertLayer& layer)
    : sorted_input(has_scale_for_each_expert(layer.input) || sorting_the_input_pays(ids, layer)) {
  Arena arena(memory);
  const Dims& up = layer.w_up.view.shape;
  const int64_t slots = ids.tokens * ids.k;
  segments = {arena.integers({up[0]}), arena.integers({up[0]}), arena.integers({slots}),
              arena.integers({ids.tokens, ids.k})};
  // Each id is about as likely, and the map keeps only some.
  if (experts_of_all_ranks(layer) > up[0])
    segments.fill = static_cast<float>(up[0]) / static_cast<float>(experts_of_all_ranks(layer));
  live_rows = arena.integers({1});
  input = take_quantized(arena, layer.input, {sorted_input ? slots : ids.tokens, up[2]});
  down_input = take_quantized(arena, layer.down_input, {slots, up[1]});
  const TensorLayout hidden_layout = aligned_rows(x.dtype, slots, up[1]);
  const TensorLayout rows_layout = aligned_rows(x.dtype, slots, up[2]);
  // Once the hidden values are quantized, the second product may write over them. But a first product that
  // reads its tokens from `rows` must not.
  const bool shares = down_input && (input || !sorted_input);
  std::byte* results = arena.take(std::max(rows_layout.bytes(), shares ? hidden_layout.bytes() : 0));
  rows = rows_layout.view(results);
  hidden = shares ? hidden_layout.view(results) : arena.take(hidden_layout);
  const auto decoded = [](const std::optional<QuantizedView>& q, const Factor& w) {
    return q && w.prepacked ? aligned_rows(DType::bf16, q->shape[0], q->shape[1]) : TensorLayout{};
  };
  const TensorLayout first = decoded(input, layer.w_up);
  const TensorLayout second = decoded(down_input, layer.w_down);
  std::byte* values = arena.take(std::max(first.bytes(), second.bytes()));
  decoded_input = first.view(values);
  decoded_down_input = second.view(values);
  bytes = arena.used();

  if (!input || !sorted_input || has_scale_for_each_expert(layer.input)) return;
  // Codes and their scales take less room than the 16-bit rows of 64 slots or more.
  Arena inside(results);
  unsorted = take_quantized(inside, layer.input, {ids.tokens, up[2]});
  if (unsorted && input->scheme.block == Block::tensor()) unsorted->scale = input->scale;
}

}  // namespace narrowcast::api
